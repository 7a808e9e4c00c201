"""The jobs of the operators around attention, and of their references in PyTorch.

An operator that adds to its output is checked on one more call, since the timed ones pile up.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import gelu, rms_norm, silu

import attn
from indexer import IndexerLayers
from job import Job, layer_count, relative_error, rotate, spread
from pairs import Operator
from recurrent import RecurrentLayers
from timing import Clock

HEADS = [32, 8, 8]  # of q, k and v, which lie side by side as a projection leaves them
PAGE_SIZE = 16
EPSILON = 1e-6
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": functools.partial(gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


class Operators:
    """Each public method makes a job on bf16 data of an Operator's rows and width."""

    def __init__(self, context: attn.Context, clock: Clock, operator: Operator) -> None:
        torch.manual_seed(0)
        self._context, self._device, self._cache_bytes = context, clock.device, clock.cache_bytes
        self._rows, self._width = operator.rows, operator.width
        self._sampled = spread(operator.rows)

    def _normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self._device)

    def _layers(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """The largest input, [layers, rows, *shape]."""
        count = layer_count(self._rows * math.prod(shape) * dtype.itemsize, self._cache_bytes)
        return self._normal(count, self._rows, *shape, dtype=dtype)

    def _job(
        self, call: Callable[[int], Any], error: Callable[[Tensor], float], *moved: Tensor
    ) -> Job:
        """`moved` is what a call reads and writes, each by layer, and the output last."""

        def run(layer: int) -> Tensor:
            call(layer)
            return moved[-1][layer]

        return Job(run, len(moved[0]), error, sum(each[0].nbytes for each in moved))

    def _against(self, expected: Tensor) -> Callable[[Tensor], float]:
        return lambda out: relative_error(out, self._sampled, expected)

    def _last(self, layers: Tensor) -> Tensor:
        return layers[-1, self._sampled].float()

    def rope(self) -> Job:
        x, heads = self._layers(sum(HEADS[:2]), self._width), HEADS[:2]
        out, positions = torch.empty_like(x), torch.arange(self._rows, device=self._device)
        (q, k), (q_out, k_out) = torch.split(x, heads, 2), torch.split(out, heads, 2)

        def call(i: int) -> None:
            self._context.rope(positions, q[i], k[i], q_out=q_out[i], k_out=k_out[i])

        expected = rotate(self._last(x), positions[self._sampled])
        return self._job(call, self._against(expected), x, out)

    def rope_write(
        self, *, heads: Sequence[int] = HEADS, normed: bool = False, sections: Sequence[int] = ()
    ) -> Job:
        """With `sections`, their pairs alone turn, each by a position on its own axis."""
        x, positions = self._layers(sum(heads), self._width), torch.arange(self._rows)
        q, k, v = torch.split(x, list(heads), 2)
        q_out, k_pool, v_pool = (each.new_zeros(each.shape) for each in (q, k, v))
        pages = torch.randperm(self._rows // PAGE_SIZE).repeat_interleave(PAGE_SIZE)
        slots = (pages * PAGE_SIZE + positions % PAGE_SIZE).to(self._device)
        positions, paged = positions.to(self._device), (-1, PAGE_SIZE, *k.shape[2:])
        caches = [attn.Cache(k.view(paged), v.view(paged)) for k, v in zip(k_pool, v_pool)]
        weight = self._normal(self._width)
        options: attn.RopeOptions = {"q_weight": weight, "k_weight": weight} if normed else {}
        if sections:
            positions = torch.stack([positions // (axis + 1) for axis in range(len(sections))])
            options.update({"sections": tuple(sections), "width": 2 * sum(sections)})

        def call(i: int) -> None:
            self._context.rope_write(
                caches[i], k[i], v[i], slots, positions, q=q[i], q_out=q_out[i], **options
            )

        def turned(head: Tensor) -> Tensor:
            head, at = self._normed(head, weight) if normed else head, positions[..., self._sampled]
            return _rotate_sections(head, at, sections) if sections else rotate(head, at)

        def error(out: Tensor) -> float:
            rotated = [turned(self._last(each)) for each in (q, k)]
            stored = torch.cat([out, k_pool[-1, slots], v_pool[-1, slots]], 1)
            return self._against(torch.cat([*rotated, self._last(v)], 1))(stored)

        return self._job(call, error, x, k_pool, v_pool, q_out)

    def _normed(self, x: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(x, [self._width], weight.float(), EPSILON)

    def norm(self, *, one_plus_weight: bool = False) -> Job:
        x, weight = self._layers(self._width), self._normal(self._width)
        out = torch.empty_like(x)

        def call(i: int) -> None:
            self._context.rms_norm(x[i], weight, out[i], one_plus_weight=one_plus_weight)

        expected = self._normed(self._last(x), weight.float() + one_plus_weight)
        return self._job(call, self._against(expected), x, out)

    def gated_norm(self) -> Job:
        x, gate = self._layers(2, self._width // 128, 128).unbind(2)
        out, weight = x.new_empty(x.shape), self._normal(128)

        def call(i: int) -> None:
            self._context.rms_norm(x[i], weight, out[i], gate=gate[i])

        normed = rms_norm(self._last(x), [128], weight.float(), EPSILON)
        return self._job(call, self._against(normed * silu(self._last(gate))), x, gate, out)

    def residual_norm(self) -> Job:
        x, weight = self._layers(self._width), self._normal(self._width)
        residual, out = torch.zeros_like(x), torch.empty_like(x)

        def call(i: int) -> None:
            self._context.rms_norm(x[i], weight, out[i], residual=residual[i])

        def error(got: Tensor) -> float:
            residual[-1].normal_()
            total = self._last(residual) + self._last(x)
            call(-1)
            normed = self._normed(total, weight)
            return max(self._against(total)(residual[-1]), self._against(normed)(got))

        return self._job(call, error, x, residual, residual, out)

    def gate(self, *, activation: str) -> Job:
        gate, up = self._layers(2, self._width).unbind(2)
        out, kind = up.new_empty(up.shape), attn.Activation[activation.upper()]

        def call(i: int) -> None:
            self._context.gate(gate[i], up[i], out[i], activation=kind)

        expected = ACTIVATIONS[activation](self._last(gate)) * self._last(up)
        return self._job(call, self._against(expected), gate, up, out)

    def _sampling(self, draw: Callable[[Tensor, Tensor], Any], top_k: int, top_p: float) -> Job:
        """The error is the share of tokens that the filters exclude, or infinity for a bias."""
        logits = self._layers(self._width, dtype=torch.float32).mul_(3)
        tokens = torch.empty(logits.shape[:2], dtype=torch.int64, device=self._device)

        def error(drawn: Tensor) -> float:
            order, kept = _kept_by_sorting(logits[-1].double(), top_k, top_p)
            chosen, total = order == drawn[:, None], kept.sum(1)
            quantiles = ((kept.cumsum(1) - kept / 2) * chosen).sum(1) / total
            biased = abs(quantiles.mean() - 0.5) > 5 * (12 * self._rows) ** -0.5  # five sigma
            return math.inf if biased else float(((kept * chosen).sum(1) == 0).float().mean())

        return self._job(lambda i: draw(logits[i], tokens[i]), error, logits, tokens)

    def sample(self, *, top_k: int, top_p: float) -> Job:
        seeds = torch.arange(self._rows, device=self._device)

        def draw(logits: Tensor, tokens: Tensor) -> None:
            self._context.sample(
                logits, tokens, seeds=seeds, temperature=1, top_k=top_k, top_p=top_p
            )

        return self._sampling(draw, top_k, top_p)

    def sample_by_sorting(self, *, top_k: int, top_p: float) -> Job:
        uniform = torch.rand(self._rows, 1, device=self._device)

        def draw(logits: Tensor, tokens: Tensor) -> None:
            order, kept = _kept_by_sorting(logits, top_k, top_p)
            mass = kept.cumsum(1)
            places = torch.searchsorted(mass, uniform * mass[:, -1:])
            torch.gather(order, 1, places, out=tokens[:, None])

        return self._sampling(draw, top_k, top_p)

    def _lora(self, add: Callable[[Tensor, Tensor, Tensor], Any], rank: int, shrink: bool) -> Job:
        """Each row has its own adapter, whose weights lie as those of a linear layer do."""
        inputs, outputs = (self._width, rank) if shrink else (rank, self._width)
        weights = self._layers(outputs, inputs).mT
        x, out = (self._normal(len(weights), self._rows, n) for n in (inputs, outputs))

        def error(got: Tensor) -> float:
            before = got.normal_(std=inputs**0.5)[self._sampled].float()
            add(x[-1], weights[-1], got)
            product = torch.einsum("ri,rio->ro", self._last(x), self._last(weights))
            return self._against(before + product)(got)

        return self._job(lambda i: add(x[i], weights[i], out[i]), error, weights, x, out, out)

    def lora(self, *, rank: int, shrink: bool) -> Job:
        offsets = torch.arange(self._rows + 1, dtype=torch.int32, device=self._device)
        add = functools.partial(
            self._context.segment_matmul, offsets=offsets, adapters=offsets[:-1]
        )
        return self._lora(add, rank, shrink)

    def lora_by_loop(self, *, rank: int, shrink: bool) -> Job:
        def add(x: Tensor, weights: Tensor, out: Tensor) -> None:
            for row, own, target in zip(x[:, None], weights, out[:, None]):
                target.addmm_(row, own)

        return self._lora(add, rank, shrink)


def _rotate_sections(x: Tensor, positions: Tensor, sections: Sequence[int]) -> Tensor:
    """M-RoPE: rotates by each axis in turn, and takes that axis's section of both halves."""
    width = 2 * sum(sections)
    by_axis = [torch.split(rotate(x[..., :width], at), [*sections] * 2, -1) for at in positions]
    taken = [by_axis[i % len(sections)][i] for i in range(2 * len(sections))]
    return torch.cat([*taken, x[..., width:]], -1)


def _kept_by_sorting(logits: Tensor, top_k: int, top_p: float) -> tuple[Tensor, Tensor]:
    """The tokens from the most likely down, and their probabilities, or 0 where filtered out."""
    ranked, order = (each[:, : top_k or None] for each in logits.sort(descending=True))
    likelihoods = ranked.softmax(1)
    return order, likelihoods.masked_fill(likelihoods.cumsum(1) - likelihoods >= top_p, 0)


def job_of(operator: Operator, context: attn.Context, clock: Clock) -> Job:
    families = Operators, RecurrentLayers, IndexerLayers
    family = next(each for each in families if hasattr(each, operator.function))
    make: Callable[..., Job] = getattr(family(context, clock, operator), operator.function)
    return make(**operator.options)
