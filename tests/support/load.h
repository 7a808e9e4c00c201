/* The steps of trial_load. */
#pragma once

#include "support/trial.h"

/* A request's state, as the steps of trial_load build it up. */
struct draft {
    int first_token;
    uint64_t random; /* the random state for all of the request's data */
    bool *live;      /* [kv_len]: false for a key whose slot may hold anything */
};

void put_if_given(int64_t value, const struct array *list, int index);

/* Positions, key ranges, selected pages, masks and prefixes; and from those, `live`. */
void load_masks(struct trial *trial, struct draft *drafts);

/* Rows, starts and page lists. */
void load_places(struct trial *trial, const struct draft *drafts);

/* The keys and values of a problem that is_grouped. */
void load_grouped_cache(struct trial *trial, struct draft *drafts);

/* Uploads the pool with its new keys and values moved to new_k and new_v. The host's copy keeps
 * them, and so is what a run must leave. */
void upload_without_new_keys(const struct trial *trial);

/* Whether a request is in a group, and not its first. */
static inline bool follows_in(const struct prefix *prefix, int request) {
    return request > prefix->first && request < prefix->first + prefix->count;
}
