"""FlashAttention's documented conventions, in NumPy, for the tests of attn.flash_attn."""

import importlib

import numpy as np

import reference
from reference import assert_close, assert_lse_close, normal
from tensors import get, torch

fa2 = importlib.import_module("attn.flash_attn")
fa3 = fa2.v3

HEADS, KV_HEADS, DIM = 4, 2, 64
SLOPES = np.float32([[0.5, 0.25, 0.1, 0.0], [0.02, 0.3, 0.0, 0.2], [0.1, 0.1, 0.4, 0.05]])


def qkv(q_shape, k_shape, seed=0):
    """Each shape is that of the axes before the heads."""
    k, v = normal(seed + 1, 2, *k_shape, KV_HEADS, DIM)
    return normal(seed, *q_shape, HEADS, DIM), k, v


def place(device, options):
    """The options with arrays as tensors, and lists as int32 tensors."""

    def placed(x):
        x = np.int32(x) if isinstance(x, list) else x
        return torch.tensor(x, device=device) if isinstance(x, np.ndarray) else x

    return {name: placed(value) for name, value in options.items()}


def one(q, k, v, request, causal=False, window_size=(-1, -1), attention_chunk=0, **more):
    """A request's output [tokens, heads, dim] and LSE [heads, tokens]."""
    i, j = np.arange(len(k) - len(q), len(k))[:, None], np.arange(len(k))
    left, right = window_size
    visible = (j <= i) if causal else (j <= i + right) | (right < 0)
    visible = visible & ((j >= i - left) | (left < 0))
    if attention_chunk:
        visible = visible & (i // attention_chunk == j // attention_chunk)
    slopes = more.pop("alibi_slopes", np.zeros(q.shape[1]))
    bias = -np.multiply.outer(slopes[request] if slopes.ndim == 2 else slopes, abs(i - j))
    scale, cap = more.pop("softmax_scale", None), more.pop("softcap", 0)
    assert not more
    out, lse = reference.attention(q, k, v, scale=scale, soft_cap=cap, mask=visible, bias=bias)
    return out, lse.T


def expected(qs, ks, vs, join=np.stack, **options):
    """Of lists by request: stacked as a batch, or with np.concatenate, end to end."""
    outs, lses = zip(*(one(*x, r, **options) for r, x in enumerate(zip(qs, ks, vs))))
    return join(outs), np.stack(lses) if join is np.stack else np.concatenate(lses, axis=1)


def assert_results(got, want, version):
    """Version 2 gives a query with no keys an LSE of +inf."""
    assert_close(get(got[0]), want[0])
    assert got[1].is_contiguous()
    assert got[1].dtype == torch.float32
    assert got[1].shape == want[1].shape
    lse = np.where(np.isinf(want[1]), np.inf, want[1]) if version is fa2 else want[1]
    assert_lse_close(get(got[1]), lse)
