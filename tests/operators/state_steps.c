#include "operators/state_steps.h"

#include <math.h>
#include <string.h>

/* ---- Making steps ---- */

static int64_t padding_slot(uint64_t *random, const struct state_step *step) {
    return step->flags & ATTN_STATE_BATCH_SLOT_0_IS_PADDING ? -random_below(random, 2) : -1;
}

/* `own` are slots that no other request has. The last slot of the pool is no request's own. */
static void choose_slots(uint64_t *random, struct state_step *step, int r, int length,
                         const int *own) {
    int64_t after = 1;
    for (int column = 0; column < STEP_COLUMNS; column++) {
        step->read_slots[r][column] = 1 + own[column];
        step->write_slots[r][column] =
            random_below(random, 5) ? 1 + own[column] : padding_slot(random, step);
        after += random_below(random, MAX(1, length + 1 - (int)after));
        step->write_after[r][column] = step->write_slots[r][column] > 0 ? after : -7;
    }
    if (step->use == SLOTS_APART)
        step->read_slots[r][0] = step->pool_slots - 1;
    step->accepted[r] = step->use == SLOTS_DRAFTS ? 1 + random_below(random, STEP_COLUMNS) : 1;
    step->has_state[r] = r % 3 == 2 ? 0 : 1 + r;
    if (length <= 0) /* a request with no tokens may have any slot */
        step->read_slots[r][step->accepted[r] - 1] = length ? padding_slot(random, step) : -9;
}

struct state_step step_of(uint64_t *random, enum slot_use use, int requests, const int *lengths) {
    assert(requests >= 0 && requests <= STEP_REQUESTS);
    struct state_step step = {use, random_below(random, 2) ? ATTN_STATE_BATCH_SLOT_0_IS_PADDING : 0,
                              .is_uniform = true, .requests = requests,
                              .pool_slots = requests * STEP_COLUMNS + 2};
    const int *order = random_order(random, requests * STEP_COLUMNS);
    for (int r = 0; r < requests; r++) {
        const int tokens = MAX(lengths[r], -lengths[r]);
        step.offsets[r + 1] = step.offsets[r] + tokens;
        step.is_uniform &= tokens == step.offsets[1];
        choose_slots(random, &step, r, lengths[r], order + r * STEP_COLUMNS);
    }
    if (use == SLOTS_IN_PLACE && !step.flags && requests && lengths[0] > 0)
        step.read_slots[0][0] = 0;
    step.rows = (int)step.offsets[requests] + !step.is_uniform;
    return step;
}

/* The offset becomes the least that is too large if `near`, and otherwise `wild`. */
static struct step_fault corrupt_offset(struct state_step *step, int i, bool near, int64_t wild) {
    const int64_t least_bad = i ? step->rows + 1 : 1;
    step->offsets[i] = near ? least_bad : wild;
    return (struct step_fault){ATTN_FAULT_Q_OFFSETS, i, step->offsets[i], "batch.q_offsets"};
}

struct step_fault corrupt_step(uint64_t *random, struct state_step *step) {
    const int r = random_below(random, step->requests);
    const int64_t far[] = {-2, INT32_MIN, INT32_MAX, ((int64_t)1 << 32) + 1};
    const int64_t wild = RANDOM_ITEM(random, far);
    const bool near = random_below(random, 2);
    const int64_t slot = near ? step->pool_slots : wild;
    switch (random_below(random, 4)) {
    case 0:
        return corrupt_offset(step, random_below(random, step->requests + 1), near, wild);
    case 1:
        if (step->use == SLOTS_DRAFTS) {
            step->accepted[r] = near ? random_below(random, 2) * (STEP_COLUMNS + 1) : wild;
            return (struct step_fault){ATTN_FAULT_INDEX, r, step->accepted[r], "batch.accepted"};
        }
        if (step->use == SLOTS_BOUNDARIES) {
            const int64_t past = step->offsets[r + 1] - step->offsets[r] + 1;
            step->write_slots[r][1] = step->read_slots[r][1];
            step->write_after[r][1] = near ? random_below(random, 2) * past : wild;
            return (struct step_fault){ATTN_FAULT_INDEX, r, step->write_after[r][1],
                                       "batch.write_after"};
        }
        break;
    case 2:
        if (step->use == SLOTS_APART || step->use == SLOTS_BOUNDARIES) {
            step->write_slots[r][step->use == SLOTS_APART ? 0 : STEP_COLUMNS - 1] = slot;
            return (struct step_fault){ATTN_FAULT_SLOT, r, slot, "batch.write_slots"};
        }
        step->read_slots[r][0] = slot; /* which may be one that is only written */
        return (struct step_fault){ATTN_FAULT_SLOT, r, slot, "batch.read_slots"};
    default:
        break;
    }
    step->read_slots[r][step->accepted[r] - 1] = slot;
    return (struct step_fault){ATTN_FAULT_SLOT, r, slot, "batch.read_slots"};
}

