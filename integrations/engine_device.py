"""Where the back ends' tests run: on the CPU, or on a GPU if ENGINE_DEVICE is cuda."""

import os

import pytest
import torch

DEVICE = os.environ.get("ENGINE_DEVICE", "cpu")
if DEVICE not in ("cpu", "cuda"):
    raise pytest.UsageError(f"ENGINE_DEVICE must be cpu or cuda, not {DEVICE}")
ON_GPU = DEVICE == "cuda"
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="it needs a GPU, and ENGINE_DEVICE=cuda")

# On a GPU, f32 gets the plain tier and bf16 the tensor cores.
DTYPES = "float32", "bfloat16"
_BF16_ERROR = 0.004  # relative L2, as the benchmarks allow


def exact_randn(*shape, generator=None):
    """Numbers that every type in DTYPES holds exactly."""
    return torch.randn(*shape, generator=generator).bfloat16().float()


def assert_matches(out, expected):
    """`expected` is a reference's result, as f32 on the CPU."""
    out = out.cpu()
    if out.dtype == torch.float32:
        torch.testing.assert_close(out, expected)
    else:
        assert out.shape == expected.shape
        assert (out - expected).norm() < _BF16_ERROR * expected.norm()


def capture(function):
    """Runs a function and then captures it, as engines do. Returns one that replays it."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()

    def replay():
        graph.replay()
        return result

    return replay
