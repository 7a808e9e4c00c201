"""Between a padded batch and the rows that `flash_attn_varlen_func` takes."""

from __future__ import annotations

import torch
from torch import Tensor

from .._torch_tensors import offsets_of


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows at `indices`."""
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """So many rows of zeros, with `values` at `indices`."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put((indices,), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Keep the tokens of [batch, tokens, ...] that either mask marks. It waits for the GPU.

    Returns their rows, their indices in the flattened batch, `cu_seqlens`, the longest request's
    length, and `seqused`, which counts only those of `attention_mask`.
    """
    used = attention_mask.bool()
    kept = used if unused_mask is None else used | unused_mask.bool()
    indices, lengths = kept.flatten().nonzero()[:, 0], kept.sum(1)
    rows = index_first_axis(hidden_states.flatten(0, 1), indices)
    offsets = offsets_of(lengths, torch.int32)
    return rows, indices, offsets, int(lengths.max()), used.sum(1, dtype=torch.int32)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undo `unpad_input`, with zeros as padding."""
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return torch.unflatten(rows, 0, (batch, seqlen))
