/* The part of XLA's binary interface for foreign functions, version 0.3, that the handler uses.
 *
 * It is declared here so that the wheel builds without JAX. test_jax_abi.py checks every
 * offset and number against the header of the installed jaxlib. XLA's structs grow at the end, so
 * those that XLA allocates stop at the last field that is needed. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    XLA_MAJOR = 0,
    XLA_MINOR = 3,
    XLA_METADATA_QUERY = 1, /* the kind of an extension */
    XLA_BUFFER = 1,         /* the kind of an operand or result */
    XLA_ARRAY = 1,          /* the kinds of attributes */
    XLA_SCALAR = 3
};

enum xla_type {
    XLA_I32 = 4,
    XLA_U8 = 6,
    XLA_I8 = 2,
    XLA_F16 = 10,
    XLA_F32 = 11,
    XLA_BF16 = 16,
    XLA_E5M2 = 19,
    XLA_E4M3 = 20
};

enum xla_code {
    XLA_INVALID_ARGUMENT = 3,
    XLA_RESOURCE_EXHAUSTED = 8,
    XLA_FAILED_PRECONDITION = 9,
    XLA_UNIMPLEMENTED = 12,
    XLA_INTERNAL = 13
};

struct xla_error;
struct xla_execution;
struct xla_extension;

/* The start of most structs. */
struct xla_head {
    size_t size;
    struct xla_extension *extension;
};

struct xla_version {
    struct xla_head head;
    int major;
    int minor;
};

struct xla_metadata {
    size_t size;
    struct xla_version version;
    uint32_t traits;
};

struct xla_extension {
    size_t size;
    int kind;
    struct xla_extension *next;
    struct xla_metadata *metadata; /* only if the kind is XLA_METADATA_QUERY */
};

/* A packed row-major array on the device. */
struct xla_buffer {
    struct xla_head head;
    int type;
    void *data;
    int64_t rank;
    const int64_t *shape;
};

struct xla_buffers {
    struct xla_head head;
    int64_t count;
    const int *kinds;
    struct xla_buffer **buffers;
};

struct xla_text {
    const char *chars;
    size_t length;
};

struct xla_scalar {
    int type;
    const void *value;
};

struct xla_array {
    int type;
    size_t count;
    const void *values;
};

struct xla_attributes {
    struct xla_head head;
    int64_t count;
    const int *kinds;
    struct xla_text **names;
    void **values;
};

struct xla_error_request {
    struct xla_head head;
    const char *message;
    int code;
};

struct xla_stream_request {
    struct xla_head head;
    struct xla_execution *execution;
    void *stream;
};

struct xla_device_request {
    struct xla_head head;
    struct xla_execution *execution;
    int32_t ordinal;
};

struct xla_api {
    struct xla_head head;
    struct xla_version version;
    const void *unused_0;
    struct xla_error *(*make_error)(struct xla_error_request *request);
    const void *unused_1[3];
    struct xla_error *(*get_stream)(struct xla_stream_request *request);
    const void *unused_2[12];
    struct xla_error *(*get_device)(struct xla_device_request *request);
};

/* What XLA gives a handler. */
struct xla_frame {
    struct xla_head head;
    const struct xla_api *api;
    struct xla_execution *execution;
    int stage;
    struct xla_buffers operands;
    struct xla_buffers results;
    struct xla_attributes attributes;
};
