/* A serving trace: the lengths of its requests, in order of arrival. */
#pragma once

#include <stdint.h>

struct trace_request {
    int32_t prompt;
    int32_t length; /* tokens that reach the cache: the prompt, and all output but the last token */
};

struct trace {
    struct trace_request *requests;
    int32_t count;
};

/* Reads a CSV file with the columns ContextTokens and GeneratedTokens, or exits with a message that
 * names the line. The caller frees `requests`. */
struct trace trace_read(const char *path);
