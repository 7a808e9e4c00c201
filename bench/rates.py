"""The cost model's rows of rates as the sources have them, and a layer that each row serves."""

from __future__ import annotations

import dataclasses
import re
import runpy
from pathlib import Path
from typing import Any, Mapping, NamedTuple

import attn
from case import Case, decodes
from contenders.libattn import config_of

ROOT = Path(__file__).parents[1]
ARCHITECTURES = "runtime/core/architecture.c"
COST_MODEL = "runtime/core/cost_model.c"
DRIVER_SHARED_BYTES = 1024  # for each block
RATES = re.compile(r"\{([\d., ]+)\}")  # the initialiser of a `struct rates`
FIELDS = (
    "memory",
    "worker_memory",
    "warp_memory",
    "worker_flops",
    "decode_item_ns",
    "prefill_item_ns",
    "combine_ns",
    "cache_mib",
)


def number(value: float) -> str:
    """To three significant digits, with no exponent."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:f}".rstrip("0").rstrip(".")


class Layer(NamedTuple):
    case: Case  # less its requests
    inputs: int = 0  # that the plan announces and no run brings, to steer it to another kernel

    def config(self, case: Case) -> Any:
        """Whatever the case's lengths, the plan takes prefill, so one kernel runs every case."""
        config = config_of(case)
        return dataclasses.replace(config, max_q_len=0, inputs=config.inputs | self.inputs)


_BF16 = Case("", decodes(1, 1), q_heads=4, kv_heads=1, causal=False)
_MLA = dataclasses.replace(_BF16, dim=576, v_dim=512, mla=True, page_size=64)
# A row is fitted on the first of these whose kernel uses it.
LAYERS = (
    Layer(_BF16),
    Layer(dataclasses.replace(_BF16, q_dtype="f16", kv_dtype="f16")),
    Layer(dataclasses.replace(_BF16, kv_dtype="e4m3")),
    Layer(_MLA),
    Layer(dataclasses.replace(_MLA, kv_dtype="e4m3")),
    Layer(dataclasses.replace(_MLA, kv_dtype="deepseek")),
    Layer(_BF16, attn.Input.ROPE),
    Layer(_MLA, attn.Input.ROPE),
    Layer(dataclasses.replace(_BF16, q_dtype="f32", kv_dtype="f32")),
)


class Row(NamedTuple):
    """A line of the sources that holds a `struct rates`, and the kernel to measure it on."""

    file: str
    line: str
    layer: Layer
    variant: Any  # of kernels/variants.py
    blocks_per_sm: int

    def _cells(self) -> list[str]:
        (cells,) = RATES.findall(self.line)
        return list(cells.split(","))

    @property
    def rates(self) -> dict[str, float]:
        return dict(zip(FIELDS, map(float, self._cells())))

    def line_with(self, rates: Mapping[str, float]) -> str:
        """The line with these rates in place of its own, in its columns."""
        cells: list[str] = []
        for field, cell in zip(FIELDS, self._cells()):
            gap = " " * bool(cells)
            text = gap + number(rates[field]) if field in rates else cell
            cells.append(text.rjust(len(cell)))
        return RATES.sub("{" + ",".join(cells) + "}", self.line)


def _line(file: str, start: str) -> str | None:
    found = re.search(rf"^{start}.*$", (ROOT / file).read_text(), re.MULTILINE)
    return found[0] if found else None


def _variants(target: attn.Target) -> dict[str, Any]:
    """By kernel. The library does not tell their tile sizes, so these come from its generator."""
    table = runpy.run_path(str(ROOT / "kernels/variants.py"))
    dims = list({variant.head_dim for variant in attn.variants(target)})
    built = table["built_variants"](list(table["ARCHITECTURES"]), dims)
    return {variant.kernel: variant for variant in (*built, table["fallback"](90), table["CPU"])}


def rows_of(target: attn.Target) -> list[Row]:
    """Each row that the target's plans use. Raises ValueError for a GPU that has no row."""
    own = _line(ARCHITECTURES, rf" *\{{ *{int(target.arch)},")
    if own is None:
        raise ValueError(
            f"sm{int(target.arch)} has no row in {ARCHITECTURES}: add one, with a relative's rates"
        )
    sm_bytes = 1024 * int(own.split(",")[3])
    variants = _variants(target)
    rows: dict[str, Row] = {}
    for layer in LAYERS:
        variant = variants[attn.query(target, layer.config(layer.case)).kernel]
        name = variant.family.rates
        line = _line(COST_MODEL, f"const struct rates {name} ") if name else own
        assert line is not None, name
        fitting = max(1, sm_bytes // (variant.shared_bytes + DRIVER_SHARED_BYTES))
        blocks = min(variant.family.blocks_per_sm, fitting)
        file = COST_MODEL if name else ARCHITECTURES
        rows.setdefault(name, Row(file, line, layer, variant, blocks))
    return list(rows.values())
