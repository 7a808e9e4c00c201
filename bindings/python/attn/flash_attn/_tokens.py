"""How the rows of q, or of new keys, are divided among a batch's requests."""

from __future__ import annotations

import torch
from torch import Tensor

from .._torch_tensors import number_segments


class Tokens:
    """Of [batch, tokens, heads, dim], or with `offsets` [batch + 1], of [tokens, heads, dim]."""

    def __init__(self, rows: Tensor, offsets: Tensor | None) -> None:
        self.offsets = offsets
        self.total = rows.shape[:-2].numel()
        self.requests = len(rows) if offsets is None else len(offsets) - 1
        self.each = rows.shape[1] if offsets is None else 0  # if all requests have as many

    def lengths(self) -> Tensor | int:
        return self.each if self.offsets is None else self.offsets.diff()

    def numbered(self, firsts: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's request, and its number if request r counts from firsts[r].

        Both are -1 for a row of no request.
        """
        if self.offsets is not None:
            return number_segments(self.offsets, firsts, self.total)
        tokens = torch.arange(self.total, dtype=torch.int32, device=firsts.device)
        if self.each == 1:
            return tokens, firsts
        return tokens // self.each, (firsts[:, None] + tokens[: self.each]).flatten()
