"""The ABI keeps its promise, and the checks that say so notice each kind of break.

Meson runs this with the tools, the library and the 1.0 client in the environment.
"""

# ruff: noqa: PT009, PT027 - `meson test` must not need pytest
import hashlib
import os
import re
import shlex
import shutil
import tempfile
import unittest
from pathlib import Path

import freeze
from freeze import ABI, FIRST_ENDS, RELEASES, ROOT, Struct, emit_c, run

DIGESTS = {"1.0": "0d1e866dc83f108d", "1.1": "5895a35015d74810"}
MAJOR, MINOR = freeze.version_of(ABI)
NEXT = f"ATTN_{MAJOR}.{MINOR + 1}"
RECORDED = freeze.parse_table(freeze.TABLE.read_text())
FIRST_FUNCTIONS = freeze.signatures_of(RELEASES[0])
needs_abidiff = unittest.skipUnless(shutil.which("abidiff"), "libabigail is not installed")


def check_table(folder):
    return freeze.check_layout(freeze.table_of(folder))


def versioned_symbols(program, which):
    return dict(re.findall(r" (attn_\w+)@+ATTN_(\S+)", run("nm", "--dynamic", which, program)))


class Frozen(unittest.TestCase):
    def assert_none(self, complaints):
        self.assertFalse(complaints, "".join(f"\n{each}" for each in complaints))

    def test_the_symbols(self):
        self.assert_none(freeze.check_symbols(ABI))
        exported = versioned_symbols(os.environ["ATTN_LIBRARY"], "--defined-only")
        self.assertEqual(exported, freeze.symbols_of(ABI))

    def test_the_sizes_offsets_and_constants(self):
        table = freeze.table_of(ABI)
        self.assert_none(freeze.check_layout(table) or freeze.check_recorded(table))

    @needs_abidiff
    def test_the_types_and_signatures(self):
        self.assert_none(freeze.check_types(ABI))
        recorded = re.findall(r"<elf-symbol name='(\w+)'", freeze.BASELINE.read_text())
        self.assertEqual(set(recorded), set(freeze.symbols_of(ABI)), "run ./dev abi")

    def test_the_generated_files_are_current(self):
        history = freeze.history_of(ABI)
        script = (ABI / "attn.map").read_text()
        self.assertEqual(script, emit_c.version_script(history), "run ./dev abi")
        self.assertEqual(FIRST_ENDS.read_text(), emit_c.first_ends_header(history), "run ./dev abi")

    def test_kept_headers_are_as_released(self):
        texts = {release.name: (release / "attn.h").read_bytes() for release in RELEASES}
        digests = {name: hashlib.sha256(text).hexdigest()[:16] for name, text in texts.items()}
        self.assertEqual(digests, DIGESTS)

    def test_the_client_uses_every_function_and_struct(self):
        first = RELEASES[0]
        called = versioned_symbols(os.environ["ATTN_CLIENT"], "--undefined-only")
        self.assertEqual(called, dict.fromkeys(FIRST_FUNCTIONS, "1.0"))
        source = "".join(path.read_text() for path in first.parent.glob("client/*.c"))
        structs = freeze.header_of(first).all(Struct)
        sized = {each.name for each in structs if each.fields[0].name == "struct_size"}
        self.assertEqual(set(re.findall(r"NEW\(\s*(\w+)", source)), sized)


def grow(struct):
    """Adds 16 bytes to the struct matched, or 20 to reach a multiple of 8."""
    words = 4 + int(RECORDED[struct[2]][0]) % 8 // 4
    return f"{struct[1]} uint32_t later[{words}];\n}} {struct[2]}"


# An edit is a file, a pattern and what replaces each match.
GROW_STRUCTS = ("attn.h", r"(uint32_t struct_size;[^}]*)\} (\w+)", grow)
GROW_ALL = ("attn.h", r"(uint32_t struct_size;[^}]*)", r"\1 uint64_t later;")
NEXT_VERSION = ("attn.h", r"MINOR \d+", f"MINOR {MINOR + 1}")
NEW_FUNCTION = ("attn.h", r"(?<=attn_version\(void\);\n)", "void attn_later(void);\n")
NEW_NODE = ("attn.map", r"\Z", f"{NEXT} {{ global: attn_later; }} ATTN_1.0;\n")
NEW_STRUCT = (
    "attn.h",
    r"(?<=attn_version\(void\);\n)",
    "typedef struct attn_later_args { uint32_t struct_size; float last; } attn_later_args;\n",
)
NEW_CONSTANT = ("attn.h", r"(?=ATTN_LAYOUT_RAGGED = )", "ATTN_LAYOUT_LATER = 99, ")
DROP_FUNCTION = ("attn.h", r".*\nuint32_t attn_dtype_size.*", "")
DROP_SYMBOL = ("attn.map", r"attn_dtype_size;", "")


