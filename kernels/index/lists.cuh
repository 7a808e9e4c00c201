/* attn_index's selections: of each list, and before that of the parts of its shortlist. */
#pragma once

#include "contract/ops/index.h"
#include "index/select.cuh"

/* The parts of a list, or 0 if it is too short for a shortlist. */
DEVICE int32_t parts_of(const index_params &params, const candidates &list) {
    const index_shortlists &shortlists = params.shortlists;
    if (!shortlists.parts || list.count < 2 * shortlists.least_part)
        return 0;
    return min(shortlists.parts, list.count / shortlists.least_part);
}

DEVICE void make_shortlists(const index_params &params, SelectShared &shared) {
    const index_shortlists &shortlists = params.shortlists;
    const SelectTeam team = begin_selection(shared, params.most_columns);
    const candidates list = index_list_of(&params, team.list / shortlists.parts).candidates;
    const int32_t part = team.list % shortlists.parts, parts = parts_of(params, list);
    if (part >= parts)
        return;
    const bool is_last = part == parts - 1;
    const int32_t length = list.count / parts, first = part * length;
    const float *scores = reinterpret_cast<const float *>(list.scores) + first;
    const candidates own = {reinterpret_cast<const char *>(scores), ATTN_F32,
                            is_last ? list.count - first : length, is_last && list.forces_last};
    const int32_t k = params.selected.columns, start = team.list * k;
    select_list<false>(shared, team, own, k, 0, [&](int32_t place, int32_t chosen) {
        shortlists.scores[start + place] = scores[chosen];
        shortlists.candidates[start + place] = first + chosen;
    });
}

template <bool kSifts>
DEVICE void select_lists(const index_params &params, SelectShared &shared) {
    const index_shortlists &shortlists = params.shortlists;
    const SelectTeam team = begin_selection(shared, params.most_columns);
    const int32_t lists = params.tokens * params.lists.length, k = params.selected.columns;
    if (team.list >= lists)
        return;
    index_list list = index_list_of(&params, team.list);
    const int32_t parts = parts_of(params, list.candidates);
    const int32_t start = team.list * shortlists.parts * k;
    if (parts) {
        list.candidates.scores = reinterpret_cast<const char *>(shortlists.scores + start);
        list.candidates.count = parts * k;
    }
    const bool has_later = !params.by_blocks && team.list + params.workers < lists;
    const int64_t ahead = has_later ? params.workers * params.scores.rows.token_stride : 0;
    select_list<kSifts>(
        shared, team, list.candidates, k, ahead, [&](int32_t place, int32_t chosen) {
            index_list_store(&params, &list, place,
                             parts ? shortlists.candidates[start + chosen] : chosen);
        });
}
