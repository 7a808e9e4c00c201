"""Latent attention over the tokens that an indexer selects. Prefill and decode are one run."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    MLAAttentionImpl,
)

from .._plan import Plan
from .._support import Config
from ..constants import Input
from ..errors import UnsupportedError
from ._formats import DS_MLA, DS_MLA_DIMS, plan_types
from ._mla import LatentWrites
from ._pools import Pool
from ._steps import capacities, note_requests, watch_layers, widest_replay


@dataclasses.dataclass
class Metadata:
    """One step of a group. vLLM itself reads or replaces the fields before `builder`.

    It counts every request as a decode, which keeps vLLM from expanding any latents.
    """

    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    slot_mapping: torch.Tensor
    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    max_query_len: int
    max_seq_len: int
    builder: SparseBuilder
    plan: Plan
    num_prefills: int = 0
    prefill: None = None
    shardq: None = None


class SparseBuilder(AttentionMetadataBuilder):
    """Schedules outside the model's graph, which then holds only the runs of a plan."""

    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.watch, layers = watch_layers(vllm_config, layer_names, device)
        self.scheduled: Metadata | None = None
        first = layers[0]
        config = Config(
            q_heads=first.num_heads,
            kv_heads=1,
            qk_dim=first.head_size,
            v_dim=first.kv_lora_rank,
            q_dtype=first.act_dtype,
            page_size=kv_cache_spec.block_size,
            page_budget=first.impl.topk_indices_buffer.shape[1],
            selection_size=1,
            causal=True,
            inputs=Input.SPLIT_QK,
            **plan_types(first.kv_cache_dtype, kv_cache_spec.dtype),
            **capacities(vllm_config),
        )
        self._plan = self._decode_plan = self.watch.plan(config)
        if widest_replay(vllm_config) <= 1:  # all batches that one graph replays get one plan
            self._decode_plan = self.watch.plan(dataclasses.replace(config, max_q_len=1))

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Metadata:
        batch = common_attn_metadata
        if batch.causal is not True:
            raise UnsupportedError("libattn's back end takes only causal sparse attention")
        note_requests(self.watch, batch)
        metadata = Metadata(
            query_start_loc=batch.query_start_loc[: batch.num_reqs + 1],
            seq_lens=batch.seq_lens[: batch.num_reqs],
            block_table=batch.block_table_tensor,
            slot_mapping=batch.slot_mapping,
            num_actual_tokens=batch.num_actual_tokens,
            num_decode_tokens=batch.num_actual_tokens,
            num_decodes=batch.num_reqs,
            max_query_len=batch.max_query_len,
            max_seq_len=batch.max_seq_len,
            builder=self,
            plan=self._decode_plan if batch.max_query_len == 1 else self._plan,
        )
        self.update_draft_decode_metadata(metadata)
        return metadata

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """Schedule from what the lengths now hold. It only launches, so a graph may capture it."""
        with self.watch:
            metadata.plan.schedule(q_offsets=metadata.query_start_loc, kv_lens=metadata.seq_lens)
        self.scheduled = metadata


class SparseImpl(LatentWrites, MLAAttentionImpl):
    is_sparse = True
    supports_dense_mha_prefill = False
    supports_pcp = False

    def __init__(self, **layer: Any) -> None:
        self._refuse_options(layer)
        self.num_heads, self.head_size = layer["num_heads"], layer["head_size"]
        self.kv_lora_rank, self.qk_rope_head_dim = layer["kv_lora_rank"], layer["qk_rope_head_dim"]
        self.scale, self.kv_cache_dtype = float(layer["scale"]), layer["kv_cache_dtype"]
        dims = self.kv_lora_rank, self.qk_rope_head_dim
        if not self.qk_rope_head_dim:
            raise UnsupportedError("libattn's back end needs rotary channels in sparse attention")
        if self.kv_cache_dtype == DS_MLA and dims != DS_MLA_DIMS:
            raise UnsupportedError(f"{DS_MLA} has rows of {DS_MLA_DIMS} channels, not of {dims}")
        self._pool = Pool(self.kv_cache_dtype, self.head_size, self.kv_lora_rank, is_split=True)
        self._indexer, self._buffer = layer["indexer"], layer["topk_indices_buffer"]
        if self._indexer is not None:  # or else the layer uses an earlier one's selection
            from ._indexer import take_over  # which imports vLLM's DeepSeek models

            take_over(self._indexer)

    @property
    def topk_indices_buffer(self) -> torch.Tensor:
        """vLLM points a drafter's indexers at the model's buffer once both are built."""
        buffer: torch.Tensor = getattr(self._indexer, "topk_indices_buffer", self._buffer)
        return buffer

    def record_logical_topk_ready(self) -> None:
        """Nothing waits for it, since attention is on the indexer's stream."""

    def forward_mqa(
        self,
        q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: Metadata,
        layer: Any,
    ) -> tuple[torch.Tensor, None]:
        builder = attn_metadata.builder
        if builder.scheduled is not attn_metadata:
            builder.update_draft_decode_metadata(attn_metadata)
        latent, rotary = q if isinstance(q, tuple) else q.tensor_split([self.kv_lora_rank], 2)
        out = latent.new_empty(latent.shape)
        scales = layer._k_scale, layer._k_scale
        cache = self._pool.for_reading(kv_c_and_k_pe_cache, attn_metadata.block_table, *scales)
        with builder.watch:
            attn_metadata.plan.run(
                cache,
                latent,
                out,
                q_tail=rotary,
                selected_pages=self.topk_indices_buffer[: len(out), None],
                scale=self.scale,
                zero_padding=True,
            )
        return out, None
