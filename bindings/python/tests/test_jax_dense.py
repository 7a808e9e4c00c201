"""attn.jax.dot_product_attention against JAX's own, and attn.attention while JAX traces it."""

import functools

import numpy as np
import pytest

import attn
import reference
from jax_support import TYPES, adapter, fetch, jax, jnp, on_each_device, place, random
from reference import assert_close, assert_lse_close

pytestmark = on_each_device
BATCH, HEADS, KV_HEADS, DIM = 3, 4, 2, 64


def problem(queries, keys, dtype="float16", kv_heads=KV_HEADS):
    shapes = (queries, HEADS), (keys, kv_heads), (keys, kv_heads)
    return [random(seed, BATCH, *shape, DIM, dtype=dtype) for seed, shape in enumerate(shapes)]


def lengths(*values):
    return np.array(values, np.int32)


def some_keys(*shape):
    """A mask in which every query sees the first key."""
    return (random(7, *shape) > -0.5) | (np.arange(shape[-1]) == 0)


def jax_s_own(arrays, options):
    """The output and residual in float32 on the CPU, and which queries see some key."""
    fixed = {name: x for name, x in options.items() if not isinstance(x, np.ndarray)}
    given = {name: x for name, x in options.items() if name not in fixed}
    own = jax.jit(functools.partial(jax.nn.dot_product_attention, return_residual=True, **fixed))
    wide = place("cpu", [x.astype(np.float32) for x in arrays])
    out, lse = map(fetch, own(*wide, **place("cpu", given)))
    return out, lse, lse > -1e30


def compare(platform, arrays, **options):
    given = place(platform, arrays)
    out, lse = adapter.dot_product_attention(
        *given, return_residual=True, **place(platform, options)
    )
    want, want_lse, seeing = jax_s_own(arrays, options)
    assert (out.dtype, lse.dtype, out.devices()) == (arrays[0].dtype, "float32", given[0].devices())
    assert_close(fetch(out), want * seeing[..., None], out.dtype.name)
    assert_lse_close(fetch(lse), np.where(seeing, want_lse, -np.inf))


