"""What the tests of attn.jax share. Importing it skips them where there is no JAX."""

import numpy as np
import pytest

import libraries
from reference import normal

jax = pytest.importorskip("jax")

import attn.jax  # noqa: E402

adapter = attn.jax
jnp = jax.numpy
on_each_device = pytest.mark.parametrize("platform", ["cpu", "cuda"])
TYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": jnp.bfloat16}


def place(platform, tree):
    """Put each NumPy array of a tree on a device, or skip if there is none."""
    put = libraries.jax(platform).put
    return jax.tree.map(lambda x: put(x) if isinstance(x, np.ndarray) else x, tree)


def random(seed, *shape, dtype="float16"):
    return normal(seed, *shape, dtype=TYPES[dtype])


def fetch(array):
    return np.asarray(array).astype(np.float64)
