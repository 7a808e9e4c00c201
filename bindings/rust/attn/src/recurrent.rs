//! Layers that keep a state of fixed size for each request, in a slot of the caller's pool.

use crate::error::call;
use crate::{Access, DType, Result, Support, Target, Tensor, sys};

options! {
    /// The `n` requests of one step and their slots, for every recurrent call of that step.
    StateBatch<'a> = attn_state_batch;
    /// `read_slots` is `[n]`, or with `accepted` `[n, columns]`. -1 is padding.
    new(read_slots: &'a Tensor<impl Access>);
    unlisted(flags);
    set {
        /// `[n + 1]`: each request's first row; by default the rows are divided equally.
        q_offsets: &'a Tensor<impl Access>,
        /// `[n]`: each request reads column `accepted - 1`, which takes back the drafts after it.
        accepted: &'a Tensor<impl Access>,
        /// `[n]`: where it is 0, the request starts from zeros.
        has_state: &'a Tensor<impl Access>,
        /// `[n]` or `[n, columns]`, for the states after a request's last tokens; by default
        /// `read_slots`. -1 stores nothing.
        write_slots: &'a Tensor<impl Access>,
        /// After how many of the request's tokens each of those slots is stored.
        write_after: &'a Tensor<impl Access>,
    }
    flags {
        /// Treats slot 0 as -1, as vLLM does.
        slot_0_is_padding: flags | ATTN_STATE_BATCH_SLOT_0_IS_PADDING,
    }
}

options! {
    /// The arguments of [`Stream::causal_conv`](crate::Stream::causal_conv).
    CausalConvArgs<'a> = attn_causal_conv_args;
    /// `x` and `out` are `[tokens, channels]`, `weight` is `[channels, width]`, and `state` is
    /// `[slots, width - 1, channels]`.
    new(
        x: &'a Tensor<impl Access>,
        weight: &'a Tensor<impl Access>,
        state: &'a Tensor,
        out: &'a Tensor,
    );
    unlisted(flags);
    set {
        /// `[channels]`.
        bias: &'a Tensor<impl Access>,
    }
    flags {
        /// Applies SiLU to the result.
        silu: flags | ATTN_CAUSAL_CONV_SILU,
    }
}

enumeration! {
    /// What a token adds to a state.
    Rule {
        /// The gated delta rule, and KDA.
        Delta = ATTN_RULE_DELTA,
        /// Its x, B, C, dt and D are `v`, `k`, `q`, `a` and `skip`.
        Mamba2 = ATTN_RULE_MAMBA2,
    }
}

enumeration! {
    /// How the log decay `g` comes from `a`.
    Decay {
        /// `g = -exp(a_log) * softplus(a + dt_bias)`.
        Softplus = ATTN_DECAY_SOFTPLUS,
        /// `g = lower_bound * sigmoid(exp(a_log) * (a + dt_bias))`.
        Sigmoid = ATTN_DECAY_SIGMOID,
        /// `g = a`.
        Log = ATTN_DECAY_LOG,
        /// `exp(g) = a`.
        Factor = ATTN_DECAY_FACTOR,
    }
}

options! {
    /// The arguments of [`Stream::recur`](crate::Stream::recur).
    RecurArgs<'a> = attn_recur_args;
    /// `q`, `k`, `v` and `out` are `[tokens, heads, dim]`, and `state` is
    /// `[slots, v_heads, v_dim, qk_dim]`. `a` is `[tokens, v_heads]`, or for KDA
    /// `[tokens, v_heads, qk_dim]`.
    new(
        q: &'a Tensor<impl Access>,
        k: &'a Tensor<impl Access>,
        v: &'a Tensor<impl Access>,
        a: &'a Tensor<impl Access>,
        state: &'a Tensor,
        out: &'a Tensor,
    );
    unlisted(flags);
    set {
        /// By default the delta rule.
        rule: Rule,
        /// By default softplus.
        decay: Decay,
        /// `[tokens, v_heads]`, which the delta rule needs: its sigmoid is beta.
        b: &'a Tensor<impl Access>,
        /// `[v_heads]`.
        a_log: &'a Tensor<impl Access>,
        /// The shape of `a`, less its first axis.
        dt_bias: &'a Tensor<impl Access>,
        /// `[v_heads]`: the output gains `skip * v`.
        skip: &'a Tensor<impl Access>,
        /// By default `1 / sqrt(qk_dim)`, or 1 for Mamba-2.
        scale: f32 => flags | ATTN_RECUR_LITERAL_SCALE,
        /// Of [`Decay::Sigmoid`]; by default -5.
        lower_bound: f32,
        /// Mamba-2's least dt.
        dt_min: f32,
        /// Mamba-2's greatest dt; 0 is no limit.
        dt_max: f32,
    }
    flags {
        /// Divides each head of `q` and of `k` by its length.
        norm_qk: flags | ATTN_RECUR_NORM_QK,
        /// Takes `b` itself as beta.
        no_sigmoid: flags | ATTN_RECUR_NO_SIGMOID,
        /// Doubles beta, as OLMo Hybrid does.
        double_beta: flags | ATTN_RECUR_DOUBLE_BETA,
        /// Keeps a request's bits from depending on the other requests.
        batch_invariant: flags | ATTN_RECUR_BATCH_INVARIANT,
    }
}

operators! {
    /// A depthwise causal convolution, whose state is each request's latest inputs.
    causal_conv(batch: StateBatch, convolution: CausalConvArgs) = attn_causal_conv;
    /// Runs each request's tokens through the gated delta rule, KDA or Mamba-2.
    recur(batch: StateBatch, recurrence: RecurArgs) = attn_recur;
}

options! {
    /// What the choice of the kernels of [`Stream::recur`](crate::Stream::recur) depends on.
    RecurConfig = attn_recur_config;
    /// `dtype` is that of `q`, `k`, `v` and `out`.
    new(qk_dim: usize, dtype: DType);
    unlisted(reserved);
    set {
        /// By default the delta rule.
        rule: Rule,
        /// By default `qk_dim`.
        v_dim: usize,
        /// By default f32.
        state_dtype: DType,
        /// For KDA, the type of `a`.
        channel_a_dtype: DType,
    }
}

impl Target {
    /// Says how this target would run a long request of a recurrent layer, or why it cannot.
    pub fn recur_query(&self, config: &RecurConfig) -> Result<Support> {
        let mut support = sized!(attn_support);
        // SAFETY: Each struct has its size.
        call(|error| unsafe {
            sys::attn_recur_query(&self.raw, &config.raw, &mut support, error)
        })?;
        Ok(Support::from_raw(&support))
    }
}
