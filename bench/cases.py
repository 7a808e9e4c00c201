"""The batches on which libattn is timed beside its peers."""

from __future__ import annotations

import collections
import dataclasses
import functools
from pathlib import Path
from typing import Any, Iterable, Iterator

from case import RAGGED, Case, Trace, decodes, prompts
from traces import read_trace

AZURE = "AzureLLMInferenceTrace_conv.csv"
MOONCAKE = "mooncake_conversation_trace.jsonl"
AZURE_STEP = Trace(AZURE, 1000, 256)

MLA: dict[str, Any] = {"kv_heads": 1, "dim": 576, "v_dim": 512, "page_size": 64, "mla": True}
SPARSE_MLA: dict[str, Any] = {**MLA, "top_k": 2048}
FP8: dict[str, Any] = {"q_dtype": "e4m3", "kv_dtype": "e4m3"}
GPT_OSS: dict[str, Any] = {"q_heads": 64, "dim": 64, "sinks": True}

CASES = {
    "d1": Case("decode 1x1024", decodes(1, 1024)),
    "d2": Case("decode 1x32768", decodes(1, 32768)),
    "d3": Case("decode 16x1024", decodes(16, 1024)),
    "d4": Case("decode 64x4096", decodes(64, 4096)),
    "d5": Case("decode 256x1024", decodes(256, 1024)),
    "d6": Case("decode 65536 + 63x512", decodes(1, 65536) + decodes(63, 512)),
    "d7": Case("decode 32/32 1x16384", decodes(1, 16384), kv_heads=32),
    "d8": Case("decode 56/8 64x2048", decodes(64, 2048), q_heads=56),
    "d9": Case("decode 16/16 dim 256 16x2048", decodes(16, 2048), 16, 16, dim=256),
    "d10": Case("decode fp8 cache 64x4096", decodes(64, 4096), kv_dtype="e4m3"),
    "d11": Case("decode page 1 64x4096", decodes(64, 4096), page_size=1),
    "d12": Case("decode 8/1 64x4096", decodes(64, 4096), 8, 1),
    "p1": Case("ragged 64/8 1x1024", prompts(1, 1024), q_heads=64, page_size=RAGGED),
    "p2": Case("ragged 8x2048", prompts(8, 2048), page_size=RAGGED),
    "p3": Case("ragged 1x8192", prompts(1, 8192), page_size=RAGGED),
    "p4": Case("ragged 1x32768", prompts(1, 32768), page_size=RAGGED),
    "p5": Case("paged 8x2048", prompts(8, 2048)),
    "p6": Case("paged 1x8192", prompts(1, 8192)),
    "p7": Case("ragged non-causal 1x8192", prompts(1, 8192), page_size=RAGGED, causal=False),
    "p8": Case("ragged dim 64 8x2048", prompts(8, 2048), dim=64, page_size=RAGGED),
    "p9": Case("ragged 16/8 dim 256 4x2048", prompts(4, 2048), 16, 8, 256, RAGGED),
    "a1": Case("append 16x(128 on 4096)", [(128, 4096)] * 16),
    "a2": Case("append 64x(4 on 4096)", [(4, 4096)] * 64),
    "m1": Case(
        "64/8 page 256, 48 on 4096 + 8x4096", [(48, 4096), *decodes(8, 4096)], 64, page_size=256
    ),
    "m2": Case("2048 on 8192 + 64x4096", [(2048, 8192), *decodes(64, 4096)]),
    "m3": Case("512 on 512 + 128x2048", prompts(1, 512) + decodes(128, 2048)),
    "t1": Case("Azure trace, step 1000", [], trace=AZURE_STEP),
    "t2": Case("Azure trace, step 3000", [], trace=Trace(AZURE, 3000, 256)),
    "t3": Case("Mooncake trace, step 1000", [], trace=Trace(MOONCAKE, 1000, 64)),
    "c1": Case("decode 64x(8192 shared + 128)", decodes(64, 8320), shared=8192),
    "l1": Case("MLA 128 heads 64x4096", decodes(64, 4096), 128, **MLA),
    "l2": Case("MLA 16 heads 64x4096", decodes(64, 4096), 16, **MLA),
    "l3": Case("MLA 128 heads 64x(2 on 4096)", [(2, 4096)] * 64, 128, **MLA),
    "l4": Case("MLA 16 heads 64x(4 on 4096)", [(4, 4096)] * 64, 16, **MLA),
    "l5": Case("MLA 16 heads 1x32768", decodes(1, 32768), 16, **MLA),
    "l6": Case("MLA fp8 128 heads 64x4096", decodes(64, 4096), 128, **MLA, **FP8),
    "l7": Case("MLA fp8 16 heads 64x4096", decodes(64, 4096), 16, **MLA, **FP8),
    "l8": Case("MLA fp8 cache 16 heads 64x4096", decodes(64, 4096), 16, **MLA, kv_dtype="e4m3"),
    "l9": Case("ragged 16/16 dim 192/128 2x4096", prompts(2, 4096), 16, 16, 192, RAGGED, v_dim=128),
    "s1": Case("sparse MLA 128 heads 64x16384", decodes(64, 16384), 128, **SPARSE_MLA),
    "s2": Case("sparse MLA 64 heads 1x(2048 on 16384)", [(2048, 16384)], 64, **SPARSE_MLA),
    "s3": Case("sparse MLA 16 heads 8x32768", decodes(8, 32768), 16, **SPARSE_MLA),
    "s4": Case(
        "sparse MLA fp8 rows 128 heads 64x16384",
        decodes(64, 16384),
        128,
        **SPARSE_MLA,
        kv_dtype="deepseek",
    ),
    "f1": Case("fp8 paged 8x2048", prompts(8, 2048), **FP8),
    "f2": Case("fp8 paged 1x16384", prompts(1, 16384), **FP8),
    "f3": Case("fp8 decode 64/4 64x8192", decodes(64, 8192), 64, 4, **FP8),
    "f4": Case("fp8 Azure trace, step 1000", [], trace=AZURE_STEP, **FP8),
    "f5": Case("fp8 paged 16/2 dim 256 2x4096", prompts(2, 4096), 16, 2, 256, **FP8),
    "f6": Case("fp8 cache Azure trace, step 1000", [], trace=AZURE_STEP, kv_dtype="e4m3"),
    "g1": Case("gpt-oss decode 64x4096", decodes(64, 4096), **GPT_OSS),
    "g2": Case("gpt-oss window 128 decode 64x4096", decodes(64, 4096), window=128, **GPT_OSS),
    "g3": Case("gpt-oss window 128 paged 2x4096", prompts(2, 4096), window=128, **GPT_OSS),
    "g4": Case("Gemma 16/8 dim 256 window 1024 2x4096", prompts(2, 4096), 16, 8, 256, window=1024),
    "g5": Case("Gemma 2 32/16 soft cap 4x2048", prompts(4, 2048), 32, 16, soft_cap=50.0),
    "g6": Case("vision 16/16 dim 72 4x4096", prompts(4, 4096), 16, 16, 72, RAGGED, causal=False),
    "g7": Case("Qwen 16/2 dim 256 decode 32x8192", decodes(32, 8192), 16, 2, 256),
    "g8": Case("ALiBi 32/32 paged 4x2048", prompts(4, 2048), kv_heads=32, alibi=True),
    "e1": Case("paged 1x128", prompts(1, 128)),
    "e2": Case("paged 1x512", prompts(1, 512)),
    "e3": Case("append 1x(5 on 8192)", [(5, 8192)]),
    "e4": Case("append 64/8 16x(4 on 4096)", [(4, 4096)] * 16, q_heads=64),
    "e5": Case("decode 8/1 8x2048", decodes(8, 2048), 8, 1),
    "e6": Case("8/1 Azure trace, step 1000", [], 8, 1, trace=AZURE_STEP),
}


