#!/usr/bin/env python3
"""The variant table: every attention kernel that a build can hold.

The compile rules, the runtime's dispatch table, the capability answers and the list that the tests
walk all come from here.

    variants.py rules ARCHS DIMS             one line a kernel: name, architecture, source, -D flags
    variants.py table ARCHS DIMS OUT FATBIN...  the C source of the table and the embedded images
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

KIB = 1024
MAX_HEAD_DIM = 576
MLA_V_DIM = 512
MLA_LEAST_DIM = 257
# Head dims that get wgmma kernels of their own along with a larger one. 192/128 is MLA's prefill.
SMALLER_DIMS = {128: ((80, 80), (96, 96)), 256: ((192, 128), (192, 192))}
ALIBI_DIMS = {64: (64,), 128: (80, 96, 128)}  # BLOOM has each of these
ANY = "DTYPE_DEFAULT"
FORMAT_TABLE = Path(__file__).parent / "contract/formats/table.h"
QUANTISED_ROWS = FORMAT_TABLE.read_text().split("#define QUANTISED_FORMATS")[1].split("\n\n")[0]
CODES = re.findall(r"X\(ATTN_(\w+),", QUANTISED_ROWS)
BYTE_CODES = re.findall(r"X\(ATTN_(\w+), +\w+, +8,", QUANTISED_ROWS)

# Sets of the features in contract/features.h.
UNCAPPED = ("ATTN_INPUT_SINKS", "FEATURE_INVARIANCE")
BASIC = (*UNCAPPED, "ATTN_INPUT_SOFT_CAP")
RANGES = (*BASIC, "ATTN_INPUT_KEY_RANGES", "ATTN_INPUT_PREFIXES")
MASKS = (*BASIC, "ATTN_INPUT_MASK", "FEATURES_BY_TOKEN", "FEATURE_FP8_OUTPUT")
TILE_SCORES = (*MASKS, "ATTN_INPUT_ALIBI", "ATTN_INPUT_BIAS", "FEATURE_KEPT_KEYS")
SCORES = (*TILE_SCORES, "FEATURE_SELECTED_PAGES")
SELECTION = (*BASIC, "ATTN_INPUT_KEY_RANGES", "FEATURE_SELECTED_PAGES")
QUERIES = ("FEATURE_FP8_QUERIES", "ATTN_INPUT_Q_SCALES")
LOADS = (*QUERIES, "ATTN_INPUT_TOKEN_SCALES", "ATTN_INPUT_SPLIT_QK", "ATTN_INPUT_ROPE")


def without(features: tuple[str, ...], feature: str) -> tuple[str, ...]:
    return tuple(name for name in features if name != feature)


# ---- Architectures ----


class Architecture(NamedTuple):
    """One that kernels are built for. runtime/core/architecture.c says which GPUs run them."""

    shared_kib: int  # that a block may have on every one of those GPUs
    q_dtypes: tuple[str, ...]  # that its tensor cores multiply
    cp_async: bool
    wgmma: bool  # and TMA


ARCHITECTURES = {
    75: Architecture(shared_kib=64, q_dtypes=("F16",), cp_async=False, wgmma=False),
    80: Architecture(shared_kib=99, q_dtypes=("F16", "BF16"), cp_async=True, wgmma=False),
    90: Architecture(shared_kib=227, q_dtypes=("F16", "BF16"), cp_async=True, wgmma=True),
}


# ---- Families ----


class Family(NamedTuple):
    """A main loop, and how the runtime treats its kernels. See `struct variant` for the fields."""

    source: str
    least_dim: int = 0
    blocks_per_sm: int = 1
    tensor_maps: str = "MAPS_NONE"
    combine_blocks: int | str = 1
    may_end_run: bool = False
    most_idle_rows: int = 0
    short_batch_kib: int = 0
    combine_loads: int = 0
    reads_v_in_k: bool = False
    reads_mask_spans: bool = False
    rates: str = ""  # a name in runtime/core/cost_model.c, or none for the architecture's


DECODE = Family("decode/kernel.cu", may_end_run=True, rates="rates_wgmma")
MMA = Family("prefill/mma/kernel.cu", blocks_per_sm=2, reads_mask_spans=True)
WGMMA = Family(
    "prefill/wgmma/kernel.cu",
    tensor_maps="MAPS_PREFILL",
    # This kernel leaves the combine kernel no room, so fewer would crowd the first SMs to be free.
    combine_blocks="COMBINE_BLOCKS_PER_SM",
    may_end_run=True,
    most_idle_rows=8,
    short_batch_kib=450,
    reads_mask_spans=True,
    rates="rates_wgmma",
)
WGMMA_CODES = WGMMA._replace(rates="rates_wgmma_codes")
CONVERTING = WGMMA._replace(
    source="prefill/wgmma/converting.cu", may_end_run=False, rates="rates_wgmma_converting"
)
MLA_MMA = Family(
    "mla/mma/kernel.cu",
    least_dim=MLA_LEAST_DIM,
    combine_blocks="COMBINE_BLOCKS_PER_SM",  # long rows are more to combine
    reads_v_in_k=True,
)
MLA_WGMMA = MLA_MMA._replace(
    source="mla/wgmma/kernel.cu", tensor_maps="MAPS_MLA", combine_loads=32, rates="rates_mla_wgmma"
)
MLA_GATHERING = MLA_WGMMA._replace(source="mla/wgmma/gathering.cu", tensor_maps="MAPS_NONE")
MLA_WGMMA_CODES = MLA_WGMMA._replace(
    source="mla/wgmma/codes/kernel.cu", rates="rates_mla_wgmma_codes"
)


# ---- Variants ----


class Variant(NamedTuple):
    """One kernel. It sees the fields from `tier` on as its Traits, and `struct variant` has all."""

    kernel: str
    family: Family
    arch: int
    least_sm_kib: int = 0
    most_sm_kib: int = 0
    padded_channels: int = 0
    slowdown: float = 1  # of a tile, over that of the fastest 16-bit kernel of its dims
    needs: str = "0"  # the features that a plan must have
    is_for_windows: bool = False  # that just fill a few of its blocks
    decode_items: int = 1  # that the rows of a KV head may take, however long the batch
    decoder: str = ""  # the kernel that takes the decode queue, if this one cannot
    mma_type: str = ANY
    qk_type: str = ANY
    pv_type: str = ANY
    tier: str = "PLAIN"
    q_dtype: str = ANY
    kv_dtype: str = ANY
    out_dtype: str = ANY
    qk_dim: int = MAX_HEAD_DIM
    v_dim: int = MAX_HEAD_DIM
    threads: int = 0
    shared_bytes: int = 0
    decode_rows: int = 16
    decode_keys: int = 16
    decode_warps: int = 1
    tile_rows: int = 0  # 0 in a kernel that takes decode work alone
    tile_keys: int = 0
    has_brief_loop: bool = False
    features: tuple[str, ...] = SCORES + LOADS


CPU = Variant("attn_cpu", Family(source=""), arch=0, decode_keys=64, tile_rows=192, tile_keys=64)


def fallback(arch: int) -> Variant:
    """The fp32 kernel. meson.build compiles it, into one image for every architecture."""
    family = Family("fallback/kernel.cu", blocks_per_sm=2, rates="rates_fallback")
    wanted_kib = 81  # so that two blocks just share an A100's SM; with less, passes have fewer rows
    return Variant("attn_fallback", family, arch)._replace(
        threads=256,
        shared_bytes=min(wanted_kib, ARCHITECTURES[arch].shared_kib) * KIB,
        decode_keys=64,
        tile_rows=64,
        tile_keys=64,
    )


class Layer(NamedTuple):
    """What a tensor-core kernel is compiled for. Each function below yields a family's kernels for
    one of these, fastest first, or none."""

    arch: int
    q: str
    kv: str  # ANY for a kernel that converts every format
    qk_dim: int
    v_dim: int
    out: str  # q, unless that is fp8

    @property
    def gpu(self) -> Architecture:
        return ARCHITECTURES[self.arch]

    @property
    def dequantises(self) -> bool:
        return self.kv != self.out

    @property
    def has_fp8_queries(self) -> bool:
        return self.q != self.out

    @property
    def slowdown(self) -> float:
        """Of a prefill tile, over one on a 16-bit cache, as timed on an H100 under each cap."""
        if not self.dequantises:
            return 1
        if self.kv == ANY:
            return 1.95 if self.gpu.cp_async else 4.5
        if self.kv == "E2M1X2":
            return 1.55 if self.gpu.cp_async else 1.1
        if not self.gpu.wgmma:
            return 1.3
        if self.qk_dim == 64:
            return 1.5
        return (1.25 if self.kv == "I8" else 1.1) + (0.1 if self.qk_dim == 256 else 0)

    def variant(self, kind: str, family: Family, tier: str, features: tuple[str, ...]) -> Variant:
        """The caller adds the kernel's threads, shared memory and tiles."""
        types = f"{self.q}_{'any' if self.kv == ANY else self.kv}" if self.dequantises else self.q
        if self.has_fp8_queries:
            types, features = f"{self.q}_to_{self.out}", features + QUERIES
        operands = "F16" if self.has_fp8_queries else self.q  # one instruction converts e4m3 to it
        has_scales = "ATTN_INPUT_TOKEN_SCALES" in features or "FEATURE_GROUPS" in features
        dims = f"d{self.qk_dim}" + (f"v{self.v_dim}" if self.v_dim != self.qk_dim else "")
        return Variant(
            f"attn_sm{self.arch}_{kind}_{types}_{dims}".lower(),
            family,
            self.arch,
            padded_channels=self.qk_dim + self.v_dim,
            slowdown=self.slowdown,
            # A tile applies scales by token or group more slowly than two decode items do.
            decode_items=2 if has_scales and self.gpu.wgmma else 1,
            mma_type=operands,
            qk_type=operands,
            pv_type=operands,
            tier=tier,
            q_dtype=self.q,
            kv_dtype=self.kv,
            out_dtype=self.out,
            qk_dim=self.qk_dim,
            v_dim=self.v_dim,
            # Short rows come in longer blocks, or a block's fixed cost would outweigh its bytes.
            decode_keys=32 if self.dequantises and self.qk_dim < 256 else 16,
            features=features,
        )


