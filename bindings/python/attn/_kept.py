"""The plans and scratch that calls without a plan keep for the next such call."""

from __future__ import annotations

import random
import sys
import threading
from typing import TYPE_CHECKING, Any, Callable, Hashable, Tuple, TypeVar

from ._arrays import Array, torch_uses_stream
from ._cache import BorrowedCache, Cache
from ._context import Context
from ._driver import capture_id
from ._plan import Plan, RunOptions
from ._streams import StreamLike, recording
from ._support import Config, query
from ._tensor import Tensor
from .constants import DType, Layout

if TYPE_CHECKING:
    from typing_extensions import Unpack

MOST_PLANS = 256  # none has scratch of its own
MOST_SCRATCHES = 16  # one for each thread and stream, of 128 MiB at most


class KeptPlan(Plan):
    """A plan of one thread and stream. `scratch` gives runs so many bytes, if it has none."""

    def __init__(
        self, context: Context, config: dict[str, Any], scratch: Callable[[int], Array] | None
    ) -> None:
        self._scratch = scratch
        super().__init__(context, Config(**{**config, "caller_scratch": scratch is not None}))
        self._scratch_bytes = query(context.target, self.config).scratch_bytes
        self._lengths: tuple[int, int, int] | None = None  # of the current schedule

    def _own(self, handle: Any, destroy: Callable[[Any], None]) -> None:
        """Only destroying a plan waits for its queued runs, so the scratch must outlive that."""

        def destroy_before_scratch(handle: Any, _scratch: object = self._scratch) -> None:
            destroy(handle)

        super()._own(handle, destroy_before_scratch)

    def schedule(self, **batch: Any) -> None:
        self._lengths = None
        super().schedule(**batch)

    def schedule_evenly(self, requests: int, q_len: int, kv_len: int, stream: int) -> None:
        """A model's layers repeat their lengths, so only the first needs a schedule."""
        if (requests, q_len, kv_len) != self._lengths:
            self.schedule(requests=requests, q_len=q_len, kv_len=kv_len, stream=stream)
            self._lengths = requests, q_len, kv_len

    def run(
        self,
        cache: Cache,
        q: Array,
        out: Array,
        *,
        stream: StreamLike | None = None,
        **options: Unpack[RunOptions],
    ) -> None:
        if self._scratch:
            options["scratch"] = self._scratch(self._scratch_bytes)
        lengths, self._lengths = self._lengths, None  # a failed run may need a new schedule
        super().run(cache, q, out, stream=stream, **options)
        self._lengths = lengths


class _SharedScratch:
    """One thread's runs on one stream never overlap, so all its plans can share."""

    def __init__(self, context: Context, stream: int) -> None:
        self._context, self._stream = context, stream
        self._tensor: Tensor | None = None

    def __call__(self, size: int) -> Tensor:
        if self._tensor is not None and self._tensor._shape[0] < size:
            self._context.synchronize(self._stream)
            self._tensor = None  # freed before its successor is allocated
        if self._tensor is None:
            self._tensor = self._context.empty([size], DType.U8)
        return self._tensor


Kept = Tuple[KeptPlan, BorrowedCache]
Value = TypeVar("Value")


class _Recent(threading.local):
    def __init__(self) -> None:
        self.plan: Plan | None = None  # of this thread's last call
        self.capture: int | None = None
        self.captured: dict[Hashable, Kept] = {}  # the plans of that capture


_plans: dict[Hashable, Kept] = {}
_scratches: dict[Hashable, _SharedScratch] = {}  # by context, thread and stream
_recent = _Recent()
_random = random.Random(0)


def _make_room(kept: dict[Hashable, Value], most: int) -> list[Value]:
    """Evict at random. By age, a loop over one entry too many would miss every time."""
    keys = list(kept)
    chosen = _random.sample(keys, max(len(keys) + 1 - most, 0))
    evicted = [kept.pop(key, None) for key in chosen]  # another thread may have been quicker
    return [value for value in evicted if value is not None]


def _shared_scratch(context: Context, thread: int, stream: int) -> _SharedScratch:
    """An evicted scratch takes its plans along, since they keep it."""
    key = context, thread, stream
    scratch = _scratches.get(key)
    if scratch is None:
        evicted = _make_room(_scratches, MOST_SCRATCHES)
        for name, (plan, _) in _plans.copy().items() if evicted else ():
            if plan._scratch in evicted:
                _plans.pop(name, None)
                plan.check()
        scratch = _scratches[key] = _SharedScratch(context, stream)
    return scratch


def _captured_plan(context: Context, stream: int, pooled: bool, config: dict[str, Any]) -> KeptPlan:
    """A graph may outlive the shared scratch, and be replayed on any stream, so it has its own.

    torch's graphs keep what is allocated while they record, and any graph keeps a plan's memory.
    """
    index = context.device_index
    if not pooled or stream in recording or not torch_uses_stream(index, stream):
        return KeptPlan(context, config, None)
    torch = sys.modules["torch"]
    return KeptPlan(context, config, lambda n: torch.empty(n, dtype=torch.uint8, device=index))


def capacity_for(count: int) -> int:
    """The next power of two, so that batches of similar sizes share a plan."""
    return 1 << (count - 1).bit_length()


def kept_plan(
    context: Context, layout: Layout, thread: int, stream: int, pooled: bool = True, **config: Any
) -> Kept:
    """A plan and a cache to borrow with, for this thread on this stream. Runs need no scratch.

    `pooled` says that the call allocates from torch anyway, so that a capture must be torch's.
    """
    capture = capture_id(context.device, context.device_index, stream)
    if capture != _recent.capture:
        _recent.capture, _recent.captured = capture, {}
    plans = _plans if capture is None else _recent.captured
    key = context, layout, thread, stream, pooled or capture is None, *config.items()
    kept = plans.get(key)
    if kept is None:
        for evicted, _ in _make_room(plans, MOST_PLANS):
            evicted.check()
        if capture is None:
            plan = KeptPlan(context, config, _shared_scratch(context, thread, stream))
        else:
            plan = _captured_plan(context, stream, pooled, config)
        kept = plans[key] = plan, BorrowedCache(layout)

    if kept[0] is not _recent.plan:  # whose own next call may be long in coming
        last, _recent.plan = _recent.plan, kept[0]
        if last:
            last.check()
    return kept


def check_kept_plans() -> None:
    """Raise the first fault that the kernels of any kept plan have found so far."""
    for plan, _ in (*_plans.copy().values(), *_recent.captured.values()):
        plan.check()


def release_memory() -> None:
    """Free the plans and scratch that `attention` keeps, and those of other calls with no plan.

    Later calls make them anew. Captured graphs and calls under way keep what they need.
    """
    plans = [*_plans.copy().values(), *_recent.captured.values()]
    _plans.clear()
    _scratches.clear()
    _recent.plan, _recent.captured = None, {}
    for plan, _ in plans:
        plan.check()
