"""libattn alone, on a random sample of configurations, to find those far from their floor."""

from __future__ import annotations

import argparse
import dataclasses

from case import BITS
from contenders.libattn import Prepared
from job import Job
from measure import MOST_ERROR, Benchmark
from modules import Modules
from random_cases import random_cases
from results import Json

REPLAYS = 3
SLOW_US = 2000  # a call this long gains little from what its last turn left in L2


class Survey(Benchmark):
    """Adds "survey" to the results, which tells what each of their cases is."""

    def __init__(self, options: argparse.Namespace, results: Json, modules: Modules) -> None:
        super().__init__(options, results, modules)
        self._clock.rested_replays = REPLAYS
        self._cases = {}
        about = results.setdefault("survey", {})
        for name, (case, traits) in random_cases(options.seed, options.count).items():
            self._cases[name] = case
            about[name] = {"bits": max(BITS[case.q_dtype], case.code_bits), "traits": traits}

    def _time(self, job: Job, most_error: float = MOST_ERROR) -> Json:
        """A slow call is timed on the last layer alone, since a round of 64 would take seconds."""
        run, last = job.run, job.layers - 1
        if isinstance(run, Prepared) and self._clock.rough_us(run) > SLOW_US:
            job = job._replace(run=dataclasses.replace(run, run=lambda _: run(last)), layers=1)
        return super()._time(job, most_error)