def decode_variant(
    layer: Layer, kind: str, tier: str, features: tuple[str, ...], rows: int = 16
) -> Variant:
    """Each of 8 warps has 16 KiB of keys and values, up to 3 KiB of scales, and its queries."""
    warp_bytes = (16 + 3 * layer.dequantises) * KIB + 2 * rows * layer.qk_dim + 256
    tuned_for_codes = layer.dequantises and layer.kv != ANY
    family = DECODE._replace(rates=WGMMA_CODES.rates) if tuned_for_codes else DECODE
    return layer.variant(kind, family, tier, features)._replace(
        threads=256, shared_bytes=8 * warp_bytes, decode_warps=8, decode_rows=rows
    )


def plain_decode_variants(layer: Layer, features: tuple[str, ...]) -> Iterator[Variant]:
    """Up to dim 128 a warp has registers for 32 rows, which then read and dequantise each key once.
    That loop would slow shorter items, so draft tokens get a kernel of their own."""
    decode = decode_variant(layer, "decode", "TUNED", features)
    if layer.qk_dim > 128:
        yield decode
        return
    yield decode._replace(decode_items=1)
    yield decode_variant(layer, "drafts", "TUNED", features, rows=32)._replace(decode_items=1)


def decode_variants(layer: Layer) -> Iterator[Variant]:
    """For plans with no prefill. The first ones have few features, so that their code comes with
    the launch: see common/own_code.cuh."""
    if not layer.gpu.wgmma or layer.kv == ANY:
        return
    scales = ("ATTN_INPUT_TOKEN_SCALES",) if layer.dequantises else ()
    kinds = {"decode": BASIC if layer.kv == "E4M3" else BASIC + scales}
    if layer.kv in (layer.q, "E4M3"):
        kinds["sparse"] = SCORES + scales
        if layer.qk_dim <= 128:  # where ALiBi and a bias have code of their own in the main loop
            kinds["biased_decode"] = kinds["sparse"]
            kinds["sparse"] = (*MASKS, "FEATURE_KEPT_KEYS", "FEATURE_SELECTED_PAGES", *scales)
    if not layer.dequantises:
        writing = decode_variant(layer, "writing", "TUNED", (*BASIC, "ATTN_INPUT_NEW_KV"))
        yield writing._replace(needs="ATTN_INPUT_NEW_KV")
    yield from plain_decode_variants(layer, kinds.pop("decode"))
    for kind, features in kinds.items():
        yield decode_variant(layer, kind, "TUNED", features)


