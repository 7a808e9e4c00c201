"""A small engine, and greedy generation in it."""

import contextlib

from engine_device import ON_GPU
from vllm import LLM, SamplingParams

DEFAULTS = {
    "attention_backend": "LIBATTN",
    "skip_tokenizer_init": True,
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 128,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 32,
    "block_size": 16,
    "kv_cache_memory_bytes": 32 << 20,
    "kernel_config": {
        "enable_jit_warmup": False,
        "enable_cutedsl_warmup": False,
        "enable_flashinfer_autotune": False,
    },
}
if ON_GPU:
    DEFAULTS["gpu_memory_utilization"] = 0.02  # so that tests can share it


@contextlib.contextmanager
def engine(model, **options):
    llm = LLM(str(model), **{**DEFAULTS, **options})
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def generate(llm, prompts, tokens, **options):
    sampling = SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options
    )
    return llm.generate([{"prompt_token_ids": x} for x in prompts], sampling, use_tqdm=False)
