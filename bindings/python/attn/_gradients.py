"""The library computes no derivatives, so autograd must not take its results for constants."""

from __future__ import annotations

import sys
from typing import Any, Iterable, Sequence

from ._arrays import is_torch
from ._tensor import Tensor, named_view
from .constants import DType
from .errors import UnsupportedError

_INTEGERS = DType.I8, DType.U4X2, DType.U8, DType.I32, DType.I64


def may_be_tracked(arguments: Sequence[Any]) -> bool:
    """A quick test for hot calls, which rules out that `refuse_gradients` has anything to do."""
    forward_mode = sys.modules.get("torch.autograd.forward_ad")
    if forward_mode is None:
        return False
    if arguments and forward_mode.torch.is_grad_enabled():
        for each in arguments:
            if getattr(each, "requires_grad", False):
                return True
    level: int = forward_mode._current_level
    return level >= 0


def refuse_gradients(outputs: Sequence[Any], inputs: Iterable[Any]) -> None:
    """Make a backward pass through `outputs` raise, if torch tracks any of them or of `inputs`.

    Call it before the outputs are written. Either may hold arrays of any library, numbers and None.
    Forward-mode tangents raise at once.
    """
    if "torch" in sys.modules:
        refuse_torch_gradients(outputs, inputs)


def refuse_torch_gradients(outputs: Sequence[Any], inputs: Iterable[Any]) -> None:
    """The same for torch.compile, whose trace of sys.modules fails if it imports meanwhile."""
    import torch

    forward_ad: Any = torch.autograd.forward_ad
    tensors = [x for x in map(_unwrapped, (*outputs, *inputs)) if isinstance(x, torch.Tensor)]
    if forward_ad._current_level >= 0:
        for tensor in tensors:
            if forward_ad.unpack_dual(tensor).tangent is not None:
                raise UnsupportedError("libattn computes no gradients, in forward mode either")
    tracked = [tensor for tensor in tensors if tensor.requires_grad]
    if tracked and outputs and torch.is_grad_enabled():
        from ._autograd import attach_refusal

        attach_refusal([x for x in map(_unwrapped, outputs) if _is_differentiable(x)], tracked)


def _unwrapped(array: Any) -> Any:
    return array._array if type(array) is Tensor and is_torch(array._array) else array


def _is_differentiable(output: Any) -> bool:
    """Integers, such as sampled tokens, have no gradient to lose."""
    import torch

    if isinstance(output, torch.Tensor):
        return output.is_floating_point()
    return output is not None and named_view("output", output).dtype not in _INTEGERS
