/* Copies bytes into a cache. A thread keeps one plane, head and piece of a row, and strides over
 * the slots. */
#include "contract/ops/kv_copy.h"
#include "ops/unit.cuh"
#include "ptx/global.cuh"

struct piece {
    uint4 vectors[PIECE_VECTORS];

    /* Predicated loads, so that the compiler cannot move them below the check of the target's id,
     * where they would wait for that id's load. */
    DEVICE void load(const copy_plane &plane, const char *from) {
#pragma unroll
        for (int i = 0; i < PIECE_VECTORS; i++)
            load_if_below(vectors[i], from + offset(plane, i), i, plane.vectors);
    }

    DEVICE void store(const copy_plane &plane, char *to) const {
#pragma unroll
        for (int i = 0; i < PIECE_VECTORS; i++)
            if (i < plane.vectors)
                *(uint4 *)(to + offset(plane, i)) = vectors[i];
    }

    static DEVICE int32_t offset(const copy_plane &plane, int vector) {
        return vector * plane.row_pieces.length * VECTOR_BYTES;
    }
};

DEVICE void copy_piece(const copy_params &params, const copy_plane &plane, int32_t pair,
                       int32_t slot, int32_t head, int32_t unit) {
    /* The target's id is checked only after the data's loads are issued, so that the two overlap. A
     * decode step's write is so small that its time is all memory latency. */
    const int64_t id = index_load(&params.targets.ids, pair);
    kv_place source, target;
    if (slot >= plane.slots || !copy_source(&params, pair, id, &source))
        return;
    const char *from = slot_at(&plane.from, source.page, source.slot + slot, head) +
                       int64_t{unit} * plane.from_step;
    piece data;
    data.load(plane, from);
    if (!place_of(&params.targets, pair, id, params.fault, &target))
        return;
    char *to =
        slot_at(&plane.to, target.page, target.slot + slot, head) + int64_t{unit} * plane.to_step;
    if (plane.vectors)
        data.store(plane, to);
    else
        unit_store(to, plane.unit, unit_load(from, plane.unit));
}

OPERATOR_KERNEL attn_kv_copy_kernel(const __grid_constant__ copy_params params) {
    const uint32_t step = grid_threads() / params.slot_pieces;
    const uint32_t first = grid_thread() / params.slot_pieces;
    const int32_t number = grid_thread() - first * params.slot_pieces;
    int32_t index = 0;
    int32_t first_piece = 0;
    while (number >= params.planes[index].end_piece)
        first_piece = params.planes[index++].end_piece;
    const copy_plane &plane = params.planes[index];
    const coordinates at = coordinates_of(number - first_piece, plane.row_pieces);
    /* Threads past the grid's last whole slot stay idle. */
    const int64_t slots =
        first < step ? (int64_t)params.targets.ids.count * params.pair_slots.length : 0;
    wait_for_prior_kernel();
    release_next_kernel();
#pragma unroll 1
    for (int64_t slot = first; slot < slots; slot += step) {
        const coordinates pair = long_coordinates_of(slot, params.pair_slots);
        copy_piece(params, plane, pair.outer, pair.inner, at.outer, at.inner);
    }
}
