"""libattn alone, along one axis of a batch at a time, to find where it is far from the floor."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import random
import statistics
from typing import Any, Dict, Iterable

from case import Case, decodes, prompts
from contenders.libattn import Libattn, Prepared
from measure import Benchmark
from modules import Modules
from problem import Problem
from results import ANY_PLAN, DECODE_PLAN, OURS, Json

Line = Dict[float, Case]  # by the place on an axis

MAX_REQUESTS, MAX_PROMPT = 512, 16
REPLAYS = 3

COUNTS = (1, 2, 3, 9, 17, 33, 70, 140, 270, 512)
KEYS = (64, 256, 1000, 4096, 16384, 50000, 131072)
QUERIES = (1, 2, 4, 5, 8, 16, 17, 33, 48, 128, 512)
GROUPS = (1, 2, 3, 5, 7, 8, 12, 16)
PAGE_SIZES = (1, 2, 4, 8, 16, 24, 64, 256)
SIGMAS = (0, 0.5, 1, 2)
BASES = {"decode 32x2048": decodes(32, 2048), "prefill 2x2048": prompts(2, 2048)}


def _batch(requests: list[tuple[int, int]], **shape: Any) -> Case:
    return Case("", requests, **shape)


def capacity(case: Case) -> list[tuple[int, int]]:
    """The batch that fills the plan which a case's title names. Its size is an engine's."""
    return prompts(MAX_REQUESTS, MAX_PROMPT if case.title == ANY_PLAN else case.max_q_len)


def on_both_plans() -> dict[str, Case]:
    """Decodes, and drafts of up to 128 rows."""
    bases = ((1, 1024), (16, 1024), (1, 32768), (64, 4096))
    drafts = [(n, q, keys) for n, keys in ((1, 8192), (16, 4096)) for q in (1, 4, 5, 8)]
    ends = [(n, q, keys) for n, q, keys in drafts if q in (1, 8)]
    return {
        **{f"decode {n}x{keys}": _batch(decodes(n, keys)) for n, keys in bases},
        "decode 8/1 8x2048": _batch(decodes(8, 2048), q_heads=8, kv_heads=1),
        "decode 8/1 64x4096": _batch(decodes(64, 4096), q_heads=8, kv_heads=1),
        "decode dim 64 16x1024": _batch(decodes(16, 1024), dim=64),
        "decode dim 256 16x1024": _batch(decodes(16, 1024), dim=256),
        "decode fp8 cache 16x1024": _batch(decodes(16, 1024), kv_dtype="e4m3"),
        **{f"{n}x({q} on {keys})": _batch([(q, keys)] * n) for n, q, keys in drafts},
        **{
            f"{heads}/8 {n}x({q} on {keys})": _batch([(q, keys)] * n, q_heads=heads)
            for heads in (64, 128)
            for n, q, keys in ends
        },
        **{
            f"fp8 cache {n}x({q} on {keys})": _batch([(q, keys)] * n, kv_dtype="e4m3")
            for n, q, keys in ends
        },
    }


def _log_normal(count: int, mean: int, sigma: float) -> list[int]:
    """Lengths whose sum is at most count * mean, and nearly that."""
    generator = random.Random(0)
    weights = [generator.lognormvariate(0, sigma) for _ in range(count)]
    return [1 + int(count * (mean - 1) * weight / sum(weights)) for weight in weights]


def _by_unevenness(batches: Iterable[list[tuple[int, int]]]) -> Line:
    return {
        round(case.max_kv_len / statistics.mean(keys for _, keys in case.requests), 1): case
        for case in map(_batch, batches)
    }


def axes() -> dict[str, dict[str, Line]]:
    """Each axis's lines. Heads are 32/8 and pages hold 16 tokens, unless a name says otherwise."""
    return {
        "Requests": {
            "decode on 1024": {n: _batch(decodes(n, 1024)) for n in COUNTS},
            "decode 8/1 on 4096": {
                n: _batch(decodes(n, 4096), q_heads=8, kv_heads=1) for n in COUNTS
            },
        },
        "Keys": {
            f"decode, batch of {count}": {n: _batch(decodes(count, n)) for n in KEYS}
            for count in (1, 8)
        },
        "Queries a request": {
            "1 request on 8192": {n: _batch([(n, 8192)]) for n in (*QUERIES, 4096)},
            "16 requests on 4096": {n: _batch([(n, 4096)] * 16) for n in QUERIES},
        },
        "Head group": {
            name: {n: _batch(base, q_heads=8 * n) for n in GROUPS} for name, base in BASES.items()
        },
        "Page size": {
            name: {n: _batch(base, page_size=n) for n in PAGE_SIZES} for name, base in BASES.items()
        },
        "Longest / mean length": {
            "decode 64x2048, log-normal": _by_unevenness(
                [(1, n) for n in _log_normal(64, 2048, sigma)] for sigma in SIGMAS
            ),
            "prefill 16x512, log-normal": _by_unevenness(
                [(n, n) for n in _log_normal(16, 512, sigma)] for sigma in SIGMAS
            ),
            "decode 1 long + 63x512": _by_unevenness(
                decodes(1, n) + decodes(63, 512) for n in (4096, 16384, 131072)
            ),
        },
    }


class AtCapacity(Libattn):
    """libattn through the plan that a case's title names."""

    def set_up(self, p: Problem) -> Prepared:
        sized = copy.copy(p)  # the case sizes the plan, and the index is what it schedules
        sized.case = dataclasses.replace(p.case, requests=capacity(p.case))
        return super().set_up(sized)


class Sweep(Benchmark):
    """Adds "axes" and "plans" to the results, which tell what each of their cases is."""

    def __init__(self, options: argparse.Namespace, results: Json, modules: Modules) -> None:
        super().__init__(options, results, modules)
        self._clock.rested_replays = REPLAYS
        self._libraries = {OURS: AtCapacity(self._on_gpu, options.arch_cap)}
        self._cases = {}
        results["plans"] = {}
        for name, case in on_both_plans().items():
            results["plans"][name] = {
                plan: self._add(f"{name}, {plan}", case, plan) for plan in (ANY_PLAN, DECODE_PLAN)
            }
        results["axes"] = {
            axis: {
                line: {self._add(f"{line}, {axis} {x}", case): x for x, case in points.items()}
                for line, points in lines.items()
            }
            for axis, lines in axes().items()
        }

    def _add(self, name: str, case: Case, plan: str = ANY_PLAN) -> str:
        self._cases[name] = dataclasses.replace(case, title=plan)
        return name
