"""The optional inputs of plans, against NumPy."""

from typing import Any

import numpy as np
import pytest

import attn
import reference
from attn import Input
from reference import assert_close, normal

Q, K, V = normal(0, 6, 4, 64), normal(1, 32, 2, 64), normal(2, 32, 2, 64)
KEYS = np.arange(32)


def pool(host, tokens):
    return host.put(tokens.reshape(4, 8, *tokens.shape[1:]))


def paged(host, k=None, v=None, **fields):
    k, v = pool(host, K) if k is None else k, pool(host, V) if v is None else v
    return attn.Cache(k, v, pages=host.put(np.int32([[0, 1, 2, 3]] * 2)), **fields)


def attend(host, config, cache=None, batch=(), q=Q, **options):
    """One request of Q on K and V, unless the arguments say otherwise."""
    shapes = {"q_heads": 4, "kv_heads": 2, "qk_dim": 64, "q_dtype": "f16", "page_size": 8}
    plan = attn.Plan(host.context, attn.Config(**shapes, max_requests=2, max_tokens=6, **config))
    plan.schedule(**host.place({"requests": 1, "q_len": 6, "kv_len": 32, **dict(batch)}))
    out = host.put(np.full_like(Q, np.nan))
    plan.run(cache or paged(host), host.put(q), out, **host.place(options))
    out = host.get(out)
    plan.check()
    return out


def expected(**options):
    return reference.attention(Q, K, V, **options)[0]


def test_bias(host):
    bias = normal(3, 4, 6, 32, dtype=np.float32)
    out = attend(host, {"inputs": Input.BIAS}, mask=bias.reshape(4, -1))
    assert_close(out, expected(bias=bias))
    with pytest.raises(attn.InvalidArgumentError, match="BIAS"):
        attend(host, {"inputs": Input.MASK}, mask=bias.reshape(4, -1))


def test_a_mask_of_one_row_or_column(host):
    row, column = normal(3, 32, dtype=np.float32), np.float32([0, -np.inf, 2, 0, -np.inf, 1])
    out = attend(host, {"inputs": Input.BIAS}, mask=row, mask_one_row=True)
    assert_close(out, expected(bias=row))
    out = attend(host, {"inputs": Input.BIAS}, mask=column, mask_one_column=True)
    assert_close(out, expected(bias=column[:, None]))


def test_query_scales(host):
    scales = np.float32([0.5, 2, 1, 0.25])
    out = attend(host, {"inputs": Input.Q_SCALES}, q_scales=scales)
    assert_close(out, reference.attention(Q * scales[:, None], K, V)[0])


def test_a_run_writes_its_new_keys(host: Any) -> None:
    stale = KEYS[:, None, None] >= 26
    k, v = (pool(host, np.where(stale, np.float16(9), x)) for x in (K, V))
    new = {"new_k": K[26:], "new_v": V[26:]}
    assert_close(attend(host, {"inputs": Input.NEW_KV}, paged(host, k, v), **new), expected())
    assert np.array_equal(host.get(k).reshape(K.shape), K)
    assert np.array_equal(host.get(v).reshape(V.shape), V)
    with pytest.raises(attn.InvalidArgumentError, match="NEW_KV"):
        attend(host, {}, **new)


def test_new_keys_need_a_writable_cache() -> None:
    config = attn.Config(
        q_heads=2, qk_dim=64, q_dtype="f16", max_requests=1, max_tokens=1, inputs=Input.NEW_KV
    )
    plan, k, row = attn.Plan(attn.Context(), config), K.copy(), K[:1]
    k.flags.writeable = False
    cache = attn.Cache(k, V.copy(), layout=attn.Layout.RAGGED)
    for call in (plan.run, plan.prepare, plan.inspect):
        with pytest.raises(attn.InvalidArgumentError, match=r"cache\.k: .*read-only"):
            call(cache, row, row.copy(), new_k=row, new_v=row)


