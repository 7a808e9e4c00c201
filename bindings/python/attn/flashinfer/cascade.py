"""Merging states, and attention over keys that requests share. LSEs are base 2."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from ..errors import InvalidArgumentError, UnsupportedError
from ._layouts import PagedCache
from ._settings import DTypeLike
from ._tensors import context_of
from .decode import BatchDecodeWithPagedKVCacheWrapper
from .prefill import BatchPrefillWithPagedKVCacheWrapper, single_prefill_with_kv_cache_return_lse


def _merged(*states: Tensor) -> tuple[Tensor, Tensor]:
    """The first output may be one or many, and gives the result its type."""
    v = states[0]
    out, lse = v.new_empty(v.shape[-3:]), v.new_empty(v.shape[-3:-1], dtype=torch.float32)
    context_of(v).merge(*states, out=out, lse=lse, lse_base2=True)
    return out, lse


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    """Merge two outputs [tokens, heads, dim] by their LSEs [tokens, heads]."""
    return _merged(v_a, s_a.float(), v_b, s_b.float())


def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """Merge outputs [tokens, states, heads, dim] by their LSEs [tokens, states, heads]."""
    if v.dim() != 4:
        raise InvalidArgumentError("v: it is not [tokens, states, heads, dim]")
    return _merged(v.transpose(0, 1), s.float().transpose(0, 1))


def merge_state_in_place(
    v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None
) -> None:
    """Merge the other state into (v, s), for all tokens or for those that `mask` marks."""
    if mask is not None:
        s_other = torch.where(mask.bool()[:, None], s_other, -torch.inf)
    context_of(v).merge(v, s, v_other, s_other.float(), out=v, lse=s, lse_base2=True)


def _by_level(levels: int, **lists: Sequence[Tensor] | None) -> list[Any]:
    """Each level's tensors, from lists that have one for each level."""
    for name, values in lists.items():
        if values is None or len(values) != levels:
            raise InvalidArgumentError(f"{name}: it needs a tensor for each of {levels} levels")
    return list(zip(*lists.values()))


class MultiLevelCascadeAttentionWrapper:
    """Each level groups the queries into requests of its own, from the most shared keys on."""

    def __init__(
        self,
        num_levels: int,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indices_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_last_page_len_buf_arr: Sequence[Tensor] | None = None,
    ) -> None:
        if num_levels < 1:
            raise InvalidArgumentError(f"num_levels: {num_levels} is less than 1")
        buffers: list[Any] = [()] * num_levels
        if use_cuda_graph:
            buffers = _by_level(
                num_levels,
                qo_indptr_buf_arr=qo_indptr_buf_arr,
                paged_kv_indptr_buf_arr=paged_kv_indptr_buf_arr,
                paged_kv_indices_buf_arr=paged_kv_indices_buf_arr,
                paged_kv_last_page_len_buf_arr=paged_kv_last_page_len_buf_arr,
            )
        self.is_cuda_graph_enabled = use_cuda_graph
        self._levels = [
            BatchPrefillWithPagedKVCacheWrapper(
                float_workspace_buffer, kv_layout, use_cuda_graph, *each
            )
            for each in buffers
        ]

    def reset_workspace_buffer(
        self, float_workspace_buffer: Tensor, int_workspace_buffers: Sequence[Tensor] | None = None
    ) -> None:
        """Use another buffer as scratch. The integer ones are not needed."""
        for level in self._levels:
            level.reset_workspace_buffer(float_workspace_buffer)

    def check(self) -> None:
        """Raise the first fault that the kernels have found so far."""
        for level in self._levels:
            level.check()

    def plan(
        self,
        qo_indptr_arr: Sequence[Tensor],
        paged_kv_indptr_arr: Sequence[Tensor],
        paged_kv_indices_arr: Sequence[Tensor],
        paged_kv_last_page_len: Sequence[Tensor],
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DTypeLike = "float16",
        kv_data_type: DTypeLike | None = None,
    ) -> None:
        """Schedule each level. Only the last can be causal, and each counts positions from 0."""
        arguments = locals()
        if pos_encoding_mode == "ALIBI":
            raise UnsupportedError(
                "pos_encoding_mode: the levels have no common positions for ALiBi"
            )
        batches = _by_level(
            len(self._levels),
            qo_indptr_arr=qo_indptr_arr,
            paged_kv_indptr_arr=paged_kv_indptr_arr,
            paged_kv_indices_arr=paged_kv_indices_arr,
            paged_kv_last_page_len=paged_kv_last_page_len,
        )
        for level, batch in zip(self._levels, batches):
            last = level is self._levels[-1]
            level._plan(arguments, batch, head_dim_qk=head_dim, causal=causal and last)

    def run(self, q: Tensor, paged_kv_cache: PagedCache) -> Any:
        """Compute one layer."""
        out, lse = self._levels[0].run(q, paged_kv_cache, return_lse=True)
        for level in self._levels[1:]:
            merge_state_in_place(out, lse, *level.run(q, paged_kv_cache, return_lse=True))
        return out

    begin_forward = plan
    forward = run


