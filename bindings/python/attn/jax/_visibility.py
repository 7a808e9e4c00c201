"""From the masks, lengths and windows of jax.nn.dot_product_attention to libattn's."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from ._call import Settings
from ._checks import FLOATS, Array


def key_ranges(
    settings: Settings,
    shape: tuple[int, int, int],
    q_lens: Array | None,
    kv_lens: Array | None,
) -> Array:
    """[batch * queries, 2]: the keys that each query sees, where query i is at position i.

    `shape` is the batch's size, and its padded counts of queries and keys.
    """
    batch, queries, keys = shape
    position = jnp.broadcast_to(jnp.arange(queries, dtype=np.int32), (batch, queries))
    first, end = jnp.zeros_like(position), jnp.full_like(position, keys)
    if settings.window:
        first = jnp.maximum(position - (settings.window - 1), 0)
    ahead = 1 if settings.causal else settings.window_right
    if ahead:
        end = jnp.minimum(end, position + ahead)
    if kv_lens is not None:
        end = jnp.minimum(end, kv_lens[:, None])
    if q_lens is not None:
        end = jnp.where(position < q_lens[:, None], end, 0)
    return jnp.stack([first, jnp.maximum(first, end)], axis=-1).reshape(-1, 2)


def broadcastable(name: str, array: Array, shape: tuple[int, int, int, int]) -> Array:
    """The array with four axes, each of length 1 or as in `shape`."""
    padded = (1,) * (4 - array.ndim) + array.shape
    if len(padded) != 4 or any(have not in (1, want) for have, want in zip(padded, shape)):
        raise ValueError(
            f"{name} must broadcast to [batch, heads, queries, keys] = {list(shape)}, "
            f"but has shape {list(array.shape)}"
        )
    return array.reshape(padded)


def mask_cells(
    bias: Array | None, mask: Array | None, keys: int, dtype: Any
) -> tuple[Array, Array | None, bool]:
    """One bias or mask of bits, where each request starts in it, and whether it has one row.

    The first is [batch or 1, heads or 1, cells]. Only the axis of keys is ever expanded, apart from
    what joining a bias and a mask takes. `dtype` is for a mask that has to become a bias.
    """
    if bias is None and mask is not None and mask.shape[1] > 1:
        bias = jnp.zeros((1, 1, 1, 1), dtype)  # bits cannot differ by head
    if bias is not None and bias.dtype.name not in FLOATS:
        bias = bias.astype(np.float32)
    joined: Array = mask if bias is None else bias
    if bias is not None and mask is not None:
        joined = jnp.where(mask, bias, -np.inf)
    batch, heads, rows, _ = joined.shape
    cells = jnp.broadcast_to(joined, (batch, heads, rows, keys)).reshape(batch, heads, rows * keys)
    if bias is None:
        cells = jnp.packbits(cells, axis=-1, bitorder="little")
    each = heads * cells.shape[2]
    if (batch - 1) * each >= 2**31:
        name = "mask" if mask is not None else "bias"
        raise ValueError(f"{name} has too many elements for int32 offsets; split the batch")
    offsets = jnp.arange(batch, dtype=np.int32) * each if batch > 1 else None
    return cells, offsets, rows == 1
