"""The keys that a transformers model's indexer has selected, together with the mask beside them."""

from __future__ import annotations

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from .errors import InvalidArgumentError, UnsupportedError


def fold_mask(
    indices: Tensor, mask: Tensor | None, batch: int, queries: int, keys: int
) -> tuple[Tensor, Tensor | None]:
    """The indices with -1 for those that the mask hides, and the mask if it does more than hide.

    A query with too few keys may list hidden ones. Finding that an additive mask adds nothing to
    the others waits for the GPU, so compiled and captured code keeps such a mask.
    """
    if indices.shape[:-1] != (batch, queries):
        raise UnsupportedError(f"indices: their shape is not [{batch}, {queries}, count]")
    if indices.is_floating_point() or not indices.shape[2]:
        raise InvalidArgumentError("indices: they are not one or more integers for each query")
    if mask is None or (mask.dim() > 2 and mask.shape[-3] > 1):
        return indices, mask
    rows = mask.expand(batch, 1, queries, keys)[:, 0]
    values = rows.gather(2, indices.long().clamp(0, keys - 1))
    is_bool = mask.dtype == torch.bool
    hidden = ~values if is_bool else values <= torch.finfo(mask.dtype).min
    # An index past the keys stays, for the kernels to report.
    indices = indices.masked_fill(hidden & (indices < keys), -1)
    only_hides = is_bool or not (is_tracing(values) or values.masked_fill(hidden, 0).any())
    return indices, None if only_hides else mask
