"""Times vLLM on libattn and on its FlashAttention-3, in turns, and prints a Markdown table.

The model has Qwen3-8B's shape and dummy weights. The defaults need an sm90 GPU with 80 GB.
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, Dict, List, Tuple

import timed_engine
from timed_engine import Request

sys.path.append(str(Path(__file__).resolve().parents[2] / "bench"))
from traces import read_trace

Workloads = Dict[str, List[Request]]
Rates = Dict[Tuple[str, str], List[float]]  # by workload and engine, each run's tokens a second

TRACE_REQUESTS = 300
TRACE = f"The trace's first {TRACE_REQUESTS} requests"
FIXED = {
    "8 requests, 16,000 in and 200 out": [Request(16000, 200)] * 8,
    "1 request, 1,000 in and 300 out": [Request(1000, 300)],
}
FA3, OURS, FP8 = "FA3", "libattn", "libattn, fp8 cache"
ENGINES: dict[str, dict[str, Any]] = {
    FA3: {"attention_backend": "FLASH_ATTN", "attention_config": {"flash_attn_version": 3}},
    OURS: {"attention_backend": "LIBATTN"},
    FP8: {"attention_backend": "LIBATTN", "kv_cache_dtype": "fp8"},
}
KERNELS_SHOWN = 12


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def trace(path: str) -> list[Request]:
    try:
        requests = [Request(*lengths) for lengths in read_trace(Path(path))[:TRACE_REQUESTS]]
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if len(requests) < TRACE_REQUESTS:
        raise argparse.ArgumentTypeError(f"{path} has fewer than {TRACE_REQUESTS} requests")
    return requests


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--trace", type=trace, metavar="CSV", help="adds an Azure trace, with an fp8 cache too")
    add("--runs", type=count, default=3, help="of each workload on each engine")
    add("--layers", type=count, default=36)
    add("--cache-gib", type=count, default=20, help="each engine's KV cache")
    add("--profile", action="store_true", help="run once more, and list the GPU's time by kernel")
    return parser.parse_args()


class Engine:
    """A process with vLLM in it, which takes the GPU's memory only once it is started."""

    def __init__(self, name: str, arguments: argparse.Namespace) -> None:
        self.name, self._arguments = name, arguments
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.version = self._process.submit(timed_engine.import_vllm)

    def start(self) -> None:
        options = {**ENGINES[self.name], "kv_cache_memory_bytes": self._arguments.cache_gib << 30}
        self.gpu = self._process.submit(timed_engine.start, self._arguments.layers, options)

    def rate(self, requests: list[Request]) -> float:
        seconds = self._process.submit(timed_engine.serve, requests).result()
        return sum(map(sum, requests)) / seconds

    def profile(self, requests: list[Request]) -> dict[str, float]:
        return self._process.submit(timed_engine.profile, requests).result()

    def stop(self) -> None:
        """Returns once its memory is free. vLLM's own shutdown needs a later torch than 2.11."""
        self._process.submit(os._exit, 0)
        self._process.shutdown()


def measure(engines: list[Engine], workloads: Workloads, arguments: argparse.Namespace) -> Rates:
    """The engines take turns, and change places after each run."""
    for engine in engines:
        engine.start()
    for engine in engines:
        print(f"{engine.name}: vLLM {engine.version.result()}, {engine.gpu.result()}", flush=True)
    rates: Rates = {}
    for run, (title, requests) in itertools.product(range(arguments.runs), workloads.items()):
        for engine in engines[:: -1 if run % 2 else 1]:
            rate = engine.rate(requests)
            rates.setdefault((title, engine.name), []).append(rate)
            print(f"{title}, {engine.name}: {rate:,.1f} tokens/s", file=sys.stderr)
    if arguments.profile:
        for (title, requests), engine in itertools.product(workloads.items(), engines):
            print_profile(f"{title}, {engine.name}", engine.profile(requests))
    return rates


def print_profile(title: str, seconds: dict[str, float]) -> None:
    print(f"\n{title}: {sum(seconds.values()) * 1e3:,.0f} ms")
    for name in sorted(seconds, key=lambda x: -seconds[x])[:KERNELS_SHOWN]:
        print(f"{seconds[name] * 1e3:10,.1f}  {name[:88]}", flush=True)


def print_row(title: str, base: list[float], ours: list[float]) -> None:
    cells = (f"{median(x):,.0f} ({min(x):,.0f} to {max(x):,.0f})" for x in (base, ours))
    print(f"| {title} | {' | '.join(cells)} | {median(ours) / median(base):.3f} |", flush=True)


def print_header(base: str, ours: str) -> None:
    print(f"\n| Tokens/s: median (range) | {base} | {ours} | Ratio |\n|---|--:|--:|--:|")


def main() -> None:
    arguments = parse_arguments()
    traced = {TRACE: arguments.trace} if arguments.trace else {}
    workloads = {**traced, **FIXED}
    pair = [Engine(FA3, arguments), Engine(OURS, arguments)]
    with_fp8 = Engine(FP8, arguments) if traced else None
    rates = measure(pair, workloads, arguments)
    print_header(FA3, OURS)
    for title in workloads:
        print_row(title, rates[title, FA3], rates[title, OURS])
    for engine in pair:
        engine.stop()
    if with_fp8:  # it comes last, since three engines do not fit
        rates.update(measure([with_fp8], traced, arguments))
        print_header(OURS, FP8)
        print_row(TRACE, rates[TRACE, OURS], rates[TRACE, FP8])
        with_fp8.stop()


if __name__ == "__main__":
    main()
