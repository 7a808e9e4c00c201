"""Latent attention in prefill, on the ragged keys and values that vLLM expands from the latents."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

import torch
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from .._cache import BorrowedCache
from .._engines import Watch
from .._plan import Plan
from .._support import Config
from ..constants import Layout
from ..errors import UnsupportedError
from . import NAME, logger
from ._steps import capacities


class Prefill(MLAPrefillBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return NAME

    def clone(self) -> Prefill:
        """Every layer has an instance, but only each builder's clone runs, so it has the plans."""
        clone: Prefill = super().clone()
        clone._make_plans()
        return clone

    def _make_plans(self) -> None:
        config = Config(
            q_heads=self.num_heads,
            qk_dim=self.qk_nope_head_dim + self.qk_rope_head_dim,
            v_dim=self.v_head_dim,
            q_dtype=self.vllm_config.model_config.dtype,
            **capacities(self.vllm_config),
        )
        self._watch = Watch(torch.device(current_platform.device_type), logger)
        self._new_tokens = self._watch.plan(dataclasses.replace(config, causal=True))
        self._earlier_tokens = self._watch.plan(config)
        self._keys = BorrowedCache(Layout.RAGGED)

    def prepare_metadata(self, prefill_metadata: Any) -> None:
        super().prepare_metadata(prefill_metadata)
        offsets = prefill_metadata.query_start_loc
        with self._watch:
            self._new_tokens.schedule(q_offsets=offsets, kv_offsets=offsets)

    def run_prefill_new_tokens(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        return_softmax_lse: bool,
        out: torch.Tensor | None = None,
        output_scale: torch.Tensor | None = None,
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        if output_scale is not None:
            raise UnsupportedError("libattn's back end does not quantise its output")
        state = self._run(self._new_tokens, q, k, v, out)
        return state if return_softmax_lse else state[0]

    def run_prefill_context_chunk(
        self,
        chunk: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        out: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        plan = self._earlier_tokens
        with self._watch:
            plan.schedule(q_offsets=chunk.query_start_loc, kv_offsets=chunk.cu_seq_lens)
        return self._run(plan, q, k, v, out)

    def _run(
        self,
        plan: Plan,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        out: torch.Tensor | None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The output, and the LSE as vLLM wants it: [heads, tokens]."""
        tokens, heads, _ = q.shape
        if out is None:
            out = q.new_empty((tokens, heads, self.v_head_dim))
        lse = q.new_empty((heads, tokens), dtype=torch.float32)
        keys = self._keys.fill(k=k, v=v)
        with self._watch:
            plan.run(keys, q, out, lse=lse.T, scale=self.scale, zero_padding=True)
        return out, lse
