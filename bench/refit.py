"""Fits the cost model's rates to the device at hand, and prints the rows to paste.

The model takes the slowest of several limits, so it is not linear in its rates. Each experiment
here is designed to meet one limit alone. Its times are then a constant plus a multiple of each of
one or two unknowns, which least squares finds. A limit that a kernel never meets comes out too low:
two CPU threads cannot show what memory could give to 64.
"""

from __future__ import annotations

import dataclasses
import math
import os
import sys
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch

import attn
from case import Case, decodes
from contenders.libattn import Libattn
from measure import MOST_ERROR
from problem import Problem
from rates import Layer, Row, number, rows_of
from timing import Clock, CudaClock

# As in kernels/contract/loads.h.
INVARIANT_SPLIT_KEYS, INVARIANT_TEAM = 2048, 4
LEAST_STREAMED_BYTES = 64 << 20
MOST_UNCERTAINTY = 0.5  # a rate whose relative standard error is larger keeps its present value


class Workload(NamedTuple):
    case: Case
    sms: int  # that it runs on; on the CPU, threads
    # The multiple of each unknown in its time. An unknown is a field that ends in _ns, or the
    # reciprocal of another field.
    terms: dict[str, float]
    cold: bool = True  # whether its keys must come from memory


class Estimate(NamedTuple):
    value: float
    uncertainty: float  # the relative standard error


Timer = Callable[[Workload], float]  # in nanoseconds


def _batch(row: Row, requests: list[tuple[int, int]], invariant: bool = False) -> Case:
    return dataclasses.replace(row.layer.case, requests=requests, invariant=invariant)


def _whole_device(row: Row, sms: int, streamed_bytes: int) -> Iterator[Workload]:
    """A long decode for every warp of the device, so that memory limits them."""
    items = sms * row.blocks_per_sm * row.variant.decode_warps
    keys = 64 * math.ceil(streamed_bytes / _batch(row, decodes(items, 64)).cache_bytes)
    for multiple in (1, 2, 3, 4):
        case = _batch(row, decodes(items, multiple * keys))
        yield Workload(case, sms, {"memory": case.cache_bytes})


def _one_sm(row: Row) -> Iterator[Workload]:
    """Many waves of decodes on the workers of one SM, which have memory to themselves."""
    workers = row.blocks_per_sm
    for waves in (8, 32):
        for keys in (64, 256, 1024):
            case = _batch(row, decodes(waves * workers * row.variant.decode_warps, keys))
            terms = {"worker_memory": case.cache_bytes / workers, "decode_item_ns": waves}
            yield Workload(case, 1, terms)


def _one_request(row: Row, sms: int) -> Iterator[Workload]:
    """One decode on an idle device. Batch invariance fixes its team's warps, and splits it in two
    exactly if it is long. The splits need a worker each, to run side by side."""
    team = min(row.variant.decode_warps, INVARIANT_TEAM)
    for splits in range(1, 1 + min(2, sms * row.blocks_per_sm)):
        for eighths in (2, 4, 6, 8) if splits == 1 else (5, 6, 7, 8):
            keys = splits * INVARIANT_SPLIT_KEYS * eighths // 8
            case = _batch(row, decodes(1, keys), invariant=True)
            terms = {"warp_memory": case.cache_bytes / splits / team, "combine_ns": splits - 1}
            yield Workload(case, sms, terms)


def _whole_tiles(row: Row, sms: int) -> Iterator[Workload]:
    """Whole waves of full prefill tiles, all on the same keys, so that arithmetic limits them."""
    layer, tile_rows = row.layer.case, row.variant.tile_rows
    channels = row.variant.padded_channels or layer.dim + layer.out_dim
    for waves in (2, 6):
        queries = waves * sms * row.blocks_per_sm * tile_rows // layer.q_heads
        for blocks in (2, 8, 32):
            keys = blocks * row.variant.tile_keys
            flops = 2 * tile_rows * channels * keys
            terms = {"worker_flops": waves * flops, "prefill_item_ns": waves}
            yield Workload(_batch(row, [(queries, keys)]), sms, terms, cold=False)


def experiments(row: Row, sms: int, streamed_bytes: int) -> list[list[Workload]]:
    """`streamed_bytes` is more than the device's caches hold."""
    return [
        list(_whole_device(row, sms, streamed_bytes)),
        list(_one_sm(row)),
        list(_one_request(row, sms)),
        list(_whole_tiles(row, sms)),
    ]


