//! The KV cache, and the operators on it.

use crate::{Access, RopeArgs, Tensor};

enumeration! {
    /// How a request finds its keys.
    Layout {
        /// K and V are `[pages, page_size, kv_heads, dim]`, and `pages` has a row for each request.
        Table = ATTN_LAYOUT_TABLE,
        /// The same pool. `pages` is a list, of which each request has `starts..ends`.
        Csr = ATTN_LAYOUT_CSR,
        /// K and V are `[rows, length, kv_heads, dim]`, with a row for each request.
        Padded = ATTN_LAYOUT_PADDED,
        /// K and V are `[tokens, kv_heads, dim]`.
        Ragged = ATTN_LAYOUT_RAGGED,
    }
}

options! {
    /// One layer's keys and values, as they lie. `A` is the access to all that a write can change.
    Cache<'a, A> = attn_cache;
    /// A cache with no values yet.
    new(layout: Layout, k: &'a Tensor<A>);
    unlisted();
    set {
        /// The values, which may overlap the keys.
        v: &'a Tensor<A>,
        /// i32 page ids.
        pages: &'a Tensor<impl Access>,
        /// `[n]`: where each request begins in a CSR list or a ragged cache. Give `ends` too.
        starts: &'a Tensor<impl Access>,
        /// `[n]`: where each request ends; of an indptr, all but the first entry. A key past it is
        /// [`Fault::Table`](crate::Fault::Table). Without it, a request that outgrows its part uses
        /// the next request's.
        ends: &'a Tensor<impl Access>,
        /// `[n]`: each request's row of a table or a padded cache.
        rows: &'a Tensor<impl Access>,
        /// Multiplies every key; 0 is 1.
        k_scale: f32,
        /// Multiplies every value; 0 is 1.
        v_scale: f32,
        /// f32 `[1]` or `[kv_heads]`, or by token: `k`'s shape less its last axis. By group, it has
        /// `k`'s rank, its last axis counts the groups, and it may be e4m3 or e8m0 too.
        k_scales: &'a Tensor<A>,
        /// Likewise for values.
        v_scales: &'a Tensor<A>,
        /// By token: a key is `code * k_scales - k_zeros`.
        k_zeros: &'a Tensor<A>,
        /// Likewise for values.
        v_zeros: &'a Tensor<A>,
        /// The last channels of each key, if `k` holds only the first. Beside a quantised `k` it
        /// may be f32, f16 or bf16, and then has no scale.
        k_tail: &'a Tensor<A>,
        /// Likewise for values, and never of a quantised type.
        v_tail: &'a Tensor<A>,
        /// `[pages, kv_heads, dim]`: a lower bound on each channel of a page's keys.
        k_min: &'a Tensor<A>,
        /// An upper bound.
        k_max: &'a Tensor<A>,
    }
}

options! {
    /// The arguments of [`Stream::cache_slots`](crate::Stream::cache_slots).
    CacheSlotsArgs<'a> = attn_cache_slots_args;
    /// Each is `[tokens]`. It writes `slots`, with -1 for a request of -1 or a position below 0.
    new(requests: &'a Tensor<impl Access>, positions: &'a Tensor<impl Access>, slots: &'a Tensor);
    unlisted(reserved);
}

options! {
    /// New keys and values, for [`Stream::kv_write`](crate::Stream::kv_write).
    KvWriteArgs<'a> = attn_kv_write_args;
    /// `k` is `[tokens, kv_heads, dim]`. `slots` is `[tokens]`, where -1 skips a token.
    new(k: &'a Tensor<impl Access>, slots: &'a Tensor<impl Access>);
    unlisted(reserved);
    set {
        /// The values, unless the cache's lie within its keys.
        v: &'a Tensor<impl Access>,
        /// The last channels of each key, if `k` holds only the first.
        k_tail: &'a Tensor<impl Access>,
    }
}

options! {
    /// The arguments of [`Stream::kv_copy`](crate::Stream::kv_copy).
    KvCopyArgs<'a> = attn_kv_copy_args;
    /// Two lists of slots, where -1 on either side skips a pair.
    new(sources: &'a Tensor<impl Access>, targets: &'a Tensor<impl Access>);
    unlisted(flags);
    flags {
        /// The lists hold page ids.
        pages: flags | ATTN_KV_COPY_PAGES,
    }
}

options! {
    /// The arguments of [`Stream::pages_select`](crate::Stream::pages_select).
    PagesSelectArgs<'a> = attn_pages_select_args;
    /// `positions` has each query's newest key. It writes f32 `scores`, which is `[tokens,
    /// kv_heads, the most pages of a request]`, and i32 `pages`, `[tokens, kv_heads, budget]`.
    new(
        q: &'a Tensor<impl Access>,
        positions: &'a Tensor<impl Access>,
        scores: &'a Tensor,
        pages: &'a Tensor,
    );
    unlisted(reserved);
    set {
        /// `[tokens]`: each query's request; by default 0, 1, ...
        requests: &'a Tensor<impl Access>,
    }
}

operators! {
    /// Finds the slots of any keys, with no plan.
    cache_slots(cache: Cache<impl Access>, places: CacheSlotsArgs) = attn_cache_slots;
    /// Stores new keys and values in the cache's format.
    kv_write(cache: Cache, write: KvWriteArgs) = attn_kv_write;
    /// [`rope`](Self::rope) and [`kv_write`](Self::kv_write) in one pass. The keys turn on their
    /// way to the cache, so `rotation` has none.
    rope_write(cache: Cache, rotation: RopeArgs, write: KvWriteArgs) = attn_rope_write;
    /// Copies slots or pages, within a cache or between two of the same types.
    kv_copy(from: Cache<impl Access>, to: Cache, copy: KvCopyArgs) = attn_kv_copy;
    /// Selects the pages that may matter most to each query, by the cache's `k_min` and `k_max`.
    pages_select(cache: Cache<impl Access>, selection: PagesSelectArgs) = attn_pages_select;
}
