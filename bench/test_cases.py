"""The benchmark's batches, and the work in them."""

import dataclasses

from case import Case, Trace
from cases import CASES, engine_step
from pairs import PAIRS


def test_engine_step():
    lengths = [(3, 2), (6, 5), (4, 3)]
    steps = [engine_step(lengths, Trace("", step, running=2, budget=4)) for step in (1, 2, 3)]
    assert steps == [[(3, 3), (1, 1)], [(3, 4), (1, 4)], [(2, 6), (2, 2)]]


def test_work_of_a_case():
    case = Case("", [(3, 5)], q_heads=2, kv_heads=1, dim=8)
    assert case.flops == (3 + 4 + 5) * 2 * (8 + 8) * 2
    assert case.moved_bytes == (2 * 5 * 8 + 2 * 3 * 2 * 8) * 2
    assert dataclasses.replace(case, window=2).flops == (2 + 2 + 2) * 2 * (8 + 8) * 2
    assert CASES["c1"].cache_bytes == (8192 + 64 * 128) * 8 * 256 * 2
    assert CASES["l1"].cache_bytes == 64 * 4096 * 576 * 2
    assert PAIRS["features"]["window-decode"].subject.cache_bytes == CASES["d4"].cache_bytes
    assert PAIRS["features"]["cache-u4x2"].subject.cache_bytes == 64 * 4096 * 8 * 2 * (64 + 4)
    assert CASES["s1"].cache_bytes == 64 * 2048 * 576 * 2
    assert CASES["s2"].cache_bytes == 16384 * 576 * 2
    assert CASES["s2"].flops == 2048 * 2048 * 64 * (576 + 512) * 2
    assert CASES["f1"].moved_bytes == 8 * 2048 * 128 * (2 * 8 + 32 + 32 * 2)


def test_bits_of_a_cache_with_a_layout():
    assert [CASES[name].code_bits for name in ("d4", "d10", "s4")] == [16, 8, 8]
    assert PAIRS["features"]["nvfp4-decode"].subject.code_bits == 4
