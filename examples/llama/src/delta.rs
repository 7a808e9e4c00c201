//! Qwen3.5's layers of the gated delta rule. In place of keys and values, each keeps two states of
//! fixed size for a request: the convolution's latest inputs, and a matrix for each head.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use attn::{Buffer, CausalConvArgs, DType, RecurArgs, RmsNormArgs, StateBatch, Tensor};

use crate::config::{Config, DeltaShape};
use crate::family::Mixer;
use crate::linear::{Linear, Projector};
use crate::model::Capacity;
use crate::views::{heads, rows};
use crate::weights::Weights;

struct Layer {
    input: Linear, // to q, k, v, the output's gate z, and the rule's gates b and a
    conv: Buffer,  // [channels, 1, conv_width]
    a_log: Buffer,
    dt_bias: Buffer,
    norm: Buffer,
    output: Linear,

    conv_states: Buffer, // [slots, conv_width - 1, channels]
    states: Buffer,      // [slots, v_heads, v_dim, qk_dim]
}

impl Layer {
    fn load(
        weights: &Weights,
        config: &Config,
        shape: DeltaShape,
        index: usize,
        slots: usize,
    ) -> Result<Self> {
        let DeltaShape { qk_dim, v_heads, v_dim, conv_width, .. } = shape;
        let (hidden, channels, values) = (config.hidden_size, shape.channels(), v_heads * v_dim);
        let name = |part| weights.in_model(&format!("layers.{index}.linear_attn.{part}"));
        let [qkv, z, b, a] = ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"].map(name);
        let input = [(&*qkv, channels), (&z, values), (&b, v_heads), (&a, v_heads)];
        let pool = |dtype, shape: &[usize]| {
            Buffer::new(weights.context(), dtype, shape)
                .context("cannot allocate the recurrent states; try a lower --batch")
        };
        Ok(Self {
            input: Linear::load(weights, &input, hidden, false)?,
            conv: weights.stack(&[(&name("conv1d"), channels)], "weight", &[1, conv_width])?,
            // Rounding these or the states would add an error at every token.
            a_log: weights.f32_vector(&name("A_log"), v_heads)?,
            dt_bias: weights.f32_vector(&name("dt_bias"), v_heads)?,
            norm: weights.stack(&[(&name("norm"), v_dim)], "weight", &[])?,
            output: Linear::load(weights, &[(&name("out_proj"), hidden)], values, false)?,
            conv_states: pool(weights.dtype, &[slots, conv_width - 1, channels])?,
            states: pool(DType::F32, &[slots, v_heads, v_dim, qk_dim])?,
        })
    }
}

pub struct Delta {
    shape: DeltaShape,
    epsilon: f32,
    /// By their index in the model.
    layers: BTreeMap<usize, Layer>,

    // Each of these has a row for every token of a step.
    projected: Buffer,
    convolved: Buffer,
    mixed: Buffer,
}

impl Delta {
    pub fn load(
        weights: &Weights,
        config: &Config,
        shape: DeltaShape,
        capacity: Capacity,
    ) -> Result<Self> {
        let Capacity { requests, tokens, .. } = capacity;
        let DeltaShape { v_heads, v_dim, .. } = shape;
        let layers = (0..config.layers())
            .filter(|&index| config.mixers[index] == Mixer::Delta)
            .map(|index| Ok((index, Layer::load(weights, config, shape, index, requests)?)));
        let data = |shape: &[usize]| Buffer::new(weights.context(), weights.dtype, shape);
        Ok(Self {
            shape,
            epsilon: config.rms_norm_eps,
            layers: layers.collect::<Result<_>>()?,
            projected: data(&[tokens, shape.channels() + v_heads * (v_dim + 2)])?,
            convolved: data(&[tokens, shape.channels()])?,
            mixed: data(&[tokens, v_heads, v_dim])?,
        })
    }

    /// Replaces `x` with the output of the model's layer `index`.
    pub fn run(
        &self,
        projector: &Projector,
        batch: &StateBatch,
        index: usize,
        x: &Tensor,
    ) -> Result<()> {
        let (stream, layer) = (&projector.backend.stream, &self.layers[&index]);
        let DeltaShape { qk_heads, qk_dim, v_heads, v_dim, .. } = self.shape;
        let (qk_shape, v_shape) = ([qk_heads, qk_dim], [v_heads, v_dim]);
        let count = x.desc().shape[0];
        let projected = rows(&self.projected, count)?;
        let (convolved, mixed) = (rows(&self.convolved, count)?, rows(&self.mixed, count)?);
        let [qkv, z, gates] =
            heads(&projected, [[1, self.shape.channels()], v_shape, [2, v_heads]])?;
        let (qkv, b, a) = (qkv.select(1, 0)?, gates.select(1, 0)?, gates.select(1, 1)?);
        let [q, k, v] = heads(&convolved, [qk_shape, qk_shape, v_shape])?;
        let taps = layer.conv.select(1, 0)?;

        let convolution =
            CausalConvArgs::new(&qkv, &taps, &layer.conv_states, &convolved).silu(true);
        let recurrence = RecurArgs::new(&q, &k, &v, &a, &layer.states, &mixed)
            .b(&b)
            .a_log(&layer.a_log)
            .dt_bias(&layer.dt_bias)
            .norm_qk(true);
        // This norm alone multiplies by its weight, and not by 1 + weight.
        let norm = RmsNormArgs::new(&mixed, &layer.norm, &mixed).gate(&z).epsilon(self.epsilon);

        projector.apply(&layer.input, x, &projected)?;
        stream.causal_conv(batch, &convolution)?;
        stream.recur(batch, &recurrence)?;
        stream.rms_norm(&norm)?;
        projector.apply(&layer.output, &mixed, x)
    }
}
