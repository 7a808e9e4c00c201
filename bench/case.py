"""One batch for attention, and the work in it."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

RAGGED = 0  # as a page size
BITS = {
    "f32": 32,
    "bf16": 16,
    "f16": 16,
    "e4m3": 8,
    "e5m2": 8,
    "i8": 8,
    "u4x2": 4,
    "e2m1x2": 4,
    "e8m0": 8,
}


class Layout(NamedTuple):
    """A cache whose pages hold its scales too: see layouts.py."""

    code: str
    scale: str
    group: int = 0  # 0 is a scale for each token and head
    tail: str = ""  # the type of MLA's rotary channels


LAYOUTS = {
    "deepseek": Layout("e4m3", "f32", 128, "bf16"),
    "fp8-by-token": Layout("e4m3", "f32"),
    "nvfp4": Layout("e2m1x2", "e4m3", 16),
    "mxfp4": Layout("e2m1x2", "e8m0", 32),
}


class Trace(NamedTuple):
    """One step of a saturated engine that serves a trace."""

    file: str
    step: int
    running: int  # the most requests at a time
    budget: int = 2048  # tokens a step


@dataclasses.dataclass(frozen=True)
class Case:
    """Its pages are NHD and lie in random order."""

    title: str
    requests: list[tuple[int, int]]  # (queries, keys), prefills first
    q_heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    page_size: int = 16
    causal: bool = True
    q_dtype: str = "bf16"
    kv_dtype: str = "bf16"  # or one of LAYOUTS; u4x2 has an f16 scale and zero by token
    trace: Trace | None = None  # where the requests come from
    v_dim: int = 0  # if it is not dim
    mla: bool = False  # the values are the keys' first channels
    shared: int = 0  # leading keys, whose pages all requests share
    window: int = 0
    soft_cap: float = 0
    sinks: bool = False
    alibi: bool = False
    top_k: int = 0  # each query sees so many random keys

    # No peer is given the rest.
    freed: bool = False  # the pages before the window are gone
    rope: bool = False
    bias: bool = False  # an additive mask, which equal requests share
    mask: str = ""  # causality comes as a mask of "bits" or as a "bias", which equal requests share
    kept: int = 0  # leading keys that stay in sight of the window
    tree: bool = False  # each request's queries are a binary tree, level by level
    page_budget: int = 0  # each KV head of a decode sees so many random pages, and the newest
    quest: bool = False  # each call has to find those pages first
    write: str = ""  # a decode's new keys are written by a call "apart", or "within" the run
    invariant: bool = False
    unaligned: bool = False  # q starts one element after a 16-byte boundary
    arch_cap: int = 0

    @property
    def out_dim(self) -> int:
        return self.v_dim or self.dim

    @property
    def out_dtype(self) -> str:
        return self.q_dtype if BITS[self.q_dtype] > 8 else "bf16"

    @property
    def tokens(self) -> int:
        return sum(queries for queries, _ in self.requests)

    @property
    def max_q_len(self) -> int:
        return max(queries for queries, _ in self.requests)

    @property
    def max_kv_len(self) -> int:
        return max(keys for _, keys in self.requests)

    @property
    def uniform(self) -> bool:
        return len(set(self.requests)) == 1

    @property
    def plain_softmax(self) -> bool:
        """Whether no option but causality changes the scores."""
        return not (self.window or self.soft_cap or self.sinks or self.alibi or self.top_k)

    def _keys_read(self, queries: int, keys: int) -> int:
        if self.window:
            return min(keys, self.window + self.kept + queries - 1)
        return min(keys, self.page_budget * self.page_size or self.top_k * queries or keys)

    @property
    def code_bits(self) -> int:
        """Of one channel in the cache, without its scale."""
        layout = LAYOUTS.get(self.kv_dtype)
        return BITS[layout.code if layout else self.kv_dtype]

    @property
    def key_bytes(self) -> int:
        """Of one token and KV head, with its value and their scales."""
        dims = [self.dim] if self.mla else [self.dim, self.out_dim]
        layout = LAYOUTS.get(self.kv_dtype)
        if layout is None:
            return sum(dims) * self.code_bits // 8 + (8 if self.kv_dtype == "u4x2" else 0)
        tail = self.dim - self.out_dim if layout.tail else 0
        codes = sum(dims) - tail
        scales = codes // layout.group if layout.group else len(dims)
        return (codes * self.code_bits + scales * BITS[layout.scale]) // 8 + 2 * tail

    @property
    def cache_bytes(self) -> int:
        """Of the distinct keys and values that a call needs."""
        tokens = self.shared + sum(self._keys_read(*r) - self.shared for r in self.requests)
        bounds = sum(keys // self.page_size for _, keys in self.requests) if self.quest else 0
        return self.kv_heads * (tokens * self.key_bytes + bounds * 4 * self.dim)

    @property
    def moved_bytes(self) -> int:
        """Each input read once, and each output written once."""
        row_bits = self.dim * BITS[self.q_dtype] + self.out_dim * BITS[self.out_dtype]
        bias_bits = self.bias * self.max_q_len * self.max_kv_len * BITS[self.out_dtype]
        return self.cache_bytes + (self.tokens * self.q_heads * row_bits + bias_bits) // 8

    @property
    def flops(self) -> int:
        """For the pairs of a query and a key that it sees."""
        pairs = sum(
            self._keys_read(1, keys - later * self.causal)
            for queries, keys in self.requests
            for later in range(queries)
        )
        return 2 * self.q_heads * (self.dim + self.out_dim) * pairs


def decodes(count: int, keys: int) -> list[tuple[int, int]]:
    return [(1, keys)] * count


def prompts(count: int, tokens: int) -> list[tuple[int, int]]:
    return [(tokens, tokens)] * count
