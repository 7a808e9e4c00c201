"""One engine of throughput.py, which calls these functions in a process of the engine's own."""

from __future__ import annotations

import collections
import os
import random
import tempfile
import time
from typing import Any, NamedTuple, Sequence

os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_NO_USAGE_STATS="1",
    VLLM_USE_DEEP_GEMM="0",
    VLLM_USE_FLASHINFER_SAMPLER="0",
)
os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")

QWEN3_8B: dict[str, Any] = {
    "architectures": ["Qwen3ForCausalLM"],
    "head_dim": 128,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "max_position_embeddings": 40960,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 151936,
}
OPTIONS: dict[str, Any] = {
    "block_size": 16,
    "compilation_config": {
        "mode": 0,
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "cudagraph_capture_sizes": [1, 2, 4, 8, *range(16, 129, 16)],
    },
    "dtype": "bfloat16",
    "enable_prefix_caching": False,
    "gpu_memory_utilization": 0.1,  # only a check of what is free, since the cache's size is given
    "kernel_config": {
        "enable_cutedsl_warmup": False,
        "enable_flashinfer_autotune": False,
        "enable_jit_warmup": False,
    },
    "load_format": "dummy",
    "max_model_len": 32768,
    "max_num_batched_tokens": 2048,
    "max_num_seqs": 128,
    "skip_tokenizer_init": True,
}


class Request(NamedTuple):
    prompt: int
    answer: int


# It reaches full steps of prefill, mixed ones, and the largest graph.
WARM_UP = [Request(4500, 4)] * 2 + [Request(16, 8)] * 126

_llm: Any = None


def import_vllm() -> str:
    """Returns its version."""
    from vllm import LLM, __version__  # noqa: F401

    return str(__version__)


def start(layers: int, options: dict[str, Any]) -> str:
    """Returns the GPU's name."""
    global _llm
    import transformers
    from vllm import LLM
    from vllm.platforms import current_platform

    with tempfile.TemporaryDirectory() as folder:
        transformers.Qwen3Config(num_hidden_layers=layers, **QWEN3_8B).save_pretrained(folder)
        _llm = LLM(folder, **OPTIONS, **options)
    serve(WARM_UP)
    return str(current_platform.get_device_name())


def serve(requests: Sequence[Request]) -> float:
    """The seconds that it takes to answer these, all submitted at once."""
    from vllm import SamplingParams

    choices = random.Random(0).choices
    vocabulary = range(QWEN3_8B["vocab_size"])
    prompts = [{"prompt_token_ids": choices(vocabulary, k=x.prompt)} for x in requests]
    sampling = [
        SamplingParams(max_tokens=x.answer, temperature=0, ignore_eos=True, detokenize=False)
        for x in requests
    ]
    began = time.perf_counter()
    outputs = _llm.generate(prompts, sampling, use_tqdm=False)
    seconds = time.perf_counter() - began
    if [len(x.outputs[0].token_ids) for x in outputs] != [x.answer for x in requests]:
        raise RuntimeError("an answer has the wrong length")
    return seconds


def profile(requests: Sequence[Request]) -> dict[str, float]:
    """The GPU's seconds in each kernel, and idle. An overlap counts for the earlier kernel."""
    import torch

    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profiler:
        serve(requests)
    record: Any = profiler.profiler
    events = (x for x in record.kineto_results.events() if x.device_type().name == "CUDA")
    spans = sorted((x.start_ns(), x.end_ns(), x.name()) for x in events)
    seconds: dict[str, float] = collections.defaultdict(float)
    now = spans[0][0]
    for began, ended, name in spans:
        seconds["idle"] += max(began - now, 0) / 1e9
        seconds[name] += max(ended - max(began, now), 0) / 1e9
        now = max(now, ended)
    return dict(seconds)