def wgmma_variant(layer: Layer, kind: str, features: tuple[str, ...]) -> Variant:
    """A block has a producer warpgroup, another if it dequantises, and two consumers. Up to dim
    80 softmax outlasts the products, so a third consumer pays, where there are registers for one.
    Blocks of 128 keys are shortened, by head dim, until the remaining registers suffice."""
    variant = layer.variant(kind, WGMMA_CODES if layer.dequantises else WGMMA, "TUNED", features)
    consumers, keys = 2, {192: 96, 256: 80}
    if layer.kv == ANY:
        keys = {128: 64, 256: 64}
    elif layer.dequantises:
        variant, keys = variant._replace(mma_type="F16", pv_type="F16"), {128: 96, 256: 64}
    elif "ATTN_INPUT_BIAS" in features:
        variant, keys = variant._replace(slowdown=1.55), {64: 96, 128: 64, 256: 64}
    elif layer.qk_dim <= 80:
        consumers, keys = 3, {64: 80 if "ATTN_INPUT_SOFT_CAP" in features else 96, 80: 64}
    # The fp8 product accumulates with too few bits for longer rows.
    if layer.has_fp8_queries and layer.qk_dim <= 128:
        variant, keys = variant._replace(qk_type="E4M3"), {}
    is_cramped = layer.dequantises and layer.qk_dim == 256  # its dequantisers could spill
    return variant._replace(
        threads=128 * (1 + layer.dequantises + consumers),
        shared_bytes=layer.gpu.shared_kib * KIB,
        decode_warps=8,
        tile_rows=64 * consumers,
        tile_keys=keys.get(layer.qk_dim, 128),
        has_brief_loop=features in (UNCAPPED, BASIC) and not is_cramped,
    )


