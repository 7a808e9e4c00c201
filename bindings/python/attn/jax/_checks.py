"""Checks of arguments, made while tracing. As in jax.nn, a wrong shape or type is a ValueError."""

from __future__ import annotations

import math
import operator
from typing import Any, Sequence

import jax
import numpy as np

from ..constants import MAX_HEAD_DIM, MAX_HEADS

# An array or tracer of JAX's, or an array of NumPy's.
Array = Any

FLOATS = "float32", "float16", "bfloat16"
FP8 = "float8_e4m3fn", "float8_e5m2"
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def arrays(**named: object) -> None:
    """Refuse what is no array, before jit takes a list for a tree of scalars."""
    for name, given in named.items():
        if not isinstance(given, (jax.Array, np.ndarray, np.generic)):
            raise TypeError(f"{name} must be a JAX or NumPy array, not {type(given).__name__}")


def optional_arrays(**named: object) -> None:
    arrays(**{name: given for name, given in named.items() if given is not None})


def expect(name: str, array: Array, shape: Sequence[int | str], types: Sequence[str]) -> None:
    """A string in `shape` names an axis of any length."""
    if array.dtype.name not in types:
        raise ValueError(f"{name} must have dtype {' or '.join(types)}, not {array.dtype.name}")
    fits = all(isinstance(want, str) or want == have for want, have in zip(shape, array.shape))
    if array.ndim != len(shape) or not fits:
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{wanted}], not {list(array.shape)}")


def heads(**named: Array) -> None:
    """Check the last two axes of the queries, the keys and the values, given in that order."""
    for name, array in named.items():
        count, dim = array.shape[-2:]
        if not (1 <= count <= MAX_HEADS and 1 <= dim <= MAX_HEAD_DIM):
            raise ValueError(
                f"{name} must have 1 to {MAX_HEADS} heads of 1 to {MAX_HEAD_DIM} channels, "
                f"not {count} of {dim}"
            )
    (q_name, q), (k_name, k), _ = named.items()
    if q.shape[-2] % k.shape[-2]:
        raise ValueError(
            f"{q_name} has {q.shape[-2]} heads, which is no multiple of the {k.shape[-2]} "
            f"of {k_name}"
        )


def _static(name: str, given: Any) -> Any:
    if isinstance(given, jax.core.Tracer):
        raise TypeError(f"{name} must not be traced; list it in jax.jit's static_argnames")
    return given


def flag(name: str, given: Any) -> bool:
    return bool(_static(name, given))


def count(name: str, given: Any) -> int:
    _static(name, given)
    try:
        value = operator.index(given)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(given).__name__}") from None
    if not 0 <= value < 2**31:
        raise ValueError(f"{name} must be from 0 to 2**31 - 1, not {value}")
    return value


def number(name: str, given: Any, least: float = -math.inf) -> float:
    _static(name, given)
    try:
        value = float(given)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number, not {type(given).__name__}") from None
    if not abs(value) <= _LARGEST_FLOAT32:
        raise ValueError(f"{name} must be finite in float32, not {value}")
    if value < least:
        raise ValueError(f"{name} must be at least {least:g}, not {value}")
    return value


def split_scale(scale: Any) -> tuple[float | None, Array | None]:
    """The scale as a number that is compiled in, and as a factor that is read on the device."""
    if not isinstance(scale, jax.core.Tracer):
        return None if scale is None else number("scale", scale), None
    if scale.shape:
        raise ValueError(f"scale must be a scalar, not of shape {list(scale.shape)}")
    return 1.0, scale
