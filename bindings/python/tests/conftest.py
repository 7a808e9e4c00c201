import os

import pytest

import attn
from libraries import LIBRARIES, need_cuda, need_torch

# JAX would otherwise take most of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(params=LIBRARIES)
def library(request):
    """Each array library on each device."""
    return LIBRARIES[request.param]()


@pytest.fixture(params=[name for name in LIBRARIES if not name.startswith("jax")])
def mutable(request):
    """Those whose arrays can be outputs."""
    return LIBRARIES[request.param]()


@pytest.fixture(params=["numpy", "torch-cuda"])
def host(request):
    """One library for each device."""
    return LIBRARIES[request.param]()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """A device of torch's."""
    need_torch(request.param)
    return request.param


@pytest.fixture
def compile_whole(device):
    """torch.compile with CUDA graphs, which fails the test if it records none on a GPU."""
    torch = need_torch(device)
    torch.compiler.reset()
    yield lambda model: torch.compile(model, mode="reduce-overhead", fullgraph=True)
    if device == "cuda":
        from torch._inductor.cudagraph_trees import get_manager

        assert any(get_manager(0, create_if_none_exists=False).get_roots())


@pytest.fixture(params=[attn.Device.CPU, attn.Device.CUDA], ids=["cpu", "cuda"])
def context(request):
    if request.param == attn.Device.CUDA:
        need_cuda()
    return attn.Context(request.param)
