"""Clocks.

On a GPU, one CUDA graph makes many calls on successive layers, whose keys and values together are
four times the L2 cache. Events time its replays, and the median counts. Dense arithmetic slows a
card to its power limit within tens of milliseconds, so it rests between replays, unless the run is
sustained: then it replays for a second, and the second half counts.
"""

from __future__ import annotations

import math
import statistics
import time
from typing import Any, Callable

import torch

GRAPH_US = 2000  # about the least that a graph takes, so that its launch does not count
MAX_CALLS = 200
RESTED_REPLAYS = 7
SUSTAINED_US = 1e6
HOST_SAMPLES = 101


class Clock:
    """Times calls on the CPU, which serves to try the benchmark out. cpu.py compares CPU speeds."""

    def __init__(self, *, sustained: bool) -> None:
        self.device = torch.device("cpu")
        self.cache_bytes = 0  # that a case's layers should exceed
        self.rested_replays = RESTED_REPLAYS
        self._sustained = sustained

    def synchronize(self) -> None:
        """Wait for the device."""

    def _record(self, calls: Callable[[], None]) -> Callable[[], None]:
        return calls

    def _replay_us(self, replay: Callable[[], None], count: int) -> list[float]:
        return [self._wall_us(replay) for _ in range(count)]

    def _wall_us(self, call: Callable[[], object]) -> float:
        self.synchronize()
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) * 1e6

    def host_us(self, call: Callable[[], object], samples: int = HOST_SAMPLES) -> float:
        """The median time until a call returns, with the device idle before it."""
        times = [self._wall_us(call) for _ in range(samples)]
        self.synchronize()
        return statistics.median(times)

    def call_us(self, run: Callable[[int], Any], layers: int, rough_us: float) -> tuple[float, Any]:
        """The time of `run(layer)`, and what the timed calls made of the last layer."""
        calls = layers * max(math.ceil(min(GRAPH_US / rough_us, MAX_CALLS) / layers), 1)
        last = [run(0)]  # this call loads and compiles

        def rounds() -> None:
            for call in range(calls):
                last[0] = run(call % layers)

        replay = self._record(rounds)
        if last[0] is not None:
            last[0].fill_(math.nan if last[0].is_floating_point() else -1)
        warm_us = self._replay_us(replay, 2)[-1]
        if self._sustained:
            count = max(math.ceil(SUSTAINED_US / warm_us / 2), 3)
            times = self._replay_us(replay, 2 * count)[count:]
        else:
            times = []
            for _ in range(self.rested_replays):
                time.sleep(min(4e-6 * warm_us, 0.1))
                times += self._replay_us(replay, 1)
        return statistics.median(times) / calls, last[0]


class CudaClock(Clock):
    """Times calls on a GPU. It makes a stream current that can be captured."""

    def __init__(self, *, sustained: bool) -> None:
        super().__init__(sustained=sustained)
        self._cuda: Any = torch.cuda
        self.device = torch.device("cuda", 0)
        self.cache_bytes = 4 * self._cuda.get_device_properties(0).L2_cache_size
        self._cuda.set_stream(self._cuda.Stream())

    def synchronize(self) -> None:
        self._cuda.synchronize()

    def _record(self, calls: Callable[[], None]) -> Callable[[], None]:
        self.synchronize()
        graph = self._cuda.CUDAGraph()
        graph.capture_begin()
        try:
            calls()
        finally:
            graph.capture_end()
        replay: Callable[[], None] = graph.replay
        return replay

    def _replay_us(self, replay: Callable[[], None], count: int) -> list[float]:
        marks = [self._cuda.Event(enable_timing=True) for _ in range(count + 1)]
        self._cuda._sleep(10**6)  # keeps the GPU busy while the host queues the first replay
        for index, mark in enumerate(marks):
            if index:
                replay()
            mark.record()
        self.synchronize()
        return [1e3 * start.elapsed_time(end) for start, end in zip(marks, marks[1:])]
