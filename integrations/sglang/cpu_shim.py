"""Runs SGLang's GPU wheel on a CPU, where torch stands in for its kernels. Import it first.

It hides any GPU from SGLang, but not from a test that puts tensors there.
"""

import gc
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

import pytest

os.environ.update(
    GLOO_SOCKET_IFNAME="lo",
    SGLANG_HOST_IP="127.0.0.1",
    SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND="python",  # the Rust one is built for a later torch
    SGLANG_USE_CPU_ENGINE="1",
    TORCHDYNAMO_DISABLE="1",
    TRITON_INTERPRET="1",
)
# SGLang would import each of its hundreds of models.
_MODELS = Path(importlib.util.find_spec("sglang").origin).parent / "srt/models"
_UNUSED = {path.stem for path in _MODELS.iterdir()} - {"deepseek_v2", "gemma2", "gpt_oss", "llama"}
os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(_UNUSED)
gc.disable()  # importing SGLang makes so many objects that collecting them takes long
gc.collect = lambda *_: 0

import torch  # noqa: E402

no_gpu = pytest.MonkeyPatch()
no_gpu.setattr(torch.cuda, "is_available", lambda: False)
no_gpu.setattr(torch.cuda, "device_count", lambda: 0)


def _absent(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name} has no build for the CPU")

    return kernel


class AbsentKernels(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Any name can be imported from sgl_kernel, and raises if it is called."""

    def find_spec(self, name, *_):
        if name.partition(".")[0] == "sgl_kernel" and not name.endswith(".scalar_type"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        module.__getattr__ = _absent


sys.meta_path.append(AbsentKernels())
torch.ops.sgl_kernel.init_cpu_threads_env = lambda *_: None
torch.ops.sgl_kernel.initialize = lambda *_: None


from sglang.srt.mem_cache import kv_cache_configurator, kv_cache_dtype  # noqa: E402
from sglang.srt.models import registry  # noqa: E402, F401
from sglang.srt.platforms import current_platform  # noqa: E402


class LikeAGpu:
    """On a CPU, SGLang makes fp8 pools only for its AMX back end, and in another form."""

    def is_cpu(self):
        return False

    def __getattr__(self, name):
        return getattr(current_platform, name)


kv_cache_configurator.current_platform = kv_cache_dtype.current_platform = LikeAGpu()
