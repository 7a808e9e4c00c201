"""FlashInfer's options in libattn's terms."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from .._attention import most_tokens
from .._support import Config
from ..constants import MAX_KV_LEN, Input
from ..errors import InvalidArgumentError, UnsupportedError


def refuse(**options: Any) -> None:
    """Raise if any of these options is in use. Each would change the results."""
    for name, value in options.items():
        if value is not None:
            raise UnsupportedError(f"{name}: libattn does not support this option")


def wants_invariance(fixed_split_size: int | None, *, disable_split_kv: bool) -> bool:
    """Callers fix or forbid splits so that a request's bits do not depend on its batch."""
    return disable_split_kv or (fixed_split_size or 0) > 0


def _window(side: int) -> int:
    """FlashInfer's windows do not count the query itself, and -1 is no limit."""
    return side + 1 if 0 <= side < MAX_KV_LEN else 0


class Settings(NamedTuple):
    """All of a `plan` call that a captured run freezes."""

    q_heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    page_size: int
    q_dtype: Any
    kv_dtype: Any
    out_dtype: Any
    causal: bool
    pos_encoding_mode: str
    window_left: int
    logits_soft_cap: float | None
    sm_scale: float | None
    batch_invariant: bool
    window_right: int = -1
    masked: bool = False
    q_len: int = 0  # of every request, or 0 if offsets give the lengths

    def config(self, max_requests: int) -> Config:
        if self.pos_encoding_mode == "ROPE_LLAMA":
            raise UnsupportedError("pos_encoding_mode: rotate q and k before attention")
        if self.pos_encoding_mode not in ("NONE", "ALIBI"):
            raise InvalidArgumentError(f"pos_encoding_mode: {self.pos_encoding_mode!r} is unknown")
        if self.alibi and self.soft_cap:
            raise UnsupportedError("logits_soft_cap: FlashInfer would cap the ALiBi term too")
        if self.sm_scale == 0:
            raise InvalidArgumentError("sm_scale: it must not be 0")
        return Config(
            q_heads=self.q_heads,
            kv_heads=self.kv_heads,
            qk_dim=self.qk_dim,
            v_dim=self.v_dim,
            q_dtype=self.q_dtype,
            k_dtype=self.kv_dtype or self.q_dtype,
            out_dtype=self.out_dtype or self.q_dtype,
            page_size=self.page_size,
            max_requests=max_requests,
            max_tokens=max_requests * self.q_len or most_tokens(self.q_heads, self.kv_heads),
            max_q_len=self.q_len,
            window=_window(self.window_left),
            window_right=_window(self.window_right),
            causal=self.causal and not self.masked,  # a mask replaces causality
            inputs=Input.SINKS  # they come only with each run
            | (Input.SOFT_CAP if self.soft_cap else 0)
            | (Input.ALIBI if self.alibi else 0)
            | (Input.MASK if self.masked else 0),
            caller_scratch=True,
            batch_invariant=self.batch_invariant,
        )

    @property
    def alibi(self) -> bool:
        return self.pos_encoding_mode == "ALIBI"

    @property
    def soft_cap(self) -> float:
        return max(self.logits_soft_cap or 0.0, 0.0)

    @property
    def torch_out_dtype(self) -> Any:
        dtype = self.out_dtype or self.q_dtype
        return getattr(torch, dtype) if isinstance(dtype, str) else dtype
