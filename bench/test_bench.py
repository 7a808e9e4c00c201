"""The benchmark's commands at tiny sizes, on the CPU."""

import json
import math
import os
import shutil
import time
import types
from pathlib import Path

import pytest

import attn
import bench
from case import Case
from cases import AZURE, CASES, MOONCAKE
from pairs import PAIRS
from results import ANY_PLAN, DECODE_PLAN, best_time, speedup
from tiny import tiny, tiny_pair

torch = pytest.importorskip("torch")

import random_cases  # noqa: E402
import shape_sweep  # noqa: E402
import timing  # noqa: E402
from contenders.libattn import Libattn, config_of  # noqa: E402
from contenders.sdpa import Sdpa  # noqa: E402
from problem import Problem  # noqa: E402

torch.set_num_threads(1)  # its threads spin, which is slow on a busy machine


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command on tiny cases, and gives its status and results."""
    for name, case in CASES.items():
        monkeypatch.setitem(CASES, name, tiny(case))
    for group in PAIRS.values():
        for name, pair in group.items():
            monkeypatch.setitem(group, name, tiny_pair(pair))
    monkeypatch.setattr("job.MAX_LAYERS", 2)
    monkeypatch.setattr(timing, "RESTED_REPLAYS", 1)
    monkeypatch.setattr(timing, "GRAPH_US", 1)
    monkeypatch.setattr(timing, "SUSTAINED_US", 1000)

    def command(*arguments):
        path = tmp_path / "results.json"
        status = bench.main(["--device=cpu", f"--json={path}", *arguments])
        return status, json.loads(path.read_text())

    return command


def every_time(results):
    cases = results["cases"].values()
    return [time for case in cases for ways in case["times"].values() for time in ways.values()]


def test_whole_run_and_report(run, tmp_path, capsys):
    (tmp_path / AZURE).write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n" + "0,14,9\n" * 9)
    status, results = run(f"--traces={tmp_path}")
    assert status == 0
    assert list(results["cases"]) == [name for name in bench.EVERY_CASE if name != "t3"]
    assert results["skipped"] == ["t3: --traces does not give its trace"]
    assert all(time["right"] for time in every_time(results))
    assert list(results["cases"]["p5"]["times"]) == ["libattn", "sdpa"]
    assert list(results["cases"]["m1"]["times"]) == ["libattn"]
    assert len(results["costs"]) == 10
    assert all(
        speedup(results["cases"][name], ["reference"]) for group in PAIRS.values() for name in group
    )
    norm = best_time(results["cases"]["norm-residual"], "reference")
    assert norm["us"] == pytest.approx(4 * 64 * 2048 * 2 / 3.24e6)

    table = capsys.readouterr().out
    assert bench.main(["report", str(tmp_path / "results.json")]) == 0
    assert capsys.readouterr().out == table


def test_chart(run, tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / MOONCAKE).write_text('{"input_length": 14, "output_length": 9}\n' * 9)
    run("--cases=a,t3", f"--traces={tmp_path}", "--no-costs", "--sustained")
    assert "t3" in (tmp_path / "results.svg").read_text()


@pytest.mark.parametrize(
    ("set_up", "shown"),
    [
        (lambda _, p: lambda layer: p.out[layer], "(wrong)"),
        (lambda _, p: lambda layer: p.out[layer].copy_(p.q[layer]), "(wrong)"),
        (lambda _, p: 1 / 0, "d1: libattn failed: ZeroDivisionError"),
    ],
    ids=["unwritten", "wrong", "raises"],
)
def test_bad_results_are_shown(run, monkeypatch, capsys, set_up, shown):
    monkeypatch.setattr(Libattn, "set_up", set_up)
    status, results = run("--cases=d1", "--no-costs")
    assert status == 1
    assert best_time(results["cases"]["d1"], "sdpa")["right"]
    assert shown in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "dropped"),
    [
        ("cap-decode", "soft_cap"),
        ("sinks-prefill", "sinks"),
        ("fused-decode", "rope_frequencies"),
        ("tree", "mask"),
        ("bias", "mask"),
        ("alibi", "alibi_slopes"),
        ("g1", "sinks"),
        ("norm-gemma", "one_plus_weight"),
        ("norm-residual", "residual"),
        ("gate-gelu", "activation"),
        ("rope-alone", "k_out"),
        ("rope-write", "q_out"),
        ("rope-norm-write", "k_weight"),
        ("rope-sections", "q_weight"),
        ("sample-p", "top_p"),
        ("sample-kp", "top_k"),
    ],
)
def test_a_call_that_ignores_an_option_is_wrong(run, monkeypatch, name, dropped):
    def ignoring(call):
        return lambda *args, **more: call(*args, **{k: more[k] for k in more if k != dropped})

    monkeypatch.setattr(attn.Plan, "run", ignoring(attn.Plan.run))
    for method in ("rms_norm", "gate", "rope", "rope_write", "sample"):
        monkeypatch.setattr(attn.Context, method, ignoring(getattr(attn.Context, method)))
    status, results = run(f"--cases={name}", "--no-costs")
    assert status == 1
    assert best_time(results["cases"][name], "libattn")["right"] is False
    assert speedup(results["cases"][name], ["reference"]) is None


@pytest.mark.parametrize(
    ("name", "method"), [("quest", "pages_select"), ("lora", "segment_matmul")]
)
def test_a_step_that_is_left_out_is_wrong(run, monkeypatch, capsys, name, method):
    monkeypatch.setattr(attn.Context, method, lambda *_, **__: None)
    assert run(f"--cases={name}", "--no-costs")[0] == 1
    assert "(wrong)" in capsys.readouterr().out


@pytest.mark.skipif(not shutil.which("ninja"), reason="ninja is not installed")
@pytest.mark.parametrize("compiler", ["touch", "false"])
def test_a_peer_is_timed_once_its_module_is_compiled(run, monkeypatch, tmp_path, compiler):
    rules = f"rule cc\n  command = {compiler} $out\nbuild decode.so: cc\n"
    spec = types.SimpleNamespace(
        name="decode",
        sources=["decode.cu"],
        build_dir=tmp_path,
        jit_library_path=tmp_path / "decode.so",
        write_ninja=lambda: (tmp_path / "build.ninja").write_text(rules),
    )

    class Compiling(Sdpa):
        def __init__(self, modules, hopper):
            self._library = modules.folder / "decode/decode.so"

        def _set_up(self, problem):
            if not self._library.exists():
                missing = type("MissingJITCacheError", (RuntimeError,), {})()
                missing.spec = spec
                raise missing
            return super()._set_up(problem)

    monkeypatch.setitem(bench.PEERS, "cpu", ["libattn", "flashinfer"])
    monkeypatch.setattr("measure.PACKAGES", {})
    monkeypatch.setattr("measure.import_flashinfer", lambda modules: modules)
    monkeypatch.setattr("measure.FlashInfer", Compiling)
    monkeypatch.setattr("measure.POLL_SECONDS", 0.05)
    status, results = run("--cases=d1,d3", "--no-costs")
    assert status == 0
    times = [best_time(case, "flashinfer") for case in results["cases"].values()]
    if compiler == "touch":
        assert [time["right"] for time in times] == [True] * 2
    else:
        assert [time["failure"] for time in times] == ["its module does not compile or load"] * 2


@pytest.mark.parametrize(("delay", "slower"), [("ours", 1), ("baseline", 0)])
def test_another_build_is_timed_through_its_own_package(
    run, monkeypatch, tmp_path, capsys, delay, slower
):
    shutil.copytree(Path(attn.__file__).parent, tmp_path / "bindings/python/attn")
    library = tmp_path / "libattn.so"
    loaded = (line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    shutil.copy(next(path for path in loaded if "libattn.so" in path), library)
    set_up = Libattn.set_up

    def delayed(self, problem):
        call, own = set_up(self, problem), "ours" if self._api is attn else "baseline"
        return lambda layer: time.sleep(0.02 if own == delay else 0) or call(layer)

    monkeypatch.setattr(Libattn, "set_up", delayed)
    monkeypatch.setattr("baseline.MAX_TRIALS", 2)
    monkeypatch.setattr("baseline.REPLAYS", 1)
    status, results = run("--cases=d1", "--no-costs", f"--baseline={library}")
    assert status == 0
    assert best_time(results["cases"]["d1"], "baseline")["right"]
    assert f"by more than 2% and 0.3 µs: {slower} of 1." in capsys.readouterr().out


def test_a_baseline_needs_its_checkout(tmp_path, capsys):
    (tmp_path / "libattn.so").touch()
    with pytest.raises(SystemExit):
        bench.parse_options([f"--baseline={tmp_path / 'libattn.so'}"])
    assert "lies in no checkout" in capsys.readouterr().err


def test_a_slow_call_gets_few_repeats(monkeypatch):
    clock, calls = timing.Clock(sustained=False), []

    def wall_us(call):
        before = len(calls)
        call()
        return 2e5 * (len(calls) - before)

    monkeypatch.setattr(clock, "_wall_us", wall_us)
    assert clock.call_us(calls.append, layers=2)[0] == 2e5
    assert len(calls) < 10


def test_the_rest_of_a_layer_precedes_each_call_and_is_subtracted(monkeypatch):
    clock, steps = timing.Clock(sustained=False), []
    clock.rest_us = 1000

    def wall_us(call):
        steps.clear()
        call()
        return 1000 * steps.count("rest") + 10 * (len(steps) - steps.count("rest"))

    monkeypatch.setattr(clock, "_rest_of_layer", lambda _: steps.append("rest"))
    monkeypatch.setattr(clock, "_wall_us", wall_us)
    assert clock.call_us(steps.append, layers=2)[0] == 10
    assert steps == ["rest", 0, "rest", 1] * 2


def test_resuming_measures_only_what_is_missing(run):
    _, first = run("--cases=d1", "--no-costs")
    _, both = run("--cases=d1,d2", "--no-costs", "--resume")
    assert both["cases"]["d1"] == first["cases"]["d1"]
    assert best_time(both["cases"]["d2"], "libattn")["right"]


def test_a_trace_with_a_summary_row_is_refused(run, tmp_path):
    (tmp_path / AZURE).write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n0,14,9\nTotal,14,9\n")
    _, results = run("--cases=t1,invariant", f"--traces={tmp_path}", "--no-costs")
    reason = f"{tmp_path / AZURE}:3: 'Total' is no time; remove summary rows"
    assert results["skipped"] == [f"t1: {reason}", f"invariant: {reason}"]


@pytest.mark.parametrize(
    ("words", "names"),
    [
        ("d1,a", ["d1", "a1", "a2"]),
        ("c,cap", ["c1", "cap-decode", "cap-prefill"]),
        ("dim-decode-192,tree", ["dim-decode-192", "tree"]),
        ("quest,operators", list({"quest": None, **PAIRS["operators"]})),
        ("main", list(CASES)),
        ("edge1,scale", ["edge1", *(f"scale{n}" for n in range(1, 9))]),
    ],
)
def test_selecting_cases(words, names):
    assert bench.parse_options([f"--cases={words}"]).cases == names


def test_pairs_need_libattn(capsys):
    assert bench.parse_options(["--peers=cudnn"]).cases == list(CASES)
    with pytest.raises(SystemExit):
        bench.parse_options(["--peers=cudnn", "--cases=tree"])
    assert "which --peers leaves out" in capsys.readouterr().err


@pytest.mark.parametrize(
    "fate", [lambda: os._exit(3), lambda: time.sleep(600)], ids=["ends", "hangs"]
)
def test_the_run_outlives_a_library_that_stops_its_process(run, monkeypatch, fate):
    set_up = Sdpa._set_up

    def fatal(self, problem):
        return fate() if problem.case.title == CASES["d3"].title else set_up(self, problem)

    monkeypatch.setattr(Sdpa, "_set_up", fatal)
    monkeypatch.setattr("measure.other_costs", lambda *_: os._exit(3))
    status, results = run("--cases=t1,d1,d3,d4", "--peers=sdpa,libattn", "--timeout=5")
    assert status == 0
    died = "the process ended or timed out"
    assert results["cases"]["d3"]["times"].pop("sdpa") == {"dense": {"failure": died}}
    assert [time["right"] for time in every_time(results)] == [True] * 5
    assert results["skipped"] == [
        f"the remaining costs: {died}",
        "t1: --traces does not give its trace",
    ]


@pytest.mark.parametrize(
    ("load", "reason"),
    [
        (lambda: 1 / 0, "ZeroDivisionError: division by zero"),
        (lambda: os._exit(3), "the process ended or timed out"),
    ],
)
def test_a_library_that_does_not_load_is_skipped(run, monkeypatch, load, reason):
    monkeypatch.setattr("measure.Sdpa", load)
    _, results = run("--cases=d1", "--no-costs")
    assert results["skipped"] == [f"SDPA: {reason}"]
    assert best_time(results["cases"]["d1"], "libattn")["right"]


def test_a_run_that_cannot_go_on_stops(run, monkeypatch):
    monkeypatch.setattr("measure.Clock", lambda **_: os._exit(3))
    with pytest.raises(SystemExit, match="status 3"):
        run("--cases=d1", "--no-costs")


def test_sweep_and_report(run, tmp_path, monkeypatch, capsys):
    ends = {
        axis: {line: {x: tiny(p[x]) for x in (min(p), max(p))} for line, p in lines.items()}
        for axis, lines in shape_sweep.axes().items()
    }
    monkeypatch.setattr(shape_sweep, "axes", lambda: ends)
    two_decodes = {"decode 2x20": Case("", [(1, 20)] * 2)}
    monkeypatch.setattr(shape_sweep, "on_both_plans", lambda: two_decodes)
    status, results = run("sweep")
    assert status == 0
    assert [time["right"] for time in every_time(results)] == [True] * 28

    table, chart = capsys.readouterr().out, tmp_path / "again.png"
    assert bench.main(["report", str(tmp_path / "results.json"), f"--chart={chart}"]) == 0
    assert capsys.readouterr().out == table
    pytest.importorskip("matplotlib")
    assert chart.read_bytes() == (tmp_path / "results.png").read_bytes()
    assert chart.stat().st_size < 150_000


@pytest.fixture
def survey(run, monkeypatch):
    """Runs the survey on tiny cases, whose floors then all count."""

    def shrunk(seed, count):
        drawn = random_cases.random_cases(seed, count)
        return {name: x._replace(case=tiny(x.case)) for name, x in drawn.items()}

    monkeypatch.setattr("survey.random_cases", shrunk)
    monkeypatch.setattr("survey.REPLAYS", 1)
    monkeypatch.setattr("outliers.LEAST_FLOOR_US", 0)
    return lambda *arguments: run("survey", *arguments)


def test_survey_and_report(survey, tmp_path, capsys):
    status, results = survey()
    assert [time.get("right") for time in every_time(results)] == [True] * bench.SURVEY_COUNT
    assert status == 0

    table = capsys.readouterr().out
    assert f"Of the {bench.SURVEY_COUNT} configurations that were run" in table
    assert "| Kernel | Configurations | Over 3x | Over 10x | Worst |" in table
    assert bench.main(["report", str(tmp_path / "results.json")]) == 0
    assert capsys.readouterr().out == table


def test_a_survey_is_resumed_and_extended(survey):
    _, first = survey("--count=2")
    survey("--count=3", "--resume")
    _, last = survey("--count=1", "--seed=7", "--resume")
    assert list(last["cases"]) == list(last["survey"]) == ["0-1", "0-2", "0-3", "7-1"]
    assert first["cases"].items() <= last["cases"].items()


@pytest.mark.parametrize(("slow_us", "layers"), [(0, 1), (math.inf, 2)])
def test_a_survey_times_a_slow_call_on_one_layer(survey, monkeypatch, slow_us, layers):
    call_us = timing.Clock.call_us
    monkeypatch.setattr("survey.SLOW_US", slow_us)
    monkeypatch.setattr(timing.Clock, "call_us", lambda *given: (given[2], call_us(*given)[1]))
    (time,) = every_time(survey("--count=1")[1])
    assert (time["us"], time["right"], time["tier"]) == (layers, True, "plain")


def test_a_survey_shows_wrong_results(survey, monkeypatch, capsys):
    monkeypatch.setattr(attn.Plan, "run", lambda *_, **__: None)
    assert survey("--count=3")[0] == 1
    assert capsys.readouterr().out.count("(wrong)") == 3


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--seed=0"], "--seed and --count go with survey"),
        (["survey", "--count=0"], "--count at least 1"),
        (["survey", "--seed=-1"], "--seed must be at least 0"),
        (["survey", "--cases=d1"], "survey takes no --cases"),
        (["survey", "--chart=a.svg"], "survey takes no --chart"),
    ],
)
def test_refused_survey_options(capsys, arguments, reason):
    with pytest.raises(SystemExit):
        bench.parse_options(arguments)
    assert reason in capsys.readouterr().err


def test_every_batch_of_the_sweep_fits_its_plan():
    plan = config_of(Case("", shape_sweep.capacity(Case(ANY_PLAN, []))))
    along_axes = [line for lines in shape_sweep.axes().values() for line in lines.values()]
    for line in [*along_axes, shape_sweep.on_both_plans()]:
        for case in line.values():
            assert len(case.requests) <= plan.max_requests
            assert case.tokens <= plan.max_tokens
            assert all(1 <= queries <= keys for queries, keys in case.requests)


@pytest.mark.parametrize(
    ("plan", "queries", "max_q_len"), [(ANY_PLAN, 1, 0), (DECODE_PLAN, 1, 1), (DECODE_PLAN, 5, 5)]
)
def test_a_lone_request_gets_the_plan_that_it_names(monkeypatch, plan, queries, max_q_len):
    configs, create = [], attn.Plan
    monkeypatch.setattr(attn, "Plan", lambda c, config: configs.append(config) or create(c, config))
    problem = Problem(Case(plan, [(queries, 20)]), torch.device("cpu"), cache_bytes=0)
    shape_sweep.AtCapacity(on_gpu=False).set_up(problem)
    assert [(c.max_q_len, c.max_requests) for c in configs] == [(max_q_len, 512)]
