"""The gated delta rule on requests of any length: q, k and v are [tokens, heads, dim]."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from .._operators import StateBatch
from ..constants import Decay
from ..errors import InvalidArgumentError, UnsupportedError
from ._settings import refuse
from ._states import no_slots, own_slots
from ._tensors import context_of

_DOMAINS = {"linear": Decay.FACTOR, "log": Decay.LOG}


def _pooled(
    initial: Tensor | None, final: Tensor | None, read: Tensor, written: Tensor | None
) -> tuple[Tensor, StateBatch]:
    """The pool and the slots, given indices. `final` is None if no state is wanted."""
    pool = final if initial is None else initial
    if pool is None:
        raise InvalidArgumentError("state_indices: it needs initial_state or output_state")
    if final is not None and not final.is_set_to(pool):
        raise UnsupportedError("output_state: with state_indices, it must be initial_state")
    has_state = torch.zeros_like(read) if initial is None else None
    if written is not None:  # then -1 starts from zeros, and is not padding
        has_state = read != -1 if has_state is None else has_state
        read = read.masked_fill(read == -1, 0)
    written = no_slots(read) if final is None else written
    return pool, StateBatch(read, has_state=has_state, write_slots=written)


def _in_order(
    initial: Tensor | None, final: Tensor | None, shape: Sequence[int], like: Tensor
) -> tuple[Tensor, StateBatch]:
    """The same for states in the order of their requests. A request of no tokens keeps its own."""
    slots = own_slots(shape[0], like)
    if final is not None:
        return final.zero_() if initial is None else final.copy_(initial), StateBatch(slots)
    pool = like.new_zeros(shape, dtype=torch.float32) if initial is None else initial
    return pool, StateBatch(slots, write_slots=no_slots(slots))


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    output: Tensor | None = None,
    output_state: Tensor | None = None,
    state_checkpoints: Tensor | None = None,
    checkpoint_cu_starts: Tensor | None = None,
    checkpoint_every_n_tokens: int = 0,
    use_cp: str | bool = "auto",
    state_indices: Tensor | None = None,
    _cp_chunk_len: int | None = None,
    backend: str = "auto",
    max_seqlen: int | None = None,
    *,
    gate_domain: str = "linear",
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    beta_is_logit: bool = False,
    cu_seqlens_cpu: Sequence[int] | Tensor | None = None,
    output_state_indices: Tensor | None = None,
    checkpoint_state_indices: Tensor | None = None,
    prefix_lens: Tensor | None = None,
    use_affine_split: bool = False,
    _affine_split_count: int | None = None,
    batch_invariant: bool = False,
    train_states: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """The output, and with `output_final_state` the states, [requests, v_heads, v_dim, qk_dim].

    `g` is the decay, its logarithm with `gate_domain="log"`, or its input with
    `use_gate_in_kernel`. With `state_indices`, the states are a pool, which is updated in place.
    """
    refuse(
        state_checkpoints=state_checkpoints,
        checkpoint_cu_starts=checkpoint_cu_starts,
        checkpoint_every_n_tokens=checkpoint_every_n_tokens or None,
        checkpoint_state_indices=checkpoint_state_indices,
        prefix_lens=prefix_lens,
        batch_invariant=batch_invariant,
        train_states=train_states,
    )
    if cu_seqlens is None:
        raise InvalidArgumentError("cu_seqlens: it must be given")
    if gate_domain not in _DOMAINS:
        raise InvalidArgumentError(f"gate_domain: {gate_domain!r} is neither 'linear' nor 'log'")
    if use_gate_in_kernel and g is None:
        raise InvalidArgumentError("g: it must be given with use_gate_in_kernel")
    if output_state_indices is not None and (state_indices is None or not output_final_state):
        raise InvalidArgumentError(
            "output_state_indices: it needs state_indices and output_final_state"
        )

    final = output_state if output_final_state else None
    if state_indices is None:
        shape = len(cu_seqlens) - 1, *v.shape[1:], q.shape[-1]
        if output_final_state and final is None:
            final = v.new_empty(shape, dtype=torch.float32)
        pool, batch = _in_order(initial_state, final, shape, v)
    elif output_final_state and final is None:
        raise InvalidArgumentError("output_state: it must be given with state_indices")
    else:
        pool, batch = _pooled(initial_state, final, state_indices, output_state_indices)

    decay = Decay.SOFTPLUS if use_gate_in_kernel else _DOMAINS[gate_domain]
    output = v.new_empty(v.shape) if output is None else output
    context_of(v).recur(
        batch._replace(q_offsets=cu_seqlens),
        q,
        k,
        v,
        pool,
        output,
        a=v.new_zeros(v.shape[:2]) if g is None else g,
        b=v.new_ones(v.shape[:2]) if beta is None else beta,
        a_log=A_log,
        dt_bias=dt_bias,
        decay=Decay.LOG if g is None else decay,
        scale=scale,
        norm_qk=use_qk_l2norm_in_kernel,
        no_sigmoid=beta is None or not beta_is_logit,
    )
    return output if final is None else (output, final)
