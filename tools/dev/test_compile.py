"""kernels/compile.py with the real ccache and $NVCC, on a tiny kernel in two clones."""

import os
import shutil
import subprocess
import sys

import pytest

from record import ROOT

pytestmark = pytest.mark.skipif("NVCC" not in os.environ, reason="NVCC names no compiler")

KERNEL = """#include "value.cuh"
extern "C" __global__ void tiny(int *out) {
    volatile int on_stack[64];
    on_stack[out[0]] = VALUE;
    out[0] = on_stack[out[1]];
}
"""
HEADER = """#if __CUDA_ARCH__ < 800
#define VALUE 75
#else
#define VALUE 90
#endif
"""
GENCODES = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in ("75", "90a")]


class Clone:
    def __init__(self, root, cache):
        self.kernels, self.build, self.cache = root / "kernels", root / "build", cache
        self.kernels.mkdir(parents=True)
        self.build.mkdir()
        for script in ("compile.py", "preprocess.py"):
            shutil.copy(ROOT / "kernels" / script, self.kernels)
        self.write("tiny.cu", KERNEL)
        self.write("include/value.cuh", HEADER)

    def write(self, name, text):
        path = self.kernels / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        os.utime(path, (1e9, 1e9))  # ccache takes no short cut past a file that has just changed

    def compile(self, *flags, gencodes=GENCODES, **variables):
        """The process, with the `fatbin` that it made and whether that was a `hit` in the cache."""
        log, fatbin = self.build / "results", self.build / "tiny.fatbin"
        log.write_text("")
        fatbin.unlink(missing_ok=True)
        command = [self.kernels / "compile.py", os.environ["NVCC"], "-fatbin", *gencodes, *flags]
        command += ["-I", self.kernels / "include", "-I", self.kernels / "moved"]
        command += ["-MD", "-MF", "tiny.d", "-o", "tiny.fatbin", "../kernels/tiny.cu"]
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("CCACHE_", "NVCC_"))
        }
        environment.update(CCACHE_DIR=str(self.cache), CCACHE_STATSLOG=str(log), **variables)
        done = subprocess.run(
            command, cwd=self.build, env=environment, capture_output=True, text=True
        )
        done.hit = "cache_hit" in log.read_text()
        done.fatbin = fatbin.read_bytes() if fatbin.exists() else None
        return done

    def dependencies(self):
        words = (self.build / "tiny.d").read_text().split()
        return {(self.build / word).resolve() for word in words if word.endswith((".cu", ".cuh"))}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """The compilation in the first clone, which fills the cache."""
    folder = tmp_path_factory.mktemp("first")
    done = Clone(folder / "a clone", folder / "cache").compile()
    assert (done.returncode, done.hit) == (0, False), done.stderr
    done.cache = folder / "cache"
    return done


@pytest.fixture
def clone(first, tmp_path):
    return Clone(tmp_path / "clone", shutil.copytree(first.cache, tmp_path / "cache"))


def test_another_clone_hits_and_depends_on_its_own_files(first, clone):
    done = clone.compile()
    assert done.hit
    assert done.fatbin == first.fatbin
    assert clone.dependencies() == {clone.kernels / "tiny.cu", clone.kernels / "include/value.cuh"}


def test_a_new_comment_hits(clone):
    clone.write("include/value.cuh", "// A comment.\n" * 20 + HEADER)
    clone.write("tiny.cu", KERNEL.replace(";\n", "; // and\n    // another\n"))
    assert clone.compile().hit


@pytest.mark.parametrize("arch", [75, 90])
def test_an_edit_for_either_architecture_misses(first, clone, arch):
    clone.write("include/value.cuh", HEADER.replace(f"VALUE {arch}", "VALUE 11"))
    done = clone.compile()
    assert (done.returncode, done.hit) == (0, False)
    assert done.fatbin != first.fatbin


def test_an_edit_misses_with_nvccs_default_architecture(clone):
    before = clone.compile(gencodes=[])
    clone.write("tiny.cu", KERNEL.replace("= VALUE", "= 11"))
    assert clone.compile(gencodes=[]).fatbin not in (before.fatbin, None)


def test_a_moved_header_is_followed(clone):
    (clone.kernels / "include").rename(clone.kernels / "moved")
    assert clone.compile().returncode == 0
    assert clone.dependencies() == {clone.kernels / "tiny.cu", clone.kernels / "moved/value.cuh"}


def test_flags_count_wherever_they_are_given(first, clone):
    for done in clone.compile("-Xptxas=-O0"), clone.compile(NVCC_APPEND_FLAGS="-Xptxas=-O0"):
        assert (done.returncode, done.hit) == (0, False)
        assert done.fatbin != first.fatbin


def test_a_cached_kernel_that_is_slow_still_fails(clone):
    for hit in (False, True):
        done = clone.compile("-DVARIANT_TIER=ATTN_TIER_TUNED", "-Werror=all-warnings")
        assert (done.returncode, done.hit) == (1, hit)
        assert "256 bytes stack frame" in done.stderr


@pytest.mark.parametrize(("code", "status"), [("sm_90", 0), ("[sm_90,sm_75]", 1)])
def test_a_stack_frame_counts_only_on_the_kernels_own_gpu(clone, code, status):
    flags = "-DVARIANT_TIER=ATTN_TIER_TUNED", "-Werror=all-warnings"
    done = clone.compile(*flags, gencodes=[f"-gencode=arch=compute_75,code={code}"])
    assert done.returncode == status


def test_the_kernel_is_the_same_without_ccache(first, clone, tmp_path):
    programs = tmp_path / "bin"
    programs.mkdir()
    for name in ("gcc", "g++"):
        (programs / name).symlink_to(os.path.realpath(shutil.which(name, path=os.defpath)))
    (programs / "python3").symlink_to(sys.executable)
    done = clone.compile(PATH=str(programs))
    assert (done.returncode, done.hit) == (0, False), done.stderr
    assert done.fatbin == first.fatbin
