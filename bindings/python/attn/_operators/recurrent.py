"""The operators of recurrent layers."""

from __future__ import annotations

from typing import NamedTuple

from .._arrays import Array, is_boolean
from .._library import lib
from .._streams import StreamLike
from .._tensor import Tensor
from ..constants import Decay, DType, Rule
from .base import Arguments, Operators


class StateBatch(NamedTuple):
    """An attn_state_batch: the requests of a step and their slots, for all its recurrent layers.

    Request r has rows `q_offsets[r]` up to `q_offsets[r + 1]`, or without those an equal share. It
    starts from slot `read_slots[r]`, or from zeros where `has_state[r]` is false. Slot -1 is
    padding. Its final state goes to `write_slots[r]`, which by default is the slot that it read.

    With slots of [n, columns], a request reads column `accepted[r] - 1`. It stores the states after
    each of its last tokens, or after as many tokens as `write_after` says for each column.
    """

    read_slots: Array
    q_offsets: Array | None = None
    has_state: Array | None = None
    accepted: Array | None = None
    write_slots: Array | None = None
    write_after: Array | None = None
    slot_0_is_padding: bool = False


class RecurrentOperators(Operators):
    def _state_batch(self, batch: StateBatch) -> Arguments:
        if not isinstance(batch, StateBatch):
            raise TypeError(f"batch: expected a StateBatch, got {type(batch).__name__}")
        fields = batch._asdict()
        if is_boolean(batch.has_state):
            fields["has_state"] = Tensor(batch.has_state, dtype=DType.U8)
        return self._fill("attn_state_batch", **fields)

    def causal_conv(
        self,
        batch: StateBatch,
        x: Array,
        weight: Array,
        state: Array,
        out: Array,
        *,
        bias: Array | None = None,
        silu: bool = False,
        stream: StreamLike | None = None,
    ) -> None:
        """Convolve each channel of `x`, [tokens, channels], with `weight`, [channels, width].

        `state` is the pool, [slots, width - 1, channels] with any strides, and is updated.
        """
        convolution = self._fill(
            "attn_causal_conv_args",
            ("state", "out"),
            silu=silu,
            x=x,
            weight=weight,
            bias=bias,
            state=state,
            out=out,
        )
        self._operate(lib.attn_causal_conv, stream, self._state_batch(batch), convolution)

    def recur(
        self,
        batch: StateBatch,
        q: Array,
        k: Array,
        v: Array,
        state: Array,
        out: Array,
        *,
        a: Array,
        b: Array | None = None,
        a_log: Array | None = None,
        dt_bias: Array | None = None,
        skip: Array | None = None,
        rule: Rule = Rule.DELTA,
        decay: Decay = Decay.SOFTPLUS,
        scale: float | None = None,
        lower_bound: float = 0.0,
        dt_min: float = 0.0,
        dt_max: float = 0.0,
        norm_qk: bool = False,
        no_sigmoid: bool = False,
        double_beta: bool = False,
        batch_invariant: bool = False,
        stream: StreamLike | None = None,
    ) -> None:
        """Run the gated delta rule, KDA or Mamba-2 on `q`, `k` and `v`, [tokens, heads, dim].

        `state` is the pool, [slots, v_heads, v_dim, qk_dim] with any strides, and is updated. `a`
        gives the decay: [tokens, v_heads], or for KDA [tokens, v_heads, qk_dim]. `b` gives the
        delta rule's beta. Mamba-2's x, B, C, dt and D are `v`, `k`, `q`, `a` and `skip`.
        """
        recurrence = self._fill(
            "attn_recur_args",
            ("state", "out"),
            q=q,
            k=k,
            v=v,
            a=a,
            b=b,
            a_log=a_log,
            dt_bias=dt_bias,
            skip=skip,
            state=state,
            out=out,
            rule=rule,
            decay=decay,
            scale=scale,
            lower_bound=lower_bound,
            dt_min=dt_min,
            dt_max=dt_max,
            norm_qk=norm_qk,
            no_sigmoid=no_sigmoid,
            double_beta=double_beta,
            batch_invariant=batch_invariant,
        )
        self._operate(lib.attn_recur, stream, self._state_batch(batch), recurrence)
