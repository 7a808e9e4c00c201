"""One run of the benchmark."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import json
import math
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


def _most_error(library: str, case: Case) -> float:
    """Some peers round their queries to fp8 along with the cache."""
    return 0.004 if library == OURS else 0.08 if case.fp8 else 0.01


def _progress(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


class Benchmark:
    """Measures, and saves the results after each figure."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._start = options, time.monotonic()
        self._on_gpu = options.device == "cuda"
        self._clock = (CudaClock if self._on_gpu else Clock)(sustained=options.sustained)
        kind = attn.Device.CUDA if self._on_gpu else attn.Device.CPU
        self._context = attn.Context(kind, arch_cap=options.arch_cap)
        self._software = [f"libattn {'.'.join(map(str, attn.version()))}"]
        self._software.append(f"torch {torch.__version__}")
        self.results: Json = {"cases": {}, "costs": {}, "skipped": []}
        self._libraries = {name: found for name in options.peers if (found := self._load(name))}
        cap = f" as sm{options.arch_cap}" if options.arch_cap else ""
        self.results["machine"] = {
            "device": attn.device_info(kind).name + cap,
            "mode": "sustained" if options.sustained else "rested",
            "software": ", ".join(self._software),
            "tb_s": options.tb_s,
            "tflop_s": options.tflop_s,
        }

    def _skip(self, what: str) -> None:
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

    def _survive(self, failure: Exception) -> str:
        """Show and describe a failure. It raises if the GPU can no longer be used."""
        traceback.print_exception(type(failure), failure, failure.__traceback__)
        self._clock.synchronize()
        return f"{type(failure).__name__}: {failure}".splitlines()[0][:300]

    def _time(self, library: str, problem: Problem, floor_us: float) -> Json | None:
        """The library's fastest way that is right, or else what became of its first."""
        times: list[Json] = []
        for way, set_up in self._libraries[library].ways(problem.case).items():
            try:
                rough_us = floor_us if self._on_gpu else math.inf
                us, out = self._clock.call_us(set_up(problem), problem.layers, rough_us)
                error = problem.error(out)
            except Exception as failure:
                times.append({"failure": self._survive(failure)})
                continue
            right = error <= _most_error(library, problem.case)
            known = error if math.isfinite(error) else None  # JSON has no infinity
            times.append({"way": way, "us": us, "error": known, "right": right})
        return min(times, key=lambda t: t["us"] if t.get("right") else math.inf, default=None)

    def _measure(self, name: str, case: Case) -> None:
        memory_us = case.moved_bytes / self._options.tb_s / 1e6
        floor_us = max(memory_us, case.flops / self._options.tflop_s / 1e6)
        times: Json = {}
        self.results["cases"][name] = {
            "title": case.title,
            "paged": bool(case.page_size),
            "floor_us": floor_us,
            "times": times,
        }
        problem = Problem(case, self._clock.device, self._clock.cache_bytes)
        for library in self._libraries:
            if found := self._time(library, problem, floor_us):
                times[library] = found
                self._save()
                _progress(f"  {NAMES[library]} {cell(found)}", end="")

    def _measure_costs(self) -> None:
        try:
            for name, us in other_costs(self._context, self._clock):
                self.results["costs"][name] = us
                self._save()
                _progress(f"{name}: {us:,.1f} us")
        except Exception as failure:
            self._skip(f"the remaining costs: {self._survive(failure)}")

    def run(self) -> None:
        options = self._options
        if options.costs and OURS in self._libraries:
            self._measure_costs()
        for number, name in enumerate(options.cases, 1):
            case = resolve(CASES[name], options.traces)
            if case is None:
                self._skip(f"{name}: --traces does not give its trace")
                continue
            _progress(f"[{number}/{len(options.cases)}] {name}:", end="")
            self._measure(name, case)
            torch.cuda.empty_cache()
            _progress(f"  ({time.monotonic() - self._start:.0f} s)")
        self._save()
