"""The refit of the cost model: on times made from known rates, and on the CPU."""

import math
import random
import re

import pytest

import attn
import bench

torch = pytest.importorskip("torch")

import rates  # noqa: E402
import refit  # noqa: E402
import timing  # noqa: E402

torch.set_num_threads(1)  # its threads spin, which is slow on a busy machine

KNOWN = {
    "memory": 2500,
    "worker_memory": 60,
    "warp_memory": 11,
    "worker_flops": 4100,
    "decode_item_ns": 3700,
    "prefill_item_ns": 1900,
    "combine_ns": 2300,
}
SMS = 100


def rows_for(arch):
    target = attn.Target(arch, SMS)
    if arch and not {128, 576} <= {v.head_dim for v in attn.variants(target) if v.q_dtype}:
        pytest.skip(f"this build lacks kernels for sm{arch}")
    return rates.rows_of(target)


def imaginary_device(row, noise=0.0):
    """Times a case by the limits of the cost model, at the KNOWN rates. It reads no terms."""
    variant, generator = row.variant, random.Random(0)

    def time_ns(workload):
        case, workers = workload.case, workload.sms * row.blocks_per_sm
        queries, keys = case.requests[0]
        key_bytes = case.cache_bytes / keys / len(case.requests)
        if queries > 1:
            waves = math.ceil(queries * case.q_heads / variant.tile_rows / workers)
            flops = 2 * variant.tile_rows * (variant.padded_channels or 2 * case.dim) * keys
            ns = waves * (KNOWN["prefill_item_ns"] + flops / KNOWN["worker_flops"])
        elif case.invariant:
            splits, team = math.ceil(keys / 2048), min(variant.decode_warps, 4)
            ns = keys / splits * key_bytes / (team * KNOWN["warp_memory"])
            ns += KNOWN["decode_item_ns"] + (splits > 1) * KNOWN["combine_ns"]
        else:
            item = keys * key_bytes / KNOWN["worker_memory"]
            item += KNOWN["decode_item_ns"] / variant.decode_warps
            ns = max(len(case.requests) * item / workers, case.cache_bytes / KNOWN["memory"])
        return (2000 + ns) * generator.gauss(1, noise)

    return time_ns


@pytest.mark.parametrize("arch", [0, 75, 80, 90, 100, 120])
def test_the_fit_finds_known_rates(arch):
    for row in rows_for(arch):
        found = refit.refit(row, SMS, 200 << 20, imaginary_device(row))
        assert {name: e.value for name, e in found.items()} == pytest.approx(KNOWN, rel=1e-6)
        assert all(e.uncertainty < 1e-6 for e in found.values())


@pytest.mark.parametrize("arch", [75, 80, 90])
def test_every_workload_runs_its_rows_kernel(arch):
    for row in rows_for(arch):
        for workloads in refit.experiments(row, SMS, 200 << 20):
            for case, sms, *_ in workloads:
                support = attn.query(attn.Target(arch, sms), row.layer.config(case))
                assert support.kernel == row.variant.kernel


def test_the_uncertainty_is_that_of_the_noise():
    (row,) = rows_for(0)
    timer = imaginary_device(row, noise=0.002)
    fits = [refit.refit(row, SMS, 200 << 20, timer) for _ in range(200)]
    for name, known in KNOWN.items():
        actual = sum((found[name].value / known - 1) ** 2 for found in fits)
        claimed = sum(found[name].uncertainty ** 2 for found in fits)
        assert math.sqrt(claimed / actual) == pytest.approx(1, abs=0.2), name


def test_a_rate_that_is_not_determined_keeps_its_value():
    (row,) = rows_for(0)
    assert "combine_ns" not in refit.refit(row, 1, 1 << 20, imaginary_device(row))
    workloads = refit.experiments(row, SMS, 1 << 20)[0]
    assert refit.fit(workloads, [400, 300, 200, 100]) == {}

    found = {"memory": refit.Estimate(12.345, 0.1), "combine_ns": refit.Estimate(7, 0.9)}
    text = refit.report(row, found)
    assert row._replace(line=text.splitlines()[-1]).rates == {**row.rates, "memory": 12.3}
    assert re.search(r"combine_ns .* not determined", text)


def test_a_row_is_pasted_as_it_is_written():
    (row,) = rows_for(0)
    assert row.line_with(row.rates) == row.line
    assert row.line in (rates.ROOT / row.file).read_text().splitlines()


def test_sm90_reaches_every_row_of_a_kernel():
    named = re.findall(
        r"^const struct rates .*", (rates.ROOT / rates.COST_MODEL).read_text(), re.MULTILINE
    )
    assert sorted(row.line for row in rows_for(90) if row.file == rates.COST_MODEL) == sorted(named)


@pytest.mark.parametrize(("arch", "rows"), [(80, 1), (90, 0)])
def test_a_gpus_own_row_serves_its_mma_sync_kernels(arch, rows):
    assert [row.file for row in rows_for(arch)].count(rates.ARCHITECTURES) == rows


@pytest.mark.parametrize("arch", [75, 80, 86, 87, 90, 100, 120])
def test_the_workers_are_the_librarys(arch, monkeypatch):
    """For each worker, scratch holds four splits of a tile, and four of each warp's item."""
    monkeypatch.setenv("ATTN_NO_EXPANSION", "1")
    for row in rows_for(arch):
        variant, case = row.variant, row.layer.case
        rows = 4 * (variant.decode_warps * variant.decode_rows + variant.tile_rows)
        scratch = attn.query(attn.Target(arch, 1), row.layer.config(case)).scratch_bytes
        assert scratch == row.blocks_per_sm * rows * (4 * case.out_dim + 8)


def test_what_is_repeated_from_the_sources_agrees_with_them():
    loads = (rates.ROOT / "kernels/contract/loads.h").read_text()
    for name in ("INVARIANT_SPLIT_KEYS", "INVARIANT_TEAM"):
        assert re.search(rf"{name} = {getattr(refit, name)}\b", loads)
    header = (rates.ROOT / "runtime/core/cost_model.h").read_text()
    assert tuple(re.findall(r"^    (?:float|int32_t) (\w+);", header, re.MULTILINE)) == rates.FIELDS


def test_a_gpu_without_a_row_is_refused():
    with pytest.raises(ValueError, match="sm990 has no row"):
        rates.rows_of(attn.Target(990, SMS))


def test_the_command_on_the_cpu(monkeypatch, capsys):
    monkeypatch.setattr(timing, "RESTED_REPLAYS", 1)
    monkeypatch.setattr(timing, "GRAPH_US", 1)
    monkeypatch.setattr(refit, "LEAST_STREAMED_BYTES", 1 << 20)
    # The bias is announced and never given, as for the layer that steers sm90 to mma.sync.
    monkeypatch.setattr(rates, "LAYERS", [layer for layer in rates.LAYERS if layer.inputs])
    assert bench.main(["refit", "--device=cpu"]) == 0
    (row,) = rows_for(0)
    pasted = row._replace(line=capsys.readouterr().out.split("\n\n")[-2])
    assert rates.RATES.sub("", pasted.line) == rates.RATES.sub("", row.line)
    assert all(value > 0 for value in pasted.rates.values())
    assert pasted.rates["cache_mib"] == row.rates["cache_mib"]


@pytest.mark.parametrize("option", ["--cases=d1", "--arch-cap=80", "--docs", "--no-costs"])
def test_other_options_are_refused(option, capsys):
    with pytest.raises(SystemExit):
        bench.parse_options(["refit", option])
    assert "refit takes no options but" in capsys.readouterr().err
