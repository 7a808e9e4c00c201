"""FlashInfer's top_k functions. Scores are small whole numbers, so that many tie."""

import numpy as np
import pytest

import attn
from tensors import flashinfer, get, put, torch

SCORES = np.random.default_rng(0).integers(-9, 10, (4, 70)).astype(np.float32)
STARTS, LENGTHS, K = np.int32([0, 8, 20, 4]), np.int32([70, 5, 41, 0]), 12
each_tie_break = pytest.mark.parametrize("tie_break", list(flashinfer.TopKTieBreak), ids=str)


def best(scores, tie_break):
    """The columns of the K highest, best first."""
    sign = -1 if tie_break == flashinfer.TopKTieBreak.LARGE else 1
    return sorted(range(len(scores)), key=lambda j: (-scores[j], sign * j))[:K]


def windows(starts, tie_break):
    return [best(row[a : a + n], tie_break) for row, a, n in zip(SCORES, starts, LENGTHS)]


def assert_lists(got, want):
    assert (got.dtype, got.shape) == (torch.int32, (4, K))
    for row, entries in zip(got.tolist(), want):
        assert sorted(row[: len(entries)]) == sorted(entries)
        assert row[len(entries) :] == [-1] * (K - len(entries))


@each_tie_break
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_top_k(device, dtype, tie_break):
    scores, want = put(device, SCORES).to(dtype), [best(row, tie_break) for row in SCORES]
    values, indices = flashinfer.top_k(scores, K, tie_break=tie_break)
    assert (values.dtype, indices.dtype) == (dtype, torch.int64)
    np.testing.assert_array_equal(np.sort(get(indices)), np.sort(want))
    assert torch.equal(values, scores.gather(1, indices))

    values, indices = flashinfer.top_k(scores, K, sorted=True, tie_break=tie_break)
    assert indices.tolist() == want
    assert torch.equal(values, scores.topk(K).values)


@each_tie_break
@pytest.mark.parametrize("has_starts", [False, True])
def test_ragged_transform(device, has_starts, tie_break):
    offsets = np.int32([0, 100, 1000, 7])
    options = {"row_starts": put(device, STARTS) if has_starts else None, "tie_break": tie_break}
    got = flashinfer.top_k_ragged_transform(*put(device, SCORES, offsets, LENGTHS), K, **options)
    chosen = windows(STARTS * has_starts, tie_break)
    assert_lists(got, [[j + offset for j in row] for row, offset in zip(chosen, offsets)])


@each_tie_break
@pytest.mark.parametrize("wants_raw", [False, True])
@pytest.mark.parametrize("page_size", [1, 4])
def test_page_table_transform(device, page_size, wants_raw, tie_break):
    table = np.random.default_rng(1).permutation(160).reshape(2, 80).astype(np.int32)
    rows, entries = np.int32([1, 0, 0, 1]), np.int32([3, 0, 9, 1]) if page_size > 1 else STARTS
    out, raw = put(device, *np.zeros((2, 4, K), np.int32))
    got = flashinfer.top_k_page_table_transform(
        *put(device, SCORES, table, LENGTHS),
        K,
        put(device, rows),
        tie_break=tie_break,
        row_starts=put(device, STARTS),
        page_table_row_starts=put(device, entries) if page_size > 1 else None,
        page_size=page_size,
        out=out,
        out_raw_indices=raw if wants_raw else None,
    )

    def slots(lists):
        return [
            [table[row, first + j // page_size] * page_size + j % page_size for j in js if j >= 0]
            for js, row, first in zip(lists, rows, entries)
        ]

    assert got is out
    assert_lists(out, slots(windows(STARTS, tie_break)))
    if wants_raw:
        assert [[x for x in row if x >= 0] for row in out.tolist()] == slots(raw.tolist())


@pytest.mark.parametrize("tie_break", [0, 2])
def test_a_short_page_table_is_a_fault(tie_break):
    scores, table, lengths = put("cpu", SCORES, np.zeros((4, 9), np.int32), LENGTHS)
    with pytest.raises(attn.DeviceFaultError):
        flashinfer.top_k_page_table_transform(scores, table, lengths, K, tie_break=tie_break)


def test_refusals():
    scores, table, lengths = put("cpu", SCORES, np.zeros((4, 70), np.int32), LENGTHS)
    with pytest.raises(attn.InvalidArgumentError, match="k: it is 71"):
        flashinfer.top_k(scores, 71)
    with pytest.raises(attn.InvalidArgumentError, match="tie_break"):
        flashinfer.top_k(scores, K, tie_break=3)
    for name, options in {
        "page_table_row_starts": {"row_starts": lengths, "page_size": 4},
        "out": {"out": table},
    }.items():
        with pytest.raises(attn.InvalidArgumentError, match=f"{name}: "):
            flashinfer.top_k_page_table_transform(scores, table, lengths, K, **options)
