"""The mask that transformers models get from libattn.

Model code may read, extend or edit a mask on its way to attention, and the only convention that
every model knows is that of `eager`: 0 for a visible key, and the type's minimum for a hidden one.
libattn's tuned kernels need a causal flag, key ranges or bits instead. `EagerMask` is both.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from ._key_ranges import as_visible, causal_ranges, find_ranges, intersect


class Pattern(NamedTuple):
    """Which keys each query sees: those that every field allows."""

    visible: Tensor | None = None  # bool, broadcasts to [batch, 1, queries, keys - spare]
    causal: bool = False  # the queries are the last tokens before the spare keys
    window: int = 0
    spare: int = 0  # unwritten keys at the end of a static cache
    ranges: Tensor | None = None  # as in _key_ranges; never beside `causal` or `window`

    def within(self, ranges: Tensor, queries: int, keys: int) -> Pattern:
        """The part of it that lies in these ranges. `keys` leaves out the spare ones."""
        if self.ranges is not None:
            ranges = intersect(ranges, self.ranges)
        if self.causal:
            ranges = intersect(ranges, causal_ranges(queries, keys, self.window, ranges.device))
        return Pattern(self.visible, False, 0, self.spare, ranges)

    def bits(self, keys: int) -> Tensor | None:
        """`visible` and `ranges` as one bool mask."""
        if self.ranges is None:
            return self.visible
        in_range = as_visible(self.ranges, keys)
        return in_range if self.visible is None else in_range & self.visible

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> Pattern:
        visible = None if self.visible is None else change(self.visible)
        ranges = None if self.ranges is None else change(self.ranges)
        return Pattern(visible, self.causal, self.window, self.spare, ranges)

    def additive(self, shape: Sequence[int], dtype: torch.dtype, device: Any) -> Tensor:
        """Eager's mask."""
        batch, _, queries, keys = shape
        keys -= self.spare
        visible = torch.ones((batch, 1, queries, keys), dtype=torch.bool, device=device)
        bits = self.bits(keys)
        if bits is not None:
            visible = visible & bits
        if self.causal:
            visible = visible.tril(keys - queries)
        if self.window:
            visible = visible.triu(keys - queries - self.window + 1)
        visible = torch.nn.functional.pad(visible, (0, self.spare))
        zero = torch.zeros((), dtype=dtype, device=device)
        return torch.where(visible, zero, torch.finfo(dtype).min)


# What models and torch.compile ask of a mask without reading its values.
_PROPERTIES = """shape ndim dtype device layout requires_grad grad is_leaf _base is_sparse is_nested
    is_quantized is_mkldnn"""
_METHODS = "size dim stride storage_offset untyped_storage _is_view is_conj is_neg"
_METADATA = (
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
)


class EagerMask(Tensor):
    """Eager's additive mask, [batch, 1, queries, keys], whose values are made on first use.

    Its own storage is one NaN, so that code which gets round `__torch_function__` cannot take it
    for a mask.
    """

    _pattern: Pattern
    _made: Tensor | None  # the values
    _whole: EagerMask | None  # the mask whose last rows these are

    @staticmethod
    def of(pattern: Pattern, shape: Sequence[int], dtype: torch.dtype, device: Any) -> EagerMask:
        nan = torch.full((), torch.nan, dtype=dtype, device=device)
        mask = nan.expand(shape).as_subclass(EagerMask)
        mask._pattern, mask._made, mask._whole = pattern, None, None
        return mask

    def pattern(self) -> Pattern | None:
        """None once the values have been handed out, since they may have been edited in place."""
        if self._made is not None or (self._whole is not None and self._whole.pattern() is None):
            return None
        return self._pattern

    def additive(self) -> Tensor:
        if self._whole is not None:
            return self._whole.additive()[:, :, -self.shape[2] :]
        if self._made is None:
            self._made = self._pattern.additive(self.shape, self.dtype, self.device)
        return self._made

    def _with_pattern(self, function: Any, *args: Any, **kwargs: Any) -> EagerMask | None:
        """The result of a method that models call in passing, if a pattern can describe it."""
        pattern = self.pattern()
        if pattern is None:
            return None
        if function is Tensor.contiguous:
            return self
        if function is Tensor.to:
            probe = torch.empty(0, dtype=self.dtype, device=self.device)
            moved = probe.to(*args, **kwargs)
            if moved is probe:
                return self
            if moved.dtype != self.dtype:
                return None
            pattern = pattern.with_tensors(lambda tensor: tensor.to(moved.device))
            return EagerMask.of(pattern, self.shape, self.dtype, moved.device)
        if function is Tensor.__getitem__ and (rows := _last_rows(args[0], self.shape[2])):
            pattern = pattern.with_tensors(lambda tensor: tensor[:, :, -rows:])
            shape = (self.shape[0], 1, rows, self.shape[3])
            part = EagerMask.of(pattern, shape, self.dtype, self.device)
            part._whole = self
            return part
        return None

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if args and isinstance(args[0], EagerMask):
            result = args[0]._with_pattern(func, *args[1:], **kwargs)
            if result is not None:
                return result
        return func(*_plain(args), **{name: _plain(value) for name, value in kwargs.items()})


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_plain(each) for each in value])
    return value.additive() if isinstance(value, EagerMask) else value


