"""Clocks.

A call's time is what it adds to a layer. On a GPU, one CUDA graph makes many calls on successive
layers, whose keys and values together are four times the L2 cache. Before each call comes the rest
of a layer, whose own time is subtracted: so a call starts cold, and cannot overlap the last one.

Events time the graph's replays, and the median counts. Dense arithmetic slows a card to its power
limit within tens of milliseconds, so it rests between replays, unless the run is sustained: then it
replays for a second, and the second half counts.
"""

from __future__ import annotations

import gc
import math
import statistics
import time
from typing import Any, Callable, Sequence

import torch

GRAPH_US = 3000  # about the least that a graph takes, so that its launch does not count
MAX_CALLS = 200
REST_CALLS = 96
RESTED_REPLAYS = 7
RESTED_US = 5e5  # a graph gets fewer replays if they would take longer than this
SUSTAINED_US = 1e6
HOST_SAMPLES = 101
HOST_TURNS = 100
HOST_SAMPLES_A_TURN = 20

Call = Callable[[int], Any]  # of a layer
Replay = Callable[[], None]


class Clock:
    """Times calls on the CPU, which serves to try the benchmark out. cpu.py compares CPU speeds."""

    def __init__(self, *, sustained: bool) -> None:
        self.device = torch.device("cpu")
        self.cache_bytes = 0  # that a case's layers should exceed
        self.rested_replays = RESTED_REPLAYS
        self.rest_us = 0.0  # of a layer, without the call
        self._sustained = sustained

    def synchronize(self) -> None:
        """Wait for the device. Raises if this process can no longer use it."""

    def _rest_of_layer(self, call: int) -> None:
        """What a model does between two calls."""

    def _record(self, calls: Replay) -> Replay:
        return calls

    def _replay_us(self, replay: Replay, count: int) -> list[float]:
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

    def host_in_turns_us(self, calls: Sequence[Callable[[], object]]) -> list[float]:
        """The same for calls that take turns, so that a drift of the host reaches them all.

        A turn has many samples, since its first finds the processor's caches full of another call.
        """
        times: list[list[float]] = [[] for _ in calls]
        for _ in range(HOST_TURNS):
            for call, own in zip(calls, times):
                own += [self._wall_us(call) for _ in range(HOST_SAMPLES_A_TURN)]
        self.synchronize()
        return [statistics.median(own) for own in times]

    def rough_us(self, run: Call) -> float:
        """The time of one call, with its launch."""
        run(0)  # this call loads code
        return self._replay_us(lambda: run(0), 1)[0]

    def calls_of_graph(self, run: Call, layers: int) -> int:
        """How many calls a graph needs, in whole rounds over the layers."""
        rough_us = self.rough_us(run) + self.rest_us
        return layers * math.ceil(min(GRAPH_US / rough_us, MAX_CALLS) / layers)

    def _layers(self, run: Call, layers: int, calls: int) -> tuple[Replay, list[Any]]:
        """A graph of so many calls, and a list that holds the output of its last."""
        self._rest_of_layer(0)  # first calls allocate, which a graph should not
        last = [run(0)]

        def rounds() -> None:
            for call in range(calls):
                self._rest_of_layer(call)
                last[0] = run(call % layers)

        return self._record(rounds), last

    def _rested_us(self, graphs: Sequence[Replay], most_replays: int = 0) -> list[float]:
        """The graphs take turns, so that a drift of the card reaches them all."""
        warm_us = max(self._replay_us(graph, 1)[0] for graph in graphs)
        times: list[list[float]] = [[] for _ in graphs]
        for _ in range(min(most_replays or self.rested_replays, math.ceil(RESTED_US / warm_us))):
            for graph, own in zip(graphs, times):
                time.sleep(min(4e-6 * warm_us, 0.1))
                own += self._replay_us(graph, 1)
        return [statistics.median(own) for own in times]

    def _sustained_us(self, graph: Replay) -> float:
        count = math.ceil(SUSTAINED_US / self._replay_us(graph, 2)[-1] / 2)
        return statistics.median(self._replay_us(graph, 2 * count)[count:])

    def _per_call_us(self, graphs: Sequence[Replay], calls: int, replays: int = 0) -> list[float]:
        times = (
            map(self._sustained_us, graphs) if self._sustained else self._rested_us(graphs, replays)
        )
        return [us / calls - self.rest_us for us in times]

    def call_us(self, run: Call, layers: int) -> tuple[float, Any]:
        """The time of `run(layer)`, and what the timed calls made of the last layer."""
        calls = self.calls_of_graph(run, layers)
        graph, last = self._layers(run, layers, calls)
        if last[0] is not None:
            last[0].fill_(math.nan if last[0].is_floating_point() else -1)
        return self._per_call_us([graph], calls)[0], last[0]

    def in_turns_us(
        self, runs: Sequence[Call], layers: int, calls: int, replays: int
    ) -> list[float]:
        """The times of several runs, from graphs of equal length that take turns."""
        graphs = [self._layers(run, layers, calls)[0] for run in runs]
        return self._per_call_us(graphs, calls, replays)


class CudaClock(Clock):
    """Times calls on a GPU. It makes a stream current that can be captured."""

    def __init__(self, *, sustained: bool) -> None:
        super().__init__(sustained=sustained)
        self._cuda: Any = torch.cuda
        self.device = torch.device("cuda", 0)
        self.cache_bytes = 4 * self._cuda.get_device_properties(0).L2_cache_size
        self._cuda.set_stream(self._cuda.Stream())
        self._capture_failed = False
        # A product of 16 tokens with weights that exceed L2, and a small elementwise kernel.
        self._weights = torch.randn(3, 8192, 4096, dtype=torch.bfloat16, device=self.device)
        self._x = torch.randn(16, 4096, dtype=torch.bfloat16, device=self.device)
        self._y = self._x.new_empty(16, 8192)
        self.rest_us = self._time_rest()

    def _time_rest(self) -> float:
        return self._rested_us([self._layers(lambda _: None, 1, REST_CALLS)[0]])[0] / REST_CALLS

    def synchronize(self) -> None:
        self._cuda.synchronize()
        if self._capture_failed:  # torch's generator and allocator may still be capturing
            raise RuntimeError("a capture has failed in this process")

    def _rest_of_layer(self, call: int) -> None:
        torch.mm(self._x, self._weights[call % len(self._weights)].T, out=self._y)
        self._y.neg_()

    def _record(self, calls: Replay) -> Replay:
        self.synchronize()
        graph = self._cuda.CUDAGraph()
        gc.disable()  # a finaliser that frees device memory would spoil the capture
        graph.capture_begin()
        try:
            calls()
        finally:
            self._capture_failed = True
            graph.capture_end()
            self._capture_failed = False
            gc.enable()
        replay: Replay = graph.replay
        return replay

    def _replay_us(self, replay: Replay, count: int) -> list[float]:
        marks = [self._cuda.Event(enable_timing=True) for _ in range(count + 1)]
        self._cuda._sleep(10**6)  # keeps the GPU busy while the host queues the first replay
        for index, mark in enumerate(marks):
            if index:
                replay()
            mark.record()
        self.synchronize()
        return [1e3 * start.elapsed_time(end) for start, end in zip(marks, marks[1:])]


class BackToBackClock(CudaClock):
    """Puts nothing between the calls, as the peers' own benchmarks do."""

    def _rest_of_layer(self, call: int) -> None:
        pass

    def _time_rest(self) -> float:
        return 0.0
