/* The element types, from their definitions: a sign, a biased exponent and a fraction. */
#include "reference/reference.h"

#include <math.h>
#include <stdlib.h>

struct format {
    int exponent_bits;
    int fraction_bits;
    uint32_t largest; /* the code of the largest finite value */
    bool has_infinity;
    bool saturates;
};

/* The floating-point types of 8 and 16 bits. */
static const struct format formats[DTYPE_LIMIT] = {
    [ATTN_F16] = {5, 10, 0x7BFF, true, false},
    [ATTN_BF16] = {8, 7, 0x7F7F, true, false},
    [ATTN_E4M3] = {4, 3, 0x7E, false, true},
    [ATTN_E5M2] = {5, 2, 0x7B, true, true},
};

static const struct format *format_of(attn_dtype dtype) {
    if (dtype >= DTYPE_LIMIT || !formats[dtype].exponent_bits)
        abort(); /* a type that the reference has not been taught */
    return &formats[dtype];
}

static uint32_t sign_bit(const struct format *format) {
    return 1U << (format->exponent_bits + format->fraction_bits);
}

/* Of the smallest normal number. */
static int least_exponent(const struct format *format) {
    return 2 - (1 << (format->exponent_bits - 1));
}

static double decode(const struct format *format, uint32_t code) {
    const double sign = code & sign_bit(format) ? -1 : 1;
    const uint32_t magnitude = code & (sign_bit(format) - 1);
    if (magnitude > format->largest)
        return format->has_infinity && magnitude == format->largest + 1 ? sign * INFINITY : NAN;
    const int field = (int)(magnitude >> format->fraction_bits);
    const int binade = field ? field - 1 : 0;
    const uint32_t steps = magnitude - ((uint32_t)binade << format->fraction_bits);
    return sign * ldexp(steps, least_exponent(format) + binade - format->fraction_bits);
}

static uint32_t encode(const struct format *format, double value) {
    if (isnan(value))
        return sign_bit(format) - 1;
    const int least = least_exponent(format);
    const double magnitude = fmin(fabs(value), 0x1p200);
    const int exponent = magnitude < ldexp(1, least) ? least : ilogb(magnitude);
    const uint32_t steps = (uint32_t)nearbyint(ldexp(magnitude, format->fraction_bits - exponent));
    const uint32_t code = ((uint32_t)(exponent - least) << format->fraction_bits) + steps;
    const uint32_t limit = format->largest + !format->saturates;
    return (signbit(value) ? sign_bit(format) : 0) | (code < limit ? code : limit);
}

/* Every value of an 8- or 16-bit format, by code. */
static const float *values_of(attn_dtype dtype) {
    static float values[DTYPE_LIMIT][1 << 16];
    const struct format *format = format_of(dtype);
    if (values[dtype][1] == 0)
        for (uint32_t code = 0; code < 2 * sign_bit(format); code++)
            values[dtype][code] = (float)decode(format, code);
    return values[dtype];
}

size_t number_size(attn_dtype dtype) {
    switch (dtype) {
    case ATTN_I64:
        return 8;
    case ATTN_F32:
    case ATTN_I32:
        return 4;
    case ATTN_F16:
    case ATTN_BF16:
        return 2;
    default:
        return 1;
    }
}

double number_load(attn_dtype dtype, const void *at) {
    switch (dtype) {
    case ATTN_F32:
        return *(const float *)at;
    case ATTN_F16:
    case ATTN_BF16:
        return values_of(dtype)[*(const uint16_t *)at];
    case ATTN_E8M0:
        return *(const uint8_t *)at == 255 ? NAN : ldexp(1, *(const uint8_t *)at - 127);
    case ATTN_U4X2:
    case ATTN_E2M1X2:
    case ATTN_Q8_0:
    case ATTN_Q4_0:
    case ATTN_U8:
        return *(const uint8_t *)at;
    case ATTN_I8:
        return *(const int8_t *)at;
    case ATTN_I32:
        return *(const int32_t *)at;
    case ATTN_I64:
        return (double)*(const int64_t *)at;
    default:
        return values_of(dtype)[*(const uint8_t *)at];
    }
}

void number_store(attn_dtype dtype, void *at, double value) {
    switch (dtype) {
    case ATTN_F32:
        *(float *)at = (float)value;
        break;
    case ATTN_F16:
    case ATTN_BF16:
        *(uint16_t *)at = (uint16_t)encode(format_of(dtype), value);
        break;
    case ATTN_E8M0: /* of a power of two */
        *(uint8_t *)at = (uint8_t)(ilogb(value) + 127);
        break;
    case ATTN_U4X2:
    case ATTN_E2M1X2:
    case ATTN_Q8_0:
    case ATTN_Q4_0:
    case ATTN_U8:
        *(uint8_t *)at = (uint8_t)value;
        break;
    case ATTN_I8:
        *(int8_t *)at = (int8_t)fmax(INT8_MIN, fmin(INT8_MAX, nearbyint(value)));
        break;
    case ATTN_I32:
        *(int32_t *)at = (int32_t)value;
        break;
    case ATTN_I64:
        *(int64_t *)at = (int64_t)value;
        break;
    default:
        *(uint8_t *)at = (uint8_t)encode(format_of(dtype), value);
    }
}

bool is_ggml_type(attn_dtype dtype) {
    return dtype == ATTN_Q8_0 || dtype == ATTN_Q4_0;
}

int row_elements(attn_dtype dtype, int channels) {
    if (is_ggml_type(dtype))
        return channels / GGML_BLOCK * (dtype == ATTN_Q8_0 ? 34 : 18);
    return dtype == ATTN_U4X2 || dtype == ATTN_E2M1X2 ? channels / 2 : channels;
}

int row_channels(attn_dtype dtype, int elements) {
    return elements * GGML_BLOCK / row_elements(dtype, GGML_BLOCK);
}

static double e2m1_value(int code) {
    static const double sizes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    return code & 8 ? -sizes[code & 7] : sizes[code];
}

static double ggml_value(attn_dtype dtype, const uint8_t *row, int channel) {
    const uint8_t *block = row + row_elements(dtype, channel);
    const int i = channel % GGML_BLOCK;
    const int nibble = i < 16 ? block[2 + i % 16] & 15 : block[2 + i % 16] >> 4;
    return number_load(ATTN_F16, block) * (dtype == ATTN_Q8_0 ? (int8_t)block[2 + i] : nibble - 8);
}

size_t row_size(attn_dtype dtype, int channels) {
    return row_elements(dtype, channels) * number_size(dtype);
}

void numbers_load(attn_dtype dtype, const void *at, int count, double *values) {
    const size_t size = number_size(dtype);
    if (dtype == ATTN_U4X2 || dtype == ATTN_E2M1X2) {
        for (int i = 0; i < count; i++) {
            const int code = ((const uint8_t *)at)[i / 2] >> (i % 2 * 4) & 15;
            values[i] = dtype == ATTN_U4X2 ? code : e2m1_value(code);
        }
        return;
    }
    if (is_ggml_type(dtype)) {
        for (int i = 0; i < count; i++)
            values[i] = ggml_value(dtype, at, i);
        return;
    }
    if (size == 2) { /* most of the reference's time would go here without a loop of its own */
        const float *by_code = values_of(dtype);
        for (int i = 0; i < count; i++)
            values[i] = by_code[((const uint16_t *)at)[i]];
        return;
    }
    for (int i = 0; i < count; i++)
        values[i] = number_load(dtype, (const char *)at + i * size);
}
