"""Code generated from abi/attn.h by ./dev abi. DO NOT EDIT."""

DECLARATIONS = """
uint32_t attn_version(void);
typedef uint32_t attn_status;
typedef uint32_t attn_fault;
typedef struct attn_error {
    attn_status status;
    attn_fault fault;
    int64_t index;
    int64_t value;
    char message[232];
} attn_error;
const char *attn_status_name(attn_status status);
typedef uint32_t attn_device;
typedef uint32_t attn_arch;
typedef uint64_t attn_stream;
typedef struct attn_target {
    uint32_t struct_size;
    attn_arch arch;
    int32_t workers;
} attn_target;
typedef struct attn_device_info {
    uint32_t struct_size;
    attn_arch arch;
    int32_t workers;
    int32_t driver_version;
    uint64_t memory_bytes;
    char name[96];
} attn_device_info;
attn_status attn_device_count(attn_device device, int32_t *count, attn_error *error);
attn_status attn_device_describe(attn_device device, int32_t index, attn_device_info *info,
                                 attn_error *error);
typedef struct attn_ctx attn_ctx;
typedef struct attn_ctx_options {
    uint32_t struct_size;
    uint32_t flags;
    attn_device device;
    int32_t device_index;
    int32_t workers;
    attn_arch arch_cap;
} attn_ctx_options;
attn_status attn_ctx_create(const attn_ctx_options *options, attn_ctx **ctx, attn_error *error);
void attn_ctx_destroy(attn_ctx *ctx);
attn_status attn_ctx_target(const attn_ctx *ctx, attn_target *target, attn_error *error);
attn_status attn_ctx_status(attn_ctx *ctx, attn_error *error);
typedef uint32_t attn_dtype;
uint32_t attn_dtype_size(attn_dtype dtype);
const char *attn_dtype_name(attn_dtype dtype);
enum {
    ATTN_MAX_RANK = 6
};
typedef struct attn_tensor attn_tensor;
typedef struct attn_tensor_desc {
    uint32_t struct_size;
    attn_dtype dtype;
    attn_device device;
    int32_t device_index;
    int32_t rank;
    uint32_t reserved;
    uint64_t address;
    int64_t shape[ATTN_MAX_RANK];
    int64_t strides[ATTN_MAX_RANK];
} attn_tensor_desc;
attn_status attn_tensor_create(const attn_tensor_desc *desc, attn_tensor **tensor,
                               attn_error *error);
attn_status attn_tensor_set(attn_tensor *tensor, const attn_tensor_desc *desc, attn_error *error);
attn_status attn_tensor_describe(const attn_tensor *tensor, attn_tensor_desc *desc,
                                 attn_error *error);
void attn_tensor_destroy(attn_tensor *tensor);
typedef uint32_t attn_tier;
typedef struct attn_config {
    uint32_t struct_size;
    uint32_t flags;
    uint32_t inputs;
    int32_t q_heads;
    int32_t kv_heads;
    int32_t qk_dim;
    int32_t v_dim;
    attn_dtype q_dtype;
    attn_dtype k_dtype;
    attn_dtype v_dtype;
    attn_dtype out_dtype;
    int32_t page_size;
    int32_t max_requests;
    int32_t max_tokens;
    int32_t max_q_len;
    attn_tier min_tier;
    int32_t window;
    int32_t window_right;
    int32_t chunk;
    int32_t keep_first;
    int32_t page_budget;
    attn_dtype tail_dtype;
    int32_t scale_group;
    int32_t selection_size;
} attn_config;
typedef struct attn_support {
    uint32_t struct_size;
    attn_tier tier;
    uint64_t state_bytes;
    uint64_t scratch_bytes;
    char kernel[64];
} attn_support;
attn_status attn_query(const attn_target *target, const attn_config *config, attn_support *support,
                       attn_error *error);
typedef struct attn_variant {
    uint32_t struct_size;
    attn_tier tier;
    attn_dtype q_dtype;
    attn_dtype kv_dtype;
    int32_t head_dim;
    int32_t max_rows;
    char kernel[64];
    int32_t v_dim;
    uint32_t reserved;
} attn_variant;
attn_status attn_variant_count(const attn_target *target, int32_t *count, attn_error *error);
attn_status attn_variant_describe(const attn_target *target, int32_t index, attn_variant *variant,
                                  attn_error *error);
typedef struct attn_batch {
    uint32_t struct_size;
    int32_t requests;
    int32_t q_len;
    int32_t kv_len;
    const attn_tensor *q_offsets;
    const attn_tensor *kv_lens;
    const attn_tensor *kv_offsets;
    const attn_tensor *last_page_len;
    const attn_tensor *live_requests;
    const attn_tensor *positions;
    const attn_tensor *key_ranges;
    const attn_tensor *prefixes;
    uint32_t flags;
    uint32_t reserved;
} attn_batch;
typedef uint32_t attn_layout;
typedef struct attn_cache {
    uint32_t struct_size;
    attn_layout layout;
    const attn_tensor *k;
    const attn_tensor *v;
    const attn_tensor *pages;
    const attn_tensor *starts;
    const attn_tensor *rows;
    float k_scale;
    float v_scale;
    const attn_tensor *k_scales;
    const attn_tensor *v_scales;
    const attn_tensor *k_zeros;
    const attn_tensor *v_zeros;
    const attn_tensor *k_tail;
    const attn_tensor *k_min;
    const attn_tensor *k_max;
    const attn_tensor *ends;
    const attn_tensor *v_tail;
} attn_cache;
typedef struct attn_args {
    uint32_t struct_size;
    uint32_t flags;
    const attn_tensor *q;
    const attn_tensor *out;
    const attn_tensor *lse;
    const attn_tensor *scratch;
    float scale;
    float out_scale;
    float soft_cap;
    uint32_t reserved;
    const attn_tensor *sinks;
    const attn_tensor *alibi_slopes;
    const attn_tensor *mask;
    const attn_tensor *mask_offsets;
    const attn_tensor *q_tail;
    const attn_tensor *rope_frequencies;
    const attn_tensor *selected_pages;
    const attn_tensor *q_scales;
    const attn_tensor *new_k;
    const attn_tensor *new_v;
} attn_args;
typedef struct attn_plan attn_plan;
attn_status attn_plan_create(attn_ctx *ctx, const attn_config *config, attn_plan **plan,
                             attn_error *error);
void attn_plan_destroy(attn_plan *plan);
attn_status attn_plan_schedule(attn_plan *plan, const attn_batch *batch, attn_stream stream,
                               attn_error *error);
attn_status attn_plan_run(attn_plan *plan, const attn_cache *cache, const attn_args *args,
                          attn_stream stream, attn_error *error);
attn_status attn_plan_inspect(const attn_plan *plan, const attn_cache *cache, const attn_args *args,
                              attn_support *support, attn_error *error);
attn_status attn_plan_status(attn_plan *plan, attn_error *error);
typedef struct attn_plan_slots_args {
    uint32_t struct_size;
    uint32_t reserved;
    const attn_tensor *slots;
    const attn_tensor *positions;
    const attn_tensor *requests;
} attn_plan_slots_args;
attn_status attn_plan_slots(attn_plan *plan, const attn_cache *cache,
                            const attn_plan_slots_args *slots, attn_stream stream,
                            attn_error *error);
typedef struct attn_cache_slots_args {
    uint32_t struct_size;
    uint32_t reserved;
    const attn_tensor *requests;
    const attn_tensor *positions;
    const attn_tensor *slots;
} attn_cache_slots_args;
attn_status attn_cache_slots(attn_ctx *ctx, const attn_cache *cache,
                             const attn_cache_slots_args *places, attn_stream stream,
                             attn_error *error);
typedef struct attn_kv_write_args {
    uint32_t struct_size;
    uint32_t reserved;
    const attn_tensor *k;
    const attn_tensor *v;
    const attn_tensor *slots;
    const attn_tensor *k_tail;
} attn_kv_write_args;
attn_status attn_kv_write(attn_ctx *ctx, const attn_cache *cache, const attn_kv_write_args *write,
                          attn_stream stream, attn_error *error);
typedef struct attn_kv_copy_args {
    uint32_t struct_size;
    uint32_t flags;
    const attn_tensor *sources;
    const attn_tensor *targets;
} attn_kv_copy_args;
attn_status attn_kv_copy(attn_ctx *ctx, const attn_cache *from, const attn_cache *to,
                         const attn_kv_copy_args *copy, attn_stream stream, attn_error *error);
typedef struct attn_merge_args {
    uint32_t struct_size;
    uint32_t flags;
    const attn_tensor *a;
    const attn_tensor *a_lse;
    const attn_tensor *b;
    const attn_tensor *b_lse;
    const attn_tensor *out;
    const attn_tensor *lse;
} attn_merge_args;
attn_status attn_merge(attn_ctx *ctx, const attn_merge_args *states, attn_stream stream,
                       attn_error *error);
typedef struct attn_batch_advance_args {
    uint32_t struct_size;
    int32_t q_len;
    const attn_tensor *kv_lens;
    const attn_tensor *q_offsets;
    const attn_tensor *kv_limits;
    const attn_tensor *rejected;
    uint32_t flags;
    uint32_t reserved;
} attn_batch_advance_args;
attn_status attn_batch_advance(attn_ctx *ctx, const attn_batch_advance_args *advance,
                               attn_stream stream, attn_error *error);
typedef struct attn_mask_pack_args {
    uint32_t struct_size;
    uint32_t flags;
    const attn_tensor *cells;
    const attn_tensor *offsets;
    const attn_tensor *out;
    const attn_tensor *out_offsets;
} attn_mask_pack_args;
attn_status attn_mask_pack(attn_ctx *ctx, const attn_mask_pack_args *packing, attn_stream stream,
                           attn_error *error);
typedef struct attn_pages_select_args {
    uint32_t struct_size;
    uint32_t reserved;
    const attn_tensor *q;
    const attn_tensor *positions;
    const attn_tensor *requests;
    const attn_tensor *scores;
    const attn_tensor *pages;
} attn_pages_select_args;
attn_status attn_pages_select(attn_ctx *ctx, const attn_cache *cache,
                              const attn_pages_select_args *selection, attn_stream stream,
                              attn_error *error);
typedef struct attn_top_k_args {
    uint32_t struct_size;
    int32_t page_size;
    const attn_tensor *scores;
    const attn_tensor *starts;
    const attn_tensor *ends;
    const attn_tensor *lengths;
    const attn_tensor *offsets;
    const attn_tensor *pages;
    const attn_tensor *page_rows;
    const attn_tensor *indices;
    const attn_tensor *values;
} attn_top_k_args;
attn_status attn_top_k(attn_ctx *ctx, const attn_top_k_args *ranking, attn_stream stream,
                       attn_error *error);
typedef struct attn_index_args {
    uint32_t struct_size;
    uint32_t flags;
    const attn_tensor *q_offsets;
    const attn_tensor *kv_lens;
    const attn_tensor *q;
    const attn_tensor *weights;
    const attn_tensor *key_counts;
    const attn_tensor *key_ranges;
    const attn_tensor *selected;
    const attn_tensor *scores;
    const attn_tensor *scratch;
    int32_t block_size;
    int32_t max_kv_len;
} attn_index_args;
attn_status attn_index(attn_ctx *ctx, const attn_cache *cache, const attn_index_args *indexing,
                       attn_stream stream, attn_error *error);
typedef struct attn_index_config {
    uint32_t struct_size;
    int32_t heads;
    int32_t dim;
    attn_dtype q_dtype;
    attn_dtype k_dtype;
    int32_t block_size;
    int32_t max_tokens;
    int32_t max_kv_len;
} attn_index_config;
attn_status attn_index_query(const attn_target *target, const attn_index_config *config,
                             attn_support *support, attn_error *error);
typedef struct attn_compress_args {
    uint32_t struct_size;
    uint32_t flags;
    const attn_tensor *q_offsets;
    const attn_tensor *kv_lens;
    const attn_tensor *slots;
    const attn_tensor *x;
    const attn_tensor *gate;
    const attn_tensor *bias;
    const attn_tensor *state;
    const attn_tensor *out;
    const attn_tensor *entries;
    const attn_tensor *positions;
    int32_t ratio;
    uint32_t reserved;
} attn_compress_args;
attn_status attn_compress(attn_ctx *ctx, const attn_compress_args *compression, attn_stream stream,
                          attn_error *error);
typedef struct attn_rope_args {
    uint32_t struct_size;
    uint32_t flags;
    const attn_tensor *positions;
    const attn_tensor *q;
    const attn_tensor *k;
    const attn_tensor *q_out;
    const attn_tensor *k_out;
    const attn_tensor *frequencies;
    const attn_tensor *table;
    int32_t width;
    float theta;
    float factor;
    int32_t original_length;
    float low_turns;
    float high_turns;
    int32_t sections[4];
    const attn_tensor *q_weight;
    const attn_tensor *k_weight;
    float epsilon;
    uint32_t reserved;
} attn_rope_args;
attn_status attn_rope(attn_ctx *ctx, const attn_rope_args *rotation, attn_stream stream,
                      attn_error *error);
attn_status attn_rope_write(attn_ctx *ctx, const attn_cache *cache, const attn_rope_args *rotation,
                            const attn_kv_write_args *write, attn_stream stream, attn_error *error);
typedef struct attn_rms_norm_args {
    uint32_t struct_size;
    uint32_t flags;
    const attn_tensor *x;
    const attn_tensor *weight;
    const attn_tensor *residual;
    const attn_tensor *out;
    float epsilon;
    uint32_t reserved;
    const attn_tensor *gate;
} attn_rms_norm_args;
attn_status attn_rms_norm(attn_ctx *ctx, const attn_rms_norm_args *norm, attn_stream stream,
                          attn_error *error);
typedef uint32_t attn_activation;
typedef struct attn_gate_args {
    uint32_t struct_size;
    attn_activation activation;
    const attn_tensor *gate;
    const attn_tensor *up;
    const attn_tensor *out;
} attn_gate_args;
attn_status attn_gate(attn_ctx *ctx, const attn_gate_args *gating, attn_stream stream,
                      attn_error *error);
typedef struct attn_gather_args {
    uint32_t struct_size;
    uint32_t reserved;
    const attn_tensor *table;
    const attn_tensor *ids;
    const attn_tensor *out;
} attn_gather_args;
attn_status attn_gather(attn_ctx *ctx, const attn_gather_args *gather, attn_stream stream,
                        attn_error *error);
typedef struct attn_segment_matmul_args {
    uint32_t struct_size;
    uint32_t flags;
    const attn_tensor *x;
    const attn_tensor *weights;
    const attn_tensor *offsets;
    const attn_tensor *adapters;
    const attn_tensor *out;
    float scale;
    uint32_t reserved;
} attn_segment_matmul_args;
attn_status attn_segment_matmul(attn_ctx *ctx, const attn_segment_matmul_args *matmul,
                                attn_stream stream, attn_error *error);
typedef struct attn_sample_args {
    uint32_t struct_size;
    uint32_t flags;
    const attn_tensor *logits;
    const attn_tensor *rows;
    const attn_tensor *seeds;
    const attn_tensor *offsets;
    float temperature;
    int32_t top_k;
    float top_p;
    float min_p;
    const attn_tensor *temperatures;
    const attn_tensor *top_ks;
    const attn_tensor *top_ps;
    const attn_tensor *min_ps;
    const attn_tensor *tokens;
    const attn_tensor *probabilities;
} attn_sample_args;
attn_status attn_sample(attn_ctx *ctx, const attn_sample_args *sampling, attn_stream stream,
                        attn_error *error);
typedef struct attn_chain_verify_args {
    uint32_t struct_size;
    uint32_t reserved;
    const attn_tensor *draft_tokens;
    const attn_tensor *draft_probabilities;
    const attn_tensor *target_probabilities;
    const attn_tensor *seeds;
    const attn_tensor *offsets;
    const attn_tensor *tokens;
    const attn_tensor *rejected;
    const attn_tensor *passed;
} attn_chain_verify_args;
attn_status attn_chain_verify(attn_ctx *ctx, const attn_chain_verify_args *chain,
                              attn_stream stream, attn_error *error);
typedef struct attn_state_batch {
    uint32_t struct_size;
    uint32_t flags;
    const attn_tensor *q_offsets;
    const attn_tensor *read_slots;
    const attn_tensor *accepted;
    const attn_tensor *has_state;
    const attn_tensor *write_slots;
    const attn_tensor *write_after;
} attn_state_batch;
typedef struct attn_causal_conv_args {
    uint32_t struct_size;
    uint32_t flags;
    const attn_tensor *x;
    const attn_tensor *weight;
    const attn_tensor *bias;
    const attn_tensor *state;
    const attn_tensor *out;
} attn_causal_conv_args;
attn_status attn_causal_conv(attn_ctx *ctx, const attn_state_batch *batch,
                             const attn_causal_conv_args *convolution, attn_stream stream,
                             attn_error *error);
typedef uint32_t attn_rule;
typedef uint32_t attn_decay;
typedef struct attn_recur_args {
    uint32_t struct_size;
    uint32_t flags;
    attn_rule rule;
    attn_decay decay;
    const attn_tensor *q;
    const attn_tensor *k;
    const attn_tensor *v;
    const attn_tensor *a;
    const attn_tensor *b;
    const attn_tensor *a_log;
    const attn_tensor *dt_bias;
    const attn_tensor *skip;
    const attn_tensor *state;
    const attn_tensor *out;
    float scale;
    float lower_bound;
    float dt_min;
    float dt_max;
} attn_recur_args;
attn_status attn_recur(attn_ctx *ctx, const attn_state_batch *batch,
                       const attn_recur_args *recurrence, attn_stream stream, attn_error *error);
typedef struct attn_recur_config {
    uint32_t struct_size;
    attn_rule rule;
    int32_t qk_dim;
    int32_t v_dim;
    attn_dtype dtype;
    attn_dtype state_dtype;
    attn_dtype channel_a_dtype;
    uint32_t reserved;
} attn_recur_config;
attn_status attn_recur_query(const attn_target *target, const attn_recur_config *config,
                             attn_support *support, attn_error *error);
attn_status attn_tensor_alloc(attn_ctx *ctx, const attn_tensor_desc *desc, attn_tensor **tensor,
                              attn_error *error);
attn_status attn_tensor_copy(attn_ctx *ctx, const attn_tensor *from, const attn_tensor *to,
                             attn_stream stream, attn_error *error);
attn_status attn_stream_create(attn_ctx *ctx, attn_stream *stream, attn_error *error);
attn_status attn_stream_sync(attn_ctx *ctx, attn_stream stream, attn_error *error);
void attn_stream_destroy(attn_ctx *ctx, attn_stream stream);
typedef struct attn_graph attn_graph;
attn_status attn_graph_begin(attn_ctx *ctx, attn_stream stream, attn_error *error);
attn_status attn_graph_end(attn_ctx *ctx, attn_stream stream, attn_graph **graph,
                           attn_error *error);
attn_status attn_graph_launch(attn_graph *graph, attn_stream stream, attn_error *error);
void attn_graph_destroy(attn_graph *graph);
"""
