"""Tests several torch tensors at once, as torch.compile does before it reuses compiled code.

That takes a third of the time that reading their attributes takes. A guard may fail though nothing
has changed, as on entering inference mode, so its caller then reads the attributes and renews it.
"""

from __future__ import annotations

import sys
from typing import Callable

from ._arrays import Array

Guard = Callable[..., bool]


def no_guard(*_: Array) -> bool:
    return False


def guard_like(*arrays: Array) -> Guard:
    """A test that tensors have the types, devices, shapes and strides that these have now.

    It passes only torch's own tensors that require no grad. It keeps none, and ignores addresses.
    """
    if not arrays:
        return lambda: True
    try:
        torch = sys.modules["torch"]
        for array in arrays:
            if type(array) is not torch.Tensor or array.requires_grad:
                return no_guard
        guards = torch._C._dynamo.guards.TensorGuards
        guard: Guard = guards(*arrays, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (KeyError, AttributeError, TypeError):  # no torch, or one without this private class
        return no_guard
    return guard