def _edges() -> Iterator[Case]:
    """Where the sweep is furthest from the floor, and a few decodes beside a large prefill."""
    appends = [(1, queries, 8192) for queries in (5, 16, 48, 128)] + [(16, 8, 4096), (16, 33, 4096)]
    for count, queries, keys in appends:
        yield Case(f"append {count}x({queries} on {keys})", [(queries, keys)] * count)
    for count, tokens in ((1, 128), (16, 512)):
        yield Case(f"paged {count}x{tokens}", prompts(count, tokens))
    for size in (1, 3):
        yield Case(f"page {size} 2x2048", prompts(2, 2048), page_size=size)
    for cached, count, keys in ((10000, 4, 16000), (2048, 16, 1000), (4096, 32, 2048)):
        yield Case(f"2000 on {cached} + {count}x{keys}", [(2000, cached), *decodes(count, keys)])


def _scales() -> Iterator[Case]:
    """Pairs of which the second has eight or ten times the work."""
    for count, keys in (
        (1, 1 << 17),
        (1, 1 << 20),
        (8000, 32),
        (80000, 32),
        (64, 4096),
        (640, 4096),
    ):
        yield Case(f"decode {count}x{keys}", decodes(count, keys))
    for count in (8, 80):
        yield Case(f"paged {count}x2048", prompts(count, 2048))


# These run only if they are asked for.
EXTRA_CASES = {
    f"{kind}{n}": case
    for kind, cases in (("edge", _edges()), ("scale", _scales()))
    for n, case in enumerate(cases, 1)
}


def engine_step(lengths: Iterable[tuple[int, int]], trace: Trace) -> list[tuple[int, int]]:
    """The batch of an engine that shares out its budget of tokens oldest request first."""
    waiting = collections.deque((0, prompt, prompt + output - 1) for prompt, output in lengths)
    running: list[tuple[int, int, int]] = []  # tokens cached, in the prompt, and cached at the end
    batch: list[tuple[int, int]] = []
    for _ in range(trace.step):
        while waiting and len(running) < trace.running:
            running.append(waiting.popleft())
        batch, unfinished, budget = [], [], trace.budget
        for before, prompt, last in running:
            queries = min(prompt - before if before < prompt else 1, budget)
            budget -= queries
            if queries:
                batch.append((queries, before + queries))
            if before + queries < last:
                unfinished.append((before + queries, prompt, last))
        running = unfinished
    return [r for r in batch if r[0] > 1] + [r for r in batch if r[0] == 1]


@functools.lru_cache(maxsize=None)
def _requests_of(trace: Trace, folder: Path) -> list[tuple[int, int]]:
    return engine_step(read_trace(folder / trace.file), trace)


def resolve(case: Case, traces: Path | None) -> Case:
    """The case with its requests. Raises ValueError if their trace is missing or bad."""
    if case.trace is None:
        return case
    if traces is None or not (traces / case.trace.file).exists():
        raise ValueError("--traces does not give its trace")
    return dataclasses.replace(case, requests=_requests_of(case.trace, traces))
