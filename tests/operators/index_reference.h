/* The references for attn_top_k and attn_index, in fp64, from the words of attn.h. */
#pragma once

#include "operators/index_problem.h"

/* The k best of `count` scores by a sort, as ascending places and then -1. */
int *reference_top_k(const double *scores, int count, int k, bool forces_last);

/* Expects a request's scores to be right where it sees them and unwritten elsewhere, and its lists
 * to be exactly the best of those scores. The call must have brought `scores`. */
void expect_indexed(const struct index_problem *problem, int request);

/* Expects rows [first, end) to select nothing, and to have no score written. */
void expect_nothing_indexed(const struct index_problem *problem, int first, int end);
