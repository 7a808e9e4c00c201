"""Tables and a chart from a run's results. Nothing here needs torch or a GPU.

The results are JSON: "machine" describes the run, "costs" has microseconds by name, "skipped" has
remarks, and each of "cases" has "title", "paged", "floor_us", "target_us" and "times". That has for
each library either "way", "us", "floor_us", "error" and "right", or "failure" and perhaps "absent".

A pair is among the cases, with "title", "group", the title of its "baseline", "speed", "target",
and "times" for libattn and the baseline.

A sweep adds "axes", which is {axis: {line: {case: x}}}, and "plans", {batch: {plan: case}}.
"""

from __future__ import annotations

import math
import statistics
from pathlib import Path
from typing import Any, Dict, Sequence

Json = Dict[str, Any]

OURS, BASELINE = "libattn", "baseline"
NAMES = {OURS: OURS, "flashinfer": "FlashInfer", "fa3": "FA3", "cudnn": "cuDNN", "sdpa": "SDPA"}
COLOURS = {OURS: "#0072b2", "flashinfer": "#e69f00", "fa3": "#009e73"}
GIVEN_A_COPY = ("cudnn", "sdpa")
ANY_PLAN, DECODE_PLAN = "plan for any batch", "decode-only plan"


def peer_cases(results: Json) -> Json:
    """The cases that are not pairs."""
    return {name: case for name, case in results["cases"].items() if "group" not in case}


def _libraries(results: Json) -> list[str]:
    cases = peer_cases(results).values()
    return [name for name in NAMES if any(name in case["times"] for case in cases)]


def _right_us(case: Json, library: str) -> float | None:
    time = case["times"].get(library, {})
    return float(time["us"]) if time.get("right") else None


def speedup(case: Json, peers: Sequence[str]) -> float | None:
    """How many times as fast libattn is as the fastest of these peers."""
    ours = _right_us(case, OURS)
    theirs = [us for us in (_right_us(case, peer) for peer in peers) if us]
    return min(theirs) / ours if ours and theirs else None


def _speedup_over_best(case: Json) -> float | None:
    easier = GIVEN_A_COPY if case["paged"] else ()
    return speedup(case, [name for name in NAMES if name != OURS and name not in easier])


def cell(time: Json | None) -> str:
    if time is None:
        return ""
    if "failure" in time:
        return "absent" if time.get("absent") else "failed"
    return f"{time['us']:,.1f}" + ("" if time["right"] else " (wrong)")


def _table(head: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> str:
    rule = ["---" if column < text_columns else "--:" for column in range(len(head))]
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *rows)) if rows else ""


def _verdict(target: str, met: bool) -> str:
    return target if met else f"{target} (missed)"


def _error_cell(case: Json) -> str:
    error = case["times"].get(OURS, {}).get("error")
    return "" if error is None else f"{error:.4f}"


def _case_row(name: str, case: Json, libraries: Sequence[str]) -> list[str]:
    row = [name, case["title"], f"{case['floor_us']:,.1f}"]
    for library in libraries:
        time = case["times"].get(library)
        row.append(cell(time))
        if time and library == "flashinfer" and "way" in time:
            row[-1] += f" ({time['way']})"
        if time and library in GIVEN_A_COPY and case["paged"]:
            row[-1] += " †"
    ratio, target, us = _speedup_over_best(case), case.get("target_us"), _right_us(case, OURS)
    verdict = _verdict(f"{target:,g}", us is not None and us <= target) if target else ""
    return [*row, f"{ratio:.2f}" if ratio else "", verdict, _error_cell(case)]


def _pair_row(name: str, pair: Json) -> list[str]:
    speed, target = pair.get("speed"), pair["target"]
    times = [cell(pair["times"].get(side)) for side in (OURS, BASELINE)]
    verdict = _verdict(f"{target:#.3g}", (speed or 0) >= target) if target else ""
    row = [name, pair["title"], pair["baseline"], *times, f"{speed:#.3g}" if speed else ""]
    return [*row, verdict, _error_cell(pair)]


def _pair_tables(results: Json) -> list[str]:
    groups: dict[str, list[list[str]]] = {}
    for name, case in results["cases"].items():
        if "group" in case:
            groups.setdefault(case["group"], []).append(_pair_row(name, case))
    head = ["What", "Against", OURS, "Baseline", "Speed", "Target", "Error"]
    return [_table([group.capitalize(), *head], rows, 3) for group, rows in groups.items()]


def _means(results: Json) -> str:
    cases = list(peer_cases(results).values())
    ratios = {"The best peer": [_speedup_over_best(case) for case in cases]}
    for peer in _libraries(results):
        if peer != OURS:
            ratios[NAMES[peer]] = [speedup(case, [peer]) for case in cases]
    rows = []
    for name, found in ratios.items():
        if known := [ratio for ratio in found if ratio]:
            figures = (statistics.geometric_mean(known), min(known), max(known))
            rows.append([name, str(len(known)), *(f"{figure:.2f}" for figure in figures)])
    head = ["Speed-up over", "Cases", "Geometric mean", "Least", "Most"]
    return _table(head, rows, 1)


def _page(results: Json, legend: str, tables: Sequence[str]) -> str:
    machine = results["machine"]
    remarks = [
        f"{name}: {NAMES.get(library, library)} {cell(time)}: {time['failure']}"
        for name, case in results["cases"].items()
        for library, time in case["times"].items()
        if "failure" in time
    ] + [f"Skipped {what}" for what in results["skipped"]]
    parts = [
        f"Microseconds a call on {machine['device']}, {machine['mode']} ({machine['software']}). "
        f"The floor is bytes at {machine['tb_s']} TB/s or FLOPs at {machine['tflop_s']} TFLOP/s. "
        + legend,
        *tables,
        "\n".join(f"- {remark}" for remark in remarks),
    ]
    return "\n\n".join(part for part in parts if part)


