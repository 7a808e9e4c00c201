"""What is timed against a reference of its own, where the cases are timed against peers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Iterator, Mapping, NamedTuple, Union

from case import RAGGED, Case, decodes, prompts
from cases import CASES, FP8
from results import OURS


class Operator(NamedTuple):
    """The job that a function of operators.py, recurrent.py or indexer.py makes."""

    title: str
    function: str
    rows: int
    width: int
    options: Mapping[str, Any] = {}


Side = Union[Case, Operator]


class Pair(NamedTuple):
    subject: Side
    reference: Side | None  # None is the time of the subject's bytes at the memory's bandwidth
    library: str = OURS  # that runs a reference which is a Case


def _with(base: Case, what: str, **changes: Any) -> Pair:
    return Pair(replace(base, title=what, **changes), base)


def _tiers() -> Iterator[tuple[str, Pair]]:
    """Calls that get no tuned kernel, and the kernels of older GPUs."""
    prefill = Case("ragged 16/16 1x1024", prompts(1, 1024), 16, 16, page_size=RAGGED)
    decode = replace(prefill, title="ragged decode 16/16 16x1024", requests=decodes(16, 1024))
    for phase, base in (("prefill", prefill), ("decode", decode)):
        f32 = replace(base, title=f"f32 {base.title}", q_dtype="f32", kv_dtype="f32")
        yield f"f32-{phase}", Pair(f32, replace(f32, title="PyTorch's SDPA in f32"), "sdpa")
        yield f"f32-{phase}-bf16", Pair(f32, replace(base, title="the same in bf16"))
    yield "unaligned", _with(prefill, "q two bytes off alignment", unaligned=True)
    yield "fp8-mla", _with(CASES["l2"], "fp8 queries and cache", **FP8)
    yield "fp8-prefill", _with(CASES["p5"], "fp8 queries and cache", **FP8)
    yield "alibi", _with(CASES["p5"], "ALiBi", alibi=True)
    for kind in ("bits", "bias"):
        yield f"mask-{kind}", _with(CASES["p5"], f"causality by a mask, as {kind}", mask=kind)
    windowed = replace(CASES["p6"], title="paged 1x8192, window 2048", window=2048)
    yield "kept", _with(windowed, "4 kept keys", kept=4)
    yield "bias", _with(Case("append 1x(512 on 8192)", [(512, 8192)]), "additive mask", bias=True)
    for phase, base in (("prefill", CASES["p5"]), ("decode", CASES["d4"])):
        f16 = replace(base, title=f"f16 {base.title}", q_dtype="f16", kv_dtype="f16")
        for arch in (75, 80, 86):
            yield f"sm{arch}-{phase}", _with(f16, f"the sm{arch} kernels", arch_cap=arch)
    sparse = {key: key for key in ("s1", "s2", "s3", "s4")}
    for name, key in {"e4m3": "d10", "mla": "l2", "mla-e4m3": "l8", **sparse}.items():
        yield f"sm80-{name}", _with(CASES[key], "the sm80 kernels", arch_cap=80)


def _scores() -> Iterator[tuple[str, Pair]]:
    for phase, base in (("decode", CASES["d4"]), ("append", CASES["a1"])):
        long = [(queries, 131072) for queries, _ in base.requests]
        what = "window of 4096 on 131072 keys"
        yield f"window-{phase}", _with(base, what, requests=long, window=4096, freed=True)
    for phase, base in (("decode", CASES["d4"]), ("prefill", CASES["p5"])):
        yield f"cap-{phase}", _with(base, "soft cap", soft_cap=5.0)
        yield f"sinks-{phase}", _with(base, "sinks", sinks=True)
        yield f"fused-{phase}", _with(base, "fused RoPE", rope=True)
    base = Case("append 32x(16 on 4096)", [(16, 4096)] * 32)
    yield "tree", _with(base, "tree mask with positions", tree=True, causal=False)
    for count in (1, 8):
        base = Case(f"decode {count}x32768", decodes(count, 32768))
        yield f"selected-{count}", _with(base, "1/8 of the pages", page_budget=256)
    base = Case("16/2 dim 256 append 1x(2048 on 32768)", [(2048, 32768)], 16, 2, 256, 64)
    yield "selected-tokens", _with(base, "2048 of the keys for each query", top_k=2048)
    yield "invariant", _with(CASES["t1"], "batch invariance", invariant=True)


def _writes() -> Iterator[tuple[str, Pair]]:
    for key in ("d1", "d3"):
        apart = replace(CASES[key], title=f"cache write and {CASES[key].title}", write="apart")
        yield f"write-{key}", _with(apart, "the write within the run", write="within")


def _head_dims() -> Iterator[tuple[str, Pair]]:
    phases = {
        "decode": Case("decode 32x2048", decodes(32, 2048)),
        "prefill": Case("ragged 4x2048", prompts(4, 2048), page_size=RAGGED),
    }
    for phase, batch in phases.items():
        at = {dim: replace(batch, title=f"{batch.title}, dim {dim}", dim=dim) for dim in (128, 256)}
        for dim, bucket in ((72, 128), (80, 128), (96, 128), (112, 128), (192, 256), (224, 256)):
            yield f"dim-{phase}-{dim}", _with(at[bucket], f"dim {dim}", dim=dim)
        yield f"dim-{phase}-192/128", _with(at[256], "dim 192/128", dim=192, v_dim=128)
        same_work = {"dim": 512, "q_heads": 16, "kv_heads": 4}
        yield f"dim-{phase}-512", _with(at[256], "dim 512, half the heads", **same_work)


def _formats() -> Iterator[tuple[str, Pair]]:
    for kind in ("e4m3", "e5m2", "i8", "u4x2"):
        yield f"cache-{kind}", _with(CASES["d4"], f"{kind} cache", kv_dtype=kind)
    yield "cache-prefill", _with(CASES["p5"], "e4m3 cache", kv_dtype="e4m3")
    for kind in ("e5m2", "i8", "u4x2"):
        yield f"cache-prefill-{kind}", _with(CASES["p5"], f"{kind} cache", kv_dtype=kind)
    yield "cache-mixed-u4x2", _with(CASES["m2"], "u4x2 cache", kv_dtype="u4x2")
    long_append = Case("append 1x(2048 on 65536)", [(2048, 65536)])
    yield "nvfp4-long", _with(long_append, "nvfp4 cache", kv_dtype="nvfp4")
    for phase, base in (("decode", CASES["d4"]), ("prefill", CASES["p5"])):
        for kind in ("nvfp4", "mxfp4", "fp8-by-token"):
            yield f"{kind}-{phase}", _with(base, f"{kind} cache", kv_dtype=kind)
        yield f"atom-{phase}", _with(base, "u4x2 cache and fused RoPE", kv_dtype="u4x2", rope=True)


def _streaming() -> Iterator[tuple[str, Pair]]:
    def pair(what: str, function: str, rows: int, width: int, **options: Any) -> Pair:
        operator = Operator(f"{what}, {rows}x{width}", function, rows, width, options)
        return Pair(operator, None)

    yield "rope-alone", pair("RoPE of 32/8 heads", "rope", 16384, 128)
    yield "rope-write", pair("RoPE of 32/8 heads and the cache write", "rope_write", 16384, 128)
    what = "RMSNorm and RoPE of 32/8 heads and the cache write"
    yield "rope-norm-write", pair(what, "rope_write", 16384, 128, normed=True)
    what = "RMSNorm of 16/2 heads, M-RoPE of 64 channels and the cache write"
    qwen = {"heads": (16, 2, 2), "normed": True, "sections": (11, 11, 10)}
    yield "rope-sections", pair(what, "rope_write", 16384, 256, **qwen)
    yield "norm-plain", pair("RMSNorm", "norm", 16384, 4096)
    yield "norm-residual", pair("RMSNorm with a residual", "residual_norm", 16384, 4096)
    yield "norm-gemma", pair("Gemma's RMSNorm", "norm", 16384, 4096, one_plus_weight=True)
    gates = {"silu": "SiLU", "gelu": "GELU", "gelu_tanh": "GELU by tanh", "sigmoid": "Sigmoid"}
    for name, what in gates.items():
        yield f"gate-{name}", pair(f"{what} and multiply", "gate", 4096, 14336, activation=name)


def _serving() -> Iterator[tuple[str, Pair]]:
    for name, what, top_k in (("p", "top-p 0.9", 0), ("kp", "top-k 50 and top-p 0.9", 50)):
        filters = {"top_k": top_k, "top_p": 0.9}
        ours = Operator(f"{what}, 64x131072 f32", "sample", 64, 131072, filters)
        theirs = ours._replace(title="sorting in PyTorch", function="sample_by_sorting")
        yield f"sample-{name}", Pair(ours, theirs)
    for step in ("shrink", "expand"):
        what = f"LoRA {step}, rank 16, 64x4096, 64 adapters"
        ours = Operator(what, "lora", 64, 4096, {"rank": 16, "shrink": step == "shrink"})
        theirs = ours._replace(title="a loop of cuBLAS calls", function="lora_by_loop")
        yield f"lora-{step}", Pair(ours, theirs)
    base = Case("decode 32/32 1x32768", decodes(1, 32768), kv_heads=32)
    yield "quest", _with(base, "score, select and attend 2048 keys", page_budget=128, quest=True)


def _indexer() -> Iterator[tuple[str, Pair]]:
    """DeepSeek V3.2's."""
    for phase, rows, queries in (("prefill", 2048, 2048), ("decode", 64, 1)):
        what = f"Index scores and top 2048, 64 heads, {rows // queries}x({queries} on 32768)"
        ours = Operator(what, "index", rows, 32768, {"heads": 64, "queries": queries})
        alone = ours._replace(title="the scores alone", function="index_scores")
        yield f"index-{phase}", Pair(ours, alone)
    ours = Operator("Top 2048, 64x32768 f32", "top_k", 64, 32768)
    yield "top-k", Pair(ours, ours._replace(title="PyTorch's topk", function="top_k_in_torch"))


