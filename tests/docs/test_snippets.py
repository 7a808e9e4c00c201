"""The docs' C code, as C11 and as C++20: api.md's whole program runs, and the rest compiles.

Meson runs this with the compiler and the shared library in the environment.
"""

# ruff: noqa: PT009 - `meson test` must not need pytest
import ctypes
import math
import os
import re
import shlex
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CC = shlex.split(os.environ["ATTN_CC"])
LIBRARY = Path(os.environ["ATTN_LIBRARY"])
LANGUAGES = {"c": "c11", "c++": "c++20"}
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]

# What the shorter examples use without declaring it.
SURROUNDINGS = """
#include <attn.h>
#include <stdio.h>
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
extern attn_ctx *ctx;
extern attn_plan *plan;
extern attn_graph *graph;
extern attn_stream stream;
extern attn_error error;
extern attn_config config;
extern attn_batch batch;
extern attn_cache cache, caches[];
extern attn_args args;
extern attn_kv_write_args write;
extern attn_pages_select_args selection;
extern attn_tensor *q, *k, *v, *out, *lse, *prefix_out, *prefix_lse, *q_offsets, *kv_lens, *slots,
    *positions, *x, *y, *a, *b, *low, *weight, *hidden, *offsets, *adapters, *logits, *seeds,
    *tokens, *q_weight, *k_weight, *has_state, *taps, *histories, *states, *a_log, *dt_bias, *z,
    *selected, *scratch;
extern void *qkv;
extern int layers;
extern float alpha, rank;
void run_step(attn_stream);
"""


def blocks(page, language):
    text = (ROOT / page).read_text("utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def run(*command, source=None):
    return subprocess.run(command, input=source, capture_output=True, text=True, check=False)


def has_gpu():
    count, cuda = ctypes.c_int32(), 1
    ctypes.CDLL(str(LIBRARY)).attn_device_count(cuda, ctypes.byref(count), None)
    return count.value > 0


def attention(tokens, head):
    """Channel 0 for the last of a prompt's tokens: the program's inputs in fp64, with no pages."""

    def row(token, index, heads, first, period):
        return [first + ((token * heads + index) * 64 + i) % period for i in range(64)]

    q = row(tokens[-1], head, 4, -2, 5)
    keys = [row(token, head // 2, 2, -3, 7) for token in tokens]
    values = [row(token, head // 2, 2, 0, 11)[0] for token in tokens]
    weights = [math.exp(sum(q[i] * k[i] for i in range(64)) / math.sqrt(64)) for k in keys]
    return sum(weights[j] * values[j] for j in range(len(tokens))) / sum(weights)


EXPECTED = [[attention(tokens, head) for head in range(4)] for tokens in (range(18), range(18, 21))]


class Snippets(unittest.TestCase):
    def compile(self, language, source, *options):
        flags = [f"-std={LANGUAGES[language]}", *WARNINGS, f"-I{ROOT / 'abi'}"]
        result = run(*CC, *flags, "-x", language, "-", "-x", "none", *options, source=source)
        self.assertEqual(result.returncode, 0, f"as {language}:\n{result.stderr}")

    def run_program(self, language, *arguments, edit=lambda source: source):
        (source,) = (block for block in blocks("docs/api.md", "c") if "int main(" in block)
        with tempfile.TemporaryDirectory() as folder:
            program = Path(folder) / "step"
            link = [LIBRARY, f"-Wl,-rpath,{LIBRARY.parent}", "-o", program]
            self.compile(language, edit(source), "-O2", *link)
            return run(program, *arguments)

    def test_the_program_prints_attention_and_the_page_shows_it(self):
        expected = "".join(
            f"request {request}: {' '.join(f'{value:.2f}' for value in heads)}\n"
            for request, heads in enumerate(EXPECTED)
        )
        self.assertEqual(blocks("docs/api.md", "text"), [expected])
        for language in LANGUAGES:
            with self.subTest(language):
                result = self.run_program(language)
                self.assertEqual((result.returncode, result.stderr), (0, ""))
                self.assertEqual(result.stdout, expected)

    def test_the_program_reports_a_bad_page(self):
        result = self.run_program("c", edit=lambda source: source.replace("{{2, 0}", "{{3, 0}"))
        self.assertEqual((result.returncode, result.stdout), (1, ""))
        self.assertIn("cache.pages", result.stderr)

    @unittest.skipIf(has_gpu(), "there is a GPU")
    def test_the_program_reports_a_missing_gpu(self):
        result = self.run_program("c", "cuda")
        self.assertEqual((result.returncode, result.stdout), (1, ""))
        self.assertIn("CUDA", result.stderr)

    @unittest.skipUnless(has_gpu(), "there is no GPU")
    def test_the_program_runs_on_a_gpu(self):
        result = self.run_program("c", "cuda")
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        printed = [float(number) for number in re.findall(r"\d+\.\d+", result.stdout)]
        self.assertEqual(len(printed), 8)
        for i, exact in enumerate(EXPECTED[0] + EXPECTED[1]):
            # Two decimals, of a sum whose probabilities are rounded to bf16.
            self.assertAlmostEqual(printed[i], exact, delta=0.005 + exact * 2**-8)

    def test_the_shorter_examples_compile(self):
        pages = [f"docs/{name}.md" for name in ("api", "operators", "recurrent", "sparse")]
        for page in ("README.md", *pages):
            bodies = [block for block in blocks(page, "c") if "int main(" not in block]
            self.assertTrue(bodies)
            functions = (f"void example_{i}(void) {{\n{body}}}\n" for i, body in enumerate(bodies))
            source = SURROUNDINGS + "".join(functions)
            for language in LANGUAGES:
                with self.subTest(page=page, language=language):
                    self.compile(language, source, "-fsyntax-only")


if __name__ == "__main__":
    unittest.main()
