"""One wrapper for any mix of prefill and decode, and those for sinks and for spans."""

from __future__ import annotations

from typing import Any

import torch

from ._layouts import PagedCache
from ._ranges import BatchPrefillWithCausalBidirectionalRangesWrapper
from ._scales import Scale, run_scales
from ._settings import refuse
from ._sinks import BatchAttentionWithAttentionSinkWrapper, BatchDecodeWithAttentionSinkWrapper
from ._wrapper import Wrapper

__all__ = [
    "BatchAttention",
    "BatchAttentionWithAttentionSinkWrapper",
    "BatchDecodeWithAttentionSinkWrapper",
    "BatchPrefillWithCausalBidirectionalRangesWrapper",
]


class BatchAttention(Wrapper):
    """Any number of queries for each request, on a paged cache whose lengths count tokens."""

    def __init__(self, kv_layout: str = "NHD", device: str | torch.device = "cuda") -> None:
        no_workspace = torch.empty(0, dtype=torch.uint8, device=device)
        names = "qo_indptr", "kv_indptr", "indices", "kv_len_arr"
        super().__init__(no_workspace, kv_layout, dict.fromkeys(names))

    def plan(
        self,
        qo_indptr: torch.Tensor,
        kv_indptr: torch.Tensor,
        kv_indices: torch.Tensor,
        kv_len_arr: torch.Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int,
        page_size: int,
        causal: bool = False,
        sm_scale: float | None = None,
        logits_soft_cap: float | None = None,
        q_data_type: torch.dtype = torch.bfloat16,
        kv_data_type: torch.dtype = torch.bfloat16,
        use_profiler: bool = False,
    ) -> None:
        """Schedule a batch for the runs that follow. The index tensors may be on the CPU."""
        batch = qo_indptr, kv_indptr, kv_indices, kv_len_arr
        self._plan(locals(), batch)

    def run(
        self,
        q: torch.Tensor,
        kv_cache: PagedCache,
        out: torch.Tensor | None = None,
        lse: torch.Tensor | None = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
        logits_soft_cap: float = 0.0,
        profiler_buffer: torch.Tensor | None = None,
        kv_cache_sf: PagedCache | None = None,
    ) -> Any:
        """Compute one layer's output and base-2 LSE. A soft cap of 0 is the planned one."""
        if kv_cache_sf is not None or profiler_buffer is not None:
            refuse(kv_cache_sf=kv_cache_sf, profiler_buffer=profiler_buffer)
        scales = run_scales((), None, k_scale, v_scale)
        with self._lock:
            cap = logits_soft_cap or self._planned.logits_soft_cap
            same = self._settings is not None and cap == self._settings.logits_soft_cap
            changes = None if same else {"logits_soft_cap": cap}
            return self._run(q, kv_cache, scales, out, lse, True, changes=changes)
