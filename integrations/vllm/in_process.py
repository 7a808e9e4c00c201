"""Keeps vLLM's engines in the tests' process, and makes them start soon. Import it before vLLM."""

import gc
import os

os.environ.update(
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_USE_DEEP_GEMM="0",
    VLLM_USE_FLASHINFER_SAMPLER="0",
)

import torch

if not hasattr(torch.accelerator, "empty_host_cache"):  # it is newer than torch 2.11
    torch.accelerator.empty_host_cache = lambda: None
gc.collect = lambda *_: 0  # vLLM asks for many at each start, which take most of its time
gc.disable()
