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


@pytest.fixture(params=[attn.Device.CPU, attn.Device.CUDA], ids=["cpu", "cuda"])
def context(request):
    if request.param == attn.Device.CUDA:
        need_cuda()
    return attn.Context(request.param)
