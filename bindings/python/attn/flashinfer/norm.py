"""RMSNorm over the last axis of [tokens, width] or [tokens, heads, width]."""

from __future__ import annotations

import torch
from torch import Tensor

from ._tensors import context_of


def _norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    out: Tensor | None,
    residual: Tensor | None,
    *,
    gemma: bool,
) -> Tensor:
    out = torch.empty_like(x) if out is None else out
    context_of(x).rms_norm(
        x,
        weight,
        out,
        residual=residual,
        epsilon=eps,
        one_plus_weight=gemma,
        f32_sum=residual is not None,
    )
    return out


def rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """input / sqrt(mean(input^2) + eps) * weight."""
    return _norm(input, weight, eps, out, None, gemma=False)


def gemma_rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:
    """`rmsnorm` with 1 + weight."""
    return _norm(input, weight, eps, out, None, gemma=True)


def fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Add `input` to `residual`, and replace `input` with the norm of the unrounded sum."""
    _norm(input, weight, eps, input, residual, gemma=False)


def gemma_fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """`fused_add_rmsnorm` with 1 + weight."""
    _norm(input, weight, eps, input, residual, gemma=True)
