"""libattn itself, in this build or another."""

from __future__ import annotations

import dataclasses
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any, Iterator
from unittest import mock

import torch
from torch import Tensor

import attn
from case import LAYOUTS, RAGGED, Case
from contenders import Ways
from job import Run, frequencies
from pool import Pool
from problem import Problem, tree_of

# An engine makes one plan for all its steps, so no plan is smaller than this.
MAX_REQUESTS, MAX_TOKENS = 256, 2048
MOST_DRAFTED = 8  # an engine that verifies so many tokens a request, or fewer, bounds max_q_len


def import_build(package: Path, library: Path) -> Any:
    """Another build's Python package, beside this one's: each needs a library of its version."""
    spec = importlib.util.spec_from_file_location("attn_baseline", package / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with mock.patch.dict(os.environ, ATTN_LIBRARY=str(library)):
        spec.loader.exec_module(module)
    return module


def config_of(case: Case, api: Any = attn) -> Any:
    """It names nothing after 1.0 that the case does not need, so that 1.0 can be a baseline."""
    layout = LAYOUTS.get(case.kv_dtype)
    later: dict[str, Any] = {"selected_slots": True} if case.top_k else {}
    if layout is not None and layout.group:
        later.update(scale_group=layout.group, tail_dtype=layout.tail or api.DType.DEFAULT)
    inputs = {
        api.Input.SOFT_CAP: case.soft_cap,
        api.Input.SINKS: case.sinks,
        api.Input.ALIBI: case.alibi,
        api.Input.BIAS: case.bias or case.mask == "bias",
        api.Input.MASK: case.mask == "bits",
        api.Input.MASK | api.Input.POSITIONS: case.tree,
        api.Input.PREFIXES: case.shared,
        api.Input.TOKEN_SCALES: case.kv_dtype in ("u4x2", "fp8-by-token"),
        api.Input.ROPE: case.rope,
    }
    if case.write == "within":
        inputs[api.Input.NEW_KV] = True
    return api.Config(
        q_heads=case.q_heads,
        kv_heads=case.kv_heads,
        qk_dim=case.dim,
        v_dim=case.out_dim,
        q_dtype=case.q_dtype,
        k_dtype=layout.code if layout else case.kv_dtype,
        page_size=case.page_size,
        max_requests=max(len(case.requests), MAX_REQUESTS),
        max_tokens=max(case.tokens, MAX_TOKENS),
        max_q_len=case.max_q_len if case.max_q_len <= MOST_DRAFTED else 0,
        window=case.window,
        page_budget=case.top_k or case.page_budget,
        inputs=sum(flags for flags, wanted in inputs.items() if wanted),
        keep_first=case.kept,
        causal=case.causal and not case.mask and not case.top_k,
        mask_tail=case.tree,
        batch_invariant=case.invariant,
        **later,
    )


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A Run that knows its kernel."""

    run: Run
    kernel: str
    tier: str

    def __call__(self, layer: int) -> Tensor:
        return self.run(layer)


class Libattn:
    def __init__(self, on_gpu: bool, arch_cap: int = 0, api: Any = attn, workers: int = 0) -> None:
        self._api, self._arch_cap, self._workers = api, arch_cap, workers
        self._device = api.Device.CUDA if on_gpu else api.Device.CPU
        self._contexts: dict[int, Any] = {}
        self.version = f"libattn {'.'.join(map(str, api.version()))}"

    def context(self, arch_cap: int = 0) -> Any:
        cap = arch_cap or self._arch_cap
        if cap not in self._contexts:
            self._contexts[cap] = self._api.Context(
                self._device, workers=self._workers, arch_cap=cap
            )
        return self._contexts[cap]

    def config(self, case: Case) -> Any:
        return config_of(case, self._api)

    def ways(self, case: Case) -> Ways:
        return {"plan": self.set_up}

    def _bits(self, seen: Tensor) -> Tensor:
        bits = seen.new_empty((seen.numel() + 7) // 8, dtype=torch.uint8)
        self.context().mask_pack(seen.flatten(), bits)
        return bits

    def _inputs(self, p: Problem) -> tuple[dict[str, Any], dict[str, Any]]:
        """What the case's features add to the schedule, and to each run."""
        case, batch = p.case, {}
        args: dict[str, Any] = {"selected_pages": p.selected}
        if p.chosen is not None:
            args["selected_pages"] = p.chosen_slots().expand(-1, case.kv_heads, -1)
        if case.shared:
            group = [0, len(case.requests), case.shared]
            batch["prefixes"] = torch.tensor([group], dtype=torch.int32, device=p.device)
        if case.tree:
            tree = tree_of(case.max_q_len, p.device)
            batch["positions"] = (p.index.kv_lens[:, None] - len(tree) + tree.sum(1) - 1).flatten()
            args["mask"] = self._bits(tree)
        if case.mask:
            queries, keys = case.requests[0]
            seen = torch.ones(queries, keys, dtype=torch.bool, device=p.device).tril(keys - queries)
            bias = seen.to(p.out[0].dtype).log().flatten()
            args["mask"] = self._bits(seen) if case.mask == "bits" else bias
        if p.bias is not None:
            args["mask"] = p.bias.flatten()
        if case.soft_cap:
            args["soft_cap"] = case.soft_cap
        if case.sinks:
            args["sinks"] = p.sinks
        if case.alibi:
            args["alibi_slopes"] = p.slopes
        if case.rope:
            args["rope_frequencies"] = frequencies(case.dim, p.device)
        return batch, args

    def _fields(self, name: str, pool: Pool) -> dict[str, Any]:
        """A cache's fields for its "k" or "v"."""
        codes = self._typed(pool.codes, pool.packed)
        scales = self._typed(pool.scales, pool.scale_dtype)
        rest = {"scale": pool.scale, "scales": scales, "zeros": pool.zeros, "tail": pool.tail}
        return {name: codes, **{f"{name}_{field}": x for field, x in rest.items() if x is not None}}

    def _typed(self, array: Tensor | None, dtype: str) -> Any:
        return self._api.Tensor(array, dtype=dtype) if dtype else array

    def _caches(self, p: Problem) -> Iterator[Any]:
        more: dict[str, Any] = {"layout": self._api.Layout.RAGGED}
        if p.case.page_size != RAGGED:
            more = {"pages": p.index.table}
        for k, v in p.pools:
            if p.case.quest:
                more["k_min"], more["k_max"] = k.codes.aminmax(dim=1)
            yield self._api.Cache(**self._fields("k", k), **self._fields("v", v), **more)

    def set_up(self, p: Problem) -> Prepared:
        x, context = p.index, self.context(p.case.arch_cap)
        plan = self._api.Plan(context, self.config(p.case))
        caches, (batch, args) = list(self._caches(p)), self._inputs(p)
        plan.schedule(q_offsets=x.q_offsets, kv_lens=x.kv_lens, **batch)
        if p.case.quest:
            pages = args["selected_pages"] = torch.full_like(args["selected_pages"], -1)
            scores = torch.empty(*pages.shape[:2], x.table.shape[1], device=p.device)
            newest = x.kv_lens - 1
        if p.case.write:  # the rows that the cache already holds, so that the result stays right
            slots = torch.empty_like(x.kv_lens)
            plan.slots(caches[0], slots=slots)
            new_k, new_v = ([c.flatten(0, 1)[slots.long()] for c in side] for side in (p.k, p.v))

        def run(i: int) -> Tensor:
            if p.case.quest:
                context.pages_select(caches[i], p.q[i], newest, scores=scores, pages=pages)
            if p.case.write == "apart":
                context.kv_write(caches[i], new_k[i], new_v[i], slots)
            if p.case.write == "within":
                args.update(new_k=new_k[i], new_v=new_v[i])
            plan.run(caches[i], p.q[i], p.out[i], **args)
            return p.out[i]

        support = plan.inspect(caches[0], p.q[0], p.out[0], **args)
        return Prepared(run, support.kernel, support.tier.name.lower())
