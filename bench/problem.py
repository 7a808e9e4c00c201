"""A case's tensors, and the check of a result."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from typing import Callable

import torch
from torch import Tensor

from case import LAYOUTS, RAGGED, Case
from job import Job, Run, layer_count, relative_error, rotate, spread
from layouts import random_layer
from pool import FLOATS, Pool, normal, random_pool

FREED = -1  # in a list of pages
HOST = torch.device("cpu")


def _offsets(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()


def _pages_of(case: Case) -> tuple[list[Tensor], int]:
    """Each request's pages, or tokens if ragged, and how many the pool needs."""
    size = max(case.page_size, 1)
    shared = case.shared // size
    freed = [case.freed * max(kv - q + 1 - case.window, 0) // size for q, kv in case.requests]
    own = [math.ceil(kv / size) - shared - gone for (_, kv), gone in zip(case.requests, freed)]
    order = torch.arange if case.page_size == RAGGED else torch.randperm
    prefix, *rests = torch.split(order(shared + sum(own)), [shared, *own])
    lists = [torch.cat([prefix, torch.full([n], FREED), rest]) for n, rest in zip(freed, rests)]
    return [pages.int() for pages in lists], shared + sum(own)


def tree_of(nodes: int, device: torch.device) -> Tensor:
    """bool [nodes, nodes]: each node of a binary tree sees itself and its ancestors."""
    number = torch.arange(1, nodes + 1, device=device)
    lineage = number[:, None] >> torch.arange(nodes.bit_length(), device=device)
    return (lineage[..., None] == number).any(1)


class Index:
    """A batch's lengths and pages, in the forms that the libraries want."""

    def __init__(self, case: Case, pages: list[Tensor], device: torch.device) -> None:
        q_lens, kv_lens = torch.tensor(case.requests, dtype=torch.int32).T.contiguous()
        self.kv_lens = kv_lens.to(device)
        self.q_offsets = _offsets(q_lens).to(device)
        self.token_offsets = _offsets(kv_lens).to(device)
        self.page_offsets = _offsets(torch.tensor([len(own) for own in pages])).to(device)
        self.last_page_len = ((kv_lens - 1) % max(case.page_size, 1) + 1).to(device)
        self.pages = torch.cat(pages).to(device)
        self.table = torch.nn.utils.rnn.pad_sequence(pages, batch_first=True).to(device)


class Problem:
    """Layers of random q, k and v that share one index, with more than `cache_bytes` of k and v.

    k and v are [pages, page_size, heads, dim], or [tokens, heads, dim] if ragged.
    """

    def __init__(self, case: Case, device: torch.device, cache_bytes: int) -> None:
        torch.manual_seed(0)
        self.case, self.device = case, device
        self.layers = layer_count(case.cache_bytes, cache_bytes)
        self.pages, count = _pages_of(case)
        self.index, self.host_index = Index(case, self.pages, device), Index(case, self.pages, HOST)

        slots = (count,) if case.page_size == RAGGED else (count, case.page_size)
        self.pools = [self._layer((*slots, case.kv_heads)) for _ in range(self.layers)]
        self.k, self.v = ([pool.codes for pool in side] for side in zip(*self.pools))
        self.q = [self._queries() for _ in self.pools]
        out_dtype, heads = FLOATS[case.out_dtype], case.q_heads
        self.out = [q.new_empty(len(q), heads, case.out_dim, dtype=out_dtype) for q in self.q]
        self.scale = case.dim**-0.5

        # Each takes about as much weight as all keys do, so that leaving it out would show.
        sinks = math.log(case.window or case.max_kv_len) + torch.randn(heads, device=device)
        self.sinks = sinks.bfloat16().float()  # FlashAttention-3 takes them in bf16
        self.slopes = torch.logspace(-8 / heads, -8, heads, base=2, device=device)
        self.bias = normal(case.requests[0], case.out_dtype, device) if case.bias else None
        self.selected = self._select() if case.page_budget else None
        self.chosen = self._choose() if case.top_k else None

    def _queries(self) -> Tensor:
        case, skipped = self.case, int(self.case.unaligned)
        flat = normal((skipped + case.tokens * case.q_heads * case.dim,), case.q_dtype, self.device)
        return flat[skipped:].view(case.tokens, case.q_heads, case.dim)

    def _layer(self, rows: tuple[int, ...]) -> tuple[Pool, Pool]:
        case = self.case
        if case.kv_dtype in LAYOUTS:
            return random_layer(case, rows[:-1], self.device)
        k = random_pool(rows, case.dim, case.kv_dtype, self.device)
        if case.mla:
            return k, k._replace(codes=k.codes[..., : case.out_dim])
        return k, random_pool(rows, case.out_dim, case.kv_dtype, self.device)

    def _select(self) -> Tensor:
        """[requests, kv_heads, budget], for equal requests. For Quest, these pages score best."""
        case, table = self.case, self.index.table.long()
        luck = torch.rand(len(table), case.kv_heads, table.shape[1], device=self.device)
        luck[..., -1] = 1
        places = luck.topk(case.page_budget).indices.sort().values
        if case.quest:
            pages = table[:, None].expand_as(luck).gather(2, places)
            for k in self.k:
                k[pages, :, torch.arange(case.kv_heads, device=self.device)[:, None]] *= 2
        return places.int()

    def _choose(self) -> Tensor:
        """[tokens, top_k]: the places in its request of the keys that each query sees."""
        chosen = []
        for request, (q_len, _) in enumerate(self.case.requests):
            future = self._ages(request, torch.arange(q_len, device=self.device)) < 0
            luck = torch.rand(future.shape, device=self.device).masked_fill(future, -1)
            chosen.append(luck.topk(self.case.top_k).indices)
        return torch.cat(chosen).int()

    def chosen_slots(self) -> Tensor:
        """[tokens, 1, top_k]: the slots of the keys that each query sees, for equal requests."""
        assert self.chosen is not None
        size = self.case.page_size
        within = torch.arange(size, device=self.device)
        slots = (self.index.table[..., None] * size + within).flatten(1).int()
        places = self.chosen.view(len(slots), -1).long()
        return slots.gather(1, places).view_as(self.chosen)[:, None]

    def by_request(self, tokens: Tensor) -> Tensor:
        """[requests, tokens, heads, dim], for a batch of equal requests."""
        return tokens.view(len(self.case.requests), -1, *tokens.shape[-2:])

    def _ages(self, request: int, queries: Tensor) -> Tensor:
        """[queries, keys]: how far each key of a request lies before each of these queries."""
        q_len, kv_len = self.case.requests[request]
        return (kv_len - q_len + queries)[:, None] - torch.arange(kv_len, device=self.device)

    def _visible(self, request: int, queries: Tensor) -> Tensor:
        """bool [kv_heads or 1, 1, queries, keys]: what these queries of a request see."""
        case, (q_len, kv_len) = self.case, self.case.requests[request]
        keys, age = torch.arange(kv_len, device=self.device), self._ages(request, queries)
        seen = ((age >= 0) | (not case.causal)) & (
            (age < (case.window or kv_len)) | (keys < case.kept)
        )
        if self.chosen is not None:
            own = self.chosen[int(self.host_index.q_offsets[request]) + queries]
            seen &= torch.zeros_like(seen).scatter(1, own.long(), True)
        if case.tree:
            seen[:, -q_len:] = tree_of(q_len, self.device)[queries]
        if self.selected is None:
            return seen[None, None]
        listed = (self.selected[request][..., None] == keys // case.page_size).any(1)
        return seen & listed[:, None, None]

    def _attend(self, request: int, queries: Tensor, q: Tensor) -> Tensor:
        """The last layer's output for these queries of a request, by the definition."""
        case, (q_len, kv_len) = self.case, self.case.requests[request]
        pages = self.pages[request].to(self.device).long()
        k, v = (pool.read(pages)[:kv_len] for pool in self.pools[-1])
        if case.rope:
            q = rotate(q, kv_len - q_len + queries)
            k = rotate(k, torch.arange(kv_len, device=self.device))
        q = q.view(len(q), case.kv_heads, -1, case.dim)
        scores = torch.einsum("qhgd,khd->hgqk", q, k) * self.scale
        if case.soft_cap:
            scores = case.soft_cap * torch.tanh(scores / case.soft_cap)
        if case.alibi:
            scores -= self.slopes.view(case.kv_heads, -1, 1, 1) * self._ages(request, queries)
        if self.bias is not None:
            scores += self.bias[queries]
        scores = scores.masked_fill(~self._visible(request, queries), -math.inf)
        lse = scores.logsumexp(-1, keepdim=True)
        if case.sinks:
            lse = lse.logaddexp(self.sinks.view(case.kv_heads, -1, 1, 1))
        return torch.einsum("hgqk,khd->qhgd", (scores - lse).exp(), v)

    @functools.cached_property
    def _sample(self) -> tuple[list[int], Tensor]:
        """Some rows of the last layer's output, and their right values."""
        rows, expected, starts = [], [], self.host_index.q_offsets.tolist()
        q = self.q[-1].float()
        for request in spread(len(self.case.requests)):
            queries = spread(self.case.requests[request][0])
            own = [starts[request] + query for query in queries]
            places = torch.tensor(queries, device=self.device)
            expected.append(self._attend(request, places, q[own]))
            rows += own
        return rows, torch.cat(expected)

    def error(self, out: Tensor) -> float:
        """Of the last layer's output."""
        return relative_error(out.reshape(self.case.tokens, -1), *self._sample)

    def job(self, set_up: Callable[[Problem], Run]) -> Job:
        case = self.case
        return Job(set_up(self), self.layers, self.error, case.moved_bytes, case.flops)

    def prefix_and_rests(self) -> tuple[Problem, Problem]:
        """A batch of decodes as one request on the shared keys, and as many on their own."""
        case, shared = self.case, self.case.shared // self.case.page_size
        rests = [(queries, keys - case.shared) for queries, keys in case.requests]
        return (
            self._part([(case.tokens, case.shared)], [self.pages[0][:shared]]),
            self._part(rests, [pages[shared:] for pages in self.pages]),
        )

    def prefills_and_decodes(self) -> tuple[Problem, Problem]:
        """The two halves of a mixed batch, on the same tensors."""
        requests = self.case.requests
        split = sum(queries > 1 for queries, _ in requests)
        first_row = int(self.index.q_offsets[split])
        return (
            self._part(requests[:split], self.pages[:split], slice(first_row)),
            self._part(requests[split:], self.pages[split:], slice(first_row, None)),
        )

    def _part(
        self, requests: list[tuple[int, int]], pages: list[Tensor], rows: slice = slice(None)
    ) -> Problem:
        part = copy.copy(self)
        part.case = dataclasses.replace(self.case, requests=requests)
        part.pages, part.index = pages, Index(part.case, pages, self.device)
        part.host_index = Index(part.case, pages, HOST)
        part.q, part.out = [q[rows] for q in self.q], [out[rows] for out in self.out]
        return part
