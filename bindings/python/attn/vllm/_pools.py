"""One layer's KV pool in vLLM's layout, as an `attn.Cache`."""

from __future__ import annotations

from typing import Any

import torch

from .._cache import Cache
from .._tensor import Tensor
from ._formats import latent_parts, parts


class Pool:
    """It describes a pool once, and again only if vLLM replaces the pool or its scales.

    If a latent pool `is_split`, runs bring the rotary channels of their queries as `q_tail`.
    """

    def __init__(
        self, cache_dtype: str, qk_dim: int, latent_v_dim: int = 0, is_split: bool = False
    ) -> None:
        self._type, self._is_split = cache_dtype, is_split
        self._qk_dim, self._latent_v_dim = qk_dim, latent_v_dim
        self._table = Tensor(torch.zeros(1, 1, dtype=torch.int32, device="cpu"))
        self._identity: Any = None

    def for_writing(self, pool: torch.Tensor, *scales: torch.Tensor) -> Cache:
        """`scales` are those of the keys and of the values."""
        self._describe(pool, *scales)
        return self._unpaged

    def for_reading(self, pool: torch.Tensor, table: torch.Tensor, *scales: torch.Tensor) -> Cache:
        self._describe(pool, *scales)
        self._table.set(table)
        return self._paged

    def _describe(self, pool: torch.Tensor, k_scale: torch.Tensor, v_scale: torch.Tensor) -> None:
        identity = pool.data_ptr(), pool.shape, k_scale.data_ptr(), v_scale.data_ptr()
        if identity == self._identity:
            return
        if self._latent_v_dim:
            fields = latent_parts(self._type, pool, self._latent_v_dim, k_scale, self._is_split)
        else:
            fields = parts(self._type, pool, self._qk_dim, k_scale, v_scale)
        self._unpaged = Cache(**fields)
        self._paged = Cache(**fields, pages=self._table)
        self._identity = identity
