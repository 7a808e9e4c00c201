/* attn_recur on the CPU: token by token, in fp32. */
#include <string.h>

#include "operators/operator.h"
#include "operators/recur.h"
#include "operators/state_batch.h"

enum {
    PART_ROWS = 32
};

#define CELL_NS 0.6

/* Some rows of one head's state. Rows are innermost, so that every loop over them vectorises
 * without reordering a sum. */
struct part {
    int32_t head;
    int32_t first_row;
    int32_t rows;
    float rate;
    float cells[RECUR_MAX_QK_DIM][PART_ROWS];
};

struct token {
    float q[RECUR_MAX_QK_DIM], k[RECUR_MAX_QK_DIM];
    float decays[RECUR_MAX_QK_DIM]; /* less one */
    float v[PART_ROWS];
    float beta;
};

static void load_part(const struct recur_params *params, int32_t slot, struct part *part) {
    memset(part->cells, 0, params->qk_dim * sizeof *part->cells);
    for (int32_t row = 0; slot != NO_SLOT && row < part->rows; row++)
        for (int32_t column = 0; column < params->qk_dim; column++)
            part->cells[column][row] =
                float_load(state_cell(params, slot, part->head, part->first_row + row, column),
                           params->state.dtype, 0);
}

static void store_part(const struct recur_params *params, int32_t slot, const struct part *part) {
    for (int32_t row = 0; row < part->rows; row++)
        for (int32_t column = 0; column < params->qk_dim; column++)
            float_store(state_cell(params, slot, part->head, part->first_row + row, column),
                        params->state.dtype, 0, part->cells[column][row]);
}

/* A head of q or k, normed if the call says so, times `scale`. */
static void load_head(const struct recur_params *params, const char *from, float scale, float *to) {
    float squares = 0;
    for (int32_t c = 0; c < params->qk_dim; c++) {
        to[c] = float_load(from, params->q.dtype, c);
        squares += to[c] * to[c];
    }
    const float factor = scale * qk_factor(params, squares);
    for (int32_t c = 0; c < params->qk_dim; c++)
        to[c] *= factor;
}

static void load_token(const struct recur_params *params, const struct part *part, int32_t t,
                       struct token *token) {
    const int32_t head = part->head;
    const int32_t qk_head = divide(head, params->group.by);
    load_head(params, token_at(&params->q, t, qk_head), params->scale, token->q);
    load_head(params, token_at(&params->k, t, qk_head), 1.0F, token->k);
    for (int32_t row = 0; row < part->rows; row++)
        token->v[row] =
            float_load(token_at(&params->v, t, head), params->v.dtype, part->first_row + row);
    const float b = strided_load(&params->b, t, head, 0);
    for (int32_t c = 0; c < params->qk_dim; c++) {
        if (c > 0 && !params->by_channel) {
            token->decays[c] = token->decays[0];
            continue;
        }
        const float biased =
            strided_load(&params->a, t, head, c) + strided_load(&params->dt_bias, head, c, 0);
        const struct gates gates = gates_of(params, part->rate, biased, b);
        token->decays[c] = expm1f(gates.log_decay);
        token->beta = gates.beta;
    }
}

static void take_token(const struct recur_params *params, const struct token *token, int32_t t,
                       struct part *part) {
    float u[PART_ROWS] = {0};
    for (int32_t c = 0; params->rule == ATTN_RULE_DELTA && c < params->qk_dim; c++) {
        const float decayed_k = token->k[c] + token->k[c] * token->decays[c];
        for (int32_t row = 0; row < PART_ROWS; row++)
            u[row] += part->cells[c][row] * decayed_k;
    }
    for (int32_t row = 0; row < PART_ROWS; row++)
        u[row] = token->beta * (token->v[row] - u[row]);
    float out[PART_ROWS] = {0};
    for (int32_t c = 0; c < params->qk_dim; c++) {
        for (int32_t row = 0; row < PART_ROWS; row++) {
            part->cells[c][row] =
                updated_cell(part->cells[c][row], token->decays[c], u[row], token->k[c]);
            out[row] += part->cells[c][row] * token->q[c];
        }
    }
    const float skip = strided_load(&params->skip, part->head, 0, 0);
    for (int32_t row = 0; row < part->rows; row++)
        float_store(token_at(&params->out, t, part->head), params->out.dtype, part->first_row + row,
                    out[row] + skip * token->v[row]);
}

static void run_part(const void *data, int64_t item) {
    const struct recur_params *params = data;
    const struct state_batch *batch = &params->batch;
    /* Requests vary fastest, which spreads a long one over the threads. */
    const struct state_request request = state_request_of(batch, (int32_t)(item % batch->requests));
    const struct coordinates at = long_coordinates_of(item / batch->requests, params->heads);
    struct part part;
    part.head = at.inner;
    part.first_row = at.outer * PART_ROWS;
    part.rows = min32(PART_ROWS, params->v_dim - part.first_row);
    if (!request.is_live) {
        for (int32_t t = 0; t < request.tokens; t++)
            for (int32_t row = 0; row < part.rows; row++)
                float_store(token_at(&params->out, request.first_row + t, part.head),
                            params->out.dtype, part.first_row + row, filler_of(request.is_spoiled));
        return;
    }
    part.rate = decay_rate(params, part.head);
    load_part(params, request.read_slot, &part);
    struct token token = {0};
    struct state_write write = write_from(batch, &request, 0);
    for (int32_t t = 0; t < request.tokens; t++) {
        load_token(params, &part, request.first_row + t, &token);
        take_token(params, &token, request.first_row + t, &part);
        for (; write.after == t + 1; write = write_from(batch, &request, write.column + 1))
            store_part(params, write.slot, &part);
    }
}

void recur_on_cpu(const attn_ctx *ctx, const void *data) {
    const struct recur_params *params = data;
    const struct state_batch *batch = &params->batch;
    const int32_t heads = params->heads.length;
    if (!offsets_are_good(batch, &params->out, heads, params->v_dim) || batch->requests == 0)
        return;
    const double tokens = (double)batch->rows / batch->requests;
    for_each_item(ctx, run_part, params,
                  (int64_t)batch->requests * heads * ceil_div(params->v_dim, PART_ROWS),
                  (CONVERT_CHANNEL_NS + CELL_NS * tokens) * PART_ROWS * params->qk_dim);
}
