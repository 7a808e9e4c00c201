"""Runs vLLM's GPU wheel, with its GPU model runner, on a CPU. Import it before vLLM.

Triton's interpreter runs the runner's kernels, and torch stands in for vLLM's compiled ops. The
back end is chosen and validated by the code of vLLM's CUDA platform.
"""

import os
import sys
import types

os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")

import torch
from triton.runtime import interpreter
from vllm import platforms

platforms.resolve_current_platform_cls_qualname = lambda: f"{__name__}.platform_class"


def platform_class():
    from vllm.platforms.cpu import CpuPlatform
    from vllm.platforms.interface import DeviceCapability

    class Platform(CpuPlatform):
        @classmethod
        def import_kernels(cls):
            pass

        @classmethod
        def get_attn_backend_cls(cls, *args, **keywords):
            sys.modules.setdefault("vllm._C_stable_libtorch", types.ModuleType("absent"))
            from vllm.platforms.cuda import CudaPlatformBase

            class Hopper(CudaPlatformBase):
                get_device_capability = staticmethod(lambda: DeviceCapability(9, 0))

            return Hopper.get_attn_backend_cls(*args, **keywords)

        @classmethod
        def get_mla_prefill_backend_cls(cls, _selector_config):
            from vllm.config import get_current_vllm_config

            return get_current_vllm_config().attention_config.mla_prefill_backend.get_class()

        @classmethod
        def check_and_update_config(cls, config):
            """The CPU platform would turn off chunked prefill and prefix caching for MLA."""
            scheduler, cache = config.scheduler_config, config.cache_config
            chunks = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens
            caches_prefixes = cache.enable_prefix_caching
            environment = dict(os.environ)
            config.compilation_config.custom_ops = ["none"]
            super().check_and_update_config(config)
            scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens = chunks
            cache.enable_prefix_caching = caches_prefixes
            os.environ.clear()
            os.environ.update(environment)

    return Platform()


def _let_tensors_index(patch):
    """Triton 3.6's interpreter calls int() on an array of one element, which NumPy 2.4 refuses."""

    def patched(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    return patched


interpreter._patch_lang_tensor = _let_tensors_index(interpreter._patch_lang_tensor)
torch.ops._C.init_cpu_memory_env = lambda _nodes: None
