/* The variant being compiled: its row of variants.py, which arrives as -DVARIANT_... flags. */
#pragma once

#include "common/warp.cuh"
#include "ptx/cvt.cuh"

template <attn_dtype kType>
constexpr int kBytesOf = kType == ATTN_F16 || kType == ATTN_BF16 ? 2 : 1;

struct Traits {
    /* The stored types. A converting kernel (kConverts) takes any cache format, and fp8 queries as
     * well as kQDtype, and converts them in shared memory. */
    static constexpr attn_dtype kQDtype = VARIANT_Q_DTYPE;
    static constexpr attn_dtype kKvDtype = VARIANT_KV_DTYPE;
    static constexpr bool kConverts = kKvDtype == ATTN_DTYPE_DEFAULT;
    /* The operands of both products on mma.sync, and of each on wgmma. All accumulate in f32. */
    static constexpr attn_dtype kMmaType = VARIANT_MMA_TYPE;
    static constexpr attn_dtype kQkType = VARIANT_QK_TYPE;
    static constexpr attn_dtype kPvType = VARIANT_PV_TYPE;
    /* The 16-bit output. Every kernel can also write f32, and fp8 if it has that feature. */
    static constexpr attn_dtype kOutDtype = VARIANT_OUT_DTYPE;

    /* The most channels of a query and key, and of a value. Fewer are padded with zeros. */
    static constexpr int kQkDim = VARIANT_QK_DIM;
    static constexpr int kVDim = VARIANT_V_DIM;

    static constexpr int kThreads = VARIANT_THREADS;
    static constexpr int kSharedBytes = VARIANT_SHARED_BYTES;
    /* The most rows of a decode item, the keys in each of its blocks, and the warps that decode. */
    static constexpr int kDecodeRows = VARIANT_DECODE_ROWS;
    static constexpr int kDecodeKeys = VARIANT_DECODE_KEYS;
    static constexpr int kDecodeWarps = VARIANT_DECODE_WARPS;
    /* A prefill tile's rows, and the keys in each of its blocks. */
    static constexpr int kTileRows = VARIANT_TILE_ROWS;
    static constexpr int kTileKeys = VARIANT_TILE_KEYS;
    /* See prefill/wgmma/brief.cuh. */
    static constexpr bool kHasBriefLoop = VARIANT_HAS_BRIEF_LOOP;
};
