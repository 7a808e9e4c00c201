"""Once a layer: writes the new keys and values, and runs the step's plan."""

from __future__ import annotations

from typing import Any

import torch
from vllm.distributed.parallel_state import get_dcp_group
from vllm.v1.attention.backend import AttentionImpl, AttentionType
from vllm.v1.attention.ops import dcp

from .._cache import BorrowedCache, Cache
from .._engines import Watch
from ..constants import Input, Layout
from ..errors import UnsupportedError
from . import logger
from ._builder import Metadata
from ._pools import Pool


class Impl(AttentionImpl):
    can_return_lse_for_decode = True
    supports_dcp = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,  # vLLM skips such a layer's write
        sinks: torch.Tensor | None = None,
        **others: Any,
    ) -> None:
        unknown = [name for name, value in others.items() if value is not None]
        if unknown:
            raise UnsupportedError(f"libattn's back end does not take {', '.join(unknown)}")
        if self.dcp_world_size > 1 and alibi_slopes is not None:
            raise UnsupportedError("libattn's back end has no ALiBi under context parallelism")
        if self.dcp_world_size > 1 and attn_type == AttentionType.ENCODER_DECODER:
            raise UnsupportedError(
                "libattn's back end has no cross-attention under context parallelism"
            )
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale = head_size, float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        self.window = sliding_window or 0
        self.is_causal = attn_type == AttentionType.DECODER
        self.is_encoder = attn_type in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self.sinks = sinks
        self.inputs = (
            (Input.SOFT_CAP if logits_soft_cap else 0)
            | (Input.SINKS if sinks is not None else 0)
            | (Input.ALIBI if alibi_slopes is not None else 0)
        )
        self.watch: Watch | None = None  # its builder's
        self._slopes = alibi_slopes
        self._options: dict[str, Any] = {"scale": self.scale, "zero_padding": True}
        if logits_soft_cap:
            self._options["soft_cap"] = float(logits_soft_cap)
        self._pool = Pool(kv_cache_dtype, head_size)
        self._new_tokens = BorrowedCache(Layout.RAGGED)

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if self.is_encoder or not kv_cache.numel():
            return
        tokens = slot_mapping.shape[0]
        if key.shape[0] > tokens:  # a graph's padding
            key, value = key[:tokens], value[:tokens]
        cache = self._pool.for_writing(kv_cache, layer._k_scale, layer._v_scale)
        watch = self.watch = self.watch or Watch(kv_cache.device, logger)
        with watch:
            watch.context.kv_write(cache, key, value, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Metadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise UnsupportedError("libattn's back end does not quantise its output")
        if self._slopes is not None:
            # Made in the first run, which is outside graphs and the memory that sleep mode drops.
            slopes = torch.as_tensor(self._slopes, dtype=torch.float32, device=query.device)
            self._options["alibi_slopes"], self._slopes = slopes, None
        if attn_metadata is None:  # vLLM is measuring memory
            return output.zero_()

        if self.is_encoder:
            cache: Cache = self._new_tokens.fill(k=key, v=value)
        else:
            scales = layer._k_scale, layer._v_scale
            cache = self._pool.for_reading(kv_cache, attn_metadata.block_table, *scales)
        builder, plan = attn_metadata.builder, attn_metadata.plan_for(layer.layer_name)
        if builder.shard.ranks == 1:
            with builder.watch:
                plan.run(cache, query, output, sinks=self.sinks, **self._options)
            return output

        # Each rank runs the heads of all ranks on its own keys, and vLLM merges the parts.
        group = get_dcp_group()
        query = group.all_gather(query.contiguous(), dim=1)
        part = output.new_empty((*query.shape[:2], output.shape[2]))
        lse = output.new_empty(query.shape[:2], dtype=torch.float32)
        with builder.watch:
            plan.run(cache, query, part, lse=lse, **self._options)
        is_all_to_all = builder.vllm_config.parallel_config.dcp_comm_backend == "a2a"
        merge = dcp.dcp_a2a_lse_reduce if is_all_to_all else dcp.cp_lse_ag_out_rs
        merged, lse = merge(part, lse, group, return_lse=True)
        if self.sinks is not None:  # the keys' share of a denominator that has the sink too
            merged = merged * torch.sigmoid(lse - self.sinks).unsqueeze(2)
        return output.copy_(merged)
