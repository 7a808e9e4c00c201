#include "core/structs.h"

#include <inttypes.h>
#include <string.h>

#include "core/error.h"

enum {
    /* No version will have a longer struct, so a larger struct_size is one that was never set. */
    MAX_STRUCT_SIZE = 4096
};

/* Every struct still has the size of its first version, so none may be shorter than `size`. */
static attn_status check_size(const char *name, const void *given, size_t size, attn_error *error) {
    TRY(check_given(name, given, error));
    const uint32_t given_size = *(const uint32_t *)given;
    if (given_size < size || given_size > MAX_STRUCT_SIZE)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "%s.struct_size: must be the struct's sizeof, %zu, not %" PRIu32, name, size,
                    given_size);
    const unsigned char *bytes = given;
    for (size_t i = size; i < given_size; i++)
        if (bytes[i])
            return fail(error, ATTN_UNSUPPORTED,
                        "%s.struct_size: byte %zu is set, and this version knows only %zu bytes",
                        name, i, size);
    return ATTN_OK;
}

attn_status struct_read(const char *name, const void *given, void *copy, size_t size,
                        attn_error *error) {
    TRY(check_size(name, given, size, error));
    memcpy(copy, given, size);
    *(uint32_t *)copy = (uint32_t)size;
    return ATTN_OK;
}

attn_status struct_write(const char *name, void *given, const void *value, size_t size,
                         attn_error *error) {
    TRY(check_size(name, given, size, error));
    const size_t head = sizeof(uint32_t);
    memcpy((char *)given + head, (const char *)value + head, size - head);
    return ATTN_OK;
}
