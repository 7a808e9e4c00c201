/* How the cache's write and copy kernels move rows, piece by piece. */
#pragma once

#include "ops/grid.cuh"
#include "ops/places.h"

/* A thread's part of a cache write or copy: the same piece of every token_step-th token. A token's
 * pieces are numbered along its K rows, then along its V rows. */
template <typename Side>
struct piece {
    int64_t first_token;
    uint32_t token_step;
    const Side *side;
    int32_t head;
    int32_t from_offset; /* in bytes, within the row */
    int32_t to_offset;

    DEVICE piece(const Side &k, const Side &v) {
        const uint32_t per_token = k.pieces.per_token + v.pieces.per_token;
        token_step = grid_threads() / per_token;
        /* Threads past the grid's last whole token stay idle. */
        first_token =
            grid_thread() / per_token < token_step ? grid_thread() / per_token : INT64_MAX;
        int32_t number = grid_thread() % per_token;
        side = number < k.pieces.per_token ? &k : &v;
        number -= number < k.pieces.per_token ? 0 : k.pieces.per_token;
        head = divide(number, side->pieces.by_row);
        number -= head * side->pieces.per_row;
        from_offset = number * side->pieces.from_step;
        to_offset = number * side->pieces.to_step;
    }
};

/* An aligned piece in registers. */
struct payload {
    uint4 vectors[PIECE_VECTORS];

    /* Volatile, so that the loads do not sink past a branch that waits for another load. */
    DEVICE void load(const pieces &shape, const char *from) {
#pragma unroll
        for (int i = 0; i < PIECE_VECTORS; i++)
            asm volatile("{.reg .pred p; setp.lt.s32 p, %5, %6;"
                         "@p ld.global.v4.u32 {%0, %1, %2, %3}, [%4];}"
                         : "=r"(vectors[i].x), "=r"(vectors[i].y), "=r"(vectors[i].z),
                           "=r"(vectors[i].w)
                         : "l"(__cvta_generic_to_global(from + i * shape.vector_gap)), "r"(i),
                           "r"(shape.vectors));
    }

    DEVICE void store(const pieces &shape, char *to) const {
#pragma unroll
        for (int i = 0; i < PIECE_VECTORS; i++)
            if (i < shape.vectors)
                *(uint4 *)(to + i * shape.vector_gap) = vectors[i];
    }
};

/* Copies the bits of a piece that is one element. */
DEVICE void move_element(const pieces &shape, const char *from, char *to) {
    if (shape.to_step == 4)
        *(uint32_t *)to = *(const uint32_t *)from;
    else if (shape.to_step == 2)
        *(uint16_t *)to = *(const uint16_t *)from;
    else
        *to = *from;
}
