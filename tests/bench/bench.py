#!/usr/bin/env python3
"""Time libattn beside the peers that are installed, or remake the report of an earlier run."""

from __future__ import annotations

import argparse
import importlib.util
import json
import sys
from pathlib import Path
from typing import Callable, Collection, Sequence

import report
from cases import AZURE, CASES, MOONCAKE

PEERS = {"cuda": [report.OURS, "flashinfer", "fa3", "cudnn"], "cpu": [report.OURS, "sdpa"]}


def _some_of(known: Collection[str]) -> Callable[[str], list[str]]:
    """Reads a list with commas, where a letter stands for the numbered names that it begins."""

    def parse(text: str) -> list[str]:
        names = []
        for word in text.split(","):
            found = [name for name in known if word in (name, name.rstrip("0123456789"))]
            if not found:
                raise argparse.ArgumentTypeError(f"{word!r} is not one of {', '.join(known)}")
            names += found
        return list(dict.fromkeys(names))

    return parse


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("command", nargs="?", choices=["run", "report"], default="run")
    add("file", nargs="?", type=Path, help="report: the JSON file of a run")
    add("--cases", type=_some_of(CASES), default=list(CASES), help="such as d4,p,m1")
    add("--peers", type=_some_of(report.NAMES), help="such as libattn,cudnn")
    add("--traces", type=Path, metavar="DIR", help=f"has {AZURE} and {MOONCAKE}")
    add("--device", choices=list(PEERS), default="cuda", help="cpu only tries the benchmark out")
    add("--arch-cap", type=int, default=0, metavar="N", help="run libattn as sm75, sm80, ...")
    add("--flashinfer-modules", type=Path, metavar="DIR", help="modules that it compiled before")
    add("--sustained", action="store_true", help="time at the power limit, without rests")
    add("--no-costs", dest="costs", action="store_false", help="leave out the other costs")
    add("--tb-s", type=float, default=3.24, help="for the floor; an H100 SXM's by default")
    add("--tflop-s", type=float, default=792, help="likewise")
    add("--json", type=Path, default=Path("build/bench.json"), help="by default %(default)s")
    add("--chart", type=Path, help="by default the JSON file's name, with .svg")
    options = parser.parse_args(arguments)
    if (options.command == "report") != (options.file is not None):
        parser.error("a file goes with report, and report needs one")
    options.peers = options.peers or PEERS[options.device]
    if not set(options.peers) <= set(PEERS[options.device]):
        parser.error(f"the peers on {options.device} are {', '.join(PEERS[options.device])}")
    return options


def run(options: argparse.Namespace) -> report.Json:
    from measure import measure  # it needs torch, which a report does not

    return measure(options)


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 if libattn failed or was wrong in a run."""
    options = parse_options(arguments)
    results = json.loads(options.file.read_text()) if options.file else run(options)
    print(report.markdown(results), flush=True)

    chart = options.chart or (options.file or options.json).with_suffix(".svg")
    if not importlib.util.find_spec("matplotlib"):
        print("skipped the chart: matplotlib is not installed", file=sys.stderr)
    elif any(case["times"] for case in results["cases"].values()):
        report.chart(results, chart)
        print(f"wrote {chart}", file=sys.stderr)

    ours = [case["times"].get(report.OURS) for case in results["cases"].values()]
    return int(not options.file and any(time and not time.get("right") for time in ours))


if __name__ == "__main__":
    sys.exit(main())
