//! The operators that, with a matrix product, make the rest of a model.

use crate::{Access, Tensor};

options! {
    /// The arguments of [`Stream::rope`](crate::Stream::rope). Without `frequencies` or `table`,
    /// frequency `i` is `theta^(-2i / width) / factor`.
    RopeArgs<'a> = attn_rope_args;
    /// `positions` is `[tokens]`, or with `sections` `[axes, tokens]`. -1 is padding.
    new(positions: &'a Tensor<impl Access>);
    unlisted(flags, reserved);
    set {
        /// `[tokens, q_heads, dim]`, which turns in place unless there is a `q_out`.
        q: &'a Tensor,
        /// `[tokens, kv_heads, dim]`, which turns in place unless there is a `k_out`.
        k: &'a Tensor,
        /// Gets the turned queries.
        q_out: &'a Tensor,
        /// Gets the turned keys.
        k_out: &'a Tensor,
        /// f32 `[width / 2]`.
        frequencies: &'a Tensor<impl Access>,
        /// `[positions, width]`: cosines, then sines.
        table: &'a Tensor<impl Access>,
        /// The leading channels that turn; by default as many as the tensors say.
        width: usize => flags | ATTN_ROPE_LITERAL_WIDTH,
        /// By default 10,000.
        theta: f32,
        /// By default 1.
        factor: f32,
        /// Applies `factor` as Llama 3.1 does, by how often a pair turns in this many positions.
        original_length: usize,
        /// Under so many turns, `factor` applies in full; by default 1.
        low_turns: f32 => flags | ATTN_ROPE_LITERAL_LOW_TURNS,
        /// Over so many turns, it does not apply; by default 4.
        high_turns: f32,
        /// M-RoPE: how many pairs take their position from each axis, and 0 for the axes left over.
        sections: [usize; 4],
        /// `[dim]`: norms each head of `q` before it turns, and multiplies it by this.
        q_weight: &'a Tensor<impl Access>,
        /// Likewise for the keys.
        k_weight: &'a Tensor<impl Access>,
        /// Of the norms; by default 1e-6.
        epsilon: f32 => flags | ATTN_ROPE_LITERAL_EPSILON,
    }
    flags {
        /// Pairs channels `(2i, 2i + 1)`, not `(i, i + width / 2)`.
        interleaved: flags | ATTN_ROPE_INTERLEAVED,
        /// Turns the last `width` channels, not the first.
        trailing: flags | ATTN_ROPE_TRAILING,
        /// Alternates the axes of `sections` from pair to pair, as Qwen3-VL does.
        sections_interleaved: flags | ATTN_ROPE_SECTIONS_INTERLEAVED,
        /// Norms each head of `q`, even without a weight.
        norm_q: flags | ATTN_ROPE_NORM_Q,
        /// Norms each head of the keys, even without a weight.
        norm_k: flags | ATTN_ROPE_NORM_K,
        /// Norms each head of the values, in [`Stream::rope_write`](crate::Stream::rope_write).
        norm_v: flags | ATTN_ROPE_NORM_V,
        /// Makes a norm that has a weight multiply by `1 + weight`.
        one_plus_weight: flags | ATTN_ROPE_ONE_PLUS_WEIGHT,
    }
}

options! {
    /// The arguments of [`Stream::rms_norm`](crate::Stream::rms_norm).
    RmsNormArgs<'a> = attn_rms_norm_args;
    /// `x` is `[rows, width]` or `[tokens, heads, width]`, and may be `out`. `weight` is `[width]`
    /// or `[heads, width]`.
    new(x: &'a Tensor<impl Access>, weight: &'a Tensor<impl Access>, out: &'a Tensor);
    unlisted(flags, reserved);
    set {
        /// Gains `x`, and the sum is what is normed.
        residual: &'a Tensor,
        /// The shape of `x`: its SiLU multiplies the result.
        gate: &'a Tensor<impl Access>,
        /// By default 1e-6.
        epsilon: f32 => flags | ATTN_RMS_NORM_LITERAL_EPSILON,
    }
    flags {
        /// Multiplies by `1 + weight`, as Gemma does.
        one_plus_weight: flags | ATTN_RMS_NORM_ONE_PLUS_WEIGHT,
        /// Norms the sum of `x` and `residual` before it is rounded to their type.
        f32_sum: flags | ATTN_RMS_NORM_F32_SUM,
        /// Gates `x` before it is normed, as Mamba-2 does.
        gate_first: flags | ATTN_RMS_NORM_GATE_FIRST,
        /// Gates by the sigmoid of `gate`, not its SiLU.
        gate_sigmoid: flags | ATTN_RMS_NORM_GATE_SIGMOID,
    }
}

enumeration! {
    /// The function of a gate.
    Activation {
        Silu = ATTN_ACTIVATION_SILU,
        Gelu = ATTN_ACTIVATION_GELU,
        GeluTanh = ATTN_ACTIVATION_GELU_TANH,
        Sigmoid = ATTN_ACTIVATION_SIGMOID,
    }
}

options! {
    /// The arguments of [`Stream::gate`](crate::Stream::gate).
    GateArgs<'a> = attn_gate_args;
    /// Each is `[rows, width]` or `[tokens, heads, width]`, and `out` may be either of the others.
    /// A `gate` of width 1 has one gate for each row.
    new(gate: &'a Tensor<impl Access>, up: &'a Tensor<impl Access>, out: &'a Tensor);
    unlisted();
    set {
        /// By default SiLU.
        activation: Activation,
    }
}

options! {
    /// The arguments of [`Stream::gather`](crate::Stream::gather).
    GatherArgs<'a> = attn_gather_args;
    /// `table` is `[entries, width]`, `ids` is `[rows]`, and `out` is `[rows, width]`.
    new(table: &'a Tensor<impl Access>, ids: &'a Tensor<impl Access>, out: &'a Tensor);
    unlisted(reserved);
}

options! {
    /// The arguments of [`Stream::segment_matmul`](crate::Stream::segment_matmul).
    SegmentMatmulArgs<'a> = attn_segment_matmul_args;
    /// `x` is `[rows, inputs]`, `weights` `[adapters, inputs, outputs]`, `out` `[rows, outputs]`.
    new(x: &'a Tensor<impl Access>, weights: &'a Tensor<impl Access>, out: &'a Tensor);
    unlisted(flags, reserved);
    set {
        /// `[n + 1]`: segments of rows; by default each row is one.
        offsets: &'a Tensor<impl Access>,
        /// `[n]`: each segment's weights, or -1 to skip it; by default 0, 1, ...
        adapters: &'a Tensor<impl Access>,
        /// By default 1.
        scale: f32 => flags | ATTN_SEGMENT_MATMUL_LITERAL_SCALE,
    }
    flags {
        /// Replaces what `out` holds, and gives skipped segments zeros.
        overwrite: flags | ATTN_SEGMENT_MATMUL_OVERWRITE,
    }
}

operators! {
    /// Rotary position embedding, after an optional RMSNorm of each head.
    rope(rotation: RopeArgs) = attn_rope;
    /// `out = x / sqrt(mean(x^2) + epsilon) * weight`.
    rms_norm(norm: RmsNormArgs) = attn_rms_norm;
    /// `out = activation(gate) * up`.
    gate(gating: GateArgs) = attn_gate;
    /// `out[i] = table[ids[i]]`, as for an embedding. An id of -1 gives zeros.
    gather(gather: GatherArgs) = attn_gather;
    /// `out += scale * x W`, where each segment of rows has its own `W`: LoRA for many tenants.
    segment_matmul(matmul: SegmentMatmulArgs) = attn_segment_matmul;
}
