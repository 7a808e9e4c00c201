"""Multi-head latent attention."""

from __future__ import annotations

from typing import Any

import torch

from ..constants import RUN_LSE_BASE2
from ..errors import InvalidArgumentError, UnsupportedError
from ._latent import MLAPlanMetadata, Parts, check_choice, two_parts
from ._scales import Scale
from ._settings import positive, refuse
from ._wrapper import Wrapper

__all__ = ["BatchMLAPagedAttentionWrapper", "MLAPlanMetadata"]

_FP8 = torch.float8_e4m3fn, torch.float8_e5m2


class BatchMLAPagedAttentionWrapper(Wrapper):
    """Absorbed latent attention: all heads share keys whose latent part is also the values."""

    def __init__(
        self,
        float_workspace_buffer: torch.Tensor,
        use_cuda_graph: bool = False,
        qo_indptr: torch.Tensor | None = None,
        kv_indptr: torch.Tensor | None = None,
        kv_indices: torch.Tensor | None = None,
        kv_len_arr: torch.Tensor | None = None,
        backend: str = "auto",
        fp8q_backend: str = "auto",
    ) -> None:
        buffers = {
            "qo_indptr": qo_indptr,
            "kv_indptr": kv_indptr,
            "indices": kv_indices,
            "kv_len_arr": kv_len_arr,
        }
        super().__init__(
            float_workspace_buffer, "NHD", buffers, use_cuda_graph=use_cuda_graph, latent=True
        )
        self._lse_mode = "none"

    def plan(
        self,
        qo_indptr: torch.Tensor | None = None,
        kv_indptr: torch.Tensor | None = None,
        kv_indices: torch.Tensor | None = None,
        kv_len_arr: torch.Tensor | None = None,
        num_heads: int | None = None,
        head_dim_ckv: int | None = None,
        head_dim_kpe: int | None = None,
        page_size: int | None = None,
        causal: bool | None = None,
        sm_scale: float | None = None,
        q_data_type: torch.dtype | None = None,
        kv_data_type: torch.dtype | None = None,
        use_profiler: bool = False,
        *,
        metadata: MLAPlanMetadata | None = None,
        cum_seq_lens_q: torch.Tensor | None = None,
        block_tables: torch.Tensor | None = None,
        seq_lens: torch.Tensor | None = None,
        max_q_len: int | None = None,
        query_layout: str | None = None,
        kv_cache_layout: str | None = None,
        lse_mode: str = "none",
        output_dtype: torch.dtype | None = None,
        output_scale: str = "none",
        scale_mode: str = "default",
        skip_softmax: bool = False,
        enable_pdl: bool | None = None,
        use_sinks: bool = False,
    ) -> None:
        """Schedule a batch, from `metadata` or from its fields. Its tensors may be on the CPU."""
        layer = {
            "num_heads": num_heads,
            "head_dim_ckv": head_dim_ckv,
            "head_dim_kpe": head_dim_kpe,
            "page_size": page_size,
            "causal": causal,
            "sm_scale": sm_scale,
            "q_data_type": q_data_type,
            "kv_data_type": kv_data_type,
        }
        fields = (
            qo_indptr,
            kv_indptr,
            kv_indices,
            kv_len_arr,
            cum_seq_lens_q,
            block_tables,
            seq_lens,
        )
        with self._lock:
            self._settings = self._layer = None  # so that no run follows a plan that fails here
            for name, value in layer.items():
                if value is None:
                    raise InvalidArgumentError(f"{name}: plan needs it")
            refuse(skip_softmax=skip_softmax, output_scale=output_scale != "none")
            check_choice("query_layout", query_layout, None, "packed", "split")
            check_choice("kv_cache_layout", kv_cache_layout, None, "packed", "split")
            check_choice("lse_mode", lse_mode, "none", "base2", "basee")
            modes = "default", "kv-per-tensor", "bmm-scalar", "bmm-tensor"
            check_choice("scale_mode", scale_mode, *modes)
            if metadata is not None and any(field is not None for field in fields):
                raise InvalidArgumentError("metadata: give it or its fields, not both")
            self._plan(
                {**layer, "use_profiler": use_profiler, "has_sinks": use_sinks or None},
                (metadata or MLAPlanMetadata(*fields))._lists(),
                num_qo_heads=num_heads,
                num_kv_heads=1,
                head_dim_qk=(head_dim_ckv or 0) + (head_dim_kpe or 0),
                head_dim_vo=head_dim_ckv,
                o_data_type=output_dtype,
            )
            self._lse_mode = lse_mode

    def run(
        self,
        q_nope: torch.Tensor | None = None,
        q_pe: torch.Tensor | None = None,
        ckv_cache: torch.Tensor | None = None,
        kpe_cache: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        lse: torch.Tensor | None = None,
        return_lse: bool = False,
        profiler_buffer: torch.Tensor | None = None,
        kv_len: torch.Tensor | None = None,
        page_table: torch.Tensor | None = None,
        return_lse_base_on_e: bool = False,
        o_scale: float | None = None,
        *,
        query: Parts | None = None,
        kv_cache: Parts | None = None,
        ckv_scale: float | None = None,
        ckv_scale_arr: torch.Tensor | None = None,
        kpe_scale: float | None = None,
        q_scale: Scale = None,
        sinks: torch.Tensor | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        bmm1_scale: Scale = None,
        bmm2_scale: Scale = None,
    ) -> Any:
        """Compute one layer on caches of [pages, page_size, dim].

        `query` and `kv_cache` each hold the latent and the rotary part, as a pair or joined on the
        last axis. An fp8 cache needs its two scales, or else `bmm1_scale`, which replaces
        `sm_scale`, and `bmm2_scale`, which multiplies the output.
        """
        absent = profiler_buffer is kv_len is page_table is ckv_scale_arr is None
        if not absent or o_scale is not None or skip_softmax_threshold_scale_factor:
            refuse(profiler_buffer=profiler_buffer, kv_len=kv_len, page_table=page_table)
            refuse(o_scale=o_scale, ckv_scale_arr=ckv_scale_arr)
            refuse(skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor)
        settings = self._settings or self._current_settings()
        rotary_dim = settings.head_dim_kpe
        q_nope, q_pe = two_parts("query", query, q_nope, q_pe, settings)
        ckv_cache, kpe_cache = two_parts("kv_cache", kv_cache, ckv_cache, kpe_cache, settings)
        other_base = "base2" if return_lse_base_on_e else "basee"
        if self._lse_mode == other_base and (return_lse or lse is not None):
            raise InvalidArgumentError(f"return_lse_base_on_e: the plan has lse_mode={other_base}")

        scales: tuple[Scale, ...] = () if q_scale is None else (q_scale, None, None)
        if bmm1_scale is not None or bmm2_scale is not None:
            if (
                bmm1_scale is None
                or bmm2_scale is None
                or not ckv_scale is kpe_scale is q_scale is None
            ):
                raise InvalidArgumentError("bmm1_scale, bmm2_scale: give both, and no other scale")
            scales = None, bmm1_scale / positive("sm_scale", settings.scale), bmm2_scale
        elif ckv_cache.dtype in _FP8 and (ckv_scale is None or (kpe_scale is None and rotary_dim)):
            name = "ckv_scale" if ckv_scale is None else "kpe_scale"
            raise InvalidArgumentError(f"{name}: an fp8 cache needs it")
        elif ckv_scale is not None or kpe_scale is not None:
            latent = 1.0 if ckv_scale is None else positive("ckv_scale", ckv_scale)
            rotary = 1.0 if kpe_scale is None else positive("kpe_scale", kpe_scale)
            scales = q_scale, latent, latent
            if rotary != latent and rotary_dim:
                if q_pe.dtype in _FP8:
                    raise UnsupportedError("kpe_scale: with fp8 queries it must equal ckv_scale")
                q_pe = q_pe * (rotary / latent)  # a key has one scale, so the query makes it up
        return self._run(
            q_nope,
            (ckv_cache, ckv_cache),
            scales,
            out,
            lse,
            return_lse,
            sinks=sinks,
            tails=(q_pe, kpe_cache) if rotary_dim else (),
            flags=0 if return_lse_base_on_e else RUN_LSE_BASE2,
        )