def markdown(results: Json) -> str:
    libraries = _libraries(results)
    head = ["Case", "What", "Floor", *map(NAMES.__getitem__, libraries)]
    head += ["Speed-up", "Target", "Error"]
    rows = [_case_row(name, case, libraries) for name, case in peer_cases(results).items()]
    costs = [[name, f"{us:,.1f}"] for name, us in results["costs"].items()]
    legend = (
        "The speed-up is libattn's over the best peer, and the error is its relative L2 error. "
        "† is on a contiguous copy of the paged cache, and does not count as the best peer. "
        "A speed is the baseline's time over libattn's. Targets are for an H100."
    )
    tables = [_table(head, rows, 2), _means(results), *_pair_tables(results)]
    return _page(results, legend, [*tables, _table(["Other costs", "µs"], costs, 1)])


def chart(results: Json, path: Path) -> None:
    """Draw each library's share of the floor's speed, case by case. It needs matplotlib."""
    from matplotlib.figure import Figure

    cases, libraries = peer_cases(results), _libraries(results)
    figure = Figure(figsize=(max(0.4 * len(cases), 6), 3.8), layout="constrained")
    axes, width = figure.subplots(), 0.8 / max(len(libraries), 1)
    for place, library in enumerate(libraries):
        shares = [100 * c["floor_us"] / (_right_us(c, library) or math.nan) for c in cases.values()]
        centres = [index - 0.4 + (place + 0.5) * width for index in range(len(cases))]
        label = NAMES[library] + (" (on a contiguous cache)" if library in GIVEN_A_COPY else "")
        axes.bar(centres, shares, width, label=label, color=COLOURS.get(library, "#999999"))
    axes.set_xticks(range(len(cases)), list(cases))
    axes.set_ylabel("Floor / time, % (higher is faster)")
    axes.set_title(results["machine"]["device"], loc="left")
    axes.set(axisbelow=True, xlim=(-0.6, len(cases) - 0.4))
    axes.grid(axis="y", color="#dddddd")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(libraries), frameon=False)
    figure.savefig(path, dpi=150)


def _reached(results: Json, points: Json) -> list[tuple[float, Json]]:
    """The places and cases of a line, as far as the sweep came."""
    return [(x, results["cases"][name]) for name, x in points.items() if name in results["cases"]]


def _point_cells(case: Json) -> list[str]:
    us, floor = _right_us(case, OURS), case["floor_us"]
    excess = [f"{us / floor:.2f}", f"{us - floor:,.1f}"] if us else ["", ""]
    return [cell(case["times"].get(OURS)), f"{floor:,.1f}", *excess]


def _plan_cells(results: Json, names: Json) -> list[str]:
    cases = [results["cases"].get(names[plan], {"times": {}}) for plan in (DECODE_PLAN, ANY_PLAN)]
    base, us = (_right_us(case, OURS) for case in cases)
    more = [f"{us - base:+.2f}", f"{us / base - 1:+.1%}"] if base and us else ["", ""]
    return [*(cell(case["times"].get(OURS)) for case in cases), *more]


def sweep_markdown(results: Json) -> str:
    tables = []
    for axis, lines in results["axes"].items():
        rows = [
            ["" if index else line, str(x), *_point_cells(case)]
            for line, points in lines.items()
            for index, (x, case) in enumerate(_reached(results, points))
        ]
        tables.append(_table(["Batch", axis, "Time", "Floor", "/ floor", "- floor"], rows, 1))
    rows = [[batch, *_plan_cells(results, names)] for batch, names in results["plans"].items()]
    head = ["Batch", DECODE_PLAN.capitalize(), ANY_PLAN.capitalize(), "Difference", "In percent"]
    legend = "Heads are 32/8 of dim 128 in bf16, and pages hold 16 tokens, unless said otherwise."
    return _page(results, legend, [*tables, _table(head, rows, 1)])


def sweep_chart(results: Json, path: Path) -> None:
    """Draw time over floor along each axis. It needs matplotlib."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    figure = Figure(figsize=(12, 6.6), layout="constrained")
    for place, (axis, lines) in enumerate(results["axes"].items(), 1):
        axes = figure.add_subplot(2, math.ceil(len(results["axes"]) / 2), place)
        axes.set_prop_cycle(color=list(COLOURS.values()), marker=list("os^"))
        for line, points in lines.items():
            reached = _reached(results, points)
            ratios = [(_right_us(c, OURS) or math.nan) / c["floor_us"] for _, c in reached]
            axes.plot([x for x, _ in reached], ratios, markersize=4, label=line)
        axes.axhline(1, color="#999999")
        places = [x for points in lines.values() for x in points.values()]  # reached or not
        axes.set_xlim(min(places) / 1.2, max(places) * 1.2)
        axes.set_xscale("log", base=2)
        axes.set(xlabel=axis, ylim=(0.9, max(1.1 * axes.get_ylim()[1], 2.1)))
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5)))
        axes.yaxis.set_minor_formatter(NullFormatter())
        for ruler in (axes.xaxis, axes.yaxis):
            ruler.set_major_formatter("{x:g}")
        axes.grid(color="#dddddd")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    figure.suptitle(f"Time / floor on {results['machine']['device']} (lower is faster)")
    figure.savefig(path, dpi=90)