def header(pattern, replacement):
    return ("attn.h", pattern, replacement)


class Edited(unittest.TestCase):
    def edited(self, *edits):
        """A copy of abi/, in a folder of its own."""
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        folder = shutil.copytree(ABI, Path(scratch.name) / "abi")
        for name, pattern, replacement in edits:
            text, count = re.subn(pattern, replacement, (folder / name).read_text())
            self.assertTrue(count, f"{name} has no {pattern}")
            (folder / name).write_text(text)
        return folder

    def assert_noticed(self, check, *cases):
        for complaint, *edits in cases:
            with self.subTest(complaint):
                self.assertIn(complaint, "\n".join(check(self.edited(*edits))))

    def test_breaks_of_symbols(self):
        moved = ("attn.map", r"\Z", f"{NEXT} {{ global: attn_dtype_size; }} ATTN_1.0;\n")
        in_old_node = ("attn.map", r"(?=attn_version;)", "attn_later; ")
        self.assert_noticed(
            freeze.check_symbols,
            ("attn_dtype_size is gone", DROP_FUNCTION, DROP_SYMBOL),
            ("attn_gate is gone, or differs", header("const attn_gate_args", "attn_gate_args")),
            ("`attn_dtype_size;` belongs in the node ATTN_1.0", DROP_SYMBOL, moved),
            ("attn_* is not in attn.h", ("attn.map", r"(?=attn_version;)", "attn_*; ")),
            (f"`attn_later;` belongs in the node {NEXT}", NEXT_VERSION, NEW_FUNCTION, in_old_node),
            ("raise ATTN_VERSION_MINOR", header(r"MINOR \d+", "MINOR 0"), NEW_FUNCTION),
        )

    def test_breaks_of_layout(self):
        self.assert_noticed(
            check_table,
            ("is now `ATTN_BF16 11`", header("ATTN_BF16 = 3", "ATTN_BF16 = 11")),
            ("`ATTN_E5M2 5` is now gone", header("ATTN_E5M2 = 5,", "")),
            ("is now `ATTN_MAX_HEADS 64`", header(r"HEADS = \d+", "HEADS = 64")),
            ("attn_tensor_desc.strides 80", header("RANK = 6", "RANK = 8")),
            ("attn_config.v_dim 20", header(r"(?s)qk_dim;(.*?)v_dim;", r"v_dim;\1qk_dim;")),
            ("attn_batch.kv_len 20", header("(?=int32_t kv_len;)", "int32_t later[2];")),
            ("attn_args.scale 40 4 int32_t", header("float scale;", "int32_t scale;")),
            ("is now `attn_error 264`", header("(?=} attn_error;)", "int64_t later;")),
        )

    def test_a_struct_that_has_grown_ends_on_a_multiple_of_8(self):
        """It takes a struct of 4-byte fields, since the compiler would pad any other."""
        size, end = int(RECORDED["attn_ctx_options"][0]), "(?=} attn_ctx_options;)"
        (complaint,) = check_table(self.edited(header(end, "int32_t later;")))
        self.assertIn(f"attn_ctx_options has grown to {size + 4} bytes", complaint)
        filled = self.edited(header(end, "int32_t later; uint32_t reserved9;"))
        self.assertEqual(check_table(filled), [])

    @needs_abidiff
    def test_breaks_of_types(self):
        wider = header(r"int32_t index, attn_variant", "int64_t index, attn_variant")
        self.assert_noticed(
            freeze.check_types,
            ("attn_dtype_size", DROP_FUNCTION, DROP_SYMBOL),
            ("attn_variant_describe", wider),
            ("attn_variant_describe", wider, GROW_STRUCTS),
            ("attn_version", header(r"attn_version\(void", "attn_version(int32_t later")),
            ("attn_graph_destroy", header("void attn_graph_destroy", "float attn_graph_destroy")),
            ("attn_gate", header(r"const attn_gate_args \*", "const attn_merge_args *")),
            ("attn_plan_status", header(r"status\(attn_plan", "status(attn_ctx")),
            ("float scale", header("float scale;", "int32_t scale;"), GROW_STRUCTS),
            ("attn_stream", header("uint64_t attn_stream;", "uint32_t attn_stream;")),
            ("'int32_t v_dim'", header(r"(?s)qk_dim;(.*?)v_dim;", r"v_dim;\1qk_dim;")),
        )

    def grown(self):
        """Every legal kind of change at once."""
        raised = header(r"HEADS = (\d+)", r"HEADS = \g<1>0")
        used = header(r"(attn_gather_args \{[^}]*)reserved", r"\1flags")
        return self.edited(
            GROW_STRUCTS, NEXT_VERSION, NEW_FUNCTION, NEW_NODE, NEW_CONSTANT, raised, used
        )

    def test_growth_is_legal_and_must_be_recorded(self):
        folder = self.grown()
        table = freeze.table_of(folder)
        self.assertEqual(freeze.check_symbols(folder) + freeze.check_layout(table), [])
        unrecorded = "\n".join(freeze.check_recorded(table))
        self.assertIn("lacks `ATTN_LAYOUT_LATER 99`", unrecorded)
        self.assertIn("lacks `attn_config.later ", unrecorded)

    @needs_abidiff
    def test_growth_passes_abidiff(self):
        self.assertEqual(freeze.check_types(self.grown()), [])

    @needs_abidiff
    def test_recording_puts_a_new_function_in_the_unreleased_node(self):
        minor = MINOR + (f"{MAJOR}.{MINOR}" in DIGESTS)
        folder = self.edited(header(r"MINOR \d+", f"MINOR {minor}"), NEW_FUNCTION)
        (folder / "attn.map").write_text(freeze.records_of(folder)[ABI / "attn.map"])
        symbols = freeze.symbols_of(folder)
        self.assertEqual(symbols.pop("attn_later"), f"{MAJOR}.{minor}")
        self.assertLessEqual({(name, "1.0") for name in FIRST_FUNCTIONS}, set(symbols.items()))
        self.assertIn("attn_later", freeze.records_of(folder)[freeze.BASELINE])

    @needs_abidiff
    def test_recording_refuses_a_break(self):
        for complaint, *edits in [
            ("attn_dtype_size is gone", DROP_FUNCTION),
            ("raise ATTN_VERSION_MINOR", header(r"MINOR \d+", "MINOR 0"), NEW_FUNCTION),
            ("attn_gather_args.out", header(r"(?<=\*)out(?=;[^}]*\} attn_gather_args)", "later")),
        ]:
            with self.subTest(complaint), self.assertRaisesRegex(SystemExit, complaint):
                freeze.records_of(self.edited(*edits))

    def test_a_first_size_is_that_of_the_first_release_with_the_struct(self):
        renamed = header(r"reserved(?=;[^;]*\} attn_segment_matmul_args)", "used")
        release = freeze.history_of(self.edited(NEXT_VERSION, NEW_STRUCT))
        grown = freeze.header_of(self.edited(NEW_STRUCT, renamed, GROW_ALL))
        ends = emit_c.first_ends(release)
        self.assertEqual((ends["attn_later_args"], ends["attn_args"]), ("last", "selected_pages"))
        self.assertEqual(
            emit_c.first_ends([*release, grown]), ends | {"attn_segment_matmul_args": "used"}
        )

    def test_the_client_runs_once_every_struct_has_grown(self):
        tree = self.edited(GROW_STRUCTS, NEXT_VERSION).parent
        for path in ROOT.iterdir():
            if path.name != "abi":
                (tree / path.name).symlink_to(path)
        meson, build = shlex.split(os.environ["ATTN_MESON"]), tree / "grown"
        run(*meson, "setup", "-Dcuda=disabled", "-Dtests=disabled", "-Doptimization=0", build, tree)
        run(*meson, "compile", "-C", build, "attn:shared_library")
        env = {"LD_PRELOAD": build / "runtime/libattn.so.1"}
        self.assertIn(f"libattn {MAJOR}{MINOR + 1:02}", run(os.environ["ATTN_CLIENT"], env=env))


if __name__ == "__main__":
    unittest.main()