Q_LENS, KV_LENS = lengths(37, 0, 20), lengths(37, 11, 29)
LOWEST = np.finfo(np.float32).min
CASES = {
    "plain": (37, 150, {}),
    "scale": (37, 37, {"scale": 0.3}),
    "scale of 0": (37, 37, {"scale": 0.0}),
    "causal": (300, 300, {"is_causal": True}),
    "causal, more keys": (37, 150, {"is_causal": True}),
    "causal, more queries": (150, 37, {"is_causal": True}),
    "decode": (1, 3000, {"key_value_seq_lengths": lengths(3000, 1, 1234)}),
    "window": (150, 150, {"local_window_size": 9}),
    "uneven window": (150, 150, {"local_window_size": (20, 0)}),
    "causal window": (150, 150, {"local_window_size": (20, 5), "is_causal": True}),
    "window past the keys": (150, 37, {"local_window_size": (3, 8)}),
    "endless window": (37, 150, {"local_window_size": 2**30}),
    "query lengths": (37, 37, {"query_seq_lengths": Q_LENS}),
    "key lengths": (37, 37, {"key_value_seq_lengths": KV_LENS}),
    "lengths out of range": (37, 37, {"key_value_seq_lengths": lengths(99, -1, 0)}),
    "causal, both lengths": (
        37,
        37,
        {"is_causal": True, "query_seq_lengths": Q_LENS, "key_value_seq_lengths": KV_LENS},
    ),
    "bias": (37, 150, {"bias": random(5, BATCH, HEADS, 37, 150)}),
    "bias of each head": (37, 37, {"bias": random(5, HEADS, 37, 37), "is_causal": True}),
    "bias of each key": (37, 150, {"bias": random(5, BATCH, 1, 1, 150, dtype="float32")}),
    "bias of each query": (37, 150, {"bias": random(5, 37, 1)}),
    "bias of the lowest float": (37, 150, {"bias": np.where(~some_keys(37, 150), 0, LOWEST)}),
    "integer bias": (37, 37, {"bias": np.arange(37, dtype=np.int32) % 3}),
    "mask": (37, 150, {"mask": some_keys(BATCH, 1, 37, 150)}),
    "shared mask": (37, 37, {"mask": some_keys(37, 37)}),
    "mask of each key": (37, 150, {"mask": some_keys(BATCH, 1, 1, 150)}),
    "mask of each head": (37, 37, {"mask": some_keys(BATCH, HEADS, 37, 37)}),
    "mask of each query": (37, 37, {"mask": some_keys(37, 2)[:, 1:]}),
    "mask and lengths": (37, 37, {"mask": some_keys(37, 37), "key_value_seq_lengths": KV_LENS}),
    "everything": (
        37,
        50,
        {
            "bias": random(5, 1, HEADS, 37, 50),
            "mask": some_keys(BATCH, 1, 37, 50),
            "is_causal": True,
            "local_window_size": 12,
            "query_seq_lengths": Q_LENS,
            "key_value_seq_lengths": KV_LENS,
        },
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_matches_jax(platform, case):
    queries, keys, options = CASES[case]
    compare(platform, problem(queries, keys), **options)


@pytest.mark.parametrize(("dtype", "kv_heads"), list(zip(TYPES, [1, 4, 2])))
def test_types_and_groups(platform, dtype, kv_heads):
    compare(platform, problem(70, 70, dtype, kv_heads), is_causal=True)


def test_no_batch_axis(platform):
    compare(platform, [x[0] for x in problem(37, 50)], key_value_seq_lengths=lengths(20))


def test_soft_cap_sinks_and_narrower_values(platform):
    q, k, v = problem(37, 37)
    v, sinks = v[..., :32], random(9, HEADS, dtype="float32")
    out = adapter.dot_product_attention(
        *place(platform, (q, k, v)), is_causal=True, soft_cap=2.0, sinks=place(platform, sinks)
    )
    want = [reference.attention(*x, causal=True, soft_cap=2, sinks=sinks)[0] for x in zip(q, k, v)]
    assert_close(fetch(out), np.stack(want))


def test_traced_scale(platform):
    arrays = problem(37, 37)
    attend = jax.jit(adapter.dot_product_attention)
    for scale in 0.2, -0.1:
        out = attend(*place(platform, arrays), scale=scale)
        assert_close(fetch(out), jax_s_own(arrays, {"scale": scale})[0])


def test_lengths_change_without_a_new_trace(platform):
    arrays, traces = problem(1, 200), []

    @jax.jit
    def decode(q, k, v, kv_lens):
        traces.append(kv_lens)
        return adapter.dot_product_attention(q, k, v, key_value_seq_lengths=kv_lens)

    for kv_lens in lengths(1, 2, 3), lengths(200, 77, 130):
        want, _, _ = jax_s_own(arrays, {"key_value_seq_lengths": kv_lens})
        assert_close(fetch(decode(*place(platform, [*arrays, kv_lens]))), want)
    assert len(traces) == 1


def test_one_plan_serves_other_key_counts(platform):
    for keys in 40, 90, 40:
        compare(platform, problem(5, keys))


def test_traced_for_a_device_that_needs_less_scratch(platform, monkeypatch):
    asked = []

    def query(target, config):
        asked.append(target)
        return attn.query(target, config)._replace(scratch_bytes=0)

    monkeypatch.setattr(adapter._call, "query", query)
    compare(platform, [x[:1] for x in problem(1, 5000 + len(platform))])  # a shape not yet traced
    assert asked


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_empty(platform, queries, keys):
    arrays = place(platform, [*problem(queries, keys), random(5, queries, keys)])
    out, lse = adapter.dot_product_attention(*arrays, return_residual=True)
    np.testing.assert_array_equal(fetch(out), np.zeros((BATCH, queries, HEADS, DIM)))
    np.testing.assert_array_equal(fetch(lse), np.full((BATCH, queries, HEADS), -np.inf))


def test_between_other_operations(platform):
    """XLA keeps these arrays in other layouts, and on a GPU records the rest as command buffers."""
    arrays = problem(64, 64, "float32")

    def model(attend, q, k, v):
        def layer(x, _):
            y = attend(x.swapaxes(1, 2), k, v, is_causal=True).swapaxes(1, 2)
            return jnp.tanh(x + y) - y.mean(axis=2, keepdims=True), None

        return jax.lax.scan(layer, q.swapaxes(1, 2), length=4)[0]

    want = model(jax.nn.dot_product_attention, *place("cpu", arrays))
    ours = jax.jit(functools.partial(model, adapter.dot_product_attention))
    for _ in range(4):
        assert_close(fetch(ours(*place(platform, arrays))), fetch(want), "float32")


def test_vmap(platform):
    q, k, v = problem(37, 37)
    attend = functools.partial(adapter.dot_product_attention, is_causal=True)
    out = jax.vmap(attend, (1, 0, None))(*place(platform, (q.swapaxes(0, 1), k, v[0])))
    want, _, _ = jax_s_own([q, k, v[[0] * BATCH]], {"is_causal": True})
    assert_close(fetch(out), want)


def test_jit_of_attn_attention(platform):
    arrays = [x[0] for x in problem(9, 150)]
    by_head = {
        "sinks": random(8, HEADS),
        "alibi_slopes": random(9, HEADS, dtype="float32") ** 2 / 9,
    }
    options = {"causal": True, "scale": 0.2, "window": 40, "soft_cap": 5.0}
    attend = jax.jit(attn.attention, static_argnames=[*options, "return_lse"])
    out, lse = attend(
        *place(platform, arrays), **options, **place(platform, by_head), return_lse=True
    )
    want, want_lse = reference.attention(*arrays, **options, **by_head)
    assert_close(fetch(out), want)
    assert_lse_close(fetch(lse), want_lse)


def test_attn_attention_of_constants_in_a_trace(platform):
    arrays = [x[0] for x in problem(9, 20)]
    constants = place(platform, arrays)
    out = jax.jit(lambda zero: attn.attention(*constants) + zero)(
        place(platform, np.zeros(1, "f2"))
    )
    assert_close(fetch(out), reference.attention(*arrays)[0])
