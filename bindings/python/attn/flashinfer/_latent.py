"""The forms in which the MLA wrapper takes its batch and its tensors."""

from __future__ import annotations

import dataclasses
from typing import Any, Tuple, Union

import torch
from torch import Tensor

from ..errors import InvalidArgumentError
from ._settings import Settings

# A latent part and a rotary part, as a pair or joined on the last axis.
Parts = Union[Tensor, Tuple[Tensor, Tensor]]


@dataclasses.dataclass(frozen=True)
class MLAPlanMetadata:
    """A batch as lists of pages, or as a table of them, or as both, of which the lists are read."""

    qo_indptr: Tensor | None = None
    kv_indptr: Tensor | None = None
    kv_indices: Tensor | None = None
    kv_len_arr: Tensor | None = None
    cum_seq_lens_q: Tensor | None = None
    block_tables: Tensor | None = None
    seq_lens: Tensor | None = None
    max_q_len: int | None = None

    @classmethod
    def csr(
        cls, qo_indptr: Tensor, kv_indptr: Tensor, kv_indices: Tensor, kv_len_arr: Tensor
    ) -> MLAPlanMetadata:
        return cls(qo_indptr, kv_indptr, kv_indices, kv_len_arr)

    @classmethod
    def dense(
        cls,
        cum_seq_lens_q: Tensor,
        block_tables: Tensor,
        seq_lens: Tensor,
        max_q_len: int | None = None,
    ) -> MLAPlanMetadata:
        return cls(None, None, None, None, cum_seq_lens_q, block_tables, seq_lens, max_q_len)

    @classmethod
    def dual(
        cls,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        *,
        cum_seq_lens_q: Tensor,
        block_tables: Tensor,
        seq_lens: Tensor,
        max_q_len: int | None = None,
    ) -> MLAPlanMetadata:
        lists = qo_indptr, kv_indptr, kv_indices, kv_len_arr
        return cls(*lists, cum_seq_lens_q, block_tables, seq_lens, max_q_len)

    def _lists(self) -> list[Tensor]:
        """qo_indptr, kv_indptr, kv_indices and kv_len_arr. A table's rows are lists too."""
        lists = self.qo_indptr, self.kv_indptr, self.kv_indices, self.kv_len_arr
        given = [x for x in lists if x is not None]
        if len(given) == len(lists):
            return given
        offsets, table, lengths = self.cum_seq_lens_q, self.block_tables, self.seq_lens
        if given or offsets is None or table is None or lengths is None:
            raise InvalidArgumentError(
                "metadata: a batch needs all of qo_indptr, kv_indptr, kv_indices and kv_len_arr, "
                "or all of cum_seq_lens_q, block_tables and seq_lens"
            )
        if table.dim() != 2 or len(table) < len(lengths):
            raise InvalidArgumentError(f"block_tables: it is not [{len(lengths)} requests, pages]")
        rows = torch.arange(len(lengths) + 1, dtype=torch.int32, device=table.device)
        return [offsets, rows * table.shape[1], table[: len(lengths)].flatten(), lengths]


def check_choice(name: str, value: Any, *choices: Any) -> None:
    if value not in choices:
        raise InvalidArgumentError(f"{name}: {value!r} is none of {choices}")


def two_parts(
    name: str, both: Parts | None, latent: Tensor | None, rotary: Tensor | None, settings: Settings
) -> tuple[Tensor, Tensor]:
    """The latent and rotary parts of the queries or the cache, from whichever form was given."""
    if both is None and latent is not None:
        if rotary is not None:
            return latent, rotary
        if not settings.head_dim_kpe:
            return latent, latent[..., :0]
    if both is None or latent is not None or rotary is not None:
        raise InvalidArgumentError(f"{name}: give either it or both of its parts")
    if not isinstance(both, Tensor):
        latent, rotary = both
        return latent, rotary
    if both.shape[-1] != settings.head_dim_qk:
        raise InvalidArgumentError(f"{name}: its last axis is not {settings.head_dim_qk} long")
    return both[..., : settings.head_dim_vo], both[..., settings.head_dim_vo :]
