/* The CPU's attention kernel. It is compiled once for each instruction set in vector.h. */
#include "cpu/isa.h"
#include "cpu/kernel/decode.h"
#include "cpu/kernel/prefill.h"
#ifdef CPU_AMX
#include "cpu/kernel/amx.h"
#endif

static void attend(const struct run_params *params, const struct work_item *item,
                   float *workspace) {
    struct rotor rotor;
    rotor_start(&rotor, &params->rope);
    struct job job = {.params = params, .item = *item, .rotor = &rotor};
    job.inputs = item_open(params, &job.item);
    job.space = workspace_at(workspace, key_dim(&params->cache), value_dim(&params->cache));
    for (int32_t done = 0; done < item->rows; done += BLOCK_ROWS) {
        job.item.first_row = item->first_row + done;
        job.item.rows = min32(BLOCK_ROWS, item->rows - done);
        if (job.item.rows <= DECODE_ROWS)
            decode_attend(&job);
#ifdef CPU_AMX
        else if (amx_suits(params))
            amx_attend(&job);
#endif
        else
            prefill_attend(&job);
    }
}

/* Combines the splits of one row, in their order, and stores its final output. */
static void merge_row(const struct run_results *results, const struct work_merge *splits,
                      int32_t head, float *output) {
    const int32_t dim = results->dim;
    const ptrdiff_t heads = results->heads;
    const ptrdiff_t first = splits->first_partial + head;
    struct softmax_state state = {-INFINITY, 0};
    for (int32_t split = 0; split < splits->splits; split++)
        state.max = fmaxf(state.max, results->partial_states[first + split * heads].max);
    memset(output, 0, (size_t)dim * sizeof *output);
    for (int32_t split = 0; split < splits->splits; split++) {
        const ptrdiff_t row = first + split * heads;
        const float shift = state_shift(results->partial_states[row], state.max);
        state.sum += results->partial_states[row].sum * shift;
        for (int32_t channel = 0; channel < dim; channel++)
            output[channel] += results->partial_out[row * dim + channel] * shift;
    }
    const struct row_target target = finish_final(results, splits->token, head, state, true);
    row_encode(target.dtype, output, target.factor, dim, target.out);
}

static void merge(const struct run_params *params, const struct work_merge *splits,
                  float *workspace) {
    for (int32_t head = 0; head < params->results.heads; head++)
        merge_row(&params->results, splits, head, workspace);
}

const struct isa THIS_ISA = {ISA_NAME, attend, merge};
