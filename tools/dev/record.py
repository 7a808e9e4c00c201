"""Keeps tests/gpu-record.json, which says that the sources passed on a GPU.

record.py digest PART    print one digest of the sources of `library`, `programs` or `record`
record.py write LOGS KEY=VALUE...    write the record of a run from its logs, if it used the GPU
record.py status         exit 0 if the record holds for the sources as they are now
record.py nvcc           print the pinned version of nvcc
"""

from __future__ import annotations

import json
import re
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from fingerprint import digest, fingerprint

ROOT = Path(__file__).resolve().parents[2]
RECORD = "tests/gpu-record.json"
NVCC_PINS = "tools/dev/requirements/cuda.txt"

# Files and whole folders.
BUILD = ["meson.build", "meson_options.txt", "abi/attn.h", "abi/attn.map", "tools/dev/bundle.sh"]
LIBRARY = [*BUILD, NVCC_PINS, "kernels", "runtime"]
SUITES = [
    *("tests/attention", "tests/operators", "tests/reference", "tests/support"),
    *("tests/meson.build", "tools/dev/requirements/sanitizer.txt"),
]
TOOLS = ["examples/serve.c", "bench", "tools/attn-info"]
JAX_HANDLER = ["bindings/python/xla"]
PYTHON = ["bindings/python/attn", "bindings/python/tests", "examples/distributed.py"]
# The only files of the CPU back end that the rest of the runtime is compiled with.
SHARED_WITH_CPU = ["runtime/cpu/meson.build", "runtime/cpu/operators.h"]

# Why a Python test skips when the library or torch cannot reach the GPU.
NO_GPU = re.compile("no CUDA|torch cannot use CUDA")


def is_source(name: str) -> bool:
    """False for prose, hidden files, editors' backups, and Python's caches and markers."""
    return not re.search(r"/\.|/__pycache__/|\.md$|\.typed$|~$", name)


def files_in(places: list[str]) -> list[str]:
    paths = (path for place in places for path in (ROOT / place, *(ROOT / place).rglob("*")))
    names = (path.relative_to(ROOT).as_posix() for path in paths if path.is_file())
    return sorted(filter(is_source, names))


def files_of(part: str) -> list[str]:
    if part == "library":
        return files_in(LIBRARY)
    if part == "programs":
        names = files_in(BUILD + SUITES + TOOLS + JAX_HANDLER)
        return [name for name in names if not name.endswith(".py")]
    return [
        name
        for name in files_in([*LIBRARY, *SUITES, *PYTHON, *JAX_HANDLER, "tools/dev/gpu.sh"])
        if not name.startswith("runtime/cpu/") or name in SHARED_WITH_CPU
    ]


def fingerprints(part: str) -> dict[str, str]:
    return {name: fingerprint(ROOT / name) for name in files_of(part)}


def pinned_nvcc() -> str:
    pin = re.search(r"^\s*nvidia-cuda-nvcc\s*==\s*([\d.]+)", (ROOT / NVCC_PINS).read_text(), re.M)
    if not pin:
        raise ValueError(f"{NVCC_PINS} does not pin nvidia-cuda-nvcc")
    return pin[1]


def count_c_tests(logs: Path) -> dict[str, dict[str, int]]:
    """By tool and target, from logs named TOOL-TARGET-SHARD.log."""
    counts: dict[str, dict[str, int]] = {}
    for log in sorted(logs.glob("*-*-*.log")):
        tally = re.search(r"(\d+) passed, 0 failed, (\d+) skipped", log.read_text(errors="replace"))
        if not tally:
            raise ValueError(f"{log} does not say that its tests passed")
        count = counts.setdefault(" ".join(log.name.split("-")[:2]), {"passed": 0, "skipped": 0})
        count["passed"] += int(tally[1])
        count["skipped"] += int(tally[2])
    for run, count in counts.items():
        if not count["passed"]:
            raise ValueError(f"every test of '{run}' skipped")
    return counts


def count_python_tests(logs: Path) -> dict[str, object]:
    """From pytest's JUnit reports. A test that runs on each device has `cuda` in a name there."""
    reports = map(ElementTree.parse, logs.glob("*.xml"))
    cases = [case for report in reports for case in report.iter("testcase")]
    passed = [case.get("name", "") for case in cases if case.find("skipped") is None]
    skips = [skip for case in cases for skip in case.iter("skipped")]
    for skip in skips:
        if NO_GPU.search(skip.text or ""):
            raise ValueError(f"the Python tests did not use the GPU: {skip.text}")
    if not any("cuda" in name for name in passed):
        raise ValueError("the Python tests did not use the GPU: none passed with CUDA")
    reasons = Counter(skip.get("message", "") for skip in skips)
    return {"passed": len(passed), "skipped": len(skips), "skips": dict(sorted(reasons.items()))}


def write(logs: Path, facts: dict[str, str]) -> None:
    sources = fingerprints("record")
    if (logs / "sources").read_text().strip() != digest(sources):
        raise ValueError("the sources changed during the run")
    run = {**facts, "c": count_c_tests(logs), "python": count_python_tests(logs)}
    (ROOT / RECORD).write_text(json.dumps({**run, "sources": sources}, indent=2) + "\n")
    print(json.dumps(run))


def changes(old: dict[str, str], new: dict[str, str]) -> list[str]:
    return [
        f"{'added' if name not in old else 'changed' if name in new else 'removed'} {name}"
        for name in sorted({*old, *new})
        if old.get(name) != new.get(name)
    ]


def status() -> None:
    try:
        record = json.loads((ROOT / RECORD).read_text())
        gpu, date, nvcc, sources = (record[key] for key in ("gpu", "date", "nvcc", "sources"))
    except KeyError as key:
        raise ValueError(f"{RECORD} has no {key}; run ./dev gpu") from None
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"cannot read {RECORD}: {error}; run ./dev gpu") from None
    changed = changes(sources, fingerprints("record"))
    if changed:
        heading = f"the GPU sources have changed since {RECORD} was written; run ./dev gpu"
        raise ValueError("\n  ".join([heading, *changed]))
    if nvcc != pinned_nvcc():
        raise ValueError(
            f"{RECORD} is of kernels built with nvcc {nvcc}, but {pinned_nvcc()} is pinned; "
            "run ./dev gpu-build, which installs that one, and then ./dev gpu"
        )
    print(f"The GPU sources passed on {gpu} on {date}.")


def main(command: str, *arguments: str) -> None:
    if command == "digest":
        print(digest(fingerprints(*arguments)))
    elif command == "write":
        write(Path(arguments[0]), dict(fact.split("=", 1) for fact in arguments[1:]))
    elif command == "status":
        status()
    elif command == "nvcc":
        print(pinned_nvcc())
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:] or ["help"])
    except ValueError as problem:
        sys.exit(f"dev: {problem}")
