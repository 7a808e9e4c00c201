//! Learned sparse attention: choosing each query's keys, and compressing tokens into entries.

use crate::error::call;
use crate::{Access, Cache, DType, Result, Support, Target, Tensor, sys};

/// The most scores of one query in [`Stream::index`](crate::Stream::index).
pub const MAX_INDEX_SCORES: usize = sys::ATTN_MAX_INDEX_SCORES as usize;

options! {
    /// The arguments of [`Stream::top_k`](crate::Stream::top_k).
    TopKArgs<'a> = attn_top_k_args;
    /// `scores` is `[rows, columns]`. It writes `indices`, which is `[rows, k]`: for each chosen
    /// column `column - start + offset`, in ascending order, and then -1.
    new(scores: &'a Tensor<impl Access>, indices: &'a Tensor);
    unlisted();
    set {
        /// `[rows]`: each row's first candidate.
        starts: &'a Tensor<impl Access>,
        /// `[rows]`: the column after its last.
        ends: &'a Tensor<impl Access>,
        /// `[rows]`, in place of `ends`.
        lengths: &'a Tensor<impl Access>,
        /// `[rows]`: added to each index.
        offsets: &'a Tensor<impl Access>,
        /// i32 `[lists, entries]`: a page table, which turns each index into a slot.
        pages: &'a Tensor<impl Access>,
        /// The slots in each of those pages; by default 1.
        page_size: usize,
        /// `[rows]`: each row's list of pages; by default 0, 1, ...
        page_rows: &'a Tensor<impl Access>,
        /// `[rows, k]`, written: the chosen scores.
        values: &'a Tensor,
    }
}

options! {
    /// The arguments of [`Stream::index`](crate::Stream::index). Give `selected`, `scores` or both.
    IndexArgs<'a> = attn_index_args;
    /// `q` is `[tokens, heads, dim]`, and `kv_lens` is `[n]`. `scratch` is u8, of the size that
    /// [`Target::index_query`] gives.
    new(q: &'a Tensor<impl Access>, kv_lens: &'a Tensor<impl Access>, scratch: &'a Tensor);
    unlisted(flags);
    set {
        /// `[n + 1]`: each request's first row; by default the rows are divided equally.
        q_offsets: &'a Tensor<impl Access>,
        /// `[tokens, heads]`: a key scores the sum of `weights * max(0, q.k)`. By default all 1.
        weights: &'a Tensor<impl Access>,
        /// `[tokens]`: a query sees so many leading keys; by default those up to its own.
        key_counts: &'a Tensor<impl Access>,
        /// `[tokens, 2]`, in place of `key_counts`: it sees the keys `lo..hi`.
        key_ranges: &'a Tensor<impl Access>,
        /// i32 `[tokens, lists, k]`, written: the best keys or blocks in ascending order, then -1.
        /// It suits [`Args::selected_pages`](crate::Args::selected_pages).
        selected: &'a Tensor,
        /// f32 `[tokens, lists, columns]`, written where a query sees the key or block.
        scores: &'a Tensor,
        /// Gives each head a list of blocks of so many keys, which score their highest `q.k`.
        block_size: usize,
        /// No request is longer. A close bound saves scratch and launches.
        max_kv_len: usize,
    }
    flags {
        /// Lists slots of the cache's pool, not keys' numbers.
        slots: flags | ATTN_INDEX_SLOTS,
        /// For a step's later layers: scratch is as a call with this batch and page table left it.
        same_batch: flags | ATTN_INDEX_SAME_BATCH,
    }
}

options! {
    /// The arguments of [`Stream::compress`](crate::Stream::compress).
    CompressArgs<'a> = attn_compress_args;
    /// `x` and `gate` are `[tokens, width]`. `kv_lens` and `slots` are `[n]`, and slot -1 is
    /// padding. `state` is `[slots, rows, 2, width]`, with a row for each token that an entry spans
    /// and for each draft that may be taken back. `out` is `[tokens, dim]`: the entry that each
    /// token completes, or zeros.
    new(
        ratio: usize,
        x: &'a Tensor<impl Access>,
        gate: &'a Tensor<impl Access>,
        kv_lens: &'a Tensor<impl Access>,
        slots: &'a Tensor<impl Access>,
        state: &'a Tensor,
        out: &'a Tensor,
    );
    unlisted(flags, reserved);
    set {
        /// `[n + 1]`: each request's first row; by default the rows are divided equally.
        q_offsets: &'a Tensor<impl Access>,
        /// `[ratio, width]`: row `p % ratio` is added to the gate of the token at `p`.
        bias: &'a Tensor<impl Access>,
        /// `[tokens]`, written: the number of each token's entry, or -1.
        entries: &'a Tensor,
        /// `[tokens]`, written: that number times `ratio`, or -1.
        positions: &'a Tensor,
    }
    flags {
        /// `width` is `2 * dim`, and an entry also spans the group before its own.
        overlap: flags | ATTN_COMPRESS_OVERLAP,
    }
}

operators! {
    /// Finds the k highest scores of each row, exactly. Of equals it takes the earlier.
    top_k(ranking: TopKArgs) = attn_top_k;
    /// Scores each query's keys as a learned indexer does, and selects the best. The cache has one
    /// head, and needs no values.
    index(cache: Cache<impl Access>, indexing: IndexArgs) = attn_index;
    /// Pools each group of `ratio` tokens into one entry, by a softmax of their gates.
    compress(compression: CompressArgs) = attn_compress;
}

options! {
    /// What the kernel and the scratch of [`Stream::index`](crate::Stream::index) depend on.
    IndexConfig = attn_index_config;
    /// A `max_kv_len` of 0 is for calls that bring `scores`, which need little scratch.
    new(heads: usize, dim: usize, q_dtype: DType, max_tokens: usize, max_kv_len: usize);
    unlisted();
    set {
        /// By default `q_dtype`.
        k_dtype: DType,
        /// As in [`IndexArgs::block_size`].
        block_size: usize,
    }
}

impl Target {
    /// Says how this target would run an indexer, and with how much scratch.
    pub fn index_query(&self, config: &IndexConfig) -> Result<Support> {
        let mut support = sized!(attn_support);
        // SAFETY: Each struct has its size.
        call(|error| unsafe {
            sys::attn_index_query(&self.raw, &config.raw, &mut support, error)
        })?;
        Ok(Support::from_raw(&support))
    }
}
