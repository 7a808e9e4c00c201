"""The jobs of the recurrent layers. An Operator's rows are a step's tokens, in equal requests."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, normalize, silu, softplus

import attn
from job import Job, layer_count, relative_error, spread
from pairs import Operator
from timing import Clock

QK_DIM = 128
# By model: the channels of a value head, and the value heads that share a head of q and k.
HEADS = {"gdn": (128, 2), "kda": (128, 1), "mamba2": (64, 16)}
CONV_WIDTH = 4


class RecurrentLayers:
    """Each public method makes a job on bf16 data, whose width is that of all the value heads."""

    def __init__(self, context: attn.Context, clock: Clock, operator: Operator) -> None:
        torch.manual_seed(0)
        self._context, self._device, self._cache_bytes = context, clock.device, clock.cache_bytes
        self._rows, self._width = operator.rows, operator.width

    def _normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self._device)

    def _batch(self, tokens: int, *, offsets: bool = False) -> attn.StateBatch:
        slots = torch.randperm(self._rows // tokens, dtype=torch.int32, device=self._device)
        starts = torch.arange(0, self._rows + 1, tokens, dtype=torch.int32, device=self._device)
        return attn.StateBatch(slots, starts if offsets else None)

    def _pools(self, requests: int, *shape: int, dtype: torch.dtype) -> Tensor:
        """[layers, requests, *shape]"""
        pool = self._normal(requests, *shape, dtype=dtype)
        layers = layer_count(pool.nbytes + 2 * self._rows * self._width, self._cache_bytes)
        return pool.expand(layers, *pool.shape).clone()

    def recur(
        self, *, model: str, tokens: int, offsets: bool = False, bf16_state: bool = False
    ) -> Job:
        """With `offsets`, the call is that of a graph which serves any mix of requests."""
        tokens, (v_dim, group) = min(tokens, self._rows), HEADS[model]
        batch, heads = self._batch(tokens, offsets=offsets), self._width // v_dim
        state_type = torch.bfloat16 if bf16_state else torch.float32
        pools = self._pools(self._rows // tokens, heads, v_dim, QK_DIM, dtype=state_type)
        by_token, channels = (len(pools), self._rows), (QK_DIM,) if model == "kda" else ()
        q, k = (self._normal(*by_token, heads // group, QK_DIM) for _ in "qk")
        v, out = (self._normal(*by_token, heads, v_dim) for _ in "vo")
        a, b = self._normal(*by_token, heads, *channels), self._normal(*by_token, heads)
        bias = self._normal(heads, *channels, dtype=torch.float32) - 3

        def call(i: int) -> Tensor:
            options: dict[str, Any] = {"rule": attn.Rule.MAMBA2}
            if model != "mamba2":
                options = {"b": b[i], "norm_qk": True}
            self._context.recur(
                batch, q[i], k[i], v[i], pools[i], out[i], a=a[i], dt_bias=bias, **options
            )
            return out[i]

        def error(got: Tensor) -> float:
            """Of the last head of the last request, on one more call."""
            state = pools[-1, batch.read_slots[-1], -1].cpu().double()
            call(-1)
            q_, k_, v_, a_, b_ = (x[-1, -tokens:, -1].cpu().double() for x in (q, k, v, a, b))
            dt = softplus(a_ + bias[-1].cpu())
            expected = _by_tokens(state, q_, k_, v_, dt, None if model == "mamba2" else b_)
            rows = spread(tokens)
            return relative_error(got[-tokens:, -1].cpu(), rows, expected[rows].float())

        moved = sum(each[0].nbytes for each in (q, k, v, a, out, pools, pools))
        return Job(call, len(pools), error, moved)

    def copy_states(self) -> Job:
        """What a decode step moves, by the device's own copy."""
        sources = self._pools(self._rows, self._width * QK_DIM, dtype=torch.float32)
        targets = torch.empty_like(sources)
        rows = spread(self._rows)
        return Job(
            lambda i: targets[i].copy_(sources[i]),
            len(sources),
            lambda got: relative_error(got, rows, sources[-1, rows]),
            2 * sources[0].nbytes,
        )

    def causal_conv(self, *, tokens: int) -> Job:
        tokens = min(tokens, self._rows)
        batch, weight = self._batch(tokens), self._normal(self._width, CONV_WIDTH)
        pools = self._pools(self._rows // tokens, CONV_WIDTH - 1, self._width, dtype=weight.dtype)
        x, out = (self._normal(len(pools), self._rows, self._width) for _ in "xo")

        def call(i: int) -> Tensor:
            self._context.causal_conv(batch, x[i], weight, pools[i], out[i], silu=True)
            return out[i]

        def error(got: Tensor) -> float:
            """Of the last request, on one more call."""
            inputs = torch.cat([pools[-1, batch.read_slots[-1]], x[-1, -tokens:]]).cpu().float()
            call(-1)
            sums = conv1d(inputs.T, weight[:, None].cpu().float(), groups=self._width)
            rows = spread(tokens)
            return relative_error(got[-tokens:].cpu(), rows, silu(sums.T[rows]))

        return Job(call, len(pools), error, sum(each[0].nbytes for each in (x, out, pools, pools)))


def _by_tokens(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, dt: Tensor, b: Tensor | None
) -> Tensor:
    """One head's outputs by the definition: of the delta rule, or without `b` of Mamba-2."""
    if b is not None:
        q, k = normalize(q, dim=1) * QK_DIM**-0.5, normalize(k, dim=1)
    decays, betas, outputs = (-dt).exp(), dt if b is None else b.sigmoid(), []
    for query, key, value, decay, beta in zip(q, k, v, decays, betas):
        state *= decay
        state.addr_(beta * (value if b is None else value - state @ key), key)
        outputs.append(state @ query)
    return torch.stack(outputs)
