"""kernels/code_bounds.py with $NVCC, on a tiny kernel."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from record import ROOT

pytestmark = pytest.mark.skipif(
    not {"NVCC", "CUDA_TOOLS"} <= set(os.environ), reason="NVCC or CUDA_TOOLS is not set"
)

GENCODE = "-gencode=arch=compute_90a,code=sm_90a"
KERNEL = """extern "C" __global__ void tiny(void **out);
extern "C" { __constant__ decltype(&tiny) NAME[2] = {tiny, tiny}; }
extern "C" __global__ void tiny(void **out) { out[0] = (void *)NAME[threadIdx.x]; }
"""


def pack(folder, name):
    """The script's warnings, and cuobjdump's listing of the fatbin that it makes."""
    nvcc = os.environ["NVCC"]
    source, cubin, fatbin = (folder / f"tiny.{kind}" for kind in ("cu", "cubin", "fatbin"))
    source.write_text(KERNEL.replace("NAME", name))
    subprocess.run([nvcc, "-cubin", GENCODE, "-o", cubin, source], check=True)
    command = [ROOT / "kernels/code_bounds.py", nvcc, cubin, fatbin, GENCODE]
    warnings = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    listing = subprocess.check_output(
        [Path(os.environ["CUDA_TOOLS"], "cuobjdump"), "-elf", fatbin], text=True
    )
    return warnings, listing


def relocations(listing):
    table = listing.split(".section .rela.nv.constant3")[1].split("\n\n")[0]
    return sorted(re.findall(r"0x(\w+) +tiny +(\w+) +0x(\w+)", table))


def test_the_pointers_become_the_two_ends_of_the_code(tmp_path):
    warnings, listing = pack(tmp_path, "code_bounds")
    (size,) = re.findall(r"^ *\w+ +\w+ +(\w+) .* PROGBITS .*\.text\.tiny$", listing, re.MULTILINE)
    assert relocations(listing) == [("0", "R_CUDA_64", "0"), ("8", "R_CUDA_64", size)]
    assert not warnings


def test_a_kernel_without_them_is_packed_unchanged_with_a_warning(tmp_path):
    warnings, listing = pack(tmp_path, "other_pointers")
    assert [kind for _, kind, _ in relocations(listing)] == ["R_CUDA_FUNC_DESC_64"] * 2
    assert "cannot prefetch its code" in warnings
