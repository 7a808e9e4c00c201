"""Gated activations: that of the first half of the last axis, times the second half."""

from __future__ import annotations

from torch import Tensor

from ..constants import Activation
from ..errors import InvalidArgumentError
from ._tensors import context_of


def _gate(activation: Activation, x: Tensor, out: Tensor | None) -> Tensor:
    width, odd = divmod(x.shape[-1], 2)
    if odd or not width:
        raise InvalidArgumentError(f"input: {x.shape[-1]} channels do not make two halves")
    shape = (*x.shape[:-1], width)
    if out is None:
        out = x.new_empty(shape)
    elif out.shape != shape:
        raise InvalidArgumentError(f"out: its shape is not {shape}")
    gate, up = x.reshape(-1, 2, width).unbind(1)
    context_of(x).gate(gate, up, out.view(-1, width), activation=activation)
    return out


def silu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """With SiLU."""
    return _gate(Activation.SILU, input, out)


def gelu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """With GELU."""
    return _gate(Activation.GELU, input, out)


def gelu_tanh_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """With GELU's approximation by tanh."""
    return _gate(Activation.GELU_TANH, input, out)
