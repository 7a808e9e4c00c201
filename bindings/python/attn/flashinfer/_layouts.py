"""FlashInfer's cache layouts as libattn's views. A torch view would cost microseconds a run."""

from __future__ import annotations

import functools
import threading
from typing import Any, Tuple, Union

import torch

from .._cache import Cache
from .._library import dtype_size
from .._tensor import Tensor
from .._view import View
from ..constants import Layout
from ..errors import InvalidArgumentError

PagedCache = Union[torch.Tensor, Tuple[torch.Tensor, torch.Tensor]]


def heads_first(kv_layout: str) -> bool:
    if kv_layout not in ("NHD", "HND"):
        raise InvalidArgumentError(f"kv_layout: {kv_layout!r} is neither 'NHD' nor 'HND'")
    return kv_layout == "HND"


def _arrange(view: View, *, rank: int, swap: bool, optional: int, half: int | None) -> View:
    """Make [..., tokens, heads, dim] of `rank` axes, from K or V, or from one half of both."""
    axes, address = list(zip(view.shape, view.strides or ())), view.address
    if half is not None:
        if len(axes) < 2 or axes[1][0] != 2:
            raise InvalidArgumentError(f"shape {view.shape} is not [pages, 2, ...]")
        address += half * axes.pop(1)[1] * dtype_size(view.dtype)
    if rank == 4 and len(axes) == 3:
        axes.insert(optional, (1, axes[optional - 1][1]))
    elif len(axes) != rank:
        raise InvalidArgumentError(f"shape {view.shape} has the wrong number of axes")
    elif swap:
        axes[-3], axes[-2] = axes[-2], axes[-3]
    shape, strides = zip(*axes)
    return view._replace(address=address, shape=shape, strides=strides)


class Pools:
    """Handles on K and V, which each call points at its own cache.

    A paged pool may lack the axis of tokens if a page has one, and a latent one has none of heads.
    """

    def __init__(self, kv_layout: str, *, paged: bool = True, latent: bool = False) -> None:
        arrange = functools.partial(
            _arrange, rank=4 if paged else 3, swap=heads_first(kv_layout), optional=1 + latent
        )
        self.alone, self._k_half, self._v_half = (
            functools.partial(arrange, half=half) for half in (None, 0, 1)
        )
        self.k, self.v = handle("the k cache"), handle("the v cache")

    def borrow(self, cache: PagedCache) -> None:
        if isinstance(cache, (tuple, list)):
            self.k.borrow(cache[0], self.alone)
            self.v.borrow(cache[1], self.alone)
        else:
            self.k.borrow(cache, self._k_half)
            self.v._borrow_too(cache, self._v_half, self.k)


def as_tail(channels: torch.Tensor | None) -> torch.Tensor | None:
    """The library takes no tail where FlashInfer takes one of no channels."""
    return channels if channels is not None and channels.shape[-1] else None


def handle(name: str) -> Tensor:
    """A tensor that structs can point at before it has borrowed anything."""
    return Tensor(torch.empty(0, device="cpu"), name=name)


class _Spares(threading.local):
    """What a thread's cache writes point at their pools, since making these takes longer."""

    def __init__(self) -> None:
        self.cache = Cache(None, None, layout=Layout.CSR)
        self.pools = functools.lru_cache(maxsize=None)(Pools)


_spares = _Spares()


def spare_cache(**fields: Any) -> Cache:
    """A Cache of these fields, which is good until this thread asks for another."""
    return _spares.cache._borrow(**fields)


def borrowed_pools(cache: PagedCache, kv_layout: str) -> dict[str, Any]:
    """Its fields k and v, from a paged cache of FlashInfer's."""
    pools = _spares.pools(kv_layout)
    pools.borrow(cache)
    return {"k": pools.k, "v": pools.v}


def latent_pools(first: torch.Tensor, second: torch.Tensor) -> dict[str, Any]:
    """Its fields k and k_tail, from the two parts of a latent cache."""
    return {"k": first.unsqueeze(2), "k_tail": as_tail(second.unsqueeze(2))}