def _recurrent() -> Iterator[tuple[str, Pair]]:
    """The layers of Qwen3.5-35B, Kimi Linear and Nemotron-H."""
    models = {
        "gdn": ("Gated delta rule, 16/32 heads", 4096, [(1, 1), (64, 1), (256, 1), (64, 4)]),
        "kda": ("KDA, 32 heads", 4096, [(64, 1)]),
        "mamba2": ("Mamba-2, 8/128 heads", 8192, [(256, 1)]),
    }
    for model, (what, width, short_steps) in models.items():
        for requests, tokens in [*short_steps, (8, 1024), (1, 8192)]:
            step, options = f"{requests}x{tokens}", {"model": model, "tokens": tokens}
            ours = Operator(f"{what}, {step}", "recur", requests * tokens, width, options)
            copy = Operator("a copy of the states", "copy_states", requests, width)
            yield f"{model}-{step}", Pair(ours, copy if tokens == 1 else None)
    fixed = Operator("no q_offsets", "recur", 64, 4096, {"model": "gdn", "tokens": 1})
    title = "Gated delta rule, 64x1, with q_offsets"
    mixed = fixed._replace(title=title, options={**fixed.options, "offsets": True})
    yield "gdn-offsets", Pair(mixed, fixed)
    narrow = {**fixed.options, "bf16_state": True}
    title = "Gated delta rule, 256x1, bf16 state"
    yield "gdn-bf16", Pair(Operator(title, "recur", 256, 4096, narrow), None)
    for requests, tokens in ((256, 1), (8, 1024)):
        what = f"Convolution of 8192 channels, {requests}x{tokens}"
        ours = Operator(what, "causal_conv", requests * tokens, 8192, {"tokens": tokens})
        yield f"conv-{requests}x{tokens}", Pair(ours, None)
    norm = Operator("Gated RMSNorm of 32 heads, 16384x4096", "gated_norm", 16384, 4096)
    yield "norm-gated", Pair(norm, None)


PAIRS = {
    "tiers": dict(_tiers()),
    "features": dict([*_scores(), *_writes(), *_formats(), *_head_dims()]),
    "operators": dict([*_streaming(), *_serving(), *_indexer()]),
    "recurrent": dict(_recurrent()),
}