def wgmma_variants(layer: Layer) -> Iterator[Variant]:
    """Prefill on wgmma and TMA, and decode on mma.sync."""
    if not layer.gpu.wgmma:
        return
    # Short tiles gain from less code around their steps. At dim 64 this kernel would spill.
    if layer.kv == "E4M3" and layer.qk_dim > 64:
        yield wgmma_variant(layer, "mixed", UNCAPPED)
    if layer.kv in BYTE_CODES:
        yield wgmma_variant(layer, "masked", MASKS)
        if layer.qk_dim <= 128 and not layer.has_fp8_queries:
            yield wgmma_variant(layer, "alibi", (*BASIC, "ATTN_INPUT_ALIBI"))
    if layer.dequantises:
        return
    for qk_dim, v_dim in SMALLER_DIMS.get(layer.qk_dim, ()):
        yield wgmma_variant(layer._replace(qk_dim=qk_dim, v_dim=v_dim), "mixed", BASIC)
    if layer.qk_dim == 64:  # gpt-oss's window of 128 then takes two shorter blocks
        yield wgmma_variant(layer, "windowed", UNCAPPED)._replace(tile_keys=80, is_for_windows=True)
    # Without a soft cap, both the brief loop and decode come with the launch: see own_code.cuh.
    yield wgmma_variant(layer, "mixed", UNCAPPED)
    yield wgmma_variant(layer, "capped", BASIC)
    # At dim 64 a soft cap would shorten these two's blocks, so it is left to `biased`.
    left_out = "ATTN_INPUT_SOFT_CAP" if layer.qk_dim == 64 else ""
    if layer.qk_dim <= 128:  # calls that share a prefix are short, and masks are much to fetch
        yield wgmma_variant(layer, "ranged", without(RANGES, left_out))
    yield wgmma_variant(layer, "masked", without(MASKS, left_out))
    for dim in ALIBI_DIMS.get(layer.qk_dim, ()):
        own = layer._replace(qk_dim=dim, v_dim=dim)
        yield wgmma_variant(own, "alibi", (*BASIC, "ATTN_INPUT_ALIBI"))
    yield wgmma_variant(layer, "biased", TILE_SCORES)


