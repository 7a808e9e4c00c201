"""Once a step: chooses a plan for each kind of layer in a group, and schedules it."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

from .._plan import Plan
from .._support import Config
from ..constants import Input
from ..errors import UnsupportedError
from ._formats import BY_TOKEN, plan_types
from ._ranges import Shard, image_spans, key_ranges
from ._steps import capacities, note_requests, watch_layers, widest_replay


class Kind(NamedTuple):
    """Layers of one kind share a plan."""

    config: Config  # with neither causality nor a window
    window: int
    has_spans: bool
    window_clips_spans: bool


@dataclasses.dataclass
class Metadata:
    """One step of a group. vLLM itself reads or replaces the fields before `builder`."""

    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    slot_mapping: torch.Tensor
    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    causal: bool
    builder: Builder
    schedules: list[tuple[Plan, dict[str, Any]]]  # for each kind, a plan and its batch

    def plan_for(self, layer_name: str) -> Plan:
        """The layer's plan, scheduled for this step even if another has been built since."""
        if self.builder.scheduled is not self:
            self.builder.update_draft_decode_metadata(self)
        return self.schedules[self.builder.kind_of[layer_name]][0]


def _require_invariance(config: Any) -> None:
    """A request's bits depend on how its tokens are cut into steps, so its company must not."""
    obstacles = {
        "--no-enable-chunked-prefill": config.scheduler_config.enable_chunked_prefill,
        "--no-enable-prefix-caching": config.cache_config.enable_prefix_caching,
        "no speculative decoding": config.speculative_config is not None,
        "no context parallelism": config.parallel_config.decode_context_parallel_size > 1,
    }
    needs = [need for need, is_unmet in obstacles.items() if is_unmet]
    if needs:
        raise UnsupportedError(f"to be batch-invariant, libattn needs {' and '.join(needs)}")


class Builder(AttentionMetadataBuilder):
    """Schedules outside the model's graph, which then holds only the runs of the plans.

    So every batch that one graph may replay must get the same plans.
    """

    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        if vllm_config.diffusion_config is not None:
            raise UnsupportedError("libattn's back end does not serve diffusion models")
        self.watch, layers = watch_layers(vllm_config, layer_names, device)
        self.scheduled: Metadata | None = None
        self.shard = self._shard(layers[0].impl)
        self._is_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        if self._is_invariant:
            _require_invariance(vllm_config)

        kinds = [self._kind(layer) for layer in layers]
        self._kinds = [*dict.fromkeys(kinds)]
        self.kind_of = dict(zip(layer_names, map(self._kinds.index, kinds)))
        self._has_spans = any(kind.has_spans for kind in kinds)
        # Key ranges are made anew by each `build`, which a drafter's graph could not repeat.
        self.supports_draft_decode_metadata_update = not self._has_spans and self.shard.ranks == 1
        self._plans: dict[tuple[int, bool, bool, bool], Plan] = {}
        for layer, kind in zip(layers, kinds):
            # What the device cannot run is refused now.
            is_ranged = kind.has_spans or self.shard.ranks > 1
            self._plan(self.kind_of[layer.layer_name], layer.impl.is_causal, False, is_ranged)

    def _shard(self, impl: Any) -> Shard:
        if impl.dcp_world_size == 1 or impl.is_encoder or not self.kv_cache_spec.dcp_sharded:
            return Shard()
        interleave = self.vllm_config.parallel_config.cp_kv_cache_interleave_size
        return Shard(impl.dcp_world_size, impl.dcp_rank, interleave)

    def _kind(self, layer: Any) -> Kind:
        impl, spec = layer.impl, self.kv_cache_spec
        types = {} if impl.is_encoder else plan_types(impl.kv_cache_dtype, spec.dtype)
        # Across ranks, the layer adds its sinks once the parts are merged.
        inputs = impl.inputs & ~Input.SINKS if self.shard.ranks > 1 else impl.inputs
        if impl.kv_cache_dtype in BY_TOKEN and not impl.is_encoder:
            inputs |= Input.TOKEN_SCALES
        config = Config(
            q_heads=impl.num_heads * self.shard.ranks,
            kv_heads=impl.num_kv_heads,
            qk_dim=impl.head_size,
            v_dim=layer.head_size_v,
            q_dtype=layer.dtype,
            page_size=0 if impl.is_encoder else spec.block_size,
            inputs=inputs,
            batch_invariant=self._is_invariant,
            **types,
            **capacities(self.vllm_config, getattr(layer, "attention_chunk_size", 0)),
        )
        is_prefix_lm = self.vllm_config.model_config.is_mm_prefix_lm
        has_spans = bool(is_prefix_lm and layer.use_mm_prefix and impl.is_causal)
        return Kind(config, impl.window, has_spans, layer.mm_prefix_clamp_sliding_window)

    def _plan(self, index: int, causal: bool, decode_only: bool, is_ranged: bool) -> Plan:
        key = index, causal, decode_only, is_ranged
        if key not in self._plans:
            config, window, *_ = self._kinds[index]
            geometry: dict[str, Any] = {"inputs": config.inputs | Input.KEY_RANGES}
            if not is_ranged:
                geometry = {"causal": causal, "window": window}
                geometry["window_right"] = 0 if causal else window
            config = dataclasses.replace(
                config,
                max_q_len=int(decode_only),
                alibi_symmetric=not causal and bool(config.inputs & Input.ALIBI),
                **geometry,
            )
            self._plans[key] = self.watch.plan(config)
        return self._plans[key]

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Metadata:
        batch = common_attn_metadata
        if isinstance(batch.causal, torch.Tensor):
            raise UnsupportedError("libattn's back end does not take causality by request")
        note_requests(self.watch, batch)
        q_offsets, kv_lens = batch.query_start_loc[: batch.num_reqs + 1], batch.seq_lens
        kv_lens = kv_lens[: batch.num_reqs]
        widest = widest_replay(self.vllm_config)
        decode_only = batch.max_query_len == 1 and widest <= 1
        spans = image_spans(batch) if self._has_spans and batch.causal else None
        # Batches of text alone get the plan without ranges, unless the plan must never change.
        needs_ranges = spans is not None or batch.max_query_len <= widest or self._is_invariant

        schedules = []
        for index, kind in enumerate(self._kinds):
            lengths = {"q_offsets": q_offsets}
            if kind.config.page_size:
                lengths["kv_lens"] = self.shard.held(kv_lens)
            else:
                lengths["kv_offsets"] = q_offsets
            sees_all = decode_only and not kind.window  # so a rank's count of keys says enough
            is_ranged = (self.shard.ranks > 1 and not sees_all) or (kind.has_spans and needs_ranges)
            if is_ranged:
                own_spans = spans if kind.has_spans else None
                ranges = key_ranges(batch, kind.window, own_spans, kind.window_clips_spans)
                lengths["key_ranges"] = self.shard.held(ranges)
            schedules.append((self._plan(index, batch.causal, decode_only, is_ranged), lengths))

        metadata = Metadata(
            query_start_loc=q_offsets,
            seq_lens=kv_lens,
            block_table=batch.block_table_tensor,
            slot_mapping=batch.slot_mapping,
            num_actual_tokens=batch.num_actual_tokens,
            max_query_len=batch.max_query_len,
            max_seq_len=batch.max_seq_len,
            causal=batch.causal,
            builder=self,
            schedules=schedules,
        )
        self.update_draft_decode_metadata(metadata)
        return metadata

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """Schedule from what the lengths now hold. It only launches, so a graph may capture it."""
        with self.watch:
            for plan, lengths in metadata.schedules:
                plan.schedule(**lengths)
        self.scheduled = metadata
