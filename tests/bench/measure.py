"""One run of the benchmark."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import json
import math
import multiprocessing
import sys
import time
import traceback
from typing import Any

import torch

import attn
import contenders
from cases import CASES, Case, resolve
from costs import other_costs
from problem import Problem
from report import NAMES, OURS, Json, cell
from timing import Clock, CudaClock

PACKAGES = {"flashinfer": "flashinfer", "fa3": "flash_attn_interface"}
DIED = "the process ended"


def _most_error(library: str, case: Case) -> float:
    """Some peers round their queries to fp8 along with the cache."""
    return 0.004 if library == OURS else 0.08 if case.fp8 else 0.01


def _progress(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


def _describe(failure: Exception) -> str:
    traceback.print_exception(type(failure), failure, failure.__traceback__)
    return f"{type(failure).__name__}: {failure}".splitlines()[0][:300]


class Benchmark:
    """Measures what `results` lacks.

    It saves them after each figure, and before it with a failure in its place, which stands if the
    process ends there.
    """

    def __init__(self, options: argparse.Namespace, results: Json, start: float) -> None:
        self._options, self.results, self._start = options, results, start
        self._cases = {name: CASES[name] for name in options.cases}
        if options.arch_cap:
            self._cases = {name: case.before_sm90() for name, case in self._cases.items()}
        self._resumed, self._on_gpu = "machine" in results, options.device == "cuda"
        if self._on_gpu and not torch.cuda.is_available():
            sys.exit("bench: torch finds no GPU; see cpu.py for the CPU")
        self._clock = (CudaClock if self._on_gpu else Clock)(sustained=options.sustained)
        kind = attn.Device.CUDA if self._on_gpu else attn.Device.CPU
        self._context = attn.Context(kind, arch_cap=options.arch_cap)
        self._software = [f"libattn {'.'.join(map(str, attn.version()))}"]
        self._software.append(f"torch {torch.__version__}")
        self._libraries: dict[str, Any] = {}
        for name in options.peers:
            try:
                if found := self._load(name):
                    self._libraries[name] = found
            except Exception as failure:
                self._skip(f"{NAMES[name]}: {_describe(failure)}")
        cap = f" as sm{options.arch_cap}" if options.arch_cap else ""
        self.results["machine"] = {
            "device": attn.device_info(kind).name + cap,
            "mode": "sustained" if options.sustained else "rested",
            "software": ", ".join(self._software),
            "tb_s": options.tb_s,
            "tflop_s": options.tflop_s,
        }

    def _skip(self, what: str) -> None:
        if what not in self.results["skipped"]:
            self.results["skipped"].append(what)
            _progress(f"skipped {what}")

    def _load(self, name: str) -> Any:
        if name == OURS:
            return contenders.Libattn(self._context)
        if name in PACKAGES and not importlib.util.find_spec(PACKAGES[name]):
            self._skip(f"{NAMES[name]}: it is not installed")
            return None
        if name == "flashinfer":
            module = contenders.import_flashinfer(self._options.flashinfer_modules)
            self._software.append(f"FlashInfer {module.__version__}")
            return contenders.FlashInfer(module)
        if name == "fa3":
            return contenders.FlashAttention3(importlib.import_module(PACKAGES[name]))
        if name == "cudnn":
            cudnn: Any = torch.backends.cudnn
            self._software.append(f"cuDNN {cudnn.version()}")
        return contenders.Sdpa()

    def _save(self) -> None:
        """By way of a second file, so that a run that is killed leaves a whole one."""
        draft = self._options.json.with_suffix(".draft")
        draft.write_text(json.dumps(self.results, indent=1))
        draft.replace(self._options.json)

    def _end_if_broken(self) -> None:
        """Raises if a kernel has faulted, after which this process cannot use the GPU."""
        self._clock.synchronize()

    def _time(self, library: str, problem: Problem, floor_us: float) -> Json | None:
        """The library's fastest way that is right, or else what became of its first."""
        times: list[Json] = []
        try:
            ways = self._libraries[library].ways(problem.case)
        except attn.Error as refusal:
            return {"failure": _describe(refusal)}
        for way, set_up in ways.items():
            try:
                rough_us = floor_us if self._on_gpu else math.inf
                us, out = self._clock.call_us(set_up(problem), problem.layers, rough_us)
                error = problem.error(out)
            except Exception as failure:
                times.append({"failure": _describe(failure)})
                continue
            right = error <= _most_error(library, problem.case)
            known = error if math.isfinite(error) else None  # JSON has no infinity
            times.append({"way": way, "us": us, "error": known, "right": right})
        return min(times, key=lambda t: t["us"] if t.get("right") else math.inf, default=None)

    def _measure(self, name: str, case: Case) -> None:
        memory_us = case.moved_bytes / self._options.tb_s / 1e6
        floor_us = max(memory_us, case.flops / self._options.tflop_s / 1e6)
        about = {"title": case.title, "paged": bool(case.page_size), "floor_us": floor_us}
        times = self.results["cases"].setdefault(name, {**about, "times": {}})["times"]
        problem = Problem(case, self._clock.device, self._clock.cache_bytes)
        for library in [library for library in self._libraries if library not in times]:
            times[library] = {"failure": DIED}
            self._save()
            if found := self._time(library, problem, floor_us):
                times[library] = found
                _progress(f"  {NAMES[library]} {cell(found)}", end="")
            else:
                del times[library]
            self._save()
            self._end_if_broken()

    def _measure_costs(self) -> None:
        remarks = self.results["skipped"]
        remarks.append(f"the remaining costs: {DIED}")
        self._save()
        try:
            for name, us in other_costs(self._context, self._clock):
                self.results["costs"][name] = us
                self._save()
                _progress(f"{name}: {us:,.1f} us")
            remarks.pop()
        except Exception as failure:
            remarks[-1] = f"the remaining costs: {_describe(failure)}"
        self._save()
        self._end_if_broken()

    def run(self) -> None:
        options, finished = self._options, list(self.results["cases"])[:-1]
        if options.costs and OURS in self._libraries and not self._resumed:
            self._measure_costs()
        for number, name in enumerate(self._cases, 1):
            if name in finished:
                continue
            case = resolve(self._cases[name], options.traces)
            if case is None:
                self._skip(f"{name}: --traces does not give its trace")
                continue
            _progress(f"[{number}/{len(self._cases)}] {name}:", end="")
            self._measure(name, case)
            torch.cuda.empty_cache()
            _progress(f"  ({time.monotonic() - self._start:.0f} s)")
        self._save()


def measure(options: argparse.Namespace, kind: type[Benchmark] = Benchmark) -> Json:
    """Runs the benchmark in a child process, and goes on in another whenever a library ends one.

    The children are forked, to import torch only once, so this process must not touch the GPU.
    """
    results: Json = {"cases": {}, "costs": {}, "skipped": []}
    start = time.monotonic()
    options.json.parent.mkdir(parents=True, exist_ok=True)
    options.json.unlink(missing_ok=True)

    def resume() -> None:
        kind(options, results, start).run()

    while True:
        child = multiprocessing.get_context("fork").Process(target=resume)
        child.start()
        child.join()
        saved: Json = json.loads(options.json.read_text()) if options.json.exists() else results
        if child.exitcode == 0:
            return saved
        if saved == results:
            sys.exit(f"bench: cannot go on, after a process ended with status {child.exitcode}")
        results = saved
