"""The jobs of the indexer and of top-k. An Operator's rows are queries, and its width is keys.

As a program, this times the indexer beside DeepGEMM's scores, if `deep_gemm` can be imported.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import math
from typing import Any, Callable, Iterable, Iterator, NamedTuple

import torch
from torch import Tensor

import attn
from job import Job, layer_count, relative_error, spread
from pairs import Operator
from timing import BackToBackClock, Clock, CudaClock

DIM = 128
PAGE_SIZE = 64
E4M3 = torch.float8_e4m3fn
TOP_KEYS = 2048


class Indexer(NamedTuple):
    """e4m3 keys lie in DeepSeek's pages. With `block_size`, each head lists blocks of keys."""

    heads: int
    dtype: torch.dtype = E4M3
    block_size: int = 0

    def __str__(self) -> str:
        blocks = f", blocks of {self.block_size}" if self.block_size else ""
        return f"{self.heads} {'e4m3' if self.dtype == E4M3 else 'bf16'} heads{blocks}"


# The indexer, requests, queries of each, and keys of each.
STEPS = [
    (Indexer(64), 1, 2048, 32768),
    (Indexer(32), 1, 2048, 32768),
    (Indexer(64), 64, 1, 32768),
    (Indexer(64), 64, 2, 32768),
    (Indexer(64), 1, 1, 131072),
    (Indexer(64, torch.bfloat16), 1, 2048, 32768),
    (Indexer(4, torch.bfloat16, 128), 1, 2048, 32768),
    (Indexer(4, torch.bfloat16, 128), 64, 1, 32768),
]
TOP_K_SHAPES = [(1, 131072), (64, 32768), (2048, 32768), (256, 131072)]


