"""vLLM's types of cache: what a plan must know of each, and the parts of its pools.

A pool is [blocks, heads, block size, channels], with keys and then values in its channels. A latent
pool has no axis of heads, and its values are the first channels of its keys.
"""

from __future__ import annotations

from typing import Any

import torch

E4M3 = torch.float8_e4m3fn
# With a scale for the layer, or for each head.
FP8 = {"fp8": E4M3, "fp8_e4m3": E4M3, "fp8_e5m2": torch.float8_e5m2}
# With an f32 scale after the codes of each key and of each value.
BY_TOKEN = {"fp8_per_token_head": E4M3, "int8_per_token_head": torch.int8}
# DeepSeek's rows: 512 codes, an f32 scale for each 128, and 64 rotary channels in bf16.
DS_MLA = "fp8_ds_mla"
DS_MLA_DIMS = 512, 64
SCALE_BYTES = 4


def plan_types(cache_dtype: str, pool_dtype: torch.dtype) -> dict[str, Any]:
    """The fields of a Config. vLLM keeps quantised pools as bytes."""
    if cache_dtype == DS_MLA:
        return {"k_dtype": E4M3, "tail_dtype": torch.bfloat16, "scale_group": 128}
    return {"k_dtype": {**FP8, **BY_TOKEN}.get(cache_dtype, pool_dtype)}


def parts(
    cache_dtype: str, pool: torch.Tensor, qk_dim: int, k_scale: torch.Tensor, v_scale: torch.Tensor
) -> dict[str, Any]:
    """The fields of a Cache."""
    pool = pool.transpose(1, 2)
    if cache_dtype in BY_TOKEN:
        fields = {}
        for name, side in zip("kv", pool.tensor_split([qk_dim + SCALE_BYTES], 3)):
            fields[name] = side[..., :-SCALE_BYTES].view(BY_TOKEN[cache_dtype])
            fields[f"{name}_scales"] = side[..., -SCALE_BYTES:].view(torch.float32)[..., 0]
        return fields
    pool, scales = _with_scales(cache_dtype, pool, k_scale, v_scale)
    return {"k": pool[..., :qk_dim], "v": pool[..., qk_dim:], **scales}


def latent_parts(
    cache_dtype: str, pool: torch.Tensor, v_dim: int, scale: torch.Tensor, is_split: bool
) -> dict[str, Any]:
    """The fields of a Cache. If `is_split`, the rotary channels are its `k_tail`."""
    pool = pool.unsqueeze(2)
    if cache_dtype == DS_MLA:
        codes, groups, tail = pool.tensor_split([v_dim, v_dim + v_dim // 128 * SCALE_BYTES], 3)
        codes, groups, tail = (
            codes.view(E4M3),
            groups.view(torch.float32),
            tail.view(torch.bfloat16),
        )
        return {"k": codes, "k_scales": groups, "k_tail": tail, "v": codes, "v_scales": groups}
    pool, scales = _with_scales(cache_dtype, pool, scale, scale)
    keys = {"k": pool[..., :v_dim], "k_tail": pool[..., v_dim:]} if is_split else {"k": pool}
    return {**keys, "v": pool[..., :v_dim], **scales}


def index_parts(pool: torch.Tensor) -> dict[str, Any]:
    """An indexer's [blocks, block size, dim + 4] bytes are a block's codes, and then its scales."""
    blocks, tokens, dim = len(pool), pool.shape[1], pool.shape[2] - SCALE_BYTES
    codes, scales = pool.view(blocks, -1).tensor_split([tokens * dim], 1)
    k = codes.view(E4M3).view(blocks, tokens, 1, dim)
    return {"k": k, "v": None, "k_scales": scales.view(torch.float32).unsqueeze(2)}


def _with_scales(
    cache_dtype: str, pool: torch.Tensor, k_scale: torch.Tensor, v_scale: torch.Tensor
) -> tuple[torch.Tensor, dict[str, Any]]:
    if cache_dtype not in FP8:
        return pool, {}
    return pool.view(FP8[cache_dtype]), {"k_scales": k_scale.view(-1), "v_scales": v_scale.view(-1)}