/* A table, or a list of its first column. */
static const attn_tensor *table_of(struct call *call, const char *name, int requests, bool whole,
                                   const int64_t values[][STEP_COLUMNS]) {
    bool wide = requests % 2;
    for (int i = 0; i < requests * STEP_COLUMNS; i++) {
        const int64_t value = values[i / STEP_COLUMNS][i % STEP_COLUMNS];
        wide |= value != (int32_t)value;
    }
    const struct array *table = operand(call, name, ANY_STRIDES, wide ? ATTN_I64 : ATTN_I32,
                                        whole ? AXES(requests, STEP_COLUMNS) : AXES(requests));
    for (int r = 0; r < requests; r++)
        for (int column = 0; column < (whole ? STEP_COLUMNS : 1); column++)
            PUT(values[r][column], table, r, column);
    return table->tensor;
}

attn_state_batch batch_of(struct call *call, const struct state_step *step) {
    const int n = step->requests;
    const enum slot_use use = step->use;
    attn_state_batch batch = {sizeof batch, step->flags};
    if (!step->is_uniform)
        batch.q_offsets = operand_list(call, "q_offsets", n + 1, step->offsets)->tensor;
    batch.read_slots = table_of(call, "read_slots", n, use == SLOTS_DRAFTS, step->read_slots);
    if (use == SLOTS_DRAFTS)
        batch.accepted = operand_list(call, "accepted", n, step->accepted)->tensor;
    if (use == SLOTS_APART || use == SLOTS_BOUNDARIES)
        batch.write_slots =
            table_of(call, "write_slots", n, use == SLOTS_BOUNDARIES, step->write_slots);
    if (use == SLOTS_BOUNDARIES)
        batch.write_after = table_of(call, "write_after", n, true, step->write_after);
    if (n > 2 && use % 2) {
        const struct array *bools = operand(call, "has_state", ANY_STRIDES, ATTN_U8, AXES(n));
        for (int r = 0; r < n; r++)
            *AT(bools, r) = (char)step->has_state[r];
        batch.has_state = bools->tensor;
    } else if (n > 2) {
        batch.has_state = operand_list(call, "has_state", n, step->has_state)->tensor;
    }
    return batch;
}

/* ---- Their meaning ---- */

static bool is_void(const struct state_step *step) {
    bool bad = step->offsets[0] != 0 || step->offsets[step->requests] > step->rows;
    for (int r = 0; r < step->requests; r++)
        bad |= step->offsets[r + 1] < step->offsets[r];
    return bad;
}

static bool is_padding(const struct state_step *step, int64_t slot) {
    return slot == -1 || (slot == 0 && step->flags & ATTN_STATE_BATCH_SLOT_0_IS_PADDING);
}

static bool is_in_pool(const struct state_step *step, int64_t slot) {
    return slot >= 0 && slot < step->pool_slots;
}

/* False if an entry is bad. */
static bool list_stores(const struct state_step *step, int r, struct course *course) {
    const enum slot_use use = step->use;
    const bool in_place = use == SLOTS_IN_PLACE || use == SLOTS_DRAFTS;
    const int columns = use == SLOTS_DRAFTS || use == SLOTS_BOUNDARIES ? STEP_COLUMNS : 1;
    for (int column = 0; column < columns; column++) {
        const int64_t slot = (in_place ? step->read_slots : step->write_slots)[r][column];
        const int64_t after = use == SLOTS_BOUNDARIES
                                  ? step->write_after[r][column]
                                  : MAX(course->tokens - columns, 0) + column + 1;
        if (is_padding(step, slot) || (use != SLOTS_BOUNDARIES && after > course->tokens))
            continue;
        const int earliest = course->stores ? course->after[course->stores - 1] : 1;
        if (!is_in_pool(step, slot) || after < earliest || after > course->tokens)
            return false;
        course->slots[course->stores] = (int)slot;
        course->after[course->stores++] = (int)after;
    }
    return true;
}

