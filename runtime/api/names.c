/* The version, and what the header's constants stand for. */
#include "attn.h"
#include "contract/formats/table.h"

uint32_t attn_version(void) {
    return ATTN_VERSION_MAJOR * 10000 + ATTN_VERSION_MINOR * 100 + ATTN_VERSION_PATCH;
}

const char *attn_status_name(attn_status status) {
    static const char *const names[] = {
        [ATTN_OK] = "ok",
        [ATTN_INVALID_ARGUMENT] = "invalid argument",
        [ATTN_UNSUPPORTED] = "unsupported",
        [ATTN_OUT_OF_MEMORY] = "out of memory",
        [ATTN_NO_DEVICE] = "no device",
        [ATTN_DRIVER_ERROR] = "driver error",
        [ATTN_DEVICE_FAULT] = "device fault",
    };
    return status < sizeof names / sizeof *names ? names[status] : "unknown";
}

#define FORMAT_ROW(format, name, bits, ...) [format] = {#name, ((bits) + 7) / 8},

static const struct {
    const char *name;
    uint32_t size;
} dtypes[] = {[ATTN_DTYPE_DEFAULT] = {"default", 0},
              [ATTN_U8] = {"u8", 1},
              [ATTN_I32] = {"i32", 4},
              [ATTN_I64] = {"i64", 8},
              [ATTN_E8M0] = {"e8m0", 1},
              FORMATS(FORMAT_ROW, ) GROUPED_FORMATS(FORMAT_ROW, )};

uint32_t attn_dtype_size(attn_dtype dtype) {
    return dtype < sizeof dtypes / sizeof *dtypes ? dtypes[dtype].size : 0;
}

const char *attn_dtype_name(attn_dtype dtype) {
    return dtype < sizeof dtypes / sizeof *dtypes ? dtypes[dtype].name : "unknown";
}
