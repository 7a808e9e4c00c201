"""Kimi Delta Attention, for decode, drafts and prefill."""

from __future__ import annotations

from torch import Tensor

from .._operators import StateBatch
from ..constants import Decay
from ..errors import InvalidArgumentError
from ._settings import refuse
from ._states import accepted_of, no_slots, output_rows, own_slots, rows_of
from ._tensors import context_of


def _by_value_head(name: str, tensor: Tensor | None, qk_heads: int, v_heads: int) -> Tensor | None:
    """FlashInfer's gate parameters are by head of q and k. This gives [v_heads, the rest]."""
    if tensor is None:
        return None
    if tensor.numel() % qk_heads:
        raise InvalidArgumentError(f"{name}: it does not divide among {qk_heads} heads")
    by_head = tensor.reshape(qk_heads, -1)
    return by_head if v_heads == qk_heads else by_head.repeat_interleave(v_heads // qk_heads, 0)


def recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = True,
    use_gate_in_kernel: bool = False,
    lower_bound: float | None = None,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_spec_tokens: int | None = None,
    num_accepted_tokens: Tensor | None = None,
    output: Tensor | None = None,
    initial_state_source: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    beta_is_logit: bool = False,
    seq_order: Tensor | None = None,
    prefill_workspace: object = None,
    state_checkpoints: Tensor | None = None,
    checkpoint_cu_starts: Tensor | None = None,
    checkpoint_every_n_tokens: int = 0,
    checkpoint_state_indices: Tensor | None = None,
    *,
    disable_state_update: bool = False,
    correction_cache: Tensor | None = None,
    kg_cache: Tensor | None = None,
    backend: str = "auto",
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The output, and with `output_final_state` the states, which are updated in place.

    Tensors are [batch, tokens, heads, dim], with a batch of 1 beside `cu_seqlens`. `g` is the log
    decay, or with `use_gate_in_kernel` its input.
    """
    refuse(
        initial_state_source=initial_state_source,
        initial_state_indices=initial_state_indices,
        state_checkpoints=state_checkpoints,
        checkpoint_cu_starts=checkpoint_cu_starts,
        checkpoint_every_n_tokens=checkpoint_every_n_tokens or None,
        checkpoint_state_indices=checkpoint_state_indices,
        correction_cache=correction_cache,
        kg_cache=kg_cache,
        batch_invariant=batch_invariant,
    )
    if lower_bound is not None and not lower_bound < 0:
        raise InvalidArgumentError(f"lower_bound: {lower_bound} is not below 0")
    q, k, values = rows_of("q", q, 4), rows_of("k", k, 4), rows_of("v", v, 4)
    requests, slots = len(v) if cu_seqlens is None else len(cu_seqlens) - 1, ssm_state_indices
    shape = (requests,) if num_spec_tokens is None else (requests, 1 + num_spec_tokens)
    if slots is None:
        slots = own_slots(requests * (1 + (num_spec_tokens or 0)), v).view(shape)
    elif initial_state is None or slots.shape != shape:
        raise InvalidArgumentError(f"ssm_state_indices: it must be {shape}, beside initial_state")
    if initial_state is None:
        initial_state = v.new_zeros((slots.numel(), *v.shape[2:], q.shape[-1]))
    batch = StateBatch(
        slots,
        cu_seqlens,
        accepted=accepted_of(slots, num_accepted_tokens),
        write_slots=no_slots(slots) if disable_state_update else None,
    )

    heads = q.shape[1], values.shape[1]
    a_log = _by_value_head("A_log", A_log, *heads)
    computed = Decay.SOFTPLUS if lower_bound is None else Decay.SIGMOID
    output = v.new_empty(v.shape) if output is None else output
    context_of(v).recur(
        batch,
        q,
        k,
        values,
        initial_state,
        output_rows("output", output, v),
        a=rows_of("g", g, 4),
        b=rows_of("beta", beta, 3),
        a_log=None if a_log is None else a_log.flatten(),
        dt_bias=_by_value_head("dt_bias", dt_bias, *heads),
        decay=computed if use_gate_in_kernel else Decay.LOG,
        lower_bound=lower_bound or 0.0,
        scale=scale,
        norm_qk=use_qk_l2norm_in_kernel,
        no_sigmoid=not beta_is_logit,
    )
    return output, initial_state if output_final_state and not disable_state_update else None
