"""The jobs of the recurrent layers. An Operator's rows are a step's tokens, in equal requests.

As a program, it times libattn on a GPU beside those of fla and FlashKDA that are installed.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import conv1d, normalize, silu, softplus

import attn
from job import Job, layer_count, relative_error, spread
from pairs import PAIRS, Operator
from timing import BackToBackClock, Clock, CudaClock

QK_DIM = 128
# By model: the channels of a value head, and the value heads that share a head of q and k.
HEADS = {"gdn": (128, 2), "kda": (128, 1), "mamba2": (64, 16)}
CONV_WIDTH = 4
LOWER_BOUND = -5.0  # of the bounded gate
FLASHKDA = "vllm._flashkda_C"
LONGEST_RECURRENT = 64  # tokens for which fla is asked to go by tokens


class Inputs(NamedTuple):
    """Those of a recurrent layer. Each tensor but `bias` has a first axis of layers."""

    model: str
    tokens: int  # of each request
    bounded: bool  # the gate is ATTN_DECAY_SIGMOID
    q: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor
    bias: Tensor
    pools: Tensor

    def log_decays(self, a: Tensor, bias: Tensor) -> Tensor:
        return LOWER_BOUND * (a + bias).sigmoid() if self.bounded else -softplus(a + bias)

    def error(self, got: Tensor, state: Tensor) -> float:
        """Of the last layer's last head, in the last request, which began with `state`."""
        q, k, v, a, b = (
            x[-1, -self.tokens :, -1].cpu().double()
            for x in (self.q, self.k, self.v, self.a, self.b)
        )
        dt, rows = -self.log_decays(a, self.bias[-1].cpu()), list(range(self.tokens))
        expected = _by_tokens(
            state.cpu().double(), q, k, v, dt, None if self.model == "mamba2" else b
        )
        return relative_error(got[-self.tokens :, -1].cpu(), rows, expected.float())

    def job(self, run: Callable[[int], Tensor], error: Callable[[Tensor], float]) -> Job:
        moved = (self.q, self.k, self.v, self.v, self.a, self.pools, self.pools)
        return Job(run, len(self.pools), error, sum(each[0].nbytes for each in moved))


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

    def _inputs(
        self, model: str, tokens: int, bounded: bool, state_type: torch.dtype = torch.float32
    ) -> Inputs:
        tokens, (v_dim, group) = min(tokens, self._rows), HEADS[model]
        heads = self._width // v_dim
        pools = self._pools(self._rows // tokens, heads, v_dim, QK_DIM, dtype=state_type)
        by_token, channels = (len(pools), self._rows), (QK_DIM,) if model == "kda" else ()
        q, k = (self._normal(*by_token, heads // group, QK_DIM) for _ in "qk")
        v = self._normal(*by_token, heads, v_dim)
        a, b = self._normal(*by_token, heads, *channels), self._normal(*by_token, heads)
        bias = self._normal(heads, *channels, dtype=torch.float32) - 3
        return Inputs(model, tokens, bounded, q, k, v, a, b, bias, pools)

    def recur(
        self,
        *,
        model: str,
        tokens: int,
        bounded: bool = False,
        offsets: bool = False,
        bf16_state: bool = False,
    ) -> Job:
        """With `offsets`, the call is that of a graph which serves any mix of requests."""
        x = self._inputs(model, tokens, bounded, torch.bfloat16 if bf16_state else torch.float32)
        batch, out = self._batch(x.tokens, offsets=offsets), torch.empty_like(x.v)
        decay = attn.Decay.SIGMOID if bounded else attn.Decay.SOFTPLUS

        def call(i: int) -> Tensor:
            options: dict[str, Any] = {"rule": attn.Rule.MAMBA2}
            if model != "mamba2":
                options = {"b": x.b[i], "norm_qk": True, "decay": decay}
            tensors = x.q[i], x.k[i], x.v[i], x.pools[i], out[i]
            self._context.recur(batch, *tensors, a=x.a[i], dt_bias=x.bias, **options)
            return out[i]

        def error(got: Tensor) -> float:
            """On one more call, since each changes the state."""
            state = x.pools[-1, batch.read_slots[-1], -1].clone()
            call(-1)
            return x.error(got, state)

        return x.job(call, error)

    def recur_by_fla(self, *, model: str, tokens: int, bounded: bool = False) -> Job:
        """Its gates are computed beforehand, and its states lie in its own order."""
        x = self._inputs(model, tokens, bounded)
        rule = {"gdn": "gated_delta_rule", "kda": "kda"}[model]
        method = "chunk" if x.tokens > LONGEST_RECURRENT else "fused_recurrent"
        kernel = getattr(importlib.import_module(f"fla.ops.{rule}"), f"{method}_{rule}")
        by_token = x.q, x.k, x.v, x.log_decays(x.a, x.bias), x.b.sigmoid()
        q, k, v, g, beta = (torch.unflatten(each, 1, (-1, x.tokens)) for each in by_token)
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}

        def call(i: int) -> Tensor:
            out, _ = kernel(
                q[i], k[i], v[i], g=g[i], beta=beta[i], initial_state=x.pools[i], **options
            )
            return torch.flatten(out, 0, 1)

        return x.job(call, lambda got: x.error(got, x.pools[-1, -1, -1].T))

    def recur_by_flashkda(self, *, model: str, tokens: int, bounded: bool) -> Job:
        """As vLLM builds it. It has the bounded gate alone."""
        x, library = self._inputs(model, tokens, bounded), importlib.util.find_spec(FLASHKDA)
        if library is None or not bounded:
            raise ValueError("FlashKDA is not installed, or the gate is not bounded")
        operators: Any = torch.ops
        operators.load_library(library.origin)
        kernels, (requests, heads) = operators._flashkda_C, x.pools.shape[1:3]
        size = kernels.get_workspace_size(self._rows, heads, requests)
        scratch = torch.empty(size, dtype=torch.uint8, device=self._device)
        gate = x.bias.new_zeros(heads), x.bias, LOWER_BOUND
        starts = self._batch(x.tokens, offsets=True).q_offsets
        out, final = torch.empty_like(x.v), torch.empty_like(x.pools)

        def call(i: int) -> Tensor:
            inputs = (each[i, None] for each in (x.q, x.k, x.v, x.a, x.b))
            states = x.pools[i], final[i]
            kernels.fwd(*inputs, QK_DIM**-0.5, out[i, None], scratch, *gate, starts, *states)
            return out[i]

        return x.job(call, lambda got: x.error(got, x.pools[-1, -1, -1]))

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


def _is_installed(module: str) -> bool:
    return all(map(importlib.util.find_spec, (module.partition(".")[0], module)))


def main() -> None:
    cases = {
        name: pair.subject
        for name, pair in PAIRS["recurrent"].items()
        if isinstance(pair.subject, Operator)
        and pair.subject.options.keys() == {"model", "tokens"}
        and pair.subject.options["model"] != "mamba2"
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(cases)}")
    names = parser.parse_args().cases or list(cases)
    if unknown := set(names) - set(cases):
        parser.error(f"there is no case {min(unknown)}")
    context = attn.Context(attn.Device.CUDA)
    clocks = CudaClock(sustained=False), BackToBackClock(sustained=False)

    def cells(function: str, operator: Operator, **options: Any) -> list[str]:
        layers = RecurrentLayers(context, clocks[0], operator)
        job = getattr(layers, function)(**operator.options, **options)
        times, outputs = zip(*(clock.call_us(job.run, job.layers) for clock in clocks))
        return [*(f"{us:.1f}" for us in times), f"{job.error(outputs[-1]):.4f}"]

    columns = "| Back to back | Error |"
    print(f"| Name | libattn {columns} Peer | Its time {columns}")
    print("| --- |" + " --: |" * 3 + " --- |" + " --: |" * 3)
    for name in names:
        operator = cases[name]
        bounded = operator.options["model"] == "kda"
        peer, module = "fla", "fla"
        if bounded and operator.options["tokens"] > LONGEST_RECURRENT:
            peer, module = "FlashKDA", FLASHKDA
        ours, theirs = cells("recur", operator, bounded=bounded), ["not installed", "", ""]
        if _is_installed(module):
            theirs = cells(f"recur_by_{peer.lower()}", operator, bounded=bounded)
        print("|", " | ".join([name, *ours, peer, *theirs]), "|", flush=True)


if __name__ == "__main__":
    main()
