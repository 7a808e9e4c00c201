/* Random numbers that are the same on every machine. */
#include <string.h>

#include "reference/reference.h"
#include "support/harness.h"

/* SplitMix64, whose streams are unrelated even for consecutive seeds. */
uint64_t random_bits(uint64_t *state) {
    uint64_t bits = *state += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}

int random_below(uint64_t *state, int limit) {
    return (int)((random_bits(state) >> 32) * (uint64_t)limit >> 32);
}

double random_between(uint64_t *state, double low, double high) {
    return low + (high - low) * 0x1p-53 * (double)(random_bits(state) >> 11);
}

int *random_order(uint64_t *state, int count) {
    int *order = scope_alloc(sizeof *order * count);
    for (int i = 0; i < count; i++) {
        const int other = random_below(state, i + 1);
        order[i] = i;
        order[i] = order[other];
        order[other] = i;
    }
    return order;
}

enum {
    NOISE_COUNT = 1 << 17,
    NOISE_RUN = 1024
};

static double draw_noise(uint64_t *state, attn_dtype dtype) {
    if (dtype == ATTN_U4X2 || dtype == ATTN_E2M1X2 || dtype == ATTN_Q4_0)
        return random_below(state, 256);
    double sum = 0;
    for (int term = 0; term < 3; term++)
        sum += random_between(state, -1, 1);
    if (dtype == ATTN_Q8_0)
        return (uint8_t)(int8_t)(sum * I8_NOISE);
    return dtype == ATTN_I8 ? sum * I8_NOISE : sum;
}

/* Noise is drawn once for each type, and then copied from random offsets. */
static const char *noise_of(attn_dtype dtype) {
    static _Alignas(float) char noise[DTYPE_LIMIT][NOISE_COUNT * sizeof(float)];
    static bool drawn[DTYPE_LIMIT];
    uint64_t state = dtype;
    for (size_t i = 0; !drawn[dtype] && i < NOISE_COUNT; i++)
        number_store(dtype, noise[dtype] + i * number_size(dtype), draw_noise(&state, dtype));
    drawn[dtype] = true;
    return noise[dtype];
}

void random_noise(uint64_t *state, attn_dtype dtype, void *at, size_t count) {
    const char *noise = noise_of(dtype);
    const size_t size = number_size(dtype);
    for (size_t done = 0; done < count; done += NOISE_RUN)
        memcpy((char *)at + done * size,
               noise + random_below(state, NOISE_COUNT - NOISE_RUN) * size,
               MIN(count - done, NOISE_RUN) * size);
}
