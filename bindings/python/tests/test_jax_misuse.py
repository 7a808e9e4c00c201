"""What attn.jax refuses, and how it says so."""

import numpy as np
import pytest

import attn
from jax_support import adapter, jax, jnp
from libraries import python


def zeros(*shape, dtype="float16"):
    return np.zeros(shape, dtype)


DENSE = {"query": zeros(2, 5, 4, 8), "key": zeros(2, 7, 2, 8), "value": zeros(2, 7, 2, 8)}
PAGED = {
    "q": zeros(5, 4, 8),
    "k": zeros(5, 2, 8),
    "v": zeros(5, 2, 8),
    "k_pool": zeros(6, 4, 2, 8),
    "v_pool": zeros(6, 4, 2, 8),
    "pages": zeros(2, 3, dtype="int32"),
    "q_offsets": zeros(3, dtype="int32"),
    "kv_lens": zeros(2, dtype="int32"),
}


@pytest.mark.parametrize(
    ("error", "name", "value"),
    [
        (TypeError, "query", [[1.0]]),
        (ValueError, "query", zeros(5, 8)),
        (ValueError, "query", zeros(2, 5, 4, 8, dtype="int32")),
        (ValueError, "query", zeros(2, 5, 3, 8)),
        (ValueError, "query", zeros(2, 5, 0, 8)),
        (ValueError, "key", zeros(2, 7, 2, 8, dtype="float32")),
        (ValueError, "key", zeros(3, 7, 2, 8)),
        (ValueError, "key", zeros(2, 7, 2, 16)),
        (ValueError, "value", zeros(2, 6, 2, 8)),
        (ValueError, "value", zeros(2, 7, 2, 600)),
        (ValueError, "bias", zeros(2, 2, 5, 7)),
        (ValueError, "bias", zeros(1, 2, 4, 5, 7)),
        (ValueError, "bias", zeros(7, dtype="complex64")),
        (ValueError, "mask", zeros(5, 7)),
        (ValueError, "mask", zeros(7, 5, dtype="bool")),
        (ValueError, "query_seq_lengths", zeros(3, dtype="int32")),
        (ValueError, "key_value_seq_lengths", zeros(2)),
        (ValueError, "local_window_size", -1),
        (ValueError, "local_window_size", (1, 2, 3)),
        (TypeError, "local_window_size", 1.5),
        (ValueError, "scale", float("nan")),
        (TypeError, "scale", "large"),
        (ValueError, "soft_cap", -1),
        (ValueError, "sinks", zeros(2)),
    ],
)
def test_dense(error, name, value):
    with pytest.raises(error, match=f"^{name} "):
        adapter.dot_product_attention(**{**DENSE, name: value})


@pytest.mark.parametrize(
    ("error", "name", "value"),
    [
        (ValueError, "q", zeros(1, 5, 4, 8)),
        (ValueError, "k", zeros(4, 2, 8)),
        (ValueError, "v", zeros(5, 2, 8, dtype="float32")),
        (TypeError, "k_pool", None),
        (ValueError, "k_pool", zeros(6, 4, 2, 8, dtype="int32")),
        (ValueError, "v_pool", zeros(6, 8, 2, 8)),
        (ValueError, "pages", zeros(6, dtype="int32")),
        (ValueError, "pages", zeros(0, 3, dtype="int32")),
        (ValueError, "q_offsets", zeros(2, dtype="int32")),
        (ValueError, "kv_lens", zeros(2, dtype="uint32")),
        (ValueError, "alibi_slopes", zeros(4)),
        (ValueError, "window", -1),
        (ValueError, "k_scale", 0),
    ],
)
def test_paged(error, name, value):
    with pytest.raises(error, match=f"^{name} "):
        adapter.paged_attention(**{**PAGED, name: value})


def test_an_option_that_is_traced():
    x = PAGED["q"]
    with pytest.raises(TypeError, match=r"^causal .*static_argnames"):
        jax.jit(attn.attention)(x, x, x, causal=True)


@pytest.mark.parametrize("option", [{"out": zeros(5, 4, 8)}, {"stream": 0}], ids="".join)
def test_eager_options_in_a_trace(option):
    with pytest.raises(ValueError, match=f"^{''.join(option)}: must be None"):
        jax.jit(lambda x: attn.attention(x, x, x, **option))(PAGED["q"])


LOSSES = {
    "dense": lambda x: adapter.dot_product_attention(**DENSE, bias=x[0, 0, :7]).sum(),
    "paged": lambda x: adapter.paged_attention(**{**PAGED, "q": x})[0].sum(),
    "attn.attention": lambda x: attn.attention(x, x, x).sum(),
}


@pytest.mark.parametrize("derive", [jax.grad, jax.jacfwd, lambda f: jax.grad(jax.jit(f))])
@pytest.mark.parametrize("loss", LOSSES)
def test_gradients(loss, derive):
    with pytest.raises(attn.UnsupportedError, match="computes no gradients"):
        derive(LOSSES[loss])(jnp.asarray(PAGED["q"]))


def test_a_frozen_layer_needs_no_gradient():
    def loss(x):
        frozen = jax.lax.stop_gradient(x)
        return (x * adapter.attention(frozen, frozen, frozen)).sum()

    np.testing.assert_allclose(jax.grad(loss)(jnp.full((5, 4, 8), 2.0)), 2, rtol=1e-5)


def test_a_missing_handler():
    done = python("-c", "import attn.jax", ATTN_JAX_LIBRARY="/no/libattn_jax.so")
    assert "ImportError: attn.jax cannot load /no/libattn_jax.so" in done.stderr
