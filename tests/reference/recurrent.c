#include "reference/recurrent.h"

#include <math.h>

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static double dt_of(const struct reference_head *head, double biased) {
    const double dt = biased > 50 ? biased : log1p(exp(biased));
    return head->rule == ATTN_RULE_MAMBA2 ? fmin(fmax(dt, head->dt_min), head->dt_max) : dt;
}

static double decay_of(const struct reference_head *head, double a, double dt_bias) {
    switch (head->decay) {
    case ATTN_DECAY_SOFTPLUS:
        return exp(-exp(head->a_log) * dt_of(head, a + dt_bias));
    case ATTN_DECAY_SIGMOID:
        return exp(head->lower_bound * sigmoid(exp(head->a_log) * (a + dt_bias)));
    case ATTN_DECAY_LOG:
        return exp(a);
    default:
        return a;
    }
}

static double beta_of(const struct reference_head *head, const struct reference_token *token) {
    if (head->rule == ATTN_RULE_MAMBA2)
        return dt_of(head, token->a[0] + head->dt_bias[0]);
    return (head->flags & ATTN_RECUR_NO_SIGMOID ? token->b : sigmoid(token->b)) *
           (head->flags & ATTN_RECUR_DOUBLE_BETA ? 2 : 1);
}

static double dot(const double *a, const double *b, int count) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

static double length_of(const struct reference_head *head, const double *x) {
    return head->flags & ATTN_RECUR_NORM_QK ? sqrt(dot(x, x, head->qk_dim) + 1e-6) : 1;
}

void reference_recur(const struct reference_head *head, const struct reference_token *token,
                     double *state, double *out) {
    const int dim = head->qk_dim;
    double decays[REFERENCE_MAX_QK_DIM];
    for (int c = 0; c < dim; c++)
        decays[c] =
            c == 0 || head->by_channel ? decay_of(head, token->a[c], head->dt_bias[c]) : decays[0];
    const double beta = beta_of(head, token);
    const double q_length = length_of(head, token->q);
    const double k_length = length_of(head, token->k);
    for (int r = 0; r < head->v_dim; r++) {
        double *row = state + r * dim;
        for (int c = 0; c < dim; c++)
            row[c] *= decays[c];
        const double recalled = head->rule == ATTN_RULE_DELTA ? dot(row, token->k, dim) : 0;
        const double u = beta * (token->v[r] - recalled / k_length) / k_length;
        for (int c = 0; c < dim; c++)
            row[c] += u * token->k[c];
        out[r] = head->scale * dot(row, token->q, dim) / q_length + head->skip * token->v[r];
    }
}
