"""What the back end cannot do. SGLang asks a back end nothing, so it is all looked for here."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

import torch
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.runtime_context import get_exec, get_parallel

from ..errors import UnsupportedError

FP8 = torch.float8_e4m3fn, torch.float8_e5m2
_CACHES = torch.float32, torch.float16, torch.bfloat16, *FP8
# SGLang lets an image's tokens see each other only in its Triton back end.
_IMAGE_SPANS = "Gemma3ForConditionalGeneration", "Gemma4"


def layers_with_sinks(module: Any) -> list[Any]:
    """A layer learns of its sinks only in a call, but its parent has them from the start."""
    if getattr(module, "sinks", None) is None:
        return []
    return [x for x in module.children() if isinstance(x, RadixAttention)]


def require_support(runner: Any, layers: Sequence[Any]) -> None:
    reasons = [*_of_engine(runner), *(x for layer in layers for x in _of_layer(runner, layer))]
    if reasons:
        raise UnsupportedError(
            f"libattn's back end does not support {', '.join(dict.fromkeys(reasons))}. "
            "Select another --attention-backend."
        )


def _of_engine(runner: Any) -> Iterator[str]:
    model, parallel = runner.model_config, get_parallel()
    if not runner.spec_algorithm.is_none():
        yield "speculative decoding"
    if parallel.dcp_enabled or parallel.attn_cp_size > 1:
        yield "context parallelism"
    if runner.runner_ids.is_translating:
        yield "unified memory"
    if runner.kv_cache_dtype not in _CACHES:
        yield f"a cache of {runner.kv_cache_dtype}"
    if get_exec().deterministic.enable_deterministic_inference:
        yield "deterministic inference"
    if runner.server_args.dllm_algorithm:
        yield "diffusion models"
    if getattr(model.hf_text_config, "index_topk", None):
        yield "sparse attention"
    if model.is_multimodal and any(
        x.startswith(_IMAGE_SPANS) for x in model.hf_config.architectures
    ):
        yield "images whose tokens see each other"
    for module in runner.model.modules():
        for name, _ in module.named_parameters(recurse=False):
            if "sink" in name and not (name == "sinks" and layers_with_sinks(module)):
                yield f"attention sinks in the form of {name}"


def _of_layer(runner: Any, layer: Any) -> Iterator[str]:
    if layer.is_cross_attention or layer.attn_type != AttentionType.DECODER:
        yield "attention that is not causal"
        return
    if layer.use_irope:
        yield "chunked local attention"
    if layer.xai_temperature_len > 0:
        yield "a temperature by position"
    if layer.logit_cap and layer.logit_capping_method != "tanh":
        yield f"logit capping by {layer.logit_capping_method}"
    if layer.pos_encoding_mode != "NONE":
        yield f"the position encoding {layer.pos_encoding_mode}"
    if layer.window_anchor_at_start:
        yield "a window anchored at its start"
    if layer.out_dtype not in (None, runner.dtype):
        yield f"an output of {layer.out_dtype}"
    # SGLang writes latents itself in prefill, and does not scale them.
    is_scaled = runner.kv_cache_dtype in FP8 and layer.k_scale_float not in (None, 1)
    if runner.use_mla_backend and is_scaled:
        yield "a scaled latent cache"
    stored = runner.token_to_kv_pool.layer_router.layer(layer.layer_id)
    if not isinstance(stored.key(), torch.Tensor) or stored.key().dim() != 3:
        yield "a cache that is not [tokens, heads, dim]"
    elif stored.key().dtype != runner.kv_cache_dtype:
        yield "a cache whose layers differ in type"
