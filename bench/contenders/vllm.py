"""FlashAttention-3 and FlashMLA, as vLLM builds and calls them."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch

from case import RAGGED, Case
from contenders import Ways, split_mla_queries
from job import Run
from problem import Problem


class FlashAttention3:
    version = ""

    def __init__(self, module: Any) -> None:
        self._module = module

    @classmethod
    def load(cls) -> FlashAttention3:
        return cls(importlib.import_module("vllm.vllm_flash_attn"))

    def ways(self, case: Case) -> Ways:
        fp8_mla = case.mla and case.q_dtype == "e4m3"
        if case.q_dtype != case.kv_dtype or case.alibi or case.top_k or fp8_mla:
            return {}
        splits = {"split": 0} if case.max_q_len == 1 else {"split": 0, "unsplit": 1}
        return {name: functools.partial(self._set_up, splits=n) for name, n in splits.items()}

    def _set_up(self, p: Problem, *, splits: int) -> Run:
        """With `splits` of 0, it divides the keys as it sees fit."""
        x, case = p.index, p.case
        batch = {
            "cu_seqlens_q": x.q_offsets,
            "causal": case.causal,
            "window_size": (case.window - 1, 0) if case.window else (-1, -1),
            "num_splits": splits,
        }
        call = functools.partial(
            self._module.flash_attn_varlen_func,
            max_seqlen_q=case.max_q_len,
            max_seqlen_k=case.max_kv_len,
            softmax_scale=p.scale,
            softcap=float(case.soft_cap),
            s_aux=p.sinks.bfloat16() if case.sinks else None,
            fa_version=3,
            **batch,
        )
        if case.q_dtype == "e4m3":
            ones = torch.ones(len(case.requests), case.kv_heads, device=p.device)
            call = functools.partial(call, q_descale=ones, k_descale=ones, v_descale=ones)
        if case.page_size == RAGGED:
            call = functools.partial(call, cu_seqlens_k=x.token_offsets)
            return lambda i: call(p.q[i], p.k[i], p.v[i], out=p.out[i])

        q_v: Any = [None] * p.layers
        q: Any = p.q
        k = p.k
        if case.mla:  # q and k are the rotary channels, and q_v meets the values
            q_v, q = zip(*split_mla_queries(p))
            k = [pool[..., case.v_dim :] for pool in p.k]
        schedule = self._module.get_scheduler_metadata(
            *(len(case.requests), case.max_q_len, case.max_kv_len),
            *(case.q_heads, case.kv_heads, q[0].shape[-1]),
            x.kv_lens,
            qkv_dtype=q[0].dtype,
            headdim_v=case.out_dim,
            page_size=case.page_size,
            has_softcap=case.soft_cap > 0,
            **batch,
        )
        paged = {"seqused_k": x.kv_lens, "block_table": x.table, "scheduler_metadata": schedule}
        return lambda i: call(q[i], k[i], p.v[i], q_v=q_v[i], out=p.out[i], **paged)


class FlashMla:
    version = ""

    def __init__(self, module: Any, fp8_operators: Any) -> None:
        self._module, self._fp8_operators = module, fp8_operators

    @classmethod
    def load(cls) -> FlashMla:
        importlib.import_module("vllm._flashmla_extension_C")  # registers its operators
        module = importlib.import_module("vllm.third_party.flashmla.flash_mla_interface")
        return cls(module, torch.ops._flashmla_extension_C)

    def ways(self, case: Case) -> Ways:
        if case.kv_dtype == "deepseek" and case.top_k and case.max_q_len == 1:
            return {"sparse fp8": self._sparse_fp8}
        if not case.mla or case.q_dtype != case.kv_dtype:
            return {}
        if case.top_k:
            return {"sparse": self._sparse}
        return {"fp8": self._fp8} if case.q_dtype == "e4m3" else {"dense": self._dense}

    def _dense(self, p: Problem) -> Run:
        x, q = p.index, [p.by_request(q) for q in p.q]
        batch = (x.table, x.kv_lens, p.case.v_dim, self._module.get_mla_metadata()[0])
        call = functools.partial(
            self._module.flash_mla_with_kvcache, softmax_scale=p.scale, causal=True
        )
        return lambda i: call(q[i], p.k[i], *batch)[0]

    def _fp8(self, p: Problem) -> Run:
        x, case, q = p.index, p.case, [p.by_request(q) for q in p.q]
        operators, one = self._fp8_operators, torch.ones(1, device=p.device)
        rows = case.max_q_len * case.q_heads
        schedule = operators.get_mla_decoding_metadata_dense_fp8(x.kv_lens, rows, case.kv_heads)
        batch = (case.v_dim, x.kv_lens, x.table, p.scale, case.causal, *schedule, one, one)
        return lambda i: operators.fwd_kvcache_mla_fp8(q[i], p.k[i], *batch)[0]

    def _sparse(self, p: Problem) -> Run:
        slots, call = p.chosen_slots(), self._module.flash_mla_sparse_fwd
        return lambda i: call(p.q[i], p.k[i].flatten(0, 1), slots, p.scale, out=p.out[i])[0]

    def _sparse_fp8(self, p: Problem) -> Run:
        call = functools.partial(
            self._module.flash_mla_with_kvcache,
            softmax_scale=p.scale,
            is_fp8_kvcache=True,
            indices=p.chosen_slots(),
        )
        batch = (None, None, p.case.v_dim, self._module.get_mla_metadata()[0])
        return lambda i: call(p.q[i][:, None], p.pools[i][0].rows, *batch)[0]
