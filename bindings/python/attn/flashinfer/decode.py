"""Decode: for one request, or for a batch on a paged cache."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..errors import InvalidArgumentError
from ._layouts import PagedCache
from ._scales import Scale, run_scales
from ._settings import DTypeLike, refuse
from ._single import single_request
from ._wrapper import Wrapper


def single_decode_with_kv_cache(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_tensor_cores: bool = False,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Attend from one token, q [heads, dim], to a request's keys and values."""
    options = pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
    out, lse = single_request(q[None], k, v, kv_layout, (q_scale, k_scale, v_scale), *options)
    return (out[0], lse[0]) if return_lse else out[0]


class BatchDecodeWithPagedKVCacheWrapper(Wrapper):
    """One query for each request, or a few, on a paged cache."""

    def __init__(
        self,
        float_workspace_buffer: torch.Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: torch.Tensor | None = None,
        paged_kv_indices_buffer: torch.Tensor | None = None,
        paged_kv_last_page_len_buffer: torch.Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        refuse(jit_args=jit_args)
        buffers = {
            "kv_indptr": paged_kv_indptr_buffer,
            "indices": paged_kv_indices_buffer,
            "last_page_len": paged_kv_last_page_len_buffer,
        }
        super().__init__(
            float_workspace_buffer,
            kv_layout,
            buffers,
            use_cuda_graph=use_cuda_graph,
            batch_invariant=batch_invariant,
        )
        self.use_tensor_cores = use_tensor_cores

    def plan(
        self,
        indptr: torch.Tensor,
        indices: torch.Tensor,
        last_page_len: torch.Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: DTypeLike | None = "float16",
        kv_data_type: DTypeLike | None = None,
        o_data_type: DTypeLike | None = None,
        data_type: DTypeLike | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        block_tables: torch.Tensor | None = None,
        seq_lens: torch.Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        q_len_per_req: int = 1,
        *,
        window_right: int = 0,
        is_causal: bool | None = None,
        use_token_head_sf: bool = False,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
    ) -> None:
        """Schedule a batch for the runs that follow. The index tensors may be on the CPU."""
        if q_len_per_req < 1:
            raise InvalidArgumentError(f"q_len_per_req: {q_len_per_req} is less than 1")
        if is_causal and window_right:
            raise InvalidArgumentError("window_right: it must be 0 with is_causal=True")
        sees_later = window_right != 0 or (is_causal is False and q_len_per_req > 1)
        self._plan(
            locals(),
            (indptr, indices, last_page_len),
            head_dim_qk=head_dim,
            q_data_type=q_data_type or data_type,
            kv_data_type=kv_data_type or data_type,
            # As the causal prefill wrappers say it, so that a request's bits are the same there.
            causal=not sees_later,
            window_right=window_right or -1,
        )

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
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: torch.Tensor | None = None,
        q_len_per_req: int | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        kv_cache_sf: PagedCache | None = None,
    ) -> Any:
        """Compute one layer. Returns the output, or with `return_lse` that and the base-2 LSE."""
        if skip_softmax_threshold_scale_factor:
            refuse(skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor)
        if q_len_per_req is not None and q_len_per_req != self._current_settings().q_len_per_req:
            raise InvalidArgumentError("q_len_per_req: it differs from the planned one")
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
            kv_cache_sf=kv_cache_sf,
        )

    def forward(
        self,
        q: torch.Tensor,
        paged_kv_cache: PagedCache,
        pos_encoding_mode: str = "NONE",
        q_scale: Scale = None,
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
        scales = q_scale, k_scale, v_scale
        return self._run(q, paged_kv_cache, scales, return_lse=return_lse, changes=locals())

    begin_forward = plan
    run_return_lse = functools.partialmethod(run, return_lse=True)
    forward_return_lse = functools.partialmethod(forward, return_lse=True)


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    """The decode wrapper in CUDA-graph mode."""

    def __init__(
        self,
        workspace_buffer: torch.Tensor,
        indptr_buffer: torch.Tensor,
        indices_buffer: torch.Tensor,
        last_page_len_buffer: torch.Tensor,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
    ) -> None:
        buffers = indptr_buffer, indices_buffer, last_page_len_buffer
        super().__init__(workspace_buffer, kv_layout, True, use_tensor_cores, *buffers)


def fast_decode_plan(
    self: BatchDecodeWithPagedKVCacheWrapper,
    indptr: torch.Tensor,
    indices: torch.Tensor,
    last_page_len: torch.Tensor,
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int,
    pos_encoding_mode: str = "NONE",
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    q_data_type: DTypeLike | None = None,
    kv_data_type: DTypeLike | None = None,
    data_type: DTypeLike | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    non_blocking: bool = True,
    fixed_split_size: int | None = None,
    disable_split_kv: bool = False,
    q_len_per_req: int = 1,
    global_override_indptr_cpu: torch.Tensor | None = None,
) -> None:
    """A wrapper's `plan`, which keeps the last one's `o_data_type` and `use_token_head_sf`.

    No plan reads the device back, so the host's copy of `indptr` is not needed.
    """
    arguments = dict(locals())
    del arguments["global_override_indptr_cpu"]
    arguments["q_data_type"] = q_data_type or data_type or "float16"
    with self._lock:
        # Not self.plan, which engines replace with this function.
        BatchDecodeWithPagedKVCacheWrapper.plan(
            **arguments,
            o_data_type=self._planned.o_data_type,
            use_token_head_sf=self._planned.use_token_head_sf,
        )
