"""One layer's KV pool in vLLM's layout, as an `attn.Cache`."""

from __future__ import annotations

from typing import Any

import torch

from .._cache import Cache
from .._tensor import Tensor

# vLLM keeps these pools as bytes.
FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


class Pool:
    """It describes a pool once, and again only if vLLM replaces the pool or its scales.

    A pool is [blocks, heads, block size, channels], with keys and then values in its channels. A
    latent pool has no axis of heads, and its values are the first `v_dim` channels of its keys.
    """

    def __init__(self, cache_dtype: str, qk_dim: int, latent_v_dim: int = 0) -> None:
        self._fp8 = FP8.get(cache_dtype)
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
        scales: dict[str, Any] = {}
        if self._fp8:
            pool = pool.view(self._fp8)
            scales = {"k_scales": k_scale.view(-1), "v_scales": v_scale.view(-1)}
        if self._latent_v_dim:
            k = pool.unsqueeze(2)
            v = k[..., : self._latent_v_dim]
        else:
            pool = pool.transpose(1, 2)
            k, v = pool[..., : self._qk_dim], pool[..., self._qk_dim :]
        self._unpaged = Cache(k, v, **scales)
        self._paged = Cache(k, v, pages=self._table, **scales)
        self._identity = identity
