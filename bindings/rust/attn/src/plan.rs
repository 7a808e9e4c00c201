//! Plans, and what their calls take.

use std::ptr;

use crate::error::call;
use crate::options::Field;
use crate::{Access, Cache, Config, Error, Result, Stream, Support, Tensor, sys};

options! {
    /// The lengths of one step, for `n` requests. Key counts include the step's new tokens.
    Batch<'a> = attn_batch;
    /// Go on with `q_offsets` or `q_len`, and one of `kv_lens`, `kv_offsets` and `kv_len`.
    new();
    unlisted(flags, reserved);
    set {
        /// `n`; by default as many as the tensors describe. 0 is an empty batch.
        requests: usize => flags | ATTN_BATCH_LITERAL_REQUESTS,
        /// The queries of every request.
        q_len: usize,
        /// The keys of every request.
        kv_len: usize,
        /// `[n + 1]`: each request's first row of `q`.
        q_offsets: &'a Tensor<impl Access>,
        /// `[n]`: each request's keys.
        kv_lens: &'a Tensor<impl Access>,
        /// `[n + 1]`: counts tokens, or with `last_page_len`, pages.
        kv_offsets: &'a Tensor<impl Access>,
        /// `[n]`: the tokens in each request's last page.
        last_page_len: &'a Tensor<impl Access>,
        /// `[1]`: uses only this many of the requests, as read on the device.
        live_requests: &'a Tensor<impl Access>,
        /// `[tokens]`: each query's position.
        positions: &'a Tensor<impl Access>,
        /// `[tokens, 2]`: keys `lo..hi`, in place of the window, chunk and causality.
        key_ranges: &'a Tensor<impl Access>,
        /// `[groups, 3]`: first request, request count, and how many leading keys they share.
        prefixes: &'a Tensor<impl Access>,
    }
}

options! {
    /// What differs by layer.
    Args<'a> = attn_args;
    /// `q` is `[tokens, q_heads, qk_dim]`, and `out` is `[tokens, q_heads, v_dim]`.
    new(q: &'a Tensor<impl Access>, out: &'a Tensor);
    unlisted(flags, reserved, new_k, new_v);
    set {
        /// f32 `[tokens, q_heads]`: gets the log of each row's denominator.
        lse: &'a Tensor,
        /// u8 `[scratch_bytes]`, with any contents.
        scratch: &'a Tensor,
        /// Multiplies the scores; by default `1 / sqrt(qk_dim)`.
        scale: f32 => flags | ATTN_RUN_LITERAL_SCALE,
        /// Multiplies the output; by default 1.
        out_scale: f32 => flags | ATTN_RUN_LITERAL_OUT_SCALE,
        /// A score becomes `cap * tanh(score / cap)`; 0 is no cap.
        soft_cap: f32,
        /// f32 `[q_heads]`: `exp(sink)` joins each row's denominator.
        sinks: &'a Tensor<impl Access>,
        /// f32 `[q_heads]`.
        alibi_slopes: &'a Tensor<impl Access>,
        /// Each request's `q_len` by `kv_len` matrix, as bits in u8 or as a bias.
        mask: &'a Tensor<impl Access>,
        /// `[n]`: where each request's matrix begins in `mask`.
        mask_offsets: &'a Tensor<impl Access>,
        /// The last channels of each query, if `q` holds only the first.
        q_tail: &'a Tensor<impl Access>,
        /// f32 `[width / 2]`: rotates queries, and keys that the cache holds unrotated.
        rope_frequencies: &'a Tensor<impl Access>,
        /// i32 `[tokens, kv_heads, page_budget]`: where in its list a query's pages are, or with
        /// [`selection_size`](crate::Config::selection_size) its blocks or tokens.
        selected_pages: &'a Tensor<impl Access>,
        /// f32 `[1]` or `[q_heads]`: multiplies each query.
        q_scales: &'a Tensor<impl Access>,
    }
    flags {
        /// `lse` is a base-2 logarithm.
        lse_base2: flags | ATTN_RUN_LSE_BASE2,
        /// Gives rows past the batch's last token output 0 and LSE -inf.
        zero_padding: flags | ATTN_RUN_ZERO_PADDING,
        /// A request's mask has one row, which all its queries share.
        mask_one_row: flags | ATTN_RUN_MASK_ONE_ROW,
        /// A bias has one column, which all the keys that it covers share.
        mask_one_column: flags | ATTN_RUN_MASK_ONE_COLUMN,
    }
}

options! {
    /// The outputs of [`Plan::slots`], each `[tokens]`. Rows past the batch's last token get -1.
    PlanSlotsArgs<'a> = attn_plan_slots_args;
    /// Asks for nothing yet.
    new();
    unlisted(reserved);
    set {
        /// Gets where each query's own key and value belong in the cache.
        slots: &'a Tensor,
        /// Gets each query's position.
        positions: &'a Tensor,
        /// Gets each query's request.
        requests: &'a Tensor,
    }
}