def mma_variant(layer: Layer, kind: str, features: tuple[str, ...], warp_rows: int) -> Variant:
    """Both queues on mma.sync. A block has four warps, and so much shared memory that two just
    share an A100's SM. At dim 256, sm75's holds the decode rings of only two warps, and short
    blocks of keys, of which a converting warp needs eight."""
    kib = min(81, layer.gpu.shared_kib)
    cramped = layer.qk_dim == 256 and kib < 81
    warps = 2 if cramped and layer.kv == ANY else 4
    keys = 32 if warp_rows * layer.qk_dim >= 4096 else 64  # by the registers that the output leaves
    return layer.variant(kind, MMA, "GENERAL" if kind == "general" else "TUNED", features)._replace(
        threads=32 * warps,
        shared_bytes=kib * KIB,
        decode_warps=2 if cramped else warps,
        tile_rows=warp_rows * warps,
        tile_keys=16 if cramped and warps == 4 else keys,
    )


def tuned_mma_variants(layer: Layer) -> Iterator[Variant]:
    """Up to dim 128 they take 49 KiB, so that two blocks also share an SM of 100 KiB. For a 16-bit
    cache at dim 128 that halves the blocks of keys, so larger SMs get a kernel of their own."""
    if layer.gpu.wgmma or not (layer.kv == layer.q or (layer.kv == "E4M3" and layer.gpu.cp_async)):
        return
    warp_rows = 16 if layer.qk_dim == 256 else 32
    mixed = mma_variant(layer, "mixed", BASIC, warp_rows)
    if layer.qk_dim == 256 or not layer.gpu.cp_async:
        yield mixed
    elif layer.qk_dim == 64 or layer.dequantises:
        yield mixed._replace(shared_bytes=49 * KIB)
    else:
        yield mixed._replace(tile_keys=64, least_sm_kib=164)
        compact = mma_variant(layer, "compact", BASIC, warp_rows)
        yield compact._replace(shared_bytes=49 * KIB, most_sm_kib=163)


def general_variants(layer: Layer) -> Iterator[Variant]:
    """Each tile converts its keys anew, so a converting kernel gains from tall tiles."""
    if layer.gpu.wgmma:
        if layer.kv == ANY:
            decoder = decode_variant(layer, "general", "GENERAL", SCORES + LOADS)
            yield decoder._replace(family=DECODE._replace(may_end_run=False))
            yield wgmma_variant(layer, "converting", TILE_SCORES + LOADS)._replace(
                family=CONVERTING, tier="GENERAL", decoder=decoder.kernel
            )
    elif layer.kv == ANY:
        tall = layer.qk_dim == 128 and layer.gpu.cp_async
        yield mma_variant(layer, "general", SCORES + LOADS, warp_rows=32 if tall else 16)
    elif layer.kv in ("E4M3", layer.q):
        yield mma_variant(layer, "general", SCORES, warp_rows=16)


def mla_variant(
    layer: Layer, kind: str, family: Family, tier: str, features: tuple[str, ...]
) -> Variant:
    """For heads of more than 256 channels. Their decode items and prefill tiles are alike."""
    on_wgmma = family.source != MLA_MMA.source
    if on_wgmma:
        threads, rows = 512, 64
        keys = 64 if layer.dequantises and "FEATURE_GROUPS" not in features else 32
        channels = 2 * layer.qk_dim  # its rates were set with PV counted like QK
    else:
        teams = 2 if layer.gpu.cp_async else 1
        threads, rows, keys = 192 * teams, 32 * teams, 16
        channels = layer.qk_dim  # the architecture's rates are for two blocks on an SM
    return layer.variant(kind, family, tier, (*features, "ATTN_INPUT_SPLIT_QK"))._replace(
        v_dim=MLA_V_DIM,
        padded_channels=channels,
        decode_items=1,
        threads=threads,
        shared_bytes=layer.gpu.shared_kib * KIB,
        decode_rows=rows,
        decode_keys=keys,
        tile_rows=rows,
        tile_keys=keys,
    )