def fit(workloads: Sequence[Workload], times: Sequence[float]) -> dict[str, Estimate]:
    """Minimises the squares of the relative errors. It leaves out an unknown that no workload has,
    or that does not come out positive."""
    fields = [name for name in workloads[0].terms if any(w.terms[name] for w in workloads)]
    terms = [[*(w.terms[name] for name in fields), 1] for w in workloads]
    wanted = torch.tensor(times, dtype=torch.float64)
    system = torch.tensor(terms, dtype=torch.float64) / wanted[:, None]
    scales = system.square().sum(0).sqrt()  # bytes and counts differ by many orders of magnitude
    inverse = torch.linalg.pinv(system / scales) / scales[:, None]
    solution = inverse.sum(1)
    variance = (system @ solution - 1).square().sum() / (len(workloads) - len(solution))
    errors = (variance * inverse.square().sum(1)).sqrt()
    return {
        name: Estimate(value if name.endswith("_ns") else 1 / value, error / value)
        for name, value, error in zip(fields, solution.tolist(), errors.tolist())
        if value > 0
    }


def refit(row: Row, sms: int, streamed_bytes: int, timer: Timer) -> dict[str, Estimate]:
    found = {}
    for workloads in experiments(row, sms, streamed_bytes):
        found.update(fit(workloads, [timer(workload) for workload in workloads]))
    return found


def report(row: Row, found: dict[str, Estimate]) -> str:
    trusted = {name: e.value for name, e in found.items() if e.uncertainty <= MOST_UNCERTAINTY}
    lines = [f"## {row.variant.kernel}", "", "| Rate | Now | Fitted |", "|---|--:|--:|"]
    for name, now in row.rates.items():
        fitted = "not measured" if name == "cache_mib" else "not determined"
        if name in trusted:
            fitted = f"{number(trusted[name])} ± {found[name].uncertainty:.0%}"
        lines.append(f"| {name} | {now:g} | {fitted} |")
    return "\n".join([*lines, "", f"For {row.file}:", "", row.line_with(trusted), ""])


class _Steered(Libattn):
    def __init__(self, on_gpu: bool, sms: int, layer: Layer) -> None:
        super().__init__(on_gpu, workers=sms)
        self._layer = layer

    def config(self, case: Case) -> Any:
        return self._layer.config(case)


def _timer(row: Row, clock: Clock, streamed_bytes: int) -> Timer:
    def time_ns(workload: Workload) -> float:
        p = Problem(workload.case, clock.device, streamed_bytes if workload.cold else 0)
        run = _Steered(clock.device.type == "cuda", workload.sms, row.layer).set_up(p)
        us, out = clock.call_us(run, p.layers)
        what = f"{len(p.case.requests)} x {p.case.requests[0]} on {workload.sms}, {run.kernel}"
        if run.kernel != row.variant.kernel:
            sys.exit(f"bench: {what}: this was meant for {row.variant.kernel}")
        if not p.error(out) <= MOST_ERROR:
            sys.exit(f"bench: {what}: the result is wrong")
        print(f"{what}: {us:.1f} µs", file=sys.stderr, flush=True)
        return 1e3 * us

    return time_ns


def main(device: str, sustained: bool) -> None:
    os.environ["ATTN_NO_SHORT_BATCHES"] = "1"  # so that every prefill experiment runs on tiles
    os.environ["ATTN_NO_EXPANSION"] = "1"  # and on the kernel that it is meant for
    on_gpu = device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        sys.exit("bench: torch finds no GPU; --device cpu refits the CPU's row")
    kind = attn.Device.CUDA if on_gpu else attn.Device.CPU
    target = attn.Context(kind).target
    try:
        rows = rows_of(target)
    except ValueError as reason:
        sys.exit(f"bench: {reason}")
    clock = (CudaClock if on_gpu else Clock)(sustained=sustained)
    streamed_bytes = max(clock.cache_bytes, LEAST_STREAMED_BYTES)
    print(f"# {attn.device_info(kind).name}, {target.workers} {'SMs' if on_gpu else 'threads'}\n")
    for row in rows:
        found = refit(row, target.workers, streamed_bytes, _timer(row, clock, streamed_bytes))
        print(report(row, found), flush=True)