def _last_rows(index: Any, queries: int) -> int:
    """How many rows an index keeps if it is [:, :, -n:, :], and otherwise 0."""
    if not (isinstance(index, tuple) and all(isinstance(each, slice) for each in index)):
        return 0
    start = index[2].start if len(index) == 4 else None
    if not (isinstance(start, int) and start <= 0):
        return 0
    if index != (slice(None), slice(None), slice(start, None), slice(None)):
        return 0
    return min(-start, queries) if start else queries


def _causal_pattern(
    *,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    allow_is_causal_skip: bool = True,
    local_size: int | None = None,
    config: Any = None,
    **_: Any,
) -> Pattern | None:
    """A pattern that takes no memory by query, if the mask is causal with a window or padding."""
    # allow_is_causal_skip is transformers' promise that nothing is laid over the base pattern.
    if not allow_is_causal_skip or (isinstance(q_offset, Tensor) and is_tracing(q_offset)):
        return None
    end = q_length + (int(q_offset) if isinstance(q_offset, Tensor) else q_offset)
    if local_size is None:
        known = mask_function is masking_utils.causal_mask_function
    elif local_size == getattr(config, "attention_chunk_size", None):
        known = end <= local_size  # the first chunk
    else:
        known = local_size == getattr(config, "sliding_window", None) and local_size > 0
    keys = end - kv_offset
    if not (known and q_length <= keys <= kv_length):
        return None
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is not None:
        padding = padding[:, None, None, kv_offset:end].bool()
        if not is_tracing(padding) and padding.all():
            padding = None
    return Pattern(padding, True, local_size or 0, kv_length - keys)


def _padded_pattern(
    *,
    batch_size: int,
    kv_length: int,
    kv_offset: int = 0,
    mask_function: Any = None,
    attention_mask: Tensor | None = None,
    **_: Any,
) -> Pattern | None:
    """One row for each request, if the mask hides some padding and nothing else."""
    if mask_function is not masking_utils.bidirectional_mask_function or attention_mask is None:
        return None
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is None or padding.dim() != 2 or (not is_tracing(padding) and padding.all()):
        return None
    return Pattern(padding[:batch_size, None, None, kv_offset : kv_offset + kv_length].bool())


def eager_mask(*, dtype: torch.dtype = torch.float32, **arguments: Any) -> Tensor | None:
    """What `transformers.masking_utils.eager_mask` returns, without making its values."""
    pattern = _causal_pattern(**arguments)
    if pattern is None:
        pattern = _padded_pattern(**arguments)
    if pattern is None:
        visible = masking_utils.sdpa_mask(**{**arguments, "allow_is_causal_skip": False})
        if visible is None:
            return None
        pattern = Pattern(visible)
    shape = (arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"])
    ranges = None if pattern.visible is None else find_ranges(pattern.visible)
    if ranges is not None:
        pattern = pattern._replace(visible=None).within(ranges, shape[2], shape[3] - pattern.spare)
    device = arguments.get("device", "cpu")
    if type(torch.empty(0)) is not Tensor:  # torch.export's fake tensors cannot change class
        return pattern.additive(shape, dtype, device)
    return EagerMask.of(pattern, shape, dtype, device)
