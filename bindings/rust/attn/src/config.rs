//! What a plan computes, and its limits.

use crate::{DType, sys};

/// The most query heads.
pub const MAX_HEADS: usize = sys::ATTN_MAX_HEADS as usize;
/// The most channels of a head.
pub const MAX_HEAD_DIM: usize = sys::ATTN_MAX_HEAD_DIM as usize;
/// The most requests in a batch.
pub const MAX_REQUESTS: usize = sys::ATTN_MAX_REQUESTS as usize;
/// The most groups of requests that share a prefix.
pub const MAX_PREFIXES: usize = sys::ATTN_MAX_PREFIXES as usize;
/// The most queries in a batch.
pub const MAX_TOKENS: usize = sys::ATTN_MAX_TOKENS as usize;
/// The most keys of one request.
pub const MAX_KV_LEN: usize = sys::ATTN_MAX_KV_LEN as usize;

enumeration! {
    /// Kernels by speed. All give the same results within rounding.
    Tier {
        Any = ATTN_TIER_ANY,
        /// No tensor cores, or the CPU.
        Plain = ATTN_TIER_PLAIN,
        /// Tensor cores, with rare features chosen at run time.
        General = ATTN_TIER_GENERAL,
        /// What mainstream models need, at full speed.
        Tuned = ATTN_TIER_TUNED,
    }
}

options! {
    /// One kind of layer, and the capacities of its batches. Below, `p` is the position of a query
    /// and `j` that of a key. A call may bring only the optional inputs that a `takes_` announces.
    Config = attn_config;
    /// Attention to all keys, for batches of at most so many requests and queries.
    new(q_heads: usize, qk_dim: usize, q_dtype: DType, max_requests: usize, max_tokens: usize);
    unlisted(flags, inputs);
    set {
        /// Divides `q_heads`, which is its default.
        kv_heads: usize,
        /// The channels of a value; by default `qk_dim`.
        v_dim: usize,
        /// By default `q_dtype`.
        k_dtype: DType,
        /// By default `k_dtype`.
        v_dtype: DType,
        /// By default `q_dtype`, or bf16 if that has 8 bits.
        out_dtype: DType,
        /// The tokens in a page. Leave it out for a ragged or padded cache.
        page_size: usize,
        /// The most queries of one request; 1 makes a plan for decode alone.
        max_q_len: usize,
        /// Refuses a plan, or a run, that would get a slower tier.
        min_tier: Tier,
        /// `j > p - window`, so a query counts itself; 0 is no limit.
        window: usize,
        /// `j < p + window_right`; 0 is no limit.
        window_right: usize,
        /// `j / chunk == p / chunk`; 0 is no limit.
        chunk: usize,
        /// Leading keys that the window and the start of a chunk do not hide.
        keep_first: usize,
        /// The width of the [`selected_pages`](crate::Args::selected_pages) that every run brings.
        page_budget: usize,
        /// The keys in each entry of `selected_pages`: 1 selects tokens. By default `page_size`.
        selection_size: usize,
        /// Announces scales for each group of this many channels: a power of two from 16 up.
        scale_group: usize,
        /// The type of [`k_tail`](crate::Cache::k_tail) and [`v_tail`](crate::Cache::v_tail); by
        /// default `k_dtype` and `v_dtype`.
        tail_dtype: DType,
    }
    flags {
        /// `j <= p`.
        causal: flags | ATTN_PLAN_CAUSAL,
        /// The mask covers the last `q_len` keys alone, as for a speculative tree.
        mask_tail: flags | ATTN_PLAN_MASK_TAIL,
        /// ALiBi adds `-slope * |j - p|`.
        alibi_symmetric: flags | ATTN_PLAN_ALIBI_SYMMETRIC,
        /// Allocates no scratch: every run brings [`scratch`](crate::Args::scratch).
        caller_scratch: flags | ATTN_PLAN_CALLER_SCRATCH,
        /// A request's bits do not depend on the rest of its batch.
        batch_invariant: flags | ATTN_PLAN_BATCH_INVARIANT,
        /// Fused RoPE pairs channels `(2i, 2i + 1)`.
        rope_interleaved: flags | ATTN_PLAN_ROPE_INTERLEAVED,
        /// Each of a request's last `q_len` keys has its own query's position, which in a tree is
        /// its depth. `mask_tail` with `takes_positions` implies it.
        tree: flags | ATTN_PLAN_TREE,
        /// `selected_pages` holds slots of the pool. Nothing may then depend on a key's position.
        selected_slots: flags | ATTN_PLAN_SELECTED_SLOTS,
        /// Announces [`soft_cap`](crate::Args::soft_cap).
        takes_soft_cap: inputs | ATTN_INPUT_SOFT_CAP,
        /// Announces [`sinks`](crate::Args::sinks).
        takes_sinks: inputs | ATTN_INPUT_SINKS,
        /// Announces [`alibi_slopes`](crate::Args::alibi_slopes).
        takes_alibi: inputs | ATTN_INPUT_ALIBI,
        /// Announces [`mask`](crate::Args::mask), as bits.
        takes_mask: inputs | ATTN_INPUT_MASK,
        /// Announces [`mask`](crate::Args::mask), as a bias.
        takes_bias: inputs | ATTN_INPUT_BIAS,
        /// Announces [`positions`](crate::Batch::positions).
        takes_positions: inputs | ATTN_INPUT_POSITIONS,
        /// Announces [`key_ranges`](crate::Batch::key_ranges).
        takes_key_ranges: inputs | ATTN_INPUT_KEY_RANGES,
        /// Announces [`prefixes`](crate::Batch::prefixes).
        takes_prefixes: inputs | ATTN_INPUT_PREFIXES,
        /// Announces a cache with scales or zeros by token.
        takes_token_scales: inputs | ATTN_INPUT_TOKEN_SCALES,
        /// Announces [`q_tail`](crate::Args::q_tail) and [`k_tail`](crate::Cache::k_tail).
        takes_split_qk: inputs | ATTN_INPUT_SPLIT_QK,
        /// Announces [`rope_frequencies`](crate::Args::rope_frequencies).
        takes_rope: inputs | ATTN_INPUT_ROPE,
        /// Announces [`q_scales`](crate::Args::q_scales).
        takes_q_scales: inputs | ATTN_INPUT_Q_SCALES,
        /// Announces [`write_and_run`](crate::Plan::write_and_run).
        takes_new_kv: inputs | ATTN_INPUT_NEW_KV,
    }
}

impl Config {
    /// The C struct, with the flags that the others imply.
    pub(crate) fn resolve(&self) -> sys::attn_config {
        let is_tree = self.raw.flags & sys::ATTN_PLAN_MASK_TAIL != 0
            && self.raw.inputs & sys::ATTN_INPUT_POSITIONS != 0;
        if is_tree { self.tree(true).raw } else { self.raw }
    }
}