/// One kind of layer and its current schedule, on one stream at a time.
#[derive(Debug)]
pub struct Plan {
    raw: *mut sys::attn_plan,
    stream: Stream,
}

// SAFETY: A plan belongs to no thread.
unsafe impl Send for Plan {}
// SAFETY: `check`, the one call through a shared reference, is thread-safe.
unsafe impl Sync for Plan {}

impl Plan {
    /// Allocates a plan's memory and loads its kernels. Its work will go to `stream`.
    pub fn new(stream: &Stream, config: &Config) -> Result<Self> {
        let (context, config) = (stream.context().as_raw(), config.resolve());
        let mut raw = ptr::null_mut();
        // SAFETY: The context is live, and the config has its size.
        call(|error| unsafe { sys::attn_plan_create(context, &config, &mut raw, error) })?;
        Ok(Self { raw, stream: stream.clone() })
    }

    /// Waits for the plan's stream, and moves the plan to another of the same device.
    pub fn set_stream(&mut self, stream: &Stream) -> Result<()> {
        let (new, old) = (stream.context().device(), self.stream.context().device());
        if new != old {
            return Err(Error::invalid(format!("stream: is on {new:?}, and the plan on {old:?}")));
        }
        self.stream.sync()?;
        self.stream = stream.clone();
        Ok(())
    }

    /// Divides a step's work among the device's workers. Call it once for all layers. Capturable.
    pub fn schedule(&mut self, batch: &Batch) -> Result<()> {
        let stream = self.stream.as_raw();
        // SAFETY: The plan is ours alone, and the batch borrows its tensors.
        call(|error| unsafe { sys::attn_plan_schedule(self.raw, &batch.raw, stream, error) })
    }

    /// Computes one layer's attention for the scheduled batch. Rows that a fault leaves without a
    /// result get NaN, and [`check`](Self::check) says why. Capturable.
    pub fn run(&mut self, cache: &Cache<impl Access>, args: &Args) -> Result<()> {
        let stream = self.stream.as_raw();
        // SAFETY: The plan is ours alone, and the options borrow their tensors.
        call(|error| unsafe { sys::attn_plan_run(self.raw, &cache.raw, &args.raw, stream, error) })
    }

    /// Stores each query's own key and value in the cache, and then does as [`run`](Self::run).
    /// Both are `[rows of q, kv_heads, dim]`, and `v` is `None` if the cache's values lie within its
    /// keys. No request may have a key in a slot that another writes. Capturable.
    pub fn write_and_run<A: Access>(
        &mut self,
        cache: &Cache,
        k: &Tensor<A>,
        v: Option<&Tensor<A>>,
        args: &Args,
    ) -> Result<()> {
        let (new_k, new_v) = (k.into_raw(), v.map_or(ptr::null(), Field::into_raw));
        let (args, stream) = (sys::attn_args { new_k, new_v, ..args.raw }, self.stream.as_raw());
        // SAFETY: As for `run`, and the cache is writable.
        call(|error| unsafe { sys::attn_plan_run(self.raw, &cache.raw, &args, stream, error) })
    }

    /// Checks arguments as [`run`](Self::run) does, and tells which kernel they would get.
    pub fn inspect(&mut self, cache: &Cache<impl Access>, args: &Args) -> Result<Support> {
        let mut support = sized!(attn_support);
        // SAFETY: As for `run`, and `support` has its size.
        call(|error| unsafe {
            sys::attn_plan_inspect(self.raw, &cache.raw, &args.raw, &mut support, error)
        })?;
        Ok(Support::from_raw(&support))
    }

    /// Finds the scheduled tokens' places in a cache. Capturable.
    pub fn slots(&mut self, cache: &Cache<impl Access>, slots: &PlanSlotsArgs) -> Result<()> {
        self.find(Some(&cache.raw), slots)
    }

    /// Finds the scheduled tokens' positions and requests, which need no cache. Capturable.
    pub fn positions(&mut self, slots: &PlanSlotsArgs) -> Result<()> {
        self.find(None, slots)
    }

    fn find(&mut self, cache: Option<&sys::attn_cache>, slots: &PlanSlotsArgs) -> Result<()> {
        let (cache, stream) = (cache.map_or(ptr::null(), ptr::from_ref), self.stream.as_raw());
        // SAFETY: As for `run`.
        call(|error| unsafe { sys::attn_plan_slots(self.raw, cache, &slots.raw, stream, error) })
    }

    /// Returns and clears the first fault that the plan's kernels have found. It never blocks, so
    /// it knows only of work that has already run.
    pub fn check(&self) -> Result<()> {
        // SAFETY: Any thread may call it.
        call(|error| unsafe { sys::attn_plan_status(self.raw, error) })
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        // SAFETY: This owns the handle, and queued or captured work outlives it.
        unsafe { sys::attn_plan_destroy(self.raw) }
    }
}
