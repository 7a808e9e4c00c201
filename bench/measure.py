"""One run of the benchmark, or what is left of one."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import json
import math
import sys
import time
import traceback
from typing import Callable, Iterable

import torch

import attn
import operators
from baseline import compare
from case import Case
from cases import CASES, EXTRA_CASES, resolve
from contenders import Library, SetUp
from contenders.flashinfer import FlashInfer, import_flashinfer
from contenders.libattn import Libattn, Prepared, import_build
from contenders.sdpa import Cudnn, Sdpa
from contenders.vllm import FlashAttention3, FlashMla
from costs import other_costs
from job import Job
from modules import Modules
from pairs import PAIRS, Pair, Side
from problem import Problem
from results import BASELINE, NAMES, OURS, REFERENCE, Json, best_time, cell
from timing import Clock, CudaClock

PACKAGES = {"flashinfer": "flashinfer", "fa3": "vllm", "flashmla": "vllm"}
DIED = "the process ended or timed out"
MOST_ERROR = 0.004
POLL_SECONDS = 1.0


def _most_error(library: str, case: Case) -> float:
    """Some peers round their queries and probabilities to fp8 along with the cache."""
    if library in (OURS, BASELINE):
        return MOST_ERROR
    return 0.01 if case.code_bits > 8 else 0.08


def _progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _describe(failure: Exception) -> str:
    traceback.print_exception(type(failure), failure, failure.__traceback__)
    return f"{type(failure).__name__}: {failure}".splitlines()[0][:300]


def _verdict(error: float, most_error: float) -> Json:
    known = error if math.isfinite(error) else None  # JSON has no infinity
    return {"error": known, "right": error <= most_error}


class Benchmark:
    """Measures what `results` lacks.

    It saves them after each figure, and before it with a failure in its place, which stands if the
    process ends there.
    """

    def __init__(self, options: argparse.Namespace, results: Json, modules: Modules) -> None:
        self._options, self.results, self._modules = options, results, modules
        known: dict[str, Case | Pair] = {**CASES, **EXTRA_CASES}
        known.update(pair for group in PAIRS.values() for pair in group.items())
        self._cases = {name: known[name] for name in options.cases}
        self._on_gpu = options.device == "cuda"
        if self._on_gpu and not torch.cuda.is_available():
            sys.exit("bench: torch finds no GPU; see cpu.py for the CPU")
        self._clock = (CudaClock if self._on_gpu else Clock)(sustained=options.sustained)
        self._ours = Libattn(self._on_gpu, options.arch_cap)
        self._libraries: dict[str, Library] = {}
        self._made: Problem | None = None

    def _save(self) -> None:
        """By way of a second file, so that a run that is killed leaves a whole one."""
        draft = self._options.json.with_suffix(".draft")
        draft.write_text(json.dumps(self.results))
        draft.replace(self._options.json)

    def _skip(self, what: str) -> None:
        if what not in self.results["skipped"]:
            self.results["skipped"].append(what)
            _progress(f"skipped {what}")

    def _attempt(self, what: str, step: Callable[[], None]) -> None:
        """Takes a step that the run can do without, unless it has ended a process before."""
        remarks, died = self.results["skipped"], f"{what}: {DIED}"
        if died in remarks:
            return
        remarks.append(died)
        self._save()
        try:
            step()
        except Exception as failure:
            self._skip(f"{what}: {_describe(failure)}")
        remarks.remove(died)
        self._save()
        self._clock.synchronize()

    def _load(self, name: str) -> None:
        options = self._options
        if name in PACKAGES and not importlib.util.find_spec(PACKAGES[name]):
            self._skip(f"{NAMES[name]}: {PACKAGES[name]} is not installed")
            return
        makers: dict[str, Callable[[], Library]] = {
            OURS: lambda: self._ours,
            BASELINE: lambda: Libattn(
                self._on_gpu, options.arch_cap, import_build(*options.baseline)
            ),
            "fa3": FlashAttention3.load,
            "flashmla": FlashMla.load,
            "flashinfer": lambda: FlashInfer(
                import_flashinfer(self._modules), hopper=not 0 < options.arch_cap < 90
            ),
            "cudnn": Cudnn,
            "sdpa": Sdpa,
        }
        self._libraries[name] = makers[name]()

    def _describe_machine(self) -> None:
        options, kind = self._options, attn.Device.CUDA if self._on_gpu else attn.Device.CPU
        versions = {name: library.version for name, library in self._libraries.items()}
        baseline = versions.pop(BASELINE, None)
        cap = f" as sm{options.arch_cap}" if options.arch_cap else ""
        self.results["machine"] = {
            "device": attn.device_info(kind).name + cap,
            "mode": "sustained" if options.sustained else "rested",
            "software": ", ".join([*filter(None, versions.values()), f"torch {torch.__version__}"]),
            "baseline": baseline,
            "rest_us": self._clock.rest_us,
            "tb_s": options.tb_s,
            "tflop_s": options.tflop_s,
        }

    def _floor_us(self, work: Case | Job) -> float:
        tb_s, tflop_s = self._options.tb_s, self._options.tflop_s
        return float(max(work.moved_bytes / tb_s, work.flops / tflop_s)) / 1e6

    def _problem(self, case: Case) -> Problem:
        """The last one is kept, since each library needs it in turn."""
        if self._made is None or self._made.case != case:
            self._made = None
            torch.cuda.empty_cache()
            self._made = Problem(case, self._clock.device, self._clock.cache_bytes)
        return self._made

    def _time(self, job: Job, most_error: float = MOST_ERROR) -> Json:
        us, out = self._clock.call_us(job.run, job.layers)
        found = {"us": us, "floor_us": self._floor_us(job), **_verdict(job.error(out), most_error)}
        if isinstance(job.run, Prepared):
            found.update(kernel=job.run.kernel, tier=job.run.tier)
        return found

    def _time_way(self, library: str, set_up: SetUp, case: Case) -> Json:
        p = self._problem(case)
        if library != BASELINE:
            return self._time(p.job(set_up), _most_error(library, case))
        p.out[-1].fill_(math.nan)
        verdict = _verdict(p.error(set_up(p)(p.layers - 1)), MOST_ERROR)
        return {**compare(self._clock, p, self._ours.set_up, set_up), **verdict}

    def _outcome(self, timed: Callable[[], Json]) -> Json:
        try:
            try:
                return timed()
            except RuntimeError as failure:
                if type(failure).__name__ != "MissingJITCacheError":
                    raise
                module = self._modules.request(vars(failure)["spec"])
                return {"failure": "its module is not compiled yet", "module": module}
        except Exception as failure:
            return {"failure": _describe(failure)}

    def _enter(self, name: str, column: str, way: str, timed: Callable[[], Json]) -> None:
        """Fills a place in the results, if it is empty or its module has come."""
        times = self.results["cases"][name]["times"].setdefault(column, {})
        module = times.get(way, {}).get("module")
        if way in times and (not module or self._modules.awaited(module)):
            return
        last_chance = module and self._modules.ended(module)
        times[way] = {"failure": DIED}
        self._save()
        times[way] = self._outcome(timed)
        if last_chance and times[way].get("module") == module:
            times[way] = {"failure": "its module does not compile or load"}
        self._save()
        if "module" not in times[way]:
            seconds = time.monotonic() - self._options.start
            _progress(f"{seconds:4.0f} s  {name}, {column}, {way}: {cell(times[way])}")
        self._clock.synchronize()  # ends this process if a kernel has faulted

    def _enter_ways(self, name: str, column: str, library: str, case: Case) -> None:
        if library in self._libraries:
            for way, set_up in self._libraries[library].ways(case).items():
                timed = functools.partial(self._time_way, library, set_up, case)
                self._enter(name, column, way, timed)

    def _measure_case(self, name: str, case: Case, libraries: Iterable[str]) -> None:
        if name not in self.results["cases"]:
            about = {"title": case.title, "paged": bool(case.page_size), "times": {}}
            self.results["cases"][name] = {**about, "floor_us": self._floor_us(case)}
        for library in libraries:
            self._enter_ways(name, library, library, case)

    def _measure_side(self, name: str, column: str, library: str, side: Side) -> None:
        if isinstance(side, Case):
            self._enter_ways(name, column, library, side)
            return
        make = functools.partial(operators.job_of, side, self._ours.context(), self._clock)
        self._enter(name, column, side.function, lambda: self._time(make()))

    def _measure_pair(self, name: str, pair: Pair) -> None:
        subject, reference, library = pair
        about: Json = {
            "title": subject.title,
            "group": next(group for group in PAIRS if name in PAIRS[group]),
            "reference": reference.title if reference else "memory bandwidth",
            "times": {},
        }
        entry = self.results["cases"].setdefault(name, about)
        self._measure_side(name, OURS, OURS, subject)
        if isinstance(subject, Case):
            self._enter_ways(name, BASELINE, BASELINE, subject)
        if reference:
            self._measure_side(name, REFERENCE, library, reference)
        elif floor_us := best_time(entry, OURS).get("floor_us"):
            entry["times"][REFERENCE] = {"floor": {"us": floor_us, "right": True}}

    def _resolved(self) -> tuple[dict[str, Case], dict[str, Pair]]:
        """The cases and the pairs with their traces' requests, less those that lack a trace."""
        cases, pairs, traces = {}, {}, self._options.traces
        for name, item in self._cases.items():
            try:
                if isinstance(item, Case):
                    cases[name] = resolve(item, traces)
                elif isinstance(item.subject, Case) and isinstance(item.reference, Case):
                    sides = resolve(item.subject, traces), resolve(item.reference, traces)
                    pairs[name] = Pair(*sides, item.library)
                else:
                    pairs[name] = item
            except ValueError as reason:
                self._skip(f"{name}: {reason}")
        return cases, pairs

    def _measure_costs(self) -> None:
        for name, us in other_costs(self._ours.context(), self._clock):
            self.results["costs"][name] = us
            self._save()

    def _lacks_modules(self, names: Iterable[str]) -> bool:
        ways = (self.results["cases"][name]["times"].get("flashinfer", {}) for name in names)
        return any("module" in time for times in ways for time in times.values())

    def run(self) -> None:
        options, resumed = self._options, "machine" in self.results
        for name in [*options.peers, *([BASELINE] if options.baseline else [])]:
            if name not in self._libraries:
                self._attempt(NAMES.get(name, name), functools.partial(self._load, name))
        self._describe_machine()
        if options.costs and OURS in self._libraries and not resumed:
            self._attempt("the remaining costs", self._measure_costs)  # while the cores are idle

        # FlashInfer goes first, to ask for its modules, and last, as they come.
        cases, pairs = self._resolved()
        for libraries in (["flashinfer"], list(self._libraries)):
            for name, case in cases.items():
                self._measure_case(name, case, libraries)
        for name, pair in pairs.items():
            self._measure_pair(name, pair)
        self._save()
        while "flashinfer" in self._libraries and self._lacks_modules(cases):
            time.sleep(POLL_SECONDS)
            for name, case in cases.items():
                self._measure_case(name, case, ["flashinfer"])
            self._save()
