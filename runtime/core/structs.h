/* The caller's structs, which begin with a struct_size and may come from a later header. */
#pragma once

#include <stddef.h>

#include "attn.h"

/* Copies the `size` bytes that this library knows. Refuses NULL, a struct that is too short, and
 * one whose unknown part is not zero. */
attn_status struct_read(const char *name, const void *given, void *copy, size_t size,
                        attn_error *error);

/* Fills an output, by the same rules. Its struct_size stays as the caller set it. */
attn_status struct_write(const char *name, void *given, const void *value, size_t size,
                         attn_error *error);

#define STRUCT_READ(name, given, copy, error) struct_read(name, given, copy, sizeof *(given), error)
#define STRUCT_WRITE(name, given, value, error)                                                    \
    struct_write(name, given, value, sizeof *(given), error)
