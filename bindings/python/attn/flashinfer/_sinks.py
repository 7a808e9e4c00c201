"""The wrappers whose `run` takes attention sinks by position.

Their constructors' types, dims and window choose what FlashInfer compiles. Those of `plan` apply.
"""

from __future__ import annotations

import functools
from typing import Any, Sequence

import torch

from ..errors import InvalidArgumentError
from ._layouts import PagedCache
from ._settings import refuse
from ._wrapper import Wrapper
from .decode import BatchDecodeWithPagedKVCacheWrapper
from .prefill import BatchPrefillWithPagedKVCacheWrapper


def _take_sinks(wrapper: Wrapper, args: Sequence[Any], options: dict[str, Any]) -> None:
    """Move the sinks and the scale that follow the cache into the options and the settings."""
    if not args:
        return
    if len(args) != 2 or options.get("sinks") is not None:
        raise InvalidArgumentError("args: the cache must be followed by the sinks and sm_scale")
    options["sinks"] = args[0]
    wrapper._select({"sm_scale": float(args[1])})


class BatchAttentionWithAttentionSinkWrapper(BatchPrefillWithPagedKVCacheWrapper):
    """The paged prefill wrapper, run as `run(q, paged_kv_cache, sinks, sm_scale)`."""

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
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        q_data_type: torch.dtype = torch.bfloat16,
        kv_data_type: torch.dtype = torch.bfloat16,
        head_dim_qk: int = 128,
        head_dim_vo: int = 128,
        window_left: int = -1,
    ) -> None:
        refuse(pos_encoding_mode=pos_encoding_mode != "NONE")
        lists = qo_indptr_buf, paged_kv_indptr_buf, paged_kv_indices_buf, paged_kv_last_page_len_buf
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph, *lists, custom_mask_buf)

    def run(self, q: torch.Tensor, paged_kv_cache: PagedCache, *args: Any, **options: Any) -> Any:
        """Compute one layer. The sinks are a logit for each query head."""
        with self._lock:
            _take_sinks(self, args, options)
            return super().run(q, paged_kv_cache, **options)

    run_return_lse = functools.partialmethod(run, return_lse=True)


class BatchDecodeWithAttentionSinkWrapper(BatchDecodeWithPagedKVCacheWrapper):
    """The decode wrapper, run as `run(q, paged_kv_cache, sinks, sm_scale)`."""

    def __init__(
        self,
        float_workspace_buffer: torch.Tensor,
        kv_layout: str = "NHD",
        backend: str = "auto",
        q_data_type: torch.dtype = torch.bfloat16,
        kv_data_type: torch.dtype = torch.bfloat16,
        head_dim_qk: int = 128,
        head_dim_vo: int = 128,
        window_left: int = -1,
        **kwargs: Any,
    ) -> None:
        super().__init__(float_workspace_buffer, kv_layout, use_tensor_cores=True, **kwargs)

    def run(self, q: torch.Tensor, paged_kv_cache: PagedCache, *args: Any, **options: Any) -> Any:
        """Compute one layer. The sinks are a logit for each query head."""
        with self._lock:
            _take_sinks(self, args, options)
            return super().run(q, paged_kv_cache, **options)

    run_return_lse = functools.partialmethod(run, return_lse=True)
