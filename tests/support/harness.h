/* What every test stands on: the target, verdicts, resources that last a test, random numbers. */
#pragma once

#include <check.h>
#include <stdbool.h>
#include <stddef.h>

#include "attn.h"
#include "support/dtypes.h"

#define COUNT(table) ((int)(sizeof(table) / sizeof((table)[0])))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define PRINTF_LIKE(at) __attribute__((format(printf, at, (at) + 1)))

/* ---- The target ---- */

struct harness {
    attn_ctx_options options;
    attn_target target;
    attn_ctx *ctx;
    attn_stream stream; /* every context of a device can use it */
    uint64_t seed;      /* ATTN_TEST_SEED */
    int rounds;         /* ATTN_TEST_ROUNDS */
    int shard;          /* ATTN_TEST_SHARD */
    int shards;         /* ATTN_TEST_SHARDS */
    bool long_run;      /* the rounds are many */
    bool trace;         /* ATTN_TEST_TRACE */
    bool every_row;     /* ATTN_TEST_EVERY_ROW */
    bool exact;         /* this test's buffers are allocations of their own, with no guards */
    int failures;       /* in this test */
    int skips;
};

extern struct harness harness;

attn_status harness_open(attn_error *error);
void harness_close(void);

/* A context on the target's device that lasts the whole run. */
attn_ctx *harness_context(int32_t workers, uint32_t flags);

void harness_sync(void);

/* Looks up a function of the CUDA driver that the library has loaded, for facts that the library's
 * own API does not give. */
void *driver_function(const char *name);

/* The streams, plans and graphs that these make last until the test ends. Each capture gets a new
 * stream, so that a failed capture cannot hold up later tests. */
attn_stream stream_new(void);
attn_plan *plan_new(attn_ctx *ctx, const attn_config *config);
attn_stream graph_begin(attn_ctx *ctx);
attn_graph *graph_end(attn_ctx *ctx, attn_stream stream);

/* Skips the test on a target that has no graphs. */
bool has_graphs(void);

/* ---- Verdicts. Each is printed at once. ---- */

/* Fails the test when it ends, so that one run shows every failure. */
PRINTF_LIKE(1) void report(const char *format, ...);

/* Fails the test now. */
PRINTF_LIKE(1) _Noreturn void give_up(const char *format, ...);

/* Marks the test as skipped. The caller must then return. */
PRINTF_LIKE(1) void skip(const char *format, ...);

#define EXPECT(condition, ...) ((condition) ? (void)0 : report(__VA_ARGS__))

/* Calls the library with an attn_error added, and gives up unless it succeeds. */
#define CALL(function, ...) require_ok(function(__VA_ARGS__, &call_error), #function)
extern attn_error call_error;
void require_ok(attn_status status, const char *function);

/* Waits, and expects the fault from a plan's status, or from the context's if `plan` is NULL. Its
 * message must name `argument`, and begin with one name alone. The index and value may be ANY. */
#define ANY INT64_MIN
void expect_fault(attn_plan *plan, attn_fault fault, int64_t index, int64_t value,
                  const char *argument);

/* Names the work under way in the verdicts that follow, and prints it if tracing. */
PRINTF_LIKE(1) void set_subject(const char *format, ...);

/* ---- Resources, released in reverse order when the test ends or at scope_release ---- */

void scope_defer(void (*release)(void *), void *resource);
int scope_mark(void);
void scope_release(int mark);
void *scope_alloc(size_t bytes); /* not initialised */
PRINTF_LIKE(1) const char *text(const char *format, ...);

/* ---- Random numbers ---- */

uint64_t random_bits(uint64_t *state);
int random_below(uint64_t *state, int limit);
double random_between(uint64_t *state, double low, double high);
int *random_order(uint64_t *state, int count); /* a permutation of 0 .. count - 1 */

#define RANDOM_ITEM(state, table) ((table)[random_below(state, COUNT(table))])

enum {
    I8_NOISE = 32 /* the deviation of noise in i8 codes; in other types it is 1 */
};

/* Bell-shaped noise, at the cost of a memcpy. In a 4-bit type, all codes are equally likely. */
void random_noise(uint64_t *state, attn_dtype dtype, void *at, size_t count);

/* ---- Suites. Each test is a case of the same name, and runs with _i from 0 to runs - 1. ---- */

void suite_add(Suite *suite, const TTest *test, int runs);

/* Cases for the sanitizers are tagged, and their allocations have their exact sizes. All run under
 * memcheck and synccheck. racecheck is too slow for those that launch many kernels. */
#define UNSANITIZED ""
#define SANITIZED "sanitize races"
#define SANITIZED_BUT_FOR_RACES "sanitize"

void suite_add_sanitized(Suite *suite, const TTest *test, int runs);

void suite_add_range(Suite *suite, const TTest *test, int first, int end, const char *tags);
