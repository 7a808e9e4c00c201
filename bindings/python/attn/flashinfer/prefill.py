"""Prefill and append: for one request, or for a batch on a paged or a ragged cache."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ._layouts import PagedCache
from ._scales import Scale, run_scales
from ._settings import DTypeLike, refuse
from ._single import single_request
from ._wrapper import Wrapper, lse_flags


def single_prefill_with_kv_cache(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scale_q: torch.Tensor | None = None,
    scale_k: torch.Tensor | None = None,
    scale_v: torch.Tensor | None = None,
    o_dtype: torch.dtype | None = None,
    custom_mask: torch.Tensor | None = None,
    packed_custom_mask: torch.Tensor | None = None,
    causal: bool = False,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False,
    sm_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    backend: str = "auto",
    return_lse: bool = False,
    kv_cache_sf: PagedCache | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> Any:
    """Attend from a request's last tokens, q [tokens, heads, dim], to its keys and values."""
    refuse(kv_cache_sf=kv_cache_sf)
    scales = run_scales((scale_q, scale_k, scale_v), None, k_scale, v_scale)
    options = pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
    out, lse = single_request(
        q,
        k,
        v,
        kv_layout,
        scales,
        *options,
        o_dtype=o_dtype,
        mask=custom_mask,
        packed_mask=packed_custom_mask,
        causal=causal,
    )
    return (out, lse) if return_lse else out


single_prefill_with_kv_cache_return_lse = functools.partial(
    single_prefill_with_kv_cache, return_lse=True
)


class BatchPrefillWithPagedKVCacheWrapper(Wrapper):
    """Any number of queries for each request, on a paged cache."""

    def __init__(
        self,
        float_workspace_buffer: torch.Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: torch.Tensor | None = None,
        paged_kv_indptr_buf: torch.Tensor | None = None,
        paged_kv_indices_buf: torch.Tensor | None = None,
        paged_kv_last_page_len_buf: torch.Tensor | None = None,
        custom_mask_buf: torch.Tensor | None = None,
        mask_indptr_buf: torch.Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
        variant_owns_mask: bool = False,
        max_total_num_rows: int | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        refuse(jit_args=jit_args, variant_owns_mask=variant_owns_mask)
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
            custom_mask_buf,
            use_cuda_graph=use_cuda_graph,
            batch_invariant=batch_invariant,
        )

    def plan(
        self,
        qo_indptr: torch.Tensor,
        paged_kv_indptr: torch.Tensor,
        paged_kv_indices: torch.Tensor,
        paged_kv_last_page_len: torch.Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        custom_mask: torch.Tensor | None = None,
        packed_custom_mask: torch.Tensor | None = None,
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
        o_data_type: DTypeLike | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: torch.Tensor | None = None,
        token_pos_in_items_ptr: torch.Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: torch.Tensor | None = None,
        seq_lens: torch.Tensor | None = None,
        seq_lens_q: torch.Tensor | None = None,
        block_tables: torch.Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
    ) -> None:
        """Schedule a batch for the runs that follow. The index tensors may be on the CPU."""
        batch = qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len
        self._plan(locals(), batch)

    def run(
        self,
        q: torch.Tensor,
        paged_kv_cache: PagedCache,
        *args: Scale,
        q_scale: Scale = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
        out: torch.Tensor | None = None,
        lse: torch.Tensor | None = None,
        return_lse: bool = False,
        lse_base: str = "log2",
        lse_layout: str = "NH",
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: torch.Tensor | None = None,
        kv_cache_sf: PagedCache | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        use_fp16_softmax: bool | None = None,
        uses_spcompress: bool | None = None,
    ) -> Any:
        """Compute one layer. Returns the output, or with `return_lse` that and the LSE."""
        if skip_softmax_threshold_scale_factor or uses_spcompress:
            refuse(
                skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor or None,
                uses_spcompress=uses_spcompress,
            )
        unscaled = q_scale is k_scale is v_scale is None and not args
        scales = () if unscaled else run_scales(args, q_scale, k_scale, v_scale)
        return self._run(
            q,
            paged_kv_cache,
            scales,
            out,
            lse,
            return_lse,
            window_left,
            sinks,
            flags=lse_flags(lse_base, lse_layout),
            lse_layout=lse_layout,
            kv_cache_sf=kv_cache_sf,
        )

    def forward(
        self,
        q: torch.Tensor,
        paged_kv_cache: PagedCache,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        k_scale: Scale = None,
        v_scale: Scale = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        *,
        return_lse: bool = False,
    ) -> Any:
        """The older form of `run`, whose options replace the planned ones."""
        scales = None, k_scale, v_scale
        return self._run(q, paged_kv_cache, scales, return_lse=return_lse, changes=locals())

    begin_forward = plan
    run_return_lse = functools.partialmethod(run, return_lse=True)
    forward_return_lse = functools.partialmethod(forward, return_lse=True)


