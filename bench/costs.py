"""What libattn costs beside attention itself."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, Callable, Iterable, Iterator

import torch

import attn
from attn._library import call, lib, new_error
from attn._plan import Args
from case import Case, decodes
from contenders.libattn import config_of
from empty_kernel import empty_launch
from problem import Problem
from timing import Clock

SCHEDULED = Case("256 decodes", decodes(256, 1024))
# Of each hundred, one is a prefill and one is empty.
CROWDED = Case(
    "80,000 mixed requests",
    [({0: 64, 50: 0}.get(i % 100, 1), 64 + i * 37 % 4096) for i in range(80_000)],
)
LAUNCHED = dataclasses.replace(SCHEDULED, requests=decodes(4, 16))  # the host's part is the same


def _schedule_us(context: attn.Context, clock: Clock, case: Case) -> float:
    plan = attn.Plan(context, config_of(case))
    queries, keys = zip(*case.requests)

    def on_device(values: Iterable[int]) -> torch.Tensor:
        return torch.tensor(list(values), dtype=torch.int32, device=clock.device)

    kv_lens, q_offsets = on_device(keys), on_device(itertools.accumulate(queries, initial=0))
    return clock.call_us(lambda _: plan.schedule(q_offsets=q_offsets, kv_lens=kv_lens), 1)[0]


def _plan_costs(context: attn.Context, clock: Clock) -> Iterator[tuple[str, float]]:
    plans: list[attn.Plan] = []  # kept, so that destroying them is not timed

    def create() -> None:
        plans.append(attn.Plan(context, config_of(SCHEDULED)))

    yield "Creating the first plan", clock.host_us(create, samples=1)
    yield "Creating another plan", clock.host_us(create, samples=5)
    for case in (SCHEDULED, CROWDED):
        yield f"Scheduling {case.title}, on the device", _schedule_us(context, clock, case)


def _repeating(function: Any, arguments: Iterable[tuple[Any, ...]]) -> Callable[[], object]:
    """Calls that are compared all go through this, so that its own time cancels."""
    calls = itertools.cycle(arguments)
    return lambda: function(*next(calls))


def _run_costs(
    plan: attn.Plan, clock: Clock, runs: list[tuple[attn.Cache, torch.Tensor, torch.Tensor]]
) -> Iterable[tuple[str, float]]:
    """Each differs from the next by what one layer adds: Python, and then the library."""
    stream, bound, bare = plan.context._stream(None), [Args() for _ in runs], []
    for args, (cache, q, out) in zip(bound, runs):
        args.set(q, out, {})
        given = plan._handle, cache._struct(), args.struct, stream
        call(lib.attn_plan_run, *given)  # raises a failure, which the timed calls would ignore
        bare.append((*given, new_error()))
    calls = {
        "Host time of Plan.run": _repeating(plan.run, runs),
        "Host time of attn_plan_run, through cffi": _repeating(lib.attn_plan_run, bare),
    }
    if clock.device.type == "cuda":
        launch, arguments = empty_launch(stream)
        calls["Host time of launching an empty kernel"] = _repeating(launch, [arguments])
    return zip(calls, clock.host_in_turns_us(list(calls.values())))


def _host_costs(context: attn.Context, clock: Clock) -> Iterator[tuple[str, float]]:
    """Calls alternate between two layers, so that every address differs from the last."""
    p, case = Problem(LAUNCHED, clock.device, cache_bytes=0), LAUNCHED
    x, plan = p.index, attn.Plan(context, config_of(case))
    caches = [attn.Cache(k, v, pages=x.table) for k, v in zip(p.k, p.v)]
    plan.schedule(q_len=1, kv_lens=x.kv_lens)
    yield from _run_costs(plan, clock, list(zip(caches, p.q, p.out)))

    yield (
        "Host time of a new Cache",
        clock.host_us(lambda: attn.Cache(p.k[0], p.v[0], pages=x.table)),
    )
    table, tables = attn.Tensor(x.table), itertools.cycle([x.table[1:].clone(), x.table])
    yield (
        "Host time of Tensor.set, for a page table",
        clock.host_us(lambda: table.set(next(tables))),
    )

    from attn.flashinfer import BatchDecodeWithPagedKVCacheWrapper  # which no other figure needs

    workspace = torch.empty(128 << 20, dtype=torch.uint8, device=clock.device)
    wrapper = BatchDecodeWithPagedKVCacheWrapper(workspace)
    batch = (x.page_offsets, x.pages, x.last_page_len)
    sizes = (case.q_heads, case.kv_heads, case.dim, case.page_size)
    yield (
        "Host time of attn.flashinfer's plan",
        clock.host_us(lambda: wrapper.plan(*batch, *sizes, q_data_type=torch.bfloat16)),
    )
    layers = itertools.cycle(zip(p.q, zip(p.k, p.v), p.out))

    def run() -> None:
        q, kv, out = next(layers)
        wrapper.run(q, kv, out=out)

    yield "Host time of attn.flashinfer's run", clock.host_us(run)


def other_costs(context: attn.Context, clock: Clock) -> Iterator[tuple[str, float]]:
    """Names and microseconds. No plan must have been made before."""
    yield from _plan_costs(context, clock)
    yield from _host_costs(context, clock)
