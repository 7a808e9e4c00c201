"""The jobs of the indexer and of top-k. An Operator's rows are queries, and its width is keys.

As a program, this times the indexer beside DeepGEMM's scores, if `deep_gemm` can be imported.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import math
from typing import Any, Callable

import torch
from torch import Tensor

import attn
from job import Job, layer_count, relative_error, spread
from pairs import Operator
from timing import Clock, CudaClock

DIM = 128
PAGE_SIZE = 64
CODE_BYTES = PAGE_SIZE * DIM  # of one of DeepSeek's pages, which ends with an f32 for each key
E4M3 = torch.float8_e4m3fn
# Heads, requests, queries of each, and keys of each.
STEPS = [
    (64, 1, 2048, 32768),
    (32, 1, 2048, 32768),
    (64, 64, 1, 32768),
    (64, 64, 2, 32768),
    (64, 1, 1, 131072),
]


class Step:
    """A step's tensors, with a pool of DeepSeek's pages for each layer."""

    def __init__(self, clock: Clock, heads: int, requests: int, queries: int, keys: int) -> None:
        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, device=clock.device)

        def counting(*bounds: int) -> Tensor:
            return torch.arange(*bounds, dtype=torch.int32, device=clock.device)

        self.queries, self.keys, self.tokens = queries, keys, requests * queries
        pages = requests * keys // PAGE_SIZE
        parts = normal(pages, CODE_BYTES).to(E4M3), normal(pages, PAGE_SIZE).sigmoid() + 0.5
        pool = torch.cat([part.view(torch.uint8) for part in parts], 1)
        self.pools = pool.expand(layer_count(pool.nbytes, clock.cache_bytes), -1, -1).clone()
        self.codes = self.pools[..., :CODE_BYTES].view(E4M3).view(-1, pages, PAGE_SIZE, 1, DIM)
        self.scales = self.pools[..., CODE_BYTES:].view(torch.float32)[..., None]
        self.table = torch.randperm(pages, dtype=torch.int32, device=clock.device).view(
            requests, -1
        )
        self.q = normal(self.tokens, heads, DIM).to(E4M3)
        self.weights = normal(self.tokens, heads)
        self.q_offsets = counting(0, self.tokens + 1, queries)
        self.kv_lens = torch.full_like(self.q_offsets[1:], keys)
        self.ends = counting(self.tokens) % queries + keys - queries + 1  # of each query's keys
        self.rows = spread(self.tokens)

    def keys_of(self, request: int) -> tuple[Tensor, Tensor]:
        """Its codes and scales in order."""
        pages = self.table[request].long()
        codes = self.codes[-1].view(torch.uint8)[pages].view(E4M3)
        return codes.view(-1, DIM), self.scales[-1, pages].flatten()

    def expected(self) -> Tensor:
        """The sampled rows' scores by the definition, with -inf for the keys that they miss."""
        scores = []
        for row in self.rows:
            codes, scales = self.keys_of(row // self.queries)
            products = self.q[row].float() @ codes.float().T * scales
            scores.append(self.weights[row] @ products.relu())
            scores[-1][int(self.ends[row]) :] = -math.inf
        return torch.stack(scores)

    def job(self, run: Callable[[int], Tensor], error: Callable[[Tensor], float]) -> Job:
        flops = 2 * self.q[0].numel() * int(self.ends.sum())
        return Job(run, len(self.pools), error, self.pools[0].nbytes, flops)

    def scores_job(self, run: Callable[[int], Tensor]) -> Job:
        """Checks the keys that every query sees."""
        seen = self.keys - self.queries + 1
        return self.job(
            run, lambda got: relative_error(got[:, :seen], self.rows, self.expected()[:, :seen])
        )


def _selection_error(scores: Tensor, chosen: Tensor) -> float:
    """How far the scores of the chosen columns are from the highest."""
    got = scores.gather(1, chosen.long().clamp(min=0)).sort(descending=True).values
    return relative_error(got, list(range(len(got))), scores.topk(chosen.shape[1]).values)


class IndexerLayers:
    """Each public method makes a job. Those of the indexer are on e4m3 heads of 128 channels."""

    def __init__(self, context: attn.Context, clock: Clock, operator: Operator) -> None:
        torch.manual_seed(0)
        self._context, self._clock = context, clock
        self._rows, self._keys = operator.rows, operator.width
        self._k = min(2048, self._keys // 2)

    def _step(self, heads: int, queries: int) -> Step:
        queries = min(queries, self._rows)
        return Step(self._clock, heads, self._rows // queries, queries, self._keys)

    def _empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._clock.device)

    def _caller(
        self, step: Step, name: str, out: Tensor, *, same_batch: bool
    ) -> Callable[[int], Tensor]:
        """Calls the indexer for its output `name`."""
        support = attn.index_query(
            self._context.target,
            step.q.shape[1],
            DIM,
            E4M3,
            max_tokens=step.tokens,
            max_kv_len=0 if name == "scores" else step.keys,
        )
        options: dict[str, Any] = {
            name: out[:, None],
            "scratch": self._empty(support.scratch_bytes, dtype=torch.uint8),
            "q_offsets": step.q_offsets,
            "kv_lens": step.kv_lens,
            "weights": step.weights,
        }
        caches = [
            attn.Cache(codes, None, pages=step.table, k_scales=scales)
            for codes, scales in zip(step.codes, step.scales)
        ]

        self._context.index(caches[0], step.q, **options)

        def call(layer: int) -> Tensor:
            self._context.index(caches[layer], step.q, same_batch=same_batch, **options)
            return out

        return call

    def index(self, *, heads: int, queries: int, same_batch: bool = False) -> Job:
        step = self._step(heads, queries)
        selected = self._empty(step.tokens, self._k, dtype=torch.int32)
        call = self._caller(step, "selected", selected, same_batch=same_batch)
        return step.job(call, lambda got: _selection_error(step.expected(), got[step.rows]))

    def index_scores(self, *, heads: int, queries: int, same_batch: bool = False) -> Job:
        step = self._step(heads, queries)
        scores = self._empty(step.tokens, step.keys, dtype=torch.float32)
        return step.scores_job(self._caller(step, "scores", scores, same_batch=same_batch))

    def deepgemm_scores(self, *, heads: int, queries: int) -> Job:
        """Its prefill takes gathered keys, and its decode a schedule. Neither of those is timed."""
        peer = importlib.import_module("deep_gemm")
        step = self._step(heads, queries)
        if len(step.table) == 1 and queries > 1:
            keys, starts = step.keys_of(0), torch.zeros_like(step.ends)
            arguments = (step.q, None), keys, step.weights, starts, step.ends, step.keys
            return step.scores_job(lambda _: peer.fp8_fp4_mqa_logits(*arguments))
        q, ends = step.q.view(-1, queries, heads, DIM), step.ends.view(-1, queries)
        schedule = peer.get_paged_mqa_logits_metadata(ends, PAGE_SIZE, peer.get_num_sms())
        pools = step.pools.view(*step.pools.shape[:2], PAGE_SIZE, 1, -1)
        rest = step.weights, ends, step.table, schedule, step.keys
        return step.scores_job(lambda i: peer.fp8_fp4_paged_mqa_logits((q, None), pools[i], *rest))

    def _top_k(self, select: Callable[[Tensor], Tensor]) -> Job:
        layers = layer_count(4 * self._rows * self._keys, self._clock.cache_bytes)
        scores = torch.randn(layers, self._rows, self._keys, device=self._clock.device)
        rows = spread(self._rows)
        return Job(
            lambda i: select(scores[i]),
            layers,
            lambda got: _selection_error(scores[-1, rows], got[rows]),
            scores[0].nbytes,
        )

    def top_k(self) -> Job:
        indices = self._empty(self._rows, self._k, dtype=torch.int32)

        def select(scores: Tensor) -> Tensor:
            self._context.top_k(scores, indices)
            return indices

        return self._top_k(select)

    def top_k_in_torch(self) -> Job:
        return self._top_k(lambda scores: scores.topk(self._k, sorted=False).indices)


class BackToBackClock(CudaClock):
    """Puts nothing between the calls, as the peers' own benchmarks do."""

    def _rest_of_layer(self, call: int) -> None:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--back-to-back", action="store_true", help="put no layer between calls")
    parser.add_argument("--arch-cap", type=int, default=0, help="such as 80, for older kernels")
    arguments = parser.parse_args()
    clock = (BackToBackClock if arguments.back_to_back else CudaClock)(sustained=False)
    context = attn.Context(attn.Device.CUDA, arch_cap=arguments.arch_cap)
    columns: dict[str, tuple[str, dict[str, bool]]] = {
        "Scores and top-k": ("index", {}),
        "The same, later layers": ("index", {"same_batch": True}),
        "Scores alone": ("index_scores", {}),
        "Scores, later layers": ("index_scores", {"same_batch": True}),
    }
    if importlib.util.find_spec("deep_gemm"):
        columns["DeepGEMM's scores"] = ("deepgemm_scores", {})
    print("| Step |", " | ".join(columns), "| Largest error |")
    print("|---|" + "--:|" * (len(columns) + 1))
    for heads, requests, queries, keys in STEPS:
        title, cells, errors = f"{heads} heads, {requests}x({queries} on {keys})", [], []
        for function, options in columns.values():
            operator = Operator(title, function, requests * queries, keys)
            make = getattr(IndexerLayers(context, clock, operator), function)
            job = make(heads=heads, queries=queries, **options)
            us, out = clock.call_us(job.run, job.layers)
            cells.append(f"{us:,.1f}")
            errors.append(job.error(out))
        print("|", " | ".join([title, *cells, f"{max(errors):.0e}"]), "|", flush=True)


if __name__ == "__main__":
    main()
