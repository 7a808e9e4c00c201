"""The indexer's own tables, on the CPU and with few keys."""

import pytest

import attn

torch = pytest.importorskip("torch")

import indexer  # noqa: E402
import timing  # noqa: E402


@pytest.fixture
def errors_of(monkeypatch, capsys):
    steps = [(kind, min(n, 2), min(queries, 3), 512) for kind, n, queries, _ in indexer.STEPS]
    monkeypatch.setattr(indexer, "STEPS", steps)
    monkeypatch.setattr(indexer, "TOP_K_SHAPES", [(3, 512)])
    monkeypatch.setattr(timing, "GRAPH_US", 1)

    def errors():
        clock = timing.Clock(sustained=False)
        clock.rested_replays = 1
        indexer.print_tables(attn.Context(attn.Device.CPU), clock)
        rows = [row.split("|") for row in capsys.readouterr().out.splitlines()]
        return [float(row[-2]) for row in rows if row[1:] and row[1][1].isdigit()]

    return errors


def test_every_row_is_right(errors_of):
    errors = errors_of()
    assert len(errors) == len(indexer.STEPS) + 1
    assert max(errors) < 1e-5


def test_scores_of_the_wrong_pages_show(errors_of, monkeypatch):
    keys_of = indexer.Step.keys_of

    def shifted(step, request):
        codes, scales = keys_of(step, request)
        return codes.view(torch.uint8).roll(128, 0).view(codes.dtype), scales

    monkeypatch.setattr(indexer.Step, "keys_of", shifted)
    assert min(errors_of()[:-1]) > 0.01