class _SharedPrefix:
    """The older wrappers, for one prefix that lies outside the paged cache."""

    _kind: Any  # the wrapper for each request's own keys

    def __init__(self, float_workspace_buffer: Tensor, kv_layout: str = "NHD") -> None:
        self._own = self._kind(float_workspace_buffer, kv_layout)
        self._kv_layout = kv_layout
        self.reset_workspace_buffer = self._own.reset_workspace_buffer
        self.end_forward = self._own.end_forward
        self.check = self._own.check

    def _with_prefix(
        self, own: Sequence[Tensor], q: Tensor, k: Tensor, v: Tensor, sm_scale: float | None = None
    ) -> Tensor:
        state: tuple[Tensor, Tensor] = single_prefill_with_kv_cache_return_lse(
            q, k, v, kv_layout=self._kv_layout, sm_scale=sm_scale
        )
        merge_state_in_place(*state, *own)
        return state[0]


class BatchDecodeWithSharedPrefixPagedKVCacheWrapper(_SharedPrefix):
    """Decode, where all requests begin with the same keys."""

    _kind = BatchDecodeWithPagedKVCacheWrapper

    def begin_forward(
        self,
        unique_kv_indptr: Tensor,
        unique_kv_indices: Tensor,
        unique_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        data_type: DTypeLike = "float16",
    ) -> None:
        """Schedule each request's own keys."""
        batch = unique_kv_indptr, unique_kv_indices, unique_kv_last_page_len
        self._own.plan(
            *batch, num_qo_heads, num_kv_heads, head_dim, page_size, q_data_type=data_type
        )

    def forward(
        self, q: Tensor, k_shared: Tensor, v_shared: Tensor, unique_kv_cache: PagedCache
    ) -> Tensor:
        """Compute one layer."""
        return self._with_prefix(
            self._own.run_return_lse(q, unique_kv_cache), q, k_shared, v_shared
        )


class BatchPrefillWithSharedPrefixPagedKVCacheWrapper(_SharedPrefix):
    """Prefill, where all requests begin with the same keys."""

    _kind = BatchPrefillWithPagedKVCacheWrapper

    def begin_forward(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
    ) -> None:
        """Schedule each request's own keys."""
        batch = qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len
        self._own.plan(*batch, num_qo_heads, num_kv_heads, head_dim, page_size)

    def forward(
        self,
        q: Tensor,
        k_shared: Tensor,
        v_shared: Tensor,
        unique_kv_cache: PagedCache,
        causal: bool = False,
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Tensor:
        """Compute one layer. Nothing is rotated, so the RoPE arguments have no effect."""
        own = self._own.forward_return_lse(q, unique_kv_cache, causal, sm_scale=sm_scale)
        return self._with_prefix(own, q, k_shared, v_shared, sm_scale=sm_scale)
