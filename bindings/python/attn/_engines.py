"""What the back ends for vLLM and SGLang share: the version check, contexts and fault reports."""

from __future__ import annotations

import bisect
import collections
import functools
import inspect
import logging
from typing import Any, Iterator, NamedTuple, Sequence

import torch

from ._context import Context
from ._plan import Plan
from ._support import Config
from .constants import Device, Fault
from .errors import DeviceFaultError, UnsupportedError

# The faults whose index is a row of the batch.
_OF_A_ROW = Fault.Q_OFFSETS, Fault.KV_LEN, Fault.TABLE, Fault.PAGE_ID
# How far an engine's host may run ahead of its GPU.
_STEPS_IN_FLIGHT = 4
# The most calls between an engine's model runner and its back end.
_CALL_DEPTH = 8


def require_release(engine: str, found: str, known: str) -> None:
    """Refuse an engine of another major.minor than `known`, since its interfaces may differ."""
    if found.split(".")[:2] != known.split("."):
        raise UnsupportedError(
            f"libattn's back end is written for {engine} {known}.x, but this is {engine} {found}. "
            f"Install {engine} {known}, or a libattn that knows this release, or select another "
            "attention back end."
        )


@functools.lru_cache(maxsize=None)
def _context(kind: str, index: int) -> Context:
    if kind == "cuda":
        return Context(Device.CUDA, index)
    if kind == "cpu":
        return Context(Device.CPU, workers=torch.get_num_threads())
    raise UnsupportedError(f"libattn runs on CUDA and on the CPU, not on {kind}")


def context_on(device: torch.device) -> Context:
    """The context that all of an engine's layers on this device share."""
    index = device.index
    if index is None:
        index = torch.cuda.current_device() if device.type == "cuda" else 0
    return _context(device.type, index)


def callers_variables(name: str) -> Iterator[Any]:
    """The local variables of this name in the nearest callers.

    An engine's runner knows its requests' ids, but may not pass them on to a back end.
    """
    frame = inspect.currentframe()
    for _ in range(_CALL_DEPTH):
        frame = frame and frame.f_back
        if frame and name in frame.f_code.co_varnames + frame.f_code.co_cellvars:
            yield frame.f_locals.get(name)


class _Step(NamedTuple):
    requests: Sequence[str]
    offsets: Sequence[int]

    def culprit(self, fault: DeviceFaultError) -> str | None:
        row = fault.index
        if fault.fault == Fault.SLOT:  # its index is a token
            row = bisect.bisect_right(self.offsets, fault.index) - 1
        elif fault.fault not in _OF_A_ROW:
            return None
        return self.requests[row] if 0 <= row < len(self.requests) else None


class Watch:
    """Makes plans, and puts their faults and their context's in an engine's log, by request.

    Use it as a `with` block around calls. A fault is logged and then raised, since it means that
    the engine's tables are wrong. Nothing here waits for the GPU, whose faults therefore show a
    step or more late.
    """

    def __init__(self, device: torch.device, logger: logging.Logger) -> None:
        self.context = context_on(device)
        self._logger = logger
        self._plans: list[Plan] = []
        self._is_synchronous = device.type == "cpu"
        self._steps: collections.deque[_Step] = collections.deque(
            maxlen=1 if self._is_synchronous else _STEPS_IN_FLIGHT
        )

    def plan(self, config: Config) -> Plan:
        self._plans.append(Plan(self.context, config))
        return self._plans[-1]

    def begin_step(self, requests: Sequence[str], offsets: Sequence[int]) -> None:
        """Report earlier faults, and note each row's request and first token, where known."""
        self._check()
        self._steps.appendleft(_Step(requests, offsets))

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: Any, error: BaseException | None, _traceback: Any) -> None:
        if isinstance(error, DeviceFaultError):
            self._report(error)
        elif error is None and self._is_synchronous:
            self._check()

    def _check(self) -> None:
        try:
            self.context.check()
            for plan in self._plans:
                plan.check()
        except DeviceFaultError as fault:
            self._report(fault)
            raise

    def _report(self, fault: DeviceFaultError) -> None:
        suspects = [*filter(None, dict.fromkeys(step.culprit(fault) for step in self._steps))]
        place = f"request {' or '.join(suspects)}" if suspects else "a batch"
        fault.args = (f"libattn found a fault in {place}: {fault}",)
        self._logger.error("%s", fault)
