"""Latent attention on the cache: its write, and decode. vLLM expands the latents for prefill."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

from .._engines import Watch
from .._support import Config
from ..errors import UnsupportedError
from . import NAME, logger
from ._formats import plan_types
from ._pools import Pool
from ._steps import capacities, note_requests, watch_layers


@dataclasses.dataclass
class Decode:
    """The decoding rows of one step. It has the fields of vLLM's MLACommonDecodeMetadata."""

    block_table: torch.Tensor
    seq_lens: torch.Tensor
    dcp_tot_seq_lens: torch.Tensor | None
    query_start_loc: torch.Tensor
    builder: MLABuilder


class MLABuilder(MLACommonMetadataBuilder):
    query_len_support = QueryLenSupport.VARLEN

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        """Prefill is outside graphs, and under context parallelism so are drafts."""
        if vllm_config.parallel_config.decode_context_parallel_size > 1:
            return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
        return AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.watch, layers = watch_layers(vllm_config, layer_names, device)
        self.scheduled: Decode | None = None
        first, limits = layers[0], capacities(vllm_config)
        width = self.reorder_batch_threshold
        config = Config(
            q_heads=first.num_heads * self.dcp_world_size,
            kv_heads=1,
            qk_dim=first.head_size,
            v_dim=first.kv_lora_rank,
            q_dtype=first.act_dtype,
            page_size=kv_cache_spec.block_size,
            causal=True,
            max_requests=limits["max_requests"],
            max_tokens=limits["max_requests"] * width,
            max_q_len=width,
            **plan_types(first.kv_cache_dtype, kv_cache_spec.dtype),
        )
        self.plan = self.watch.plan(config)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        note_requests(self.watch, common_attn_metadata)
        return super().build(common_prefix_len, common_attn_metadata, fast_build)

    def _build_decode(
        self,
        *,
        block_table_tensor: torch.Tensor,
        seq_lens_device: torch.Tensor,
        query_start_loc_device: torch.Tensor,
        dcp_tot_seq_lens_device: torch.Tensor | None,
        **_host_lengths: Any,
    ) -> Decode:
        lengths = seq_lens_device, dcp_tot_seq_lens_device, query_start_loc_device
        decode = Decode(block_table_tensor, *lengths, self)
        self.schedule(decode)
        return decode

    def schedule(self, decode: Decode) -> None:
        with self.watch:
            self.plan.schedule(q_offsets=decode.query_start_loc, kv_lens=decode.seq_lens)
        self.scheduled = decode


class LatentWrites:
    """What dense and sparse latent attention share."""

    qk_rope_head_dim: int
    watch: Watch | None = None  # its builder's
    _pool: Pool

    @staticmethod
    def _refuse_options(layer: dict[str, Any]) -> None:
        for name in ("alibi_slopes", "sliding_window", "logits_soft_cap", "sinks"):
            if layer.get(name) is not None:
                raise UnsupportedError(f"libattn's back end has no {name} in latent attention")

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,  # a hint that k_scale is 1
    ) -> None:
        if not kv_cache.numel():
            return
        slots = slot_mapping.flatten()
        latents = kv_c_normed[: len(slots)].unsqueeze(1)
        rotary = k_pe[: len(slots)] if self.qk_rope_head_dim else None
        cache = self._pool.for_writing(kv_cache, k_scale, k_scale)
        watch = self.watch = self.watch or Watch(kv_cache.device, logger)
        with watch:
            watch.context.kv_write(cache, latents, None, slots, k_tail=rotary)


class MLAImpl(LatentWrites, MLACommonImpl):
    can_return_lse_for_decode = True
    supports_dcp = True
    supports_pcp = False

    def __init__(self, **layer: Any) -> None:
        self._refuse_options(layer)
        super().__init__(**layer)
        self.supports_quant_query_input = False  # queries keep 16 bits over an fp8 cache
        self._pool = Pool(self.kv_cache_dtype, self.head_size, self.kv_lora_rank)
        # vLLM reads this next. Unless the user chose otherwise, the one flag selects prefill too.
        choices = get_current_vllm_config().attention_config
        if choices.mla_prefill_backend is None:
            choices.mla_prefill_backend = MLAPrefillBackendEnum[NAME]

    def forward_mqa(
        self,
        q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: Any,
        layer: Any,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        decode: Decode = attn_metadata.decode
        builder = decode.builder
        if builder.scheduled is not decode:
            builder.schedule(decode)
        if isinstance(q, tuple):
            q = torch.cat(q, -1)
        out = q.new_empty((*q.shape[:2], self.kv_lora_rank))
        lse = None
        if self.need_to_return_lse_for_decode:
            lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        scales = layer._k_scale, layer._k_scale
        cache = self._pool.for_reading(kv_c_and_k_pe_cache, decode.block_table, *scales)
        with builder.watch:
            builder.plan.run(cache, q, out, lse=lse, scale=self.scale, zero_padding=True)
        return out, lse
