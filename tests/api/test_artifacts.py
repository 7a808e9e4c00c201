"""What an installed copy gives its users: the libraries' symbols, and attn-info.

Meson runs this with the tools and the build folder in the environment. Programs are linked against
an installed copy by tools/dev/c.sh.
"""

# ruff: noqa: PT009 - `meson test` must not need pytest
import json
import os
import re
import shlex
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CC = shlex.split(os.environ["ATTN_CC"])
GLIBC = re.compile(r"lib(c|m|dl|pthread)\.so\.\d+|ld-linux.*")


def run(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


class Installed(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        cls.root = Path(folder.name)
        meson = shlex.split(os.environ["ATTN_MESON"])
        build = os.environ["ATTN_BUILD"]
        run(*meson, "install", "--no-rebuild", "-C", build, "--destdir", cls.root)

    def path(self, name):
        (found,) = self.root.rglob(name)
        return found

    def declared_functions(self):
        code = run(*CC, "-E", "-P", self.path("attn.h"))
        return set(re.findall(r"\b(attn_\w+)\(", code))

    def defined_symbols(self, *options):
        lines = run("nm", "--defined-only", *options).splitlines()
        rows = [line.split() for line in lines]
        return {row[2].split("@")[0] for row in rows if len(row) == 3 and row[1] != "A"}

    def info(self, *options):
        command = [self.path("attn-info"), *options]
        return subprocess.run(command, capture_output=True, text=True, check=False, env={})

    def test_the_shared_library_needs_glibc_alone(self):
        dynamic = run("readelf", "--dynamic", self.path("libattn.so"))
        needed = re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic)
        self.assertIn("libc.so.6", needed)
        self.assertEqual([name for name in needed if not GLIBC.fullmatch(name)], [])
        self.assertRegex(dynamic, r"\(SONAME\).*\[libattn\.so\.1\]")

    def test_the_shared_library_exports_the_headers_functions(self):
        exported = self.defined_symbols("--dynamic", self.path("libattn.so"))
        self.assertEqual(exported, self.declared_functions())

    def test_the_static_library_exposes_the_headers_functions(self):
        exposed = self.defined_symbols("--extern-only", self.path("libattn.a"))
        self.assertEqual(exposed, self.declared_functions())

    def test_attn_info_gives_json(self):
        report = json.loads(self.info("--json", "--target", "cpu", "--target", "sm90").stdout)
        self.assertEqual(report["devices"][0]["device"], "cpu:0")
        self.assertEqual([target["target"] for target in report["targets"]], ["cpu", "sm90"])
        queries = {query["feature"]: query for query in report["targets"][0]["queries"]}
        self.assertEqual(queries["sinks"]["tier"], "plain")
        for query in report["targets"][1]["queries"]:
            self.assertTrue(query["kernel" if query["supported"] else "reason"])
        layers = {q["layer"]: q["tier"] for q in report["targets"][0]["recurrent_queries"]}
        self.assertEqual(layers["Mamba-2"], "plain")

    def test_attn_info_gives_both_head_dims(self):
        (cpu,) = json.loads(self.info("--json", "--target", "cpu").stdout)["targets"]
        self.assertEqual([(k["head_dim"], k["v_dim"]) for k in cpu["kernels"]], [(576, 576)])
        dims = {(query["head_dim"], query["v_dim"]) for query in cpu["queries"]}
        self.assertLessEqual({(128, 128), (192, 128), (576, 512)}, dims)
        self.assertRegex(self.info("--target", "cpu").stdout, r"attn_cpu .* 576 +576 ")

    def test_attn_info_names_a_bad_option(self):
        for *options, named in [
            ("--target", "h100", "--target"),
            ("--target", "sm70", "sm70"),
            ("--workers", "2x", "--workers"),
            ("--workers", "5000", "workers"),
            ("--json", "--markdown", "--markdown"),
            ("--no-devices", "--target"),
            ("--colour", "--colour"),
            ("sm90", "sm90"),
        ]:
            with self.subTest(options):
                result = self.info(*options)
                self.assertEqual((result.returncode, result.stdout), (2, ""))
                self.assertIn(named, result.stderr)

    @unittest.skipUnless(os.environ["ATTN_COMPLETE"] == "true", "this build lacks some kernels")
    def test_the_support_page_is_current(self):
        page = self.info("--markdown", "--no-devices", "--target", "all").stdout
        self.assertEqual((ROOT / "docs/support.md").read_text(), page, "run ./dev docs")


if __name__ == "__main__":
    unittest.main()
