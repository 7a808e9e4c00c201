"""A row of the register table, for tiny kernels whose needs are known."""

import os
import subprocess

import pytest

from record import ROOT
from registers import row

pytestmark = pytest.mark.skipif(
    not {"NVCC", "CUDA_TOOLS"} <= set(os.environ), reason="NVCC or CUDA_TOOLS is not set"
)

# Volatile accesses keep their order, so all the values are live between the loops.
KERNEL = """extern "C" __global__ __launch_bounds__(THREADS, 1) void tiny(volatile int *data) {
    PROLOGUE;
    int values[100];
#pragma unroll
    for (int i = 0; i < 100; i++) values[i] = data[i];
#pragma unroll
    for (int i = 0; i < 100; i++) data[i] = values[i];
}
"""

CHAIN = """extern "C" __global__ void tiny(const long *by_thread, long uniform, float4 *out) {
    float4 sums = {};
    asm volatile("wgmma.fence.sync.aligned;");
#pragma unroll
    for (int step = 0; step < 64; step++)
        asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 "
                     "{%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;"
                     : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w) : "l"(DESCRIPTOR));
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
                 : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w));
    *out = sums;
}
"""
SM90 = "arch=compute_90a,code=sm_90a"


def cells(folder, gencode, threads, prologue=""):
    text = KERNEL.replace("THREADS", str(threads)).replace("PROLOGUE", prologue)
    return cells_of(text, folder, gencode)


def cells_of(text, folder, gencode):
    source, fatbin = folder / "tiny.cu", folder / "tiny.fatbin"
    source.write_text(text)
    command = [ROOT / "kernels/compile.py", os.environ["NVCC"], "-fatbin", f"-gencode={gencode}"]
    environment = {**os.environ, "CCACHE_DISABLE": "1"}
    subprocess.run([*command, "-o", fatbin, source], env=environment, check=True)
    return [cell.strip() for cell in row(fatbin).strip("|").split("|")]


def test_setmaxnreg_shows_more_live_registers_than_the_launch_has(tmp_path):
    prologue = 'asm volatile("setmaxnreg.inc.sync.aligned.u32 160;")'
    name, launch, traded, live, *rest = cells(tmp_path, SM90, 1024, prologue)
    assert (name, launch, traded, rest) == ("`tiny`", "64", "160", ["0", "0"])
    assert 100 <= int(live) <= 110


def test_spills_show_in_a_fatbin_of_two_architectures(tmp_path):
    _, launch, traded, live, stack, spills = cells(
        tmp_path, "arch=compute_80,code=[sm_80,sm_90]", 1024
    )
    assert (launch, traded) == ("64", "")
    assert int(live) <= 64
    assert min(int(stack), int(spills)) >= 4 * (100 - 64)


def test_a_wgmma_chain_with_uniform_descriptors_gets_its_row(tmp_path):
    text = CHAIN.replace("DESCRIPTOR", "uniform + step")
    assert cells_of(text, tmp_path, SM90)[0] == "`tiny`"


def test_a_wgmma_chain_that_fetches_descriptors_is_refused(tmp_path):
    text = CHAIN.replace("DESCRIPTOR", "by_thread[threadIdx.x] + step")
    with pytest.raises(SystemExit, match="tiny has an R2UR between two wgmmas"):
        cells_of(text, tmp_path, SM90)
