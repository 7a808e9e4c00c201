"""The gated delta rule on equal requests of a few tokens: q, k and v are [batch, tokens, ...]."""

from __future__ import annotations

from torch import Tensor

from .._operators import StateBatch
from ..errors import InvalidArgumentError
from ._settings import refuse
from ._states import no_slots, output_rows, own_slots, rows_of
from ._tensors import context_of


def _decode(
    batch: StateBatch,
    qkv: tuple[Tensor, Tensor, Tensor],
    gates: tuple[Tensor, Tensor, Tensor, Tensor],
    state: Tensor,
    scale: float | None,
    output: Tensor | None,
    use_qk_l2norm: bool,
) -> Tensor:
    (q, k, v), (a_log, a, dt_bias, b) = qkv, gates
    if len(batch.read_slots) != len(v):
        raise InvalidArgumentError(f"initial_state_indices: there must be {len(v)}, as in v")
    output = v.new_empty(v.shape) if output is None else output
    context_of(v).recur(
        batch,
        rows_of("q", q, 4),
        rows_of("k", k, 4),
        rows_of("v", v, 4),
        state,
        output_rows("output", output, v),
        a=rows_of("a", a, 3),
        b=rows_of("b", b, 3),
        a_log=a_log,
        dt_bias=dt_bias,
        scale=scale,
        norm_qk=use_qk_l2norm,
    )
    return output


def gated_delta_rule_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    use_qk_l2norm: bool = True,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """The output and `state`, which is [batch, v_heads, qk_dim, v_dim] and is updated."""
    batch, gates = StateBatch(own_slots(len(v), v)), (A_log, a, dt_bias, b)
    return _decode(batch, (q, k, v), gates, state.mT, scale, output, use_qk_l2norm), state


def gated_delta_rule_decode_pretranspose(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    use_qk_l2norm: bool = True,
    initial_state: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    output_state_indices: Tensor | None = None,
    intermediate_states_buffer: Tensor | None = None,
    disable_state_update: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """The same on states of [v_heads, v_dim, qk_dim], in `state` or the pool `initial_state`."""
    refuse(intermediate_states_buffer=intermediate_states_buffer)
    if state is None and initial_state is not None and initial_state_indices is not None:
        state, slots = initial_state, initial_state_indices
    elif state is not None and all(
        x is None for x in (initial_state, initial_state_indices, output_state_indices)
    ):
        slots = own_slots(len(v), v)
    else:
        raise InvalidArgumentError("state: give it alone, or else initial_state and its indices")
    written = no_slots(slots) if disable_state_update else output_state_indices
    batch, gates = StateBatch(slots, write_slots=written), (A_log, a, dt_bias, b)
    return _decode(batch, (q, k, v), gates, state, scale, output, use_qk_l2norm), state


def gated_delta_rule_mtp(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor,
    initial_state_indices: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    intermediate_states_buffer: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    disable_state_update: bool | None = None,
    use_qk_l2norm: bool = True,
    output_state_indices: Tensor | None = None,
    cache_replayssm: bool = False,
    replayssm_rawv: Tensor | None = None,
    replayssm_rawk: Tensor | None = None,
    replayssm_g: Tensor | None = None,
    replayssm_beta: Tensor | None = None,
    verify_parents: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Verify draft tokens. No state is stored unless `disable_state_update` is False.

    Then `ssm_state_indices`, [batch, tokens], gets the state after each token, or else the final
    state goes to `output_state_indices` or to the slot that was read.
    """
    refuse(
        intermediate_states_buffer=intermediate_states_buffer,
        cache_replayssm=cache_replayssm,
        replayssm_rawv=replayssm_rawv,
        replayssm_rawk=replayssm_rawk,
        replayssm_g=replayssm_g,
        replayssm_beta=replayssm_beta,
        verify_parents=verify_parents,
    )
    stores = disable_state_update is not None and not disable_state_update
    written = output_state_indices if stores else no_slots(initial_state_indices)
    if ssm_state_indices is not None:
        if not stores or written is not None or ssm_state_indices.shape != v.shape[:2]:
            raise InvalidArgumentError(
                "ssm_state_indices: it must be [batch, tokens], with disable_state_update=False "
                "and without output_state_indices"
            )
        written = ssm_state_indices
    batch, gates = StateBatch(initial_state_indices, write_slots=written), (A_log, a, dt_bias, b)
    output = _decode(batch, (q, k, v), gates, initial_state, scale, output, use_qk_l2norm)
    return output, initial_state