@pytest.mark.parametrize("tree", [None, False])
def test_alibi_counts_a_tree_s_keys_by_depth(host, tree):
    parents, slopes = [-1, 0, 0, 1, 2, 2], np.float32([1, 0.5, 0.25, 2])
    sees = np.eye(6, dtype=bool)
    for node in range(1, 6):
        sees[node] |= sees[parents[node]]
    positions = (25 + sees.sum(1)).astype(np.int32)
    out = attend(
        host,
        {"inputs": Input.POSITIONS | Input.MASK | Input.ALIBI, "mask_tail": True, "tree": tree},
        batch={"positions": positions},
        mask=np.packbits(sees, bitorder="little"),
        alibi_slopes=slopes,
    )
    keys = KEYS if tree is False else np.r_[KEYS[:26], positions]
    bias = np.multiply.outer(slopes, keys - positions[:, None])
    assert_close(out, expected(bias=bias, mask=np.hstack([np.ones((6, 26), bool), sees])))


def test_positions(host):
    positions = np.int32([3, 31, 0, 9, 9, 20])
    out = attend(host, {"inputs": Input.POSITIONS, "causal": True}, batch={"positions": positions})
    assert_close(out, expected(mask=positions[:, None] >= KEYS))


def test_key_ranges(host):
    ranges = np.int32([[0, 32], [5, 6], [7, 7], [-4, 9], [20, 99], [8, 16]])
    out = attend(host, {"inputs": Input.KEY_RANGES}, batch={"key_ranges": ranges})
    assert_close(out, expected(mask=(ranges[:, :1] <= KEYS) & (ranges[:, 1:] > KEYS)))


def test_shared_prefix(host):
    batch = {"requests": 2, "q_len": 3, "prefixes": np.int32([[0, 2, 24]])}
    assert_close(attend(host, {"inputs": Input.PREFIXES}, batch=batch), expected())


def test_selected_pages(host):
    pages = np.int32([[0, 3], [2, -1], [1, 0], [3, 2], [-1, 1], [0, 2]])
    out = attend(host, {"page_budget": 2}, selected_pages=np.stack([pages, pages], 1))
    assert_close(out, expected(mask=(pages[..., None] == KEYS // 8).any(1)))


@pytest.mark.parametrize("interleaved", [False, True])
def test_fused_rope(host, interleaved):
    frequencies = np.float32(100.0 ** -(np.arange(32) / 32))
    config = {"inputs": Input.ROPE, "rope_interleaved": interleaved}
    q = reference.rotate(Q, KEYS[-6:], frequencies, interleaved)
    k = reference.rotate(K, KEYS, frequencies, interleaved)
    out = attend(host, config, rope_frequencies=frequencies)
    assert_close(out, reference.attention(q, k, V)[0])


def test_split_queries_and_keys(host):
    cache = paged(host, pool(host, K[..., :48]), k_tail=pool(host, K[..., 48:]))
    out = attend(host, {"inputs": Input.SPLIT_QK}, cache, q=Q[..., :48], q_tail=Q[..., 48:])
    assert_close(out, expected())


def test_fp8_cache_in_bytes(host):
    # An e5m2 is the high byte of a float16.
    codes = [(x.view(np.uint16) >> 8).astype(np.uint8) for x in (K, V)]
    k, v = ((x.astype(np.uint16) << 8).view(np.float16) for x in codes)
    cache = paged(host, *(attn.Tensor(pool(host, x), dtype="e5m2") for x in codes), v_scale=2.0)
    assert_close(attend(host, {"k_dtype": "e5m2"}, cache), 2 * reference.attention(Q, k, v)[0])


def test_four_bit_cache_with_scales_by_token(host):
    codes = [pool(host, np.zeros((32, 2, 32), np.uint8)) for _ in "kv"]
    names = "k_scales", "k_zeros", "v_scales", "v_zeros"
    scales = {name: pool(host, np.zeros((32, 2), np.float32)) for name in names}
    cache = paged(host, *(attn.Tensor(x, dtype="u4x2") for x in codes), **scales)
    host.context.kv_write(cache, host.put(K), host.put(V), host.put(KEYS))

    def decoded(name, pairs, original):
        pairs = host.get(pairs)
        nibbles = np.stack([pairs & 15, pairs >> 4], -1).reshape(32, 2, 64)
        scale, zero = (host.get(scales[name + x]).reshape(32, 2, 1) for x in ("_scales", "_zeros"))
        values = nibbles * scale - zero
        assert (abs(values - original) <= 0.501 * scale).all()
        return values

    want, _ = reference.attention(Q, decoded("k", codes[0], K), decoded("v", codes[1], V))
    assert_close(attend(host, {"k_dtype": "u4x2", "inputs": Input.TOKEN_SCALES}, cache), want)