class BatchPrefillWithRaggedKVCacheWrapper(Wrapper):
    """Any number of queries for each request, on keys and values that lie end to end."""

    _sinks: torch.Tensor | None = None  # FlashInfer's callers set this, as its `run` takes none

    def __init__(
        self,
        float_workspace_buffer: torch.Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: torch.Tensor | None = None,
        kv_indptr_buf: torch.Tensor | None = None,
        custom_mask_buf: torch.Tensor | None = None,
        mask_indptr_buf: torch.Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
        variant_owns_mask: bool = False,
        *,
        batch_invariant: bool = False,
    ) -> None:
        refuse(jit_args=jit_args, variant_owns_mask=variant_owns_mask)
        buffers = {"qo_indptr": qo_indptr_buf, "kv_indptr": kv_indptr_buf}
        super().__init__(
            float_workspace_buffer,
            kv_layout,
            buffers,
            custom_mask_buf,
            use_cuda_graph=use_cuda_graph,
            batch_invariant=batch_invariant,
        )

    def plan(
        self,
        qo_indptr: torch.Tensor,
        kv_indptr: torch.Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int | None = None,
        custom_mask: torch.Tensor | None = None,
        packed_custom_mask: torch.Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DTypeLike = "float16",
        kv_data_type: DTypeLike | None = None,
        o_data_type: DTypeLike | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: torch.Tensor | None = None,
        token_pos_in_items_ptr: torch.Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: torch.Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        seq_lens: torch.Tensor | None = None,
        seq_lens_q: torch.Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        v_indptr: torch.Tensor | None = None,
        o_indptr: torch.Tensor | None = None,
        qo_indptr_cpu: torch.Tensor | None = None,
        kv_indptr_cpu: torch.Tensor | None = None,
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        has_sinks: bool | None = None,
    ) -> None:
        """Schedule a batch for the runs that follow. The index tensors may be on the CPU."""
        self._plan(locals(), (qo_indptr, kv_indptr))

    def run(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        *args: Scale,
        q_scale: Scale = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
        o_scale: float | None = None,
        out: torch.Tensor | None = None,
        lse: torch.Tensor | None = None,
        return_lse: bool = False,
        lse_base: str = "log2",
        lse_layout: str = "NH",
        enable_pdl: bool | None = None,
        kv_cache_sf: PagedCache | None = None,
        sinks: torch.Tensor | None = None,
    ) -> Any:
        """Compute one layer. Returns the output, or with `return_lse` that and the LSE."""
        if o_scale not in (None, 1.0):
            refuse(o_scale=o_scale)
        unscaled = q_scale is k_scale is v_scale is None and not args
        scales = () if unscaled else run_scales(args, q_scale, k_scale, v_scale)
        return self._run(
            q,
            (k, v),
            scales,
            out,
            lse,
            return_lse,
            sinks=self._sinks if sinks is None else sinks,
            flags=lse_flags(lse_base, lse_layout),
            lse_layout=lse_layout,
            kv_cache_sf=kv_cache_sf,
        )

    def forward(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        *,
        return_lse: bool = False,
    ) -> Any:
        """The older form of `run`, whose options replace the planned ones."""
        return self._run(q, (k, v), return_lse=return_lse, sinks=self._sinks, changes=locals())

    begin_forward = plan
    run_return_lse = functools.partialmethod(run, return_lse=True)
    forward_return_lse = functools.partialmethod(forward, return_lse=True)
