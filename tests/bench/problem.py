"""A case's tensors, and the check of a result."""

from __future__ import annotations

import copy
import dataclasses
import math

import torch
from torch import Tensor

from cases import RAGGED, Case

SAMPLES = 8  # requests, and rows of each
MAX_LAYERS = 64


def _offsets(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()


def _spread(count: int) -> list[int]:
    return sorted({round(i * (count - 1) / (SAMPLES - 1)) for i in range(SAMPLES)})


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
        self.layers = min(max(cache_bytes // case.cache_bytes + 1, 2), MAX_LAYERS)
        self.kv_dtype = torch.float8_e4m3fn if case.fp8 else torch.bfloat16

        counts = [math.ceil(keys / max(case.page_size, 1)) for _, keys in case.requests]
        order = torch.arange if case.page_size == RAGGED else torch.randperm
        self.pages = list(order(sum(counts)).int().split(counts))  # type: ignore[no-untyped-call]
        self.index = Index(case, self.pages, device)

        slots = (sum(counts),) if case.page_size == RAGGED else (sum(counts), case.page_size)
        self.q = self._normal((case.tokens, case.q_heads, case.dim), torch.bfloat16)
        self.k = self._normal((*slots, case.kv_heads, case.dim), self.kv_dtype)
        self.v = self._normal((*slots, case.kv_heads, case.dim), self.kv_dtype)
        self.out = [torch.empty_like(q) for q in self.q]
        self._rows, self._expected = self._sample()

    def _normal(self, shape: tuple[int, ...], dtype: torch.dtype) -> list[Tensor]:
        return [
            torch.randn(shape, dtype=torch.bfloat16, device=self.device).to(dtype)
            for _ in range(self.layers)
        ]

    def _tokens_of(self, pool: Tensor, request: int) -> Tensor:
        """A request's keys or values as float32 [tokens, heads, dim]."""
        own = pool.view(torch.uint8)[self.pages[request].to(self.device).long()].view(pool.dtype)
        return own.flatten(0, -3)[: self.case.requests[request][1]].float()

    def _sample(self) -> tuple[list[int], Tensor]:
        """Some rows of the last layer's output, and their values by the definition."""
        case, rows, expected = self.case, [], []
        starts = self.index.q_offsets.tolist()
        for request in _spread(len(case.requests)):
            queries, keys = case.requests[request]
            k, v = (self._tokens_of(x[-1], request).transpose(0, 1) for x in (self.k, self.v))
            for query in _spread(queries):
                seen = keys - queries + query + 1 if case.causal else keys
                rows.append(starts[request] + query)
                q = self.q[-1][rows[-1]].float().view(case.kv_heads, -1, case.dim)
                weights = torch.softmax(q @ k[:, :seen].mT * case.dim**-0.5, dim=-1)
                expected.append((weights @ v[:, :seen]).flatten())
        return rows, torch.stack(expected)

    def error(self, out: Tensor) -> float:
        """The root mean square of the sampled rows' relative L2 errors, for the last layer."""
        if not out.isfinite().all():
            return math.inf
        got = out.reshape(self.case.tokens, -1)[self._rows].float()
        squares = (got - self._expected).square().sum(1) / self._expected.square().sum(1)
        return float(squares.mean().sqrt())

    def prefills_and_decodes(self) -> tuple[Problem, Problem]:
        """The two halves of a mixed batch, on the same tensors."""
        first_decode = sum(queries > 1 for queries, _ in self.case.requests)
        first_row = int(self.index.q_offsets[first_decode])
        return (
            self._part(slice(first_decode), slice(first_row)),
            self._part(slice(first_decode, None), slice(first_row, None)),
        )

    def _part(self, requests: slice, rows: slice) -> Problem:
        part = copy.copy(self)
        part.case = dataclasses.replace(self.case, requests=self.case.requests[requests])
        part.pages = self.pages[requests]
        part.index = Index(part.case, part.pages, self.device)
        part.q, part.out = [q[rows] for q in self.q], [out[rows] for out in self.out]
        return part
