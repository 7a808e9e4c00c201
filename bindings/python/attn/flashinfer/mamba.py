"""Mamba-2's state update, and the causal convolution before any recurrent layer."""

from __future__ import annotations

import torch
from torch import Tensor

from .._operators import StateBatch
from ..constants import Rule
from ..errors import UnsupportedError
from ._settings import refuse
from ._states import accepted_of, no_slots, output_rows, own_slots, rows_of
from ._tensors import context_of


def _convolve(
    batch: StateBatch,
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
) -> Tensor:
    out = x.new_empty(x.shape) if out is None else out
    history = state[..., : weight.shape[-1] - 1].mT
    context_of(x).causal_conv(batch, x, weight, history, out, bias=bias, silu=True)
    return out


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    conv_state: Tensor,
    cu_seqlens: Tensor,
    cache_indices: Tensor,
    has_initial_state: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """The convolution of `x`, [tokens, channels], and SiLU. By default requests start from zeros.

    `conv_state` is [slots, channels, width - 1 or more], and is updated.
    """
    has_state = torch.zeros_like(cache_indices) if has_initial_state is None else has_initial_state
    batch = StateBatch(cache_indices, cu_seqlens, has_state)
    return _convolve(batch, x, weight, conv_state, bias, out)


def causal_conv1d_update(
    x: Tensor,
    weight: Tensor,
    conv_state: Tensor,
    state_indices: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    bias: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The same for requests that all continue from their states."""
    refuse(num_accepted_tokens=num_accepted_tokens)
    return _convolve(StateBatch(state_indices, cu_seqlens), x, weight, conv_state, bias, out)


def _by_head(name: str, tensor: Tensor, expanded_axes: int) -> Tensor:
    """Mamba-2 has one number for each head, which FlashInfer takes expanded over the channels."""
    for _ in range(expanded_axes):
        if tensor.shape[-1] > 1 and tensor.stride(-1):
            raise UnsupportedError(f"{name}: it must be expanded from one number for each head")
        tensor = tensor[..., 0]
    return tensor


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
    pad_slot_id: int = -1,
    state_scale: Tensor | None = None,
    out: Tensor | None = None,
    disable_state_update: bool = False,
    intermediate_states_buffer: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    intermediate_state_scales: Tensor | None = None,
    rand_seed: Tensor | None = None,
    philox_rounds: int = 10,
    cache_steps: int = 0,
    algorithm: str = "auto",
    dst_state_batch_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Mamba-2 on `x`, [tokens, heads, dim] or [batch, tokens, heads, dim], with `dt_softplus`.

    `state` is [slots, heads, dim, state dim], and is updated. `A` is at most 0.
    """
    refuse(
        state_scale=state_scale,
        intermediate_states_buffer=intermediate_states_buffer,
        intermediate_state_indices=intermediate_state_indices,
        intermediate_state_scales=intermediate_state_scales,
        rand_seed=rand_seed,
    )
    if not dt_softplus:
        raise UnsupportedError("dt_softplus: it must be True")

    def marked(slots: Tensor) -> Tensor:
        return slots if pad_slot_id == -1 else slots.masked_fill(slots == pad_slot_id, -1)

    def rows(name: str, tensor: Tensor) -> Tensor:
        return rows_of(name, tensor, 4) if x.dim() == 4 else tensor

    requests = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
    slots = own_slots(requests, x) if state_batch_indices is None else marked(state_batch_indices)
    written = None if dst_state_batch_indices is None else marked(dst_state_batch_indices)
    batch = StateBatch(
        slots,
        cu_seqlens,
        accepted=accepted_of(slots, num_accepted_tokens),
        write_slots=no_slots(slots) if disable_state_update else written,
    )
    out = x.new_empty(x.shape) if out is None else out
    context, out_rows = context_of(x), output_rows("out", out, x) if x.dim() == 4 else out
    context.recur(
        batch,
        rows("C", C),
        rows("B", B),
        rows("x", x),
        state,
        out_rows,
        a=_by_head("dt", dt, 1).flatten(0, -2),
        a_log=_by_head("A", A, 2).float().neg().log(),
        dt_bias=None if dt_bias is None else _by_head("dt_bias", dt_bias, 1),
        skip=None if D is None else _by_head("D", D, 1),
        rule=Rule.MAMBA2,
    )
    if z is not None:
        context.gate(rows("z", z), out_rows, out_rows)
    return out
