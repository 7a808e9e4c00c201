"""Where a step's requests keep their keys. Nothing here reads the device, so graphs can hold it."""

from __future__ import annotations

from typing import Any, Callable

import torch

from .._tensor import Tensor
from ..constants import Layout


def _unset() -> Tensor:
    return Tensor(torch.zeros(1, dtype=torch.int32, device="cpu"))


class FullTable:
    """SGLang's own table, which lists each request's tokens as pages of one."""

    def __init__(self, requests: Any) -> None:
        self._rows = _unset()
        self.fields = {"pages": requests.req_to_token, "rows": self._rows}

    def update(self, batch: Any, _q_lens: torch.Tensor | int) -> torch.Tensor:
        """Follow a new batch, and return its requests' counts of keys."""
        self._rows.set(batch.req_pool_indices)
        kv_lens: torch.Tensor = batch.seq_lens
        return kv_lens

    def slots(self, batch: Any) -> torch.Tensor:
        slots: torch.Tensor = batch.out_cache_loc
        return slots


class WindowTable:
    """For layers with a smaller pool of their own, whose slots SGLang's table does not hold.

    Each step it translates only the keys that some query's window reaches, into a CSR list. A
    window depends on distances alone, so the keys before those need not be counted.
    """

    def __init__(
        self, requests: Any, window: int, translate: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        self._table, self._translate = requests.req_to_token, translate
        self._earlier = min(window, self._table.shape[1]) - 1  # keys before a request's queries
        self._pages, self._starts, self._ends = _unset(), _unset(), _unset()
        self._slots = torch.empty(0)
        self.fields = {
            "layout": Layout.CSR,
            "pages": self._pages,
            "starts": self._starts,
            "ends": self._ends,
        }

    def update(self, batch: Any, q_lens: torch.Tensor | int) -> torch.Tensor:
        """Follow a new batch, and return the counts of its requests' keys that the list has."""
        lengths = batch.seq_lens
        kept: torch.Tensor = lengths.clamp(max=q_lens + self._earlier)
        ends = kept.cumsum(0)
        size = len(batch.out_cache_loc) + len(lengths) * self._earlier  # the sum of `kept` or more
        entries = torch.arange(size, device=lengths.device)
        owners = torch.searchsorted(ends, entries, right=True).clamp_(max=len(lengths) - 1)
        positions = ((lengths - ends)[owners] + entries).clamp_(0, self._table.shape[1] - 1)
        tokens = self._table[batch.req_pool_indices[owners], positions]
        # Spare entries may hold stale tokens, which must not index the translation.
        self._pages.set(self._translate(torch.where(entries < ends[-1], tokens, 0)).int())
        self._starts.set(ends - kept)
        self._ends.set(ends)
        self._slots = self._translate(batch.out_cache_loc)
        return kept

    def slots(self, _batch: Any) -> torch.Tensor:
        return self._slots