struct course course_of(const struct state_step *step, int request) {
    if (is_void(step))
        return (struct course){.tokens = request ? 0 : step->rows, .filler = NAN};
    struct course course = {(int)step->offsets[request],
                            (int)(step->offsets[request + 1] - step->offsets[request]),
                            .filler = NAN, .from_zeros = !step->has_state[request]};
    const int64_t accepted = step->accepted[request];
    if (course.tokens == 0 || accepted < 1 || accepted > STEP_COLUMNS)
        return course;
    const int64_t slot = step->read_slots[request][accepted - 1];
    course.filler = is_padding(step, slot) ? 0 : NAN;
    course.read_slot = (int)slot;
    course.is_live =
        !is_padding(step, slot) && is_in_pool(step, slot) && list_stores(step, request, &course);
    course.stores = course.is_live ? course.stores : 0;
    return course;
}

/* ---- Verdicts ---- */

/* The elements of array[entry]. */
static int64_t entry_elements(const struct array *array) {
    int64_t count = 1;
    for (int axis = 1; axis < array->shape.rank; axis++)
        count *= array->shape.at[axis];
    return count;
}

static char *entry_element(const struct array *array, int entry, int64_t number) {
    int64_t index[4] = {entry};
    for (int axis = COUNT(index) - 1; axis > 0; axis--) {
        const int64_t extent = axis < array->shape.rank ? array->shape.at[axis] : 1;
        index[axis] = number % extent;
        number /= extent;
    }
    return array_at(array, index);
}

void poison_unread_slots(const struct state_step *step, const struct array *pool) {
    for (int slot = 0; slot < step->pool_slots; slot++) {
        bool is_read = false;
        for (int r = 0; r < step->requests; r++) {
            const struct course course = course_of(step, r);
            is_read |= course.is_live && !course.from_zeros && course.read_slot == slot;
        }
        for (int64_t i = 0, count = is_read ? 0 : entry_elements(pool); i < count; i++)
            memset(entry_element(pool, slot, i), POISON, number_size(pool->dtype));
    }
}

static void expect_unchanged(const struct call *call, const struct array *array, int entry,
                             const char *name) {
    const char *old = before(call, array)->buffer->host;
    const size_t size = number_size(array->dtype);
    bool same = true;
    for (int64_t i = 0, count = entry_elements(array); same && i < count; i++) {
        const char *at = entry_element(array, entry, i);
        same = memcmp(at, old + (at - array->buffer->host), size) == 0;
    }
    EXPECT(same, "%s %d has changed", name, entry);
}

void expect_the_rest(const struct call *call, const struct state_step *step,
                     const struct array *out, const struct array *pool) {
    bool is_written[STEP_REQUESTS * STEP_COLUMNS + 2] = {0};
    int end = 0;
    for (int r = 0; r < step->requests; r++) {
        const struct course course = course_of(step, r);
        end = MAX(end, course.first_row + course.tokens);
        for (int i = 0; i < course.stores; i++)
            is_written[course.slots[i]] = true;
        for (int t = 0; !course.is_live && t < course.tokens; t++)
            for (int64_t i = 0; i < entry_elements(out); i++)
                expect_rounded(out, entry_element(out, course.first_row + t, i), course.filler, 0);
    }
    for (int row = end; row < step->rows; row++)
        expect_unchanged(call, out, row, "row");
    for (int slot = 0; slot < step->pool_slots; slot++)
        if (!is_written[slot])
            expect_unchanged(call, pool, slot, "slot");
}

/* ---- Views ---- */

static void swap_last_two(int64_t *axes, int rank) {
    const int64_t last = axes[rank - 1];
    axes[rank - 1] = axes[rank - 2];
    axes[rank - 2] = last;
}

/* The tensor's own address and strides are taken, which in FORM_FAR are not the array's. */
static attn_tensor *tensor_like(const struct array *array, struct axes shape, int first,
                                bool swapped) {
    attn_tensor_desc desc = {.struct_size = sizeof desc};
    CALL(attn_tensor_describe, array->tensor, &desc);
    struct axes strides = {.rank = desc.rank};
    memcpy(strides.at, desc.strides, desc.rank * sizeof *strides.at);
    if (swapped)
        swap_last_two(strides.at, desc.rank);
    return tensor_at(desc.address + first * strides.at[0] * number_size(array->dtype), array->dtype,
                     shape, strides);
}

struct array transposed_view(const struct array *array) {
    struct array view = *array;
    swap_last_two(view.shape.at, view.shape.rank);
    swap_last_two(view.strides.at, view.shape.rank);
    view.tensor = tensor_like(array, view.shape, 0, true);
    return view;
}

const attn_tensor *rows_of(const struct array *array, int first, int count) {
    if (!array)
        return NULL;
    struct axes shape = array->shape;
    shape.at[0] = count;
    return tensor_like(array, shape, first, false);
}
