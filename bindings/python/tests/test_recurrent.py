"""The recurrent layers, against NumPy."""

import numpy as np
import pytest

import attn
from reference import assert_close, normal, offsets

LENGTHS, SLOTS, RESUMED = [40, 1, 3], [2, 0, 3], [True, True, False]
STARTS, ROWS = offsets(LENGTHS), sum(LENGTHS)


def sigmoid(x):
    return 1 / (1 + np.exp(-x.astype(np.float64)))


def unit(x):
    return x / np.sqrt((x.astype(np.float64) ** 2).sum(-1, keepdims=True) + 1e-6)


def batch_in(library):
    lists = np.int32(SLOTS), STARTS, np.array(RESUMED)
    return attn.StateBatch(*map(library.put, lists))


def requests_of(pool):
    """Each request's rows, its slot, and the state that it starts from."""
    for start, length, slot, resumed in zip(STARTS, LENGTHS, SLOTS, RESUMED):
        yield range(start, start + length), slot, pool[slot].astype(np.float64) * resumed


def by_tokens(pool, q, k, v, decay, beta, *, delta):
    """The output and the new pool. `decay` is [tokens, heads, 1 or qk_dim]."""
    out, after = np.empty(v.shape), pool.astype(np.float64)
    for rows, slot, first in requests_of(pool):
        state = first
        for t in rows:
            state = state * decay[t, :, None]
            u = beta[t, :, None] * (v[t] - delta * (state @ k[t, 0]))
            state = state + u[..., None] * k[t, 0]
            out[t] = state @ q[t, 0]
        after[slot] = state
    return out, after


@pytest.mark.parametrize("model", ["gdn", "kda", "olmo", "mamba2"])
def test_recur(mutable, model):
    q, k, v = normal(0, ROWS, 1, 32), normal(1, ROWS, 1, 32), normal(2, ROWS, 2, 16)
    a, b = normal(3, ROWS, 2, *[32] * (model == "kda")), normal(4, ROWS, 2)
    a_log, pool = np.float32([-3, -1]), normal(5, 4, 2, 16, 32, dtype="f4")
    rate, dt = np.exp(a_log)[:, None], np.log1p(np.exp(a.astype("f8"))).reshape(ROWS, 2, -1)
    if model == "mamba2":
        options = {"rule": attn.Rule.MAMBA2, "skip": np.float32([2, 2]), "dt_max": 1.0}
        dt = np.minimum(dt, 1)
        want, want_pool = by_tokens(pool, q, k, v, np.exp(-rate * dt), dt[..., 0], delta=False)
        want += 2 * v
    else:
        options = {"b": b, "norm_qk": True, "double_beta": model == "olmo"}
        beta, scaled = sigmoid(b) * (1 + (model == "olmo")), unit(q) / 32**0.5
        want, want_pool = by_tokens(pool, scaled, unit(k), v, np.exp(-rate * dt), beta, delta=True)

    state, out = mutable.put(pool), mutable.put(np.zeros_like(v))
    options = mutable.place({"a": a, "a_log": a_log, **options})
    mutable.context.recur(batch_in(mutable), *map(mutable.put, (q, k, v)), state, out, **options)
    assert_close(mutable.get(out), want)
    assert_close(mutable.get(state), want_pool)


def test_causal_conv(mutable):
    x, weight, bias, pool = normal(0, ROWS, 8), normal(1, 8, 4), normal(2, 8), normal(3, 4, 3, 8)
    want, want_pool = np.empty(x.shape), pool.copy()
    for rows, slot, history in requests_of(pool):
        inputs = np.concatenate([history, x[rows]])
        want[rows] = bias + sum(inputs[i : i + len(rows)] * weight[:, i] for i in range(4))
        want_pool[slot] = inputs[-3:]

    x, weight, bias, state, out = map(mutable.put, (x, weight, bias, pool, np.zeros_like(x)))
    mutable.context.causal_conv(batch_in(mutable), x, weight, state, out, bias=bias, silu=True)
    assert_close(mutable.get(out), want * sigmoid(want))
    np.testing.assert_array_equal(mutable.get(state), want_pool)


@pytest.mark.parametrize("first", [False, True])
def test_gated_norm(mutable, first):
    x, gate, weight = normal(0, 5, 2, 64), normal(1, 5, 2, 64), normal(2, 2, 64)
    factor = sigmoid(gate) * (gate if first else 1)
    want = (unit(x * factor) if first else unit(x) * factor) * 8 * weight
    x, gate, weight = map(mutable.put, (x, gate, weight))
    mutable.context.rms_norm(x, weight, x, gate=gate, gate_first=first, gate_sigmoid=not first)
    assert_close(mutable.get(x), want)


def test_padding_and_bad_slots():
    context, x, weight = attn.Context(), np.ones((3, 1), "f4"), np.ones((1, 2), "f4")
    state, out = np.full((2, 1, 1), 5, "f4"), np.empty_like(x)
    batch = attn.StateBatch(np.int32([0, 1, 2]), slot_0_is_padding=True)
    context.causal_conv(batch, x, weight, state, out)
    np.testing.assert_array_equal(out[:, 0], [0, 6, np.nan])
    assert state.ravel().tolist() == [5, 1]
    with pytest.raises(attn.DeviceFaultError, match=r"batch\.read_slots: request 2 has slot 2"):
        context.check()
    with pytest.raises(TypeError, match="batch: expected a StateBatch"):
        context.causal_conv(batch.read_slots, x, weight, state, out)


def test_recur_query():
    support = attn.recur_query(attn.Target(), 128, "bf16", v_dim=64, rule=attn.Rule.MAMBA2)
    assert (support.tier, support.scratch_bytes) == (attn.Tier.PLAIN, 0)
    with pytest.raises(attn.UnsupportedError, match="qk_dim"):
        attn.recur_query(attn.Target(), 512, "bf16")
    with pytest.raises(attn.InvalidArgumentError, match="state_dtype"):
        attn.recur_query(attn.Target(), 128, "bf16", state_dtype="f17")
