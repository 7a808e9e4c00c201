"""The operators of a model's layers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict

from .._arrays import Array
from .._cache import Cache
from .._library import lib
from .._streams import StreamLike
from ..constants import Activation
from .base import Arguments, Operators

if TYPE_CHECKING:
    from typing_extensions import Unpack


class RopeOptions(TypedDict, total=False):
    """The options of attn_rope_args. One that is None has its default.

    Give `frequencies` [width / 2], or a `table` [positions, width] of cosines and then sines, or
    `theta` and `factor`, with the three numbers after them for Llama 3.1's scaling. 0 is a value of
    `width`, `low_turns` and `epsilon`, and the default of the other numbers.

    For M-RoPE, the positions are [axes, tokens], and `sections` counts the pairs of each axis.

    A `q_weight` or `k_weight` [dim] norms each head before it turns. `norm_q` and `norm_k` do so
    without a weight, as does `norm_v` for the values of `rope_write`.
    """

    interleaved: bool
    frequencies: Array | None
    table: Array | None
    width: int | None
    theta: float
    factor: float
    original_length: int
    low_turns: float | None
    high_turns: float
    trailing: bool
    sections: list[int] | tuple[int, ...] | None
    sections_interleaved: bool
    q_weight: Array | None
    k_weight: Array | None
    norm_q: bool
    norm_k: bool
    norm_v: bool
    one_plus_weight: bool
    epsilon: float | None


class ModelOperators(Operators):
    def _rotation(self, **fields: Any) -> Arguments:
        outputs = [x if fields.get(f"{x}_out") is None else f"{x}_out" for x in ("q", "k")]
        return self._fill("attn_rope_args", outputs, **fields)

    def rope(
        self,
        positions: Array,
        q: Array | None = None,
        k: Array | None = None,
        *,
        q_out: Array | None = None,
        k_out: Array | None = None,
        stream: StreamLike | None = None,
        **options: Unpack[RopeOptions],
    ) -> None:
        """Rotate `q` and `k`, [tokens, heads, dim], in place or into `q_out` and `k_out`."""
        rotation = self._rotation(
            positions=positions, q=q, k=k, q_out=q_out, k_out=k_out, **options
        )
        self._operate(lib.attn_rope, stream, rotation)

    def rope_write(
        self,
        cache: Cache,
        k: Array,
        v: Array | None,
        slots: Array,
        positions: Array,
        *,
        q: Array | None = None,
        q_out: Array | None = None,
        k_tail: Array | None = None,
        stream: StreamLike | None = None,
        **options: Unpack[RopeOptions],
    ) -> None:
        """`rope` and `kv_write` in one pass. It rotates `k` on its way, and leaves `k` as it is."""
        cache._require_writable("cache")
        rotation = self._rotation(positions=positions, q=q, q_out=q_out, **options)
        write = self._fill("attn_kv_write_args", k=k, v=v, slots=slots, k_tail=k_tail)
        self._operate(lib.attn_rope_write, stream, rotation, write, caches=[cache], written=cache)

    def rms_norm(
        self,
        x: Array,
        weight: Array,
        out: Array,
        *,
        residual: Array | None = None,
        epsilon: float | None = None,
        one_plus_weight: bool = False,
        f32_sum: bool = False,
        gate: Array | None = None,
        gate_first: bool = False,
        gate_sigmoid: bool = False,
        stream: StreamLike | None = None,
    ) -> None:
        """out = x / sqrt(mean(x^2) + epsilon) * weight, over the last axis.

        `epsilon` defaults to 1e-6. A `residual` gains x, and the sum is what is normed: as stored,
        or with `f32_sum` before it is rounded.

        silu(gate), or with `gate_sigmoid` its sigmoid, multiplies the result, or with `gate_first`
        multiplies x. A `weight` of [heads, width] gives each head its own.
        """
        norm = self._fill(
            "attn_rms_norm_args",
            ("residual", "out"),
            one_plus_weight=one_plus_weight,
            f32_sum=f32_sum,
            gate=gate,
            gate_first=gate_first,
            gate_sigmoid=gate_sigmoid,
            x=x,
            weight=weight,
            residual=residual,
            out=out,
            epsilon=epsilon,
        )
        self._operate(lib.attn_rms_norm, stream, norm)

    def gate(
        self,
        gate: Array,
        up: Array,
        out: Array,
        *,
        activation: Activation = Activation.SILU,
        stream: StreamLike | None = None,
    ) -> None:
        """out = activation(gate) * up, each [rows, width] or [tokens, heads, width].

        A `gate` of width 1 has one gate for each row.
        """
        gating = self._fill(
            "attn_gate_args", ("out",), activation=activation, gate=gate, up=up, out=out
        )
        self._operate(lib.attn_gate, stream, gating)

    def gather(
        self, table: Array, ids: Array, out: Array, *, stream: StreamLike | None = None
    ) -> None:
        """out[i] = table[ids[i]], as for an embedding. An id of -1 gives zeros."""
        lookup = self._fill("attn_gather_args", ("out",), table=table, ids=ids, out=out)
        self._operate(lib.attn_gather, stream, lookup)

    def segment_matmul(
        self,
        x: Array,
        weights: Array,
        out: Array,
        *,
        offsets: Array | None = None,
        adapters: Array | None = None,
        scale: float | None = None,
        overwrite: bool = False,
        stream: StreamLike | None = None,
    ) -> None:
        """out += scale * x @ W, where each segment of rows has its own W. `scale` defaults to 1.

        `weights` is [adapters, inputs, outputs], `offsets` [n + 1] marks the segments, and
        `adapters` [n] gives each one's weights, or -1 to skip it.
        """
        product = self._fill(
            "attn_segment_matmul_args",
            ("out",),
            overwrite=overwrite,
            x=x,
            weights=weights,
            offsets=offsets,
            adapters=adapters,
            out=out,
            scale=scale,
        )
        self._operate(lib.attn_segment_matmul, stream, product)