def mla_variants(layer: Layer) -> Iterator[Variant]:
    """On wgmma the usual types also get a kernel without masks. Those are half of the code, which
    a short launch pays for even if it only branches around it."""
    usual = layer.kv in (layer.q, "E4M3")
    if layer.kv == ANY:
        family = MLA_MMA._replace(rates="rates_mla_general" if layer.gpu.wgmma else "")
        yield mla_variant(layer, "mla_general", family, "GENERAL", SCORES + LOADS)
    if not layer.gpu.wgmma:
        if usual and not layer.has_fp8_queries:
            tier = "TUNED" if layer.gpu.cp_async else "GENERAL"
            yield mla_variant(layer, "mla", MLA_MMA, tier, SCORES + QUERIES)
        return
    kinds: dict[str, tuple[str, ...]] = {"mla": BASIC} if usual else {}
    if usual or layer.kv in BYTE_CODES:
        kinds["mla_masked"] = SCORES
    if layer.kv == layer.q and not layer.has_fp8_queries:  # one kernel for both would spill
        kinds["mla_masked"] = without(SCORES, "FEATURE_FP8_OUTPUT")
        kinds["mla_narrowing"] = (*BASIC, "FEATURE_FP8_OUTPUT")
    for kind, features in kinds.items():
        if layer.has_fp8_queries:
            yield mla_variant(layer, kind, MLA_WGMMA_CODES, "TUNED", features)._replace(
                qk_type="E4M3"
            )
        elif layer.dequantises:
            variant = mla_variant(layer, kind, MLA_WGMMA_CODES, "TUNED", features + QUERIES)
            yield variant._replace(mma_type="F16", qk_type="F16", pv_type="F16")
        else:
            yield mla_variant(layer, kind, MLA_WGMMA, "TUNED", features)


def sparse_mla_variants(layer: Layer) -> Iterator[Variant]:
    """For selected keys, and for DeepSeek's fp8 rows, which are widened in shared memory."""
    if layer.has_fp8_queries:
        return
    family, tier = (MLA_GATHERING, "TUNED") if layer.gpu.wgmma else (MLA_MMA, "GENERAL")
    if layer.kv == layer.q and layer.gpu.wgmma:
        variant = mla_variant(layer, "mla_sparse", family, tier, SELECTION)
        yield variant._replace(needs="FEATURE_SELECTED_PAGES")
    elif layer.kv == "E4M3":
        family = family._replace(rates="rates_mla_wgmma_grouped") if layer.gpu.wgmma else family
        variant = mla_variant(layer, "mla_grouped", family, tier, (*SELECTION, "FEATURE_GROUPS"))
        yield variant._replace(needs="FEATURE_GROUPS")


