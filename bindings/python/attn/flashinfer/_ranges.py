"""Causal attention in which each query also sees a span of keys, such as those of its image."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ..constants import MAX_KV_LEN
from ..errors import InvalidArgumentError
from ._layouts import PagedCache
from ._scales import Scale, run_scales
from ._settings import DTypeLike, refuse, torch_dtype
from ._tensors import context_of
from ._wrapper import Wrapper


def _two_ranges(
    positions: Tensor, spans: Tensor, causal_window_left: int, range_window_left: int
) -> tuple[Tensor, Tensor]:
    """Each query's keys as two disjoint ranges, [tokens, 2] each.

    The second is empty unless the query's span lies apart from its causal keys.
    """
    window = causal_window_left if 0 <= causal_window_left < MAX_KV_LEN else MAX_KV_LEN
    low, high = positions - window, positions + 1
    start, end = spans[:, 0].long(), spans[:, 1].long() + 1
    if range_window_left > 0:
        start = start.maximum(high - min(range_window_left, MAX_KV_LEN))
    joins = (start < end) & (start <= high) & (end >= low)
    near = torch.where(joins, low.minimum(start), low), torch.where(joins, high.maximum(end), high)
    apart = torch.stack((start, end), 1).masked_fill(joins[:, None], 0)
    return torch.stack(near, 1).clamp(0, MAX_KV_LEN), apart.clamp(0, MAX_KV_LEN)


class BatchPrefillWithCausalBidirectionalRangesWrapper(Wrapper):
    """Paged prefill, where `run` brings each query's span. No mask is made."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        pos_encoding_mode: str = "NONE",
        q_data_type: torch.dtype = torch.bfloat16,
        kv_data_type: torch.dtype = torch.bfloat16,
        o_data_type: torch.dtype | None = None,
        head_dim_qk: int = 128,
        head_dim_vo: int = 128,
        v_sf_swizzled: bool = False,
        *,
        batch_invariant: bool = False,
    ) -> None:
        refuse(pos_encoding_mode=pos_encoding_mode != "NONE", v_sf_swizzled=v_sf_swizzled)
        buffers = {
            "qo_indptr": qo_indptr_buf,
            "kv_indptr": paged_kv_indptr_buf,
            "indices": paged_kv_indices_buf,
            "last_page_len": paged_kv_last_page_len_buf,
        }
        super().__init__(
            float_workspace_buffer,
            kv_layout,
            buffers,
            use_cuda_graph=use_cuda_graph,
            batch_invariant=batch_invariant,
        )
        self._fixed = {
            "q_data_type": torch_dtype(q_data_type),
            "kv_data_type": torch_dtype(kv_data_type),
            "o_data_type": torch_dtype(o_data_type or q_data_type),
            "head_dim_qk": head_dim_qk,
            "head_dim_vo": head_dim_vo,
        }
        self._batch.reserve_positions(0)  # that buffer's room is also the plans' room for ranges

    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: DTypeLike | None = None,
        kv_data_type: DTypeLike | None = None,
        o_data_type: DTypeLike | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
    ) -> None:
        """Take a batch for the runs that follow. Its types and dims are the constructor's."""
        arguments = dict(locals())
        for name, fixed in self._fixed.items():
            if torch_dtype(arguments[name]) not in (None, fixed):
                raise InvalidArgumentError(f"{name}: the wrapper was made with {fixed}")
        for name, given in (
            ("custom_mask", custom_mask is not None),
            ("packed_custom_mask", packed_custom_mask is not None),
            ("causal", causal),
            ("window_left", window_left != -1),
        ):
            if given:
                raise InvalidArgumentError(f"{name}: the arguments of run make the whole mask")
        refuse(pos_encoding_mode=pos_encoding_mode != "NONE")
        batch = qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len
        self._plan(arguments, batch, ranged=True, **self._fixed)

    def run(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        bidirectional_ranges: Tensor,
        causal_window_left: int = -1,
        range_window_left: int = -1,
        q_scale: Scale = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        kv_cache_sf: PagedCache | None = None,
    ) -> Any:
        """Compute one layer. Query i also sees the keys from spans[i, 0] to spans[i, 1], inclusive.

        `bidirectional_ranges` has those spans, and (-1, -1) is none. `causal_window_left` limits
        the causal keys as `window_left` does. If `range_window_left` is above 0, it hides the keys
        of a span that are that many or more before the query.
        """
        refuse(kv_cache_sf=kv_cache_sf)
        spans = bidirectional_ranges
        if spans.shape != (len(q), 2) or spans.dtype != torch.int32 or spans.device != q.device:
            raise InvalidArgumentError(
                f"bidirectional_ranges: it must be int32 [{len(q)}, 2], on {q.device}"
            )
        scales = run_scales((), q_scale, k_scale, v_scale)
        with self._lock:
            page_size = self._current_settings().page_size
            self._follow_last_stream()
            if self._batch.positions.room != self._batch.reserve_positions(len(q)):
                self._layer = None
            _, positions = self._batch.by_token(len(q), page_size)
            near, apart = (
                self._run(q, paged_kv_cache, scales, return_lse=True, key_ranges=ranges)
                for ranges in _two_ranges(positions, spans, causal_window_left, range_window_left)
            )
        out = near[0] if out is None else out
        lse = near[1] if lse is None else lse
        context_of(q).merge(*near, *apart, out=out[: len(q)], lse=lse[: len(q)], lse_base2=True)
        return (out, lse) if return_lse else out

    begin_forward = plan
    run_return_lse = functools.partialmethod(run, return_lse=True)
