/* How the fallback's threads divide a pass: up to 64 of an item's rows, against their keys.
 *
 * Keys go in blocks of 64. A block's K and then its V cross shared memory as fp32, one panel of 64
 * lines of 64 channels at a time. In both products a thread sums a 4 x 4 patch, and the 16 threads
 * of a band cover 4 rows by 64 keys or channels. A pass of 64 rows has one band for each group of 4
 * rows. With fewer rows, the bands of a group each take a slice of the panel, and their sums are
 * added later. So one copy of the code keeps all threads busy, from decode to prefill. */
#pragma once

#include "common/warp.cuh"
#include "contract/launch.h"

/* Four neighbouring channels or keys: what one load from shared memory brings. */
constexpr int kQuad = 4;
struct alignas(16) Quad {
    float at[kQuad];
};

constexpr int kBandThreads = 16;
constexpr int kBands = FALLBACK_THREADS / kBandThreads;
constexpr int kLines = kBands * kQuad; /* of a panel; also a block's keys and a pass's most rows */
constexpr int kLineChannels = kBandThreads * kQuad;
static_assert(kLines == kLineChannels, "a line of scores has a block's keys");

/* One more quad in each line puts the same quad of neighbouring lines in different banks. */
constexpr int kLinePitch = kBandThreads + 1;
using Panel = Quad[kLines][kLinePitch];

/* A thread's sums: a quad for each of its 4 rows. */
using Patch = Quad[kQuad];

/* V's channels are divided into at most so many strips. A thread keeps a patch of output in each.
 */
constexpr int kStrips = 2;

/* A panel of K is 64 channels of the whole block. A strip of V may be wider than a line: its panel
 * then stacks 1 << fold_shift folds, which hold successive channels of the same, fewer, keys. */
struct Tiling {
    int quads;       /* of a query or key */
    int fold_shift;  /* a strip has 64 << fold_shift channels, and takes 1 << fold_shift panels */
    int key_panels;  /* of a block, which come first */
    int panels;      /* of a block, in all */
    int group_shift; /* the pass has 1 << group_shift groups of 4 rows, some of them padding */

    /* The tiling of the largest pass whose queries fit in `query_quads` of shared memory. */
    static DEVICE Tiling largest(const cache_view &cache, int query_quads) {
        Tiling tiling;
        tiling.quads = ceil_div(key_dim(&cache), kQuad);
        tiling.fold_shift = shift_to_reach(ceil_div(value_dim(&cache), kStrips * kLineChannels));
        tiling.key_panels = ceil_div(tiling.quads, kBandThreads);
        const int strips = value_dim(&cache) > tiling.strip_channels() ? kStrips : 1;
        tiling.panels = tiling.key_panels + (strips << tiling.fold_shift);
        /* Each fold of a group needs a band of its own. */
        const int groups = min(kBands >> tiling.fold_shift, query_quads / tiling.query_pitch());
        tiling.group_shift = shift_to_reach(groups + 1) - 1;
        return tiling;
    }

    DEVICE Tiling shrunk_to(int rows) const {
        Tiling tiling = *this;
        tiling.group_shift = shift_to_reach(ceil_div(rows, kQuad));
        return tiling;
    }

    DEVICE int groups() const {
        return 1 << group_shift;
    }

    DEVICE int rows() const {
        return kQuad << group_shift;
    }

    /* The bands of each group. */
    DEVICE int slices() const {
        return kBands >> group_shift;
    }

    DEVICE int strip_channels() const {
        return kLineChannels << fold_shift;
    }

    /* The keys in a panel of V. */
    DEVICE int fold_keys() const {
        return kLines >> fold_shift;
    }

    /* Queries lie as [group][quad of channels][row of the group], with a quad between groups. */
    DEVICE int query_pitch() const {
        return kQuad * quads + 1;
    }

  private:
    /* The least shift for which 1 << shift >= count. */
    static DEVICE int shift_to_reach(int count) {
        return 32 - __clz(count - 1);
    }
};

/* A thread's place in the products. A warp's two bands alternate lane by lane, because a 16-byte
 * load from shared memory takes half the cycles if lanes 1 or 2 apart read the same address. */
struct Seat {
    int band;
    int column; /* within the band */
    int group;
    int slice;

    DEVICE explicit Seat(const Tiling &tiling) {
        const uint32_t thread = read_thread_id();
        band = static_cast<int>(thread / kWarp * 2 + thread % 2);
        column = static_cast<int>(thread % kWarp / 2);
        group = band & (tiling.groups() - 1);
        slice = band >> tiling.group_shift;
    }
};