def fp4_variants(layer: Layer) -> Iterator[Variant]:
    """For e2m1 codes with scales by group, which may need the range of bf16."""
    if layer.qk_dim not in (128, 256):
        return
    features = (*BASIC, "FEATURE_GROUPS")
    if layer.gpu.wgmma:
        yield from plain_decode_variants(layer, features)
        yield wgmma_variant(layer, "mixed", features)._replace(mma_type=layer.q, pv_type=layer.q)
    else:
        yield mma_variant(layer, "general", features, warp_rows=4096 // layer.qk_dim)


def variants_of(layer: Layer) -> list[Variant]:
    if layer.kv == "E2M1X2":
        return [*fp4_variants(layer)]
    if layer.qk_dim >= MLA_LEAST_DIM:
        return [*sparse_mla_variants(layer), *mla_variants(layer)]
    families = [decode_variants, wgmma_variants]
    if not layer.has_fp8_queries:
        families += [tuned_mma_variants, general_variants]
    return [variant for family in families for variant in family(layer)]


def built_variants(archs: list[int], dims: list[int]) -> list[Variant]:
    """Tensor-core kernels in the order of choice: by tier, then by head dim."""
    found = [
        variant
        for arch in archs
        for dim in sorted(dims)
        for out in ARCHITECTURES[arch].q_dtypes
        for q, kv in (("E4M3", "E4M3"), *((out, kv) for kv in (out, *CODES, "E2M1X2", ANY)))
        for variant in variants_of(Layer(arch, q, kv, dim, dim, out))
    ]
    return sorted(found, key=lambda variant: variant.tier != "TUNED")


# ---- Output ----


def in_c(fields: dict[str, object]) -> dict[str, str]:
    return {
        name: str(int(value) if isinstance(value, bool) else value)
        for name, value in fields.items()
    }


def traits(variant: Variant) -> dict[str, str]:
    """The fields that a kernel is compiled with, as C expressions."""
    fields = list(variant._asdict().items())[Variant._fields.index("tier") :]
    return {
        **in_c(dict(fields)),
        "tier": f"ATTN_TIER_{variant.tier}",
        "q_dtype": f"ATTN_{variant.q_dtype}",
        "kv_dtype": f"ATTN_{variant.kv_dtype}",
        "out_dtype": f"ATTN_{variant.out_dtype}",
        "features": "|".join(variant.features),
    }


def rule(variant: Variant) -> str:
    defines = {"kernel": variant.kernel, **traits(variant)}
    defines.update({f: f"ATTN_{getattr(variant, f)}" for f in ("mma_type", "qk_type", "pv_type")})
    flags = [f"-DVARIANT_{field.upper()}={value}" for field, value in defines.items()]
    return " ".join([variant.kernel, str(variant.arch), variant.family.source, *flags])


def image(fatbin: Path) -> str:
    name = fatbin.stem
    assembly = (
        f".pushsection .rodata\\n.balign 16\\nfatbin_{name}: "
        f'.incbin \\"{fatbin.resolve()}\\"\\n.popsection'
    )
    return (
        f'__asm__("{assembly}");\n'
        f'extern const unsigned char fatbin_{name}[] __attribute__((visibility("hidden")));\n'
        f"const struct image image_{name} = {{fatbin_{name}}};\n"
    )


def row(variant: Variant, kernels: list[str]) -> str:
    family = variant.family
    request_rows = variant.decode_items * variant.decode_rows
    fields = {
        "kernel": f'"{variant.kernel}"',
        "image": f"&image_{variant.kernel}" if family.source else "NULL",
        "arch": variant.arch,
        "least_sm_kib": variant.least_sm_kib,
        "most_sm_kib": variant.most_sm_kib,
        "padded_channels": variant.padded_channels,
        "slowdown": f"{variant.slowdown:.2f}F",
        "decoder": f"&variant_table[{kernels.index(variant.decoder)}]"
        if variant.decoder
        else "NULL",
        "needs": variant.needs,
        "is_for_windows": variant.is_for_windows,
        "mma_type": f"ATTN_{variant.mma_type}",
        "max_rows": 0 if variant.tile_rows else request_rows,
        "decode_request_rows": request_rows,
        **traits(variant),
        **family._asdict(),
        "rates": f"&{family.rates}" if family.rates else "NULL",
    }
    del fields["source"]
    return "    {" + ", ".join(f".{name} = {text}" for name, text in in_c(fields).items()) + "},\n"


def table(variants: list[Variant], fatbins: list[Path]) -> str:
    archs = sorted({variant.arch for variant in variants})
    rows = [*variants, *map(fallback, archs), CPU]
    kernels = [variant.kernel for variant in rows]
    text = "".join(row(variant, kernels) for variant in rows)
    return (
        '#include "contract/launch.h"\n#include "core/choice.h"\n\n'
        + "".join(map(image, fatbins))
        + f"\nconst struct variant variant_table[] = {{\n{text}    {{0}}}};\n"
    )


def main(command: str, archs: str, dims: str, *files: str) -> None:
    variants = built_variants(
        [int(arch[2:]) for arch in archs.split(",") if arch],
        [int(dim) for dim in dims.split(",") if dim],
    )
    if command == "rules":
        print("\n".join(map(rule, variants)))
    else:
        Path(files[0]).write_text(table(variants, [Path(file) for file in files[1:]]))


if __name__ == "__main__":
    main(*sys.argv[1:])