class Step:
    """A step's tensors, with a pool of pages for each layer."""

    def __init__(
        self, clock: Clock, indexer: Indexer, requests: int, queries: int, keys: int
    ) -> None:
        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, device=clock.device)

        def counting(*bounds: int) -> Tensor:
            return torch.arange(*bounds, dtype=torch.int32, device=clock.device)

        self.queries, self.keys, self.tokens = queries, keys, requests * queries
        heads, dtype, self.block_size = indexer
        self.lists, self.column_keys = (heads, self.block_size) if self.block_size else (1, 1)
        pages, code_bytes = requests * keys // PAGE_SIZE, PAGE_SIZE * DIM * dtype.itemsize
        parts = [normal(pages, PAGE_SIZE * DIM).to(dtype)]
        if dtype == E4M3:
            parts.append(normal(pages, PAGE_SIZE).sigmoid() + 0.5)
        pool = torch.cat([part.view(torch.uint8) for part in parts], 1)
        self.pools = pool.expand(layer_count(pool.nbytes, clock.cache_bytes), -1, -1).clone()
        self.codes = self.pools[..., :code_bytes].view(dtype).view(-1, pages, PAGE_SIZE, 1, DIM)
        self.scales = self.pools[..., code_bytes:].view(torch.float32) if dtype == E4M3 else None
        self.table = torch.randperm(pages, dtype=torch.int32, device=clock.device).view(
            requests, -1
        )
        self.q = normal(self.tokens, heads, DIM).to(dtype)
        self.weights = normal(self.tokens, heads)
        self.q_offsets = counting(0, self.tokens + 1, queries)
        self.kv_lens = torch.full_like(self.q_offsets[1:], keys)
        self.ends = counting(self.tokens) % queries + keys - queries + 1  # of each query's keys
        self.rows = spread(self.tokens)

    def cache(self, layer: int) -> attn.Cache:
        scales = None if self.scales is None else self.scales[layer, ..., None]
        return attn.Cache(self.codes[layer], None, pages=self.table, k_scales=scales)

    def keys_of(self, request: int) -> tuple[Tensor, Tensor | float]:
        """Its codes and scales in order."""
        pages = self.table[request].long()
        codes = self.codes[-1].view(torch.uint8)[pages].view(self.codes.dtype)
        return codes.view(-1, DIM), 1.0 if self.scales is None else self.scales[-1, pages].flatten()

    def expected(self) -> Tensor:
        """[sampled rows, lists, columns]: scores by the definition, and -inf where unseen."""
        scores = []
        for row in self.rows:
            codes, scales = self.keys_of(row // self.queries)
            products = self.q[row].float() @ codes.float().T * scales
            lists = products if self.block_size else self.weights[row, None] @ products.relu()
            lists[:, int(self.ends[row]) :] = -math.inf
            scores.append(lists.view(self.lists, -1, self.column_keys).amax(2))
        return torch.stack(scores)

    def ranks(self) -> Tensor:
        """Those scores, with each query's last block first, since that one is always listed."""
        scores = self.expected()
        if self.block_size:
            last = (self.ends[self.rows].long() - 1) // self.block_size
            scores[range(len(last)), :, last] = scores.max() + 1
        return scores

    def job(self, run: Callable[[int], Tensor], error: Callable[[Tensor], float]) -> Job:
        flops = 2 * self.q[0].numel() * int(self.ends.sum())
        return Job(run, len(self.pools), error, self.pools[0].nbytes, flops)

    def scores_job(self, run: Callable[[int], Tensor]) -> Job:
        """Checks the keys that every query sees."""
        seen = (self.keys - self.queries + 1) // self.column_keys

        def error(got: Tensor) -> float:
            by_list = got.view(self.tokens, self.lists, -1)
            return relative_error(by_list[..., :seen], self.rows, self.expected()[..., :seen])

        return self.job(run, error)


def _selection_error(scores: Tensor, chosen: Tensor) -> float:
    """How far the scores of the chosen columns are from the highest."""
    got = scores.gather(-1, chosen.long().clamp(min=0)).sort(descending=True).values
    return relative_error(got, list(range(len(got))), scores.topk(chosen.shape[-1]).values)


class IndexerLayers:
    """Each public method makes a job. Those of the indexer take the fields of an Indexer."""

    def __init__(self, context: attn.Context, clock: Clock, operator: Operator) -> None:
        torch.manual_seed(0)
        self._context, self._clock = context, clock
        self._rows, self._keys = operator.rows, operator.width
        self._k = min(TOP_KEYS, self._keys // 2)

    def _step(self, queries: int, **indexer: Any) -> Step:
        queries = min(queries, self._rows)
        return Step(self._clock, Indexer(**indexer), self._rows // queries, queries, self._keys)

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
            step.q.dtype,
            block_size=step.block_size,
            max_tokens=step.tokens,
            max_kv_len=0 if name == "scores" else step.keys,
        )
        options: dict[str, Any] = {
            name: out,
            "scratch": self._empty(support.scratch_bytes, dtype=torch.uint8),
            "q_offsets": step.q_offsets,
            "kv_lens": step.kv_lens,
            "weights": None if step.block_size else step.weights,
            "block_size": step.block_size,
        }
        caches = [step.cache(layer) for layer in range(len(step.pools))]
        self._context.index(caches[0], step.q, **options)

        def call(layer: int) -> Tensor:
            self._context.index(caches[layer], step.q, same_batch=same_batch, **options)
            return out

        return call

    def index(self, *, queries: int, same_batch: bool = False, **indexer: Any) -> Job:
        step = self._step(queries, **indexer)
        selected = self._empty(
            step.tokens, step.lists, self._k // step.column_keys, dtype=torch.int32
        )
        call = self._caller(step, "selected", selected, same_batch=same_batch)
        return step.job(call, lambda got: _selection_error(step.ranks(), got[step.rows]))

    def index_scores(self, *, queries: int, same_batch: bool = False, **indexer: Any) -> Job:
        step = self._step(queries, **indexer)
        scores = self._empty(
            step.tokens, step.lists, step.keys // step.column_keys, dtype=torch.float32
        )
        return step.scores_job(self._caller(step, "scores", scores, same_batch=same_batch))

    def deepgemm_scores(self, *, queries: int, **indexer: Any) -> Job:
        """Its prefill takes gathered keys, and its decode a schedule. Neither of those is timed."""
        peer = importlib.import_module("deep_gemm")
        step = self._step(queries, **indexer)
        if len(step.table) == 1 and queries > 1:
            keys, starts = step.keys_of(0), torch.zeros_like(step.ends)
            arguments = (step.q, None), keys, step.weights, starts, step.ends, step.keys
            return step.scores_job(lambda _: peer.fp8_fp4_mqa_logits(*arguments))
        q, ends = step.q.view(-1, queries, *step.q.shape[1:]), step.ends.view(-1, queries)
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


def _print_row(title: str, clock: Clock, jobs: Iterable[Job | None]) -> None:
    cells, errors = [], []
    for job in jobs:
        if job is None:
            cells.append("")
            continue
        us, out = clock.call_us(job.run, job.layers)
        cells.append(f"{us:,.1f}")
        errors.append(job.error(out))
    print("|", " | ".join([title, *cells, f"{max(errors):.0e}"]), "|", flush=True)


def _print_head(*columns: str) -> None:
    print("\n|", " | ".join(columns), "| Largest error |")
    print("|---|" + "--:|" * len(columns))


def print_tables(context: attn.Context, clock: Clock) -> None:
    def layers(rows: int, keys: int) -> IndexerLayers:
        return IndexerLayers(context, clock, Operator("", "", rows, keys))

    def jobs(indexer: Indexer, requests: int, queries: int, keys: int) -> Iterator[Job | None]:
        options = {"queries": queries, **indexer._asdict()}
        for make in (IndexerLayers.index, IndexerLayers.index_scores):
            for same_batch in (False, True):
                yield make(layers(requests * queries, keys), same_batch=same_batch, **options)
        has_peer = indexer.dtype == E4M3 and importlib.util.find_spec("deep_gemm")
        yield layers(requests * queries, keys).deepgemm_scores(**options) if has_peer else None

    later = "In later layers"
    _print_head("Step", "Scores and top-k", later, "Scores alone", later, "DeepGEMM's scores")
    for indexer, requests, queries, keys in STEPS:
        title = f"{indexer}, {requests}x({queries} on {keys})"
        _print_row(title, clock, jobs(indexer, requests, queries, keys))
    _print_head("Rows of f32", "attn_top_k", "PyTorch's topk")
    for rows, keys in TOP_K_SHAPES:
        makers = IndexerLayers.top_k, IndexerLayers.top_k_in_torch
        _print_row(f"{rows}x{keys}", clock, (make(layers(rows, keys)) for make in makers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--back-to-back", action="store_true", help="put no layer between calls")
    parser.add_argument("--arch-cap", type=int, default=0, help="such as 80, for older kernels")
    arguments = parser.parse_args()
    clock = (BackToBackClock if arguments.back_to_back else CudaClock)(sustained=False)
    print_tables(attn.Context(attn.Device.CUDA, arch_cap=arguments.arch_cap), clock)


if __name__ == "__main__":
    main()
