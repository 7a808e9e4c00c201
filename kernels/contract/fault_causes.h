/* The table of fault causes. A cause is one kind of fault in one argument. Its row holds
 *
 *     the name that a kernel passes to fault_report,
 *     the attn_fault that the caller gets, without ATTN_FAULT_, and
 *     the message, as printf's arguments, which may use `int index` and `long long value`. */
#pragma once

// clang-format off

/* Messages that several causes share. Each follows the name of the argument. */
#define SAY_TOO_FEW_ROWS ": has fewer rows than the batch's %lld tokens", value
#define SAY_NO_PLACE ": leaves no place for the %lld keys of request %d", value, index
#define SAY_BAD_LENGTH \
    ": request %d has length %lld, which is negative or past ATTN_MAX_KV_LEN", index, value
#define SAY_BAD_POSITION ": token %d has %lld, past ATTN_MAX_KV_LEN", index, value
#define SAY_BAD_OFFSET \
    ": %lld, at request %d, does not ascend from 0 within the tensors' rows", value, index
#define SAY_BAD_SLOT ": entry %d is %lld, outside the pool", index, value
#define SAY_BAD_STATE_SLOT ": request %d has slot %lld, outside the pool", index, value
#define SAY_BAD_ENTRY ": entry %d is %lld, which is out of range", index, value
#define SAY_BAD_SEGMENT ": %lld, at segment %d, does not ascend within the tensors", value, index
#define SAY_NAN_WITHOUT_CODE \
    ": token %d has a NaN in head %lld, which the cache's integers cannot hold", index, value

