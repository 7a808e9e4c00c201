#include "input.h"

#include <float.h>
#include <math.h>

#include "attn.h"

enum {
    MOST_TWISTS = 3
};

static struct input {
    const uint8_t *bytes;
    size_t left;
    uint64_t state;
    int32_t twists[MOST_TWISTS]; /* places count from 1 */
    int32_t place;
    bool excused;
} input;

uint64_t noise(void) {
    input.state = input.state * 6364136223846793005U + 1442695040888963407U;
    return input.state ^ input.state >> 32;
}

static uint32_t next_byte(void) {
    if (input.left == 0)
        return (uint32_t)(noise() >> 56);
    input.left--;
    return *input.bytes++;
}

int32_t between(int32_t least, int32_t most) {
    if (most <= least)
        return least;
    const uint32_t span = (uint32_t)most - (uint32_t)least;
    uint64_t value = 0;
    for (uint32_t rest = span; rest; rest >>= 8)
        value = value << 8 | next_byte();
    return (int32_t)(least + (int64_t)(value % (span + 1ULL)));
}

bool one_in(int32_t odds) {
    return between(1, odds) == odds;
}

void input_open(const uint8_t *bytes, size_t size) {
    input = (struct input){.bytes = bytes, .left = size};
    input.state = (uint64_t)between(0, INT32_MAX);
    const int64_t count = PICK(0, 1, 1, 1, 2, MOST_TWISTS);
    for (int32_t i = 0; i < MOST_TWISTS; i++) {
        const int32_t place = between(1, 1 << between(5, 8));
        input.twists[i] = i < count ? place : 0;
    }
}

bool twist(void) {
    input.place++;
    for (int32_t i = 0; i < MOST_TWISTS; i++) {
        if (input.twists[i] == input.place) {
            excuse();
            return true;
        }
    }
    return false;
}

void excuse(void) {
    input.excused = true;
}

bool is_excused(void) {
    return input.excused;
}

int64_t wild(int64_t value) {
    const int64_t base = PICK(value, value, value, 0, 8, ATTN_MAX_HEAD_DIM, ATTN_MAX_HEADS, 65536,
                              ATTN_MAX_REQUESTS, ATTN_MAX_TOKENS, ATTN_MAX_KV_LEN, -ATTN_MAX_KV_LEN,
                              INT32_MAX, INT32_MIN, 1LL << 32, 1LL << 61, INT64_MAX, INT64_MIN);
    return (int64_t)((uint64_t)base + (uint64_t)PICK(0, 0, 1, -1, 2, -2, -7, value));
}

int32_t number(int64_t value) {
    return (int32_t)(twist() ? wild(value) : value);
}

float real(float value) {
    static const float odd[] = {0,       -0.0F,   1,        -1,       1e-3F, 1e9F,
                                FLT_MIN, FLT_MAX, -FLT_MAX, INFINITY, NAN,   FLT_TRUE_MIN};
    return twist() ? odd[between(0, sizeof odd / sizeof *odd - 1)] : value;
}

int32_t extent(int32_t most) {
    if (twist())
        return (int32_t)PICK(0, 256, 257, ATTN_MAX_HEAD_DIM, ATTN_MAX_HEAD_DIM + 1, ATTN_MAX_HEADS,
                             ATTN_MAX_HEADS + 1, 4099, ATTN_MAX_REQUESTS, ATTN_MAX_KV_LEN,
                             INT32_MAX - 1, INT32_MAX);
    return one_in(32) ? 0 : between(1, most);
}
