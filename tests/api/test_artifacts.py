"""What an installed copy gives its users: header, libraries, attn.pc and attn-info.

Meson runs this with the tools and the build folder in the environment.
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
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Wpadded", "-Werror", "-fsyntax-only"]
GLIBC = re.compile(r"lib(c|m|dl|pthread)\.so\.\d+|ld-linux.*")
PROGRAM = """
#include <attn.h>
#include <stdio.h>
int fail(void) { return 0; } /* the name of one of the library's internal functions */
int main(void) {
    attn_ctx *ctx = NULL;
    if (attn_ctx_create(NULL, &ctx, NULL) != ATTN_OK || attn_ctx_status(NULL, NULL) == ATTN_OK)
        return 1;
    attn_ctx_destroy(ctx);
    unsigned version = attn_version();
    printf("%u.%u.%u\\n", version / 10000, version / 100 % 100, version % 100);
    return fail();
}
"""


def run(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options).stdout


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

    def pkg_config(self, *options):
        environment = os.environ | {
            "PKG_CONFIG_PATH": str(self.path("attn.pc").parent),
            "PKG_CONFIG_SYSROOT_DIR": str(self.root),
        }
        return run("pkg-config", *options, "attn", env=environment).split()

    def declared_functions(self):
        code = run(*CC, "-E", "-P", self.path("attn.h"))
        return set(re.findall(r"\b(attn_\w+)\(", code))

    def defined_symbols(self, *options):
        lines = run("nm", "--defined-only", *options).splitlines()
        rows = [line.split() for line in lines]
        return {row[2].split("@")[0] for row in rows if len(row) == 3 and row[1] != "A"}

    def link_and_run(self, *options):
        program = self.root / "program"
        run(*CC, "-x", "c", "-", "-x", "none", "-o", program, *options, input=PROGRAM)
        printed = run(program, env={"LD_LIBRARY_PATH": self.path("libattn.so.1").parent})
        self.assertEqual(printed.split(), self.pkg_config("--modversion"))

    def info(self, *options):
        command = [self.path("attn-info"), *options]
        return subprocess.run(command, capture_output=True, text=True, check=False, env={})

    def test_the_header_is_c99_without_padding(self):
        run(*CC, "-std=c99", *STRICT, "-x", "c", self.path("attn.h"))

    def test_the_header_is_cpp(self):
        run(*CC, "-std=c++11", *STRICT, "-x", "c++", self.path("attn.h"))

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

    def test_a_program_links_the_shared_library(self):
        self.link_and_run(*self.pkg_config("--cflags", "--libs"))

    def test_a_program_links_the_static_library(self):
        flags = self.pkg_config("--static", "--cflags", "--libs")
        self.link_and_run(*["-l:libattn.a" if flag == "-lattn" else flag for flag in flags])

    def test_attn_info_gives_json(self):
        report = json.loads(self.info("--json", "--target", "cpu", "--target", "sm90").stdout)
        self.assertEqual(report["devices"][0]["device"], "cpu:0")
        self.assertEqual([target["target"] for target in report["targets"]], ["cpu", "sm90"])
        queries = {query["feature"]: query for query in report["targets"][0]["queries"]}
        self.assertEqual(queries["sinks"]["tier"], "plain")
        self.assertIn("config.keep_first", queries["keep_first"]["reason"])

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