#define EACH_FAULT_CAUSE(ROW) \
    ROW(CAUSE_NO_SCHEDULE, NO_SCHEDULE, \
        "plan: was used before its first attn_plan_schedule") \
    ROW(CAUSE_LIVE_REQUESTS, REQUEST_COUNT, \
        "batch.live_requests: %lld is negative or more than the batch's requests", value) \
    ROW(CAUSE_Q_OFFSETS, Q_OFFSETS, \
        "batch.q_offsets: %lld, at request %d, does not ascend from 0 within config.max_q_len " \
        "and config.max_tokens", value, index) \
    ROW(CAUSE_KV_LENS, KV_LEN, "batch.kv_lens" SAY_BAD_LENGTH) \
    ROW(CAUSE_KV_OFFSETS, KV_LEN, "batch.kv_offsets" SAY_BAD_LENGTH) \
    ROW(CAUSE_LAST_PAGE_LEN, LAST_PAGE_LEN, \
        "batch.last_page_len: request %d has %lld, not 1 to config.page_size", index, value) \
    ROW(CAUSE_BATCH_POSITIONS, POSITION, "batch.positions" SAY_BAD_POSITION) \
    ROW(CAUSE_PREFIXES, PREFIX, \
        "batch.prefixes: group %d, which shares %lld keys, lies outside the batch, shares more " \
        "keys than a member has, or is neither apart from another nor nested with it", \
        index, value) \
    ROW(CAUSE_MASK, MASK, \
        "args.mask: request %d does not lie within it; it would need length %lld", index, value) \
    ROW(CAUSE_SELECTED_PAGES, SELECTION, \
        "args.selected_pages: request %d has no page, key or slot number %lld", index, value) \
    ROW(CAUSE_PAGE_ID, PAGE_ID, \
        "cache.pages: request %d lists page %lld, outside the pool", index, value) \
    /* A tensor by token has too few rows. */ \
    ROW(CAUSE_SHORT_POSITIONS, TOKEN_COUNT, "batch.positions" SAY_TOO_FEW_ROWS) \
    ROW(CAUSE_SHORT_KEY_RANGES, TOKEN_COUNT, "batch.key_ranges" SAY_TOO_FEW_ROWS) \
    ROW(CAUSE_SHORT_Q, TOKEN_COUNT, "args.q" SAY_TOO_FEW_ROWS) \
    ROW(CAUSE_SHORT_Q_TAIL, TOKEN_COUNT, "args.q_tail" SAY_TOO_FEW_ROWS) \
    ROW(CAUSE_SHORT_OUT, TOKEN_COUNT, "args.out" SAY_TOO_FEW_ROWS) \
    ROW(CAUSE_SHORT_LSE, TOKEN_COUNT, "args.lse" SAY_TOO_FEW_ROWS) \
    ROW(CAUSE_SHORT_SELECTED_PAGES, TOKEN_COUNT, "args.selected_pages" SAY_TOO_FEW_ROWS) \
    ROW(CAUSE_SHORT_SLOTS, TOKEN_COUNT, "slots.slots" SAY_TOO_FEW_ROWS) \
    ROW(CAUSE_SHORT_SLOT_POSITIONS, TOKEN_COUNT, "slots.positions" SAY_TOO_FEW_ROWS) \
    ROW(CAUSE_SHORT_SLOT_REQUESTS, TOKEN_COUNT, "slots.requests" SAY_TOO_FEW_ROWS) \
    /* The cache has no place for all of a request's keys. */ \
    ROW(CAUSE_CACHE_PAGES, TABLE, "cache.pages" SAY_NO_PLACE) \
    ROW(CAUSE_CACHE_K, TABLE, "cache.k" SAY_NO_PLACE) \
    ROW(CAUSE_CACHE_ROWS, TABLE, "cache.rows" SAY_NO_PLACE) \
    ROW(CAUSE_CACHE_STARTS, TABLE, "cache.starts" SAY_NO_PLACE) \
    ROW(CAUSE_CACHE_ENDS, TABLE, "cache.ends" SAY_NO_PLACE) \
    /* The operators' own arguments. */ \
    ROW(CAUSE_ADVANCE_KV_LENS, KV_LEN, "advance.kv_lens" SAY_BAD_LENGTH) \
    ROW(CAUSE_ADVANCE_REJECTED, KV_LEN, \
        "advance.rejected: request %d's count, or its length less that count, is %lld", \
        index, value) \
    ROW(CAUSE_CHAIN_DRAFT_TOKENS, INDEX, "chain.draft_tokens" SAY_BAD_ENTRY) \
    ROW(CAUSE_COMPRESSION_KV_LENS, KV_LEN, \
        "compression.kv_lens: request %d has length %lld, which is below its tokens or past " \
        "ATTN_MAX_KV_LEN", index, value) \
    ROW(CAUSE_COMPRESSION_Q_OFFSETS, Q_OFFSETS, "compression.q_offsets" SAY_BAD_OFFSET) \
    ROW(CAUSE_COMPRESSION_SLOTS, SLOT, "compression.slots" SAY_BAD_STATE_SLOT) \
    ROW(CAUSE_COPY_SOURCES, SLOT, "copy.sources" SAY_BAD_SLOT) \
    ROW(CAUSE_COPY_TARGETS, SLOT, "copy.targets" SAY_BAD_SLOT) \
    ROW(CAUSE_GATHER_IDS, INDEX, "gather.ids" SAY_BAD_ENTRY) \
    ROW(CAUSE_INDEXING_KV_LENS, KV_LEN, \
        "indexing.kv_lens: request %d has length %lld, which is negative or past max_kv_len", \
        index, value) \
    ROW(CAUSE_INDEXING_Q_OFFSETS, Q_OFFSETS, "indexing.q_offsets" SAY_BAD_OFFSET) \
    ROW(CAUSE_MATMUL_ADAPTERS, INDEX, "matmul.adapters" SAY_BAD_ENTRY) \
    ROW(CAUSE_MATMUL_OFFSETS, SEGMENT, "matmul.offsets" SAY_BAD_SEGMENT) \
    ROW(CAUSE_PACKING_OFFSETS, SEGMENT, "packing.offsets" SAY_BAD_SEGMENT) \
    ROW(CAUSE_PACKING_OUT, SEGMENT, \
        "packing.out: has no room for segment %d, which ends at cell %lld", index, value) \
    ROW(CAUSE_PLACES_POSITIONS, POSITION, "places.positions" SAY_BAD_POSITION) \
    ROW(CAUSE_PLACES_REQUESTS, INDEX, "places.requests" SAY_BAD_ENTRY) \
    ROW(CAUSE_RANKING_PAGES, TABLE, \
        "ranking.pages: row %d has no page for its index %lld", index, value) \
    ROW(CAUSE_ROTATION_POSITIONS, INDEX, "rotation.positions" SAY_BAD_ENTRY) \
    ROW(CAUSE_SAMPLING_MIN_PS, INDEX, "sampling.min_ps" SAY_BAD_ENTRY) \
    ROW(CAUSE_SAMPLING_ROWS, INDEX, "sampling.rows" SAY_BAD_ENTRY) \
    ROW(CAUSE_SAMPLING_TEMPERATURES, INDEX, "sampling.temperatures" SAY_BAD_ENTRY) \
    ROW(CAUSE_SAMPLING_TOP_KS, INDEX, "sampling.top_ks" SAY_BAD_ENTRY) \
    ROW(CAUSE_SAMPLING_TOP_PS, INDEX, "sampling.top_ps" SAY_BAD_ENTRY) \
    ROW(CAUSE_SELECTION_POSITIONS, INDEX, "selection.positions" SAY_BAD_ENTRY) \
    ROW(CAUSE_SELECTION_REQUESTS, INDEX, "selection.requests" SAY_BAD_ENTRY) \
    ROW(CAUSE_STATE_ACCEPTED, INDEX, "batch.accepted" SAY_BAD_ENTRY) \
    ROW(CAUSE_STATE_Q_OFFSETS, Q_OFFSETS, "batch.q_offsets" SAY_BAD_OFFSET) \
    ROW(CAUSE_STATE_READ_SLOTS, SLOT, "batch.read_slots" SAY_BAD_STATE_SLOT) \
    ROW(CAUSE_STATE_WRITE_AFTER, INDEX, \
        "batch.write_after: request %d has %lld, which is out of order or not among its tokens", \
        index, value) \
    ROW(CAUSE_STATE_WRITE_SLOTS, SLOT, "batch.write_slots" SAY_BAD_STATE_SLOT) \
    ROW(CAUSE_WRITE_K, NAN, "write.k" SAY_NAN_WITHOUT_CODE) \
    ROW(CAUSE_WRITE_SLOTS, SLOT, "write.slots" SAY_BAD_SLOT) \
    ROW(CAUSE_WRITE_V, NAN, "write.v" SAY_NAN_WITHOUT_CODE)

// clang-format on
