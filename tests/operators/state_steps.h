/* An attn_state_batch as plain numbers, and what the header says that it makes each request do. */
#pragma once

#include "operators/call.h"

enum {
    STEP_REQUESTS = 48, /* at most */
    STEP_COLUMNS = 3
};

/* The ways in which engines use slots. */
enum slot_use {
    SLOTS_IN_PLACE,   /* read_slots alone */
    SLOTS_APART,      /* all read one slot, and write their own or none */
    SLOTS_DRAFTS,     /* a table of read_slots, with `accepted` */
    SLOTS_BOUNDARIES, /* a table of write_slots, with write_after */
    SLOT_USES
};

struct state_step {
    enum slot_use use;
    uint32_t flags;
    bool is_uniform; /* it has no q_offsets */
    int requests;
    int rows; /* of the tensors */
    int pool_slots;
    int64_t offsets[STEP_REQUESTS + 1];
    int64_t accepted[STEP_REQUESTS];
    int64_t has_state[STEP_REQUESTS];
    int64_t read_slots[STEP_REQUESTS][STEP_COLUMNS];
    int64_t write_slots[STEP_REQUESTS][STEP_COLUMNS];
    int64_t write_after[STEP_REQUESTS][STEP_COLUMNS];
};

/* A valid step with random slots. A length of -n gives a padding request of n tokens. Every third
 * request starts from zeros. Unless the lengths are equal, the tensors have a spare row. */
struct state_step step_of(uint64_t *random, enum slot_use use, int requests, const int *lengths);
#define STEP(random, use, ...)                                                                     \
    step_of(random, use, COUNT(((int[]){__VA_ARGS__})), (int[]){__VA_ARGS__})

/* What attn_ctx_status must then say. */
struct step_fault {
    attn_fault fault;
    int64_t index;
    int64_t value;
    const char *argument;
};

/* Makes one entry bad, in a step that has offsets and whose requests all have tokens. */
struct step_fault corrupt_step(uint64_t *random, struct state_step *step);

/* Adds the step's tensors to the call. */
attn_state_batch batch_of(struct call *call, const struct state_step *step);

struct course {
    int first_row;
    int tokens;
    bool is_live;
    double filler; /* of its rows, if it is not */
    int read_slot;
    bool from_zeros;
    int stores;
    int slots[STEP_COLUMNS];
    int after[STEP_COLUMNS];
};

/* In a void batch, the first request has all the rows. */
struct course course_of(const struct state_step *step, int request);

/* Fills the slots that no request may use with NaN. */
void poison_unread_slots(const struct state_step *step, const struct array *pool);

/* Expects the filler in the rows of each request that is not live, and no change in the rows of
 * no request or in the slots that none stores to. */
void expect_the_rest(const struct call *call, const struct state_step *step,
                     const struct array *out, const struct array *pool);

/* A view with its last two axes swapped. */
struct array transposed_view(const struct array *array);

/* The tensor of array[first : first + count], or NULL for NULL. */
const attn_tensor *rows_of(const struct array *array, int first, int count);
