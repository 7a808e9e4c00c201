#!/usr/bin/env python3
"""Time attn.jax beside both forms of jax.nn.dot_product_attention, on JAX's default device.

Each contender is one jitted chain of layers, in which a layer's output is the next one's queries.
A time is the median of several loops over that chain, divided by its calls.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import attn.jax

LAYERS, PAGE_SIZE, LOOPS, LOOP_SECONDS = 4, 16, 7, 0.03
CONTENDERS = "attn.jax", "paged", "cudnn", "xla"


class Case(NamedTuple):
    batch: int
    queries: int
    keys: int
    causal: bool = False
    window: int | None = None
    ragged: bool = False  # lengths run evenly from half of the padded one to all of it
    heads: tuple[int, int, int] = 32, 8, 128  # for queries, for keys, and their dim


GPU_CASES = {
    "prefill, 8 x 2,048": Case(8, 2048, 2048, causal=True),
    "prefill, 8 x 1,024 to 2,048": Case(8, 2048, 2048, causal=True, ragged=True),
    "prefill, 1 x 4,096, window 1,024": Case(1, 4096, 4096, causal=True, window=1024),
    "encoder, 32 x 512, 12 heads of 64": Case(32, 512, 512, heads=(12, 12, 64)),
    "decode, 64 x 2,048 to 4,096": Case(64, 1, 4096, ragged=True),
    "decode, 1 x 32,768": Case(1, 1, 32768),
}
CPU_CASES = {
    "prefill, 1 x 512": Case(1, 512, 512, causal=True),
    "decode, 4 x 512 to 1,024": Case(4, 1, 1024, ragged=True),
}


def lengths_of(case: Case) -> Any:
    least = case.keys // 2 if case.ragged else case.keys
    return np.linspace(least, case.keys, case.batch).astype(np.int32)


def dense_chain(attend: Callable[..., Any], case: Case, q: Any, caches: Any, lengths: Any) -> Any:
    options = {
        "is_causal": case.causal,
        "local_window_size": case.window and (case.window - 1, 0),
        "key_value_seq_lengths": lengths if case.ragged else None,
        "query_seq_lengths": lengths if case.ragged and case.queries > 1 else None,
    }
    for k, v in caches:
        q = attend(q, k, v, **options)
    return q


def paged_chain(q: Any, pools: Any, new: Any, batch: Any) -> Any:
    """A decode step, which unlike the other contenders also stores its new keys and values."""
    written = []
    for pair, rows in zip(pools, new):
        q, *pair = attn.jax.paged_attention(q, *rows, *pair, *batch, max_q_len=1)
        written.append(pair)
    return q[:, None], written


def compile_paged(case: Case, q: Any, caches: Any) -> Callable[[], Any]:
    """It has the dense contenders' keys, and stores each request's last one again."""
    lengths, requests = lengths_of(case), np.arange(case.batch + 1, dtype=np.int32)
    pools = [[x.reshape(-1, PAGE_SIZE, *x.shape[2:]).copy() for x in pair] for pair in caches]
    new = [[x[requests[:-1], lengths - 1] for x in pair] for pair in caches]
    pages = np.arange(len(pools[0][0]), dtype=np.int32).reshape(case.batch, -1)
    q, batch = q[:, 0], jax.device_put((pages, requests, lengths))
    chain = jax.jit(paged_chain, donate_argnums=1).lower(q, pools, new, batch).compile()

    def step() -> Any:
        out, pools[:] = chain(q, pools, new, batch)
        return out

    return step


def compile_contender(name: str, case: Case, q: Any, caches: Any) -> Callable[[], Any]:
    if name == "paged":
        return compile_paged(case, q, caches)
    attend: Callable[..., Any] = attn.jax.dot_product_attention
    if name != "attn.jax":
        own: Callable[..., Any] = jax.nn.dot_product_attention
        attend = functools.partial(own, implementation=name)
    arguments = q, caches, jnp.asarray(lengths_of(case))
    chain = jax.jit(functools.partial(dense_chain, attend, case)).lower(*arguments).compile()
    return functools.partial(chain, *arguments)


def compile_case(case: Case, on_gpu: bool) -> dict[str, Callable[[], Any]]:
    heads, kv_heads, dim = case.heads
    seeds = iter(jax.random.split(jax.random.key(0), 1 + 2 * LAYERS))

    def normal(tokens: int, count: int) -> Any:
        shape = case.batch, tokens, count, dim
        return jax.random.normal(next(seeds), shape, jnp.bfloat16 if on_gpu else jnp.float32)

    q = normal(case.queries, heads)
    caches = [[normal(case.keys, kv_heads) for _ in "kv"] for _ in range(LAYERS)]
    absent = {"paged": case.queries > 1, "cudnn": not on_gpu}
    names = [name for name in CONTENDERS if not absent.get(name)]
    with ThreadPoolExecutor() as pool:
        made = {name: pool.submit(compile_contender, name, case, q, caches) for name in names}
    for name, each in made.items():
        if name in ("cudnn", "xla") and each.exception():
            print(f"{name} cannot run {case}: {each.exception()}")
            names.remove(name)
    return {name: made[name].result() for name in names}


def microseconds(step: Callable[[], Any]) -> float:
    def loop(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            out = step()
        out.block_until_ready()
        return (time.perf_counter() - start) / count

    count = max(2, int(LOOP_SECONDS / loop(2)))
    return statistics.median(loop(count) for _ in range(LOOPS)) / LAYERS * 1e6


def report(title: str, steps: dict[str, Callable[[], Any]]) -> None:
    outs = [np.asarray(step()).astype(np.float32) for step in steps.values()]
    difference = max(np.linalg.norm(out - outs[0]) for out in outs) / np.linalg.norm(outs[0])
    cells = [f"{microseconds(steps[name]):,.0f}" if name in steps else "" for name in CONTENDERS]
    print("|", " | ".join([title, *cells, f"{difference:.0e}"]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("word", nargs="?", default="", help="run the cases whose titles have this")
    word = parser.parse_args().word
    on_gpu = jax.default_backend() == "gpu"
    cases = {k: v for k, v in (GPU_CASES if on_gpu else CPU_CASES).items() if word in k}
    if not cases:
        parser.error(f"no case has {word!r} in its title")
    with ThreadPoolExecutor() as pool:  # all compiling ends before any timing starts
        compiled = list(pool.map(functools.partial(compile_case, on_gpu=on_gpu), cases.values()))
    device, dtype = jax.devices()[0].device_kind, "bf16" if on_gpu else "f32"
    print(f"Microseconds a layer on {device}, JAX {jax.__version__}, {dtype}.")
    print("Unless named, 32/8 heads of 128. The difference is the largest relative L2 one.\n")
    print("| case |", " | ".join(CONTENDERS), "| difference |\n|---|--:|--:|--:|--:|--:|")
    for title, steps in zip(cases, compiled):
        report(title, steps)
    attn.jax.check()


if __name__ == "__main__":
    main()
