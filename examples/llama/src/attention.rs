//! A model's attention layers, and their paged KV cache.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use attn::{
    Activation, Args, Buffer, Cache, DType, GateArgs, KvWriteArgs, Layout, Plan, PlanSlotsArgs,
    RopeArgs, Tensor,
};

use crate::config::Config;
use crate::family::Mixer;
use crate::linear::{Linear, Projector};
use crate::model::Capacity;
use crate::views::{heads, rows};
use crate::weights::Weights;

pub const PAGE_SIZE: usize = 16;

struct Layer {
    /// How many attention layers come before it.
    rank: usize,
    qkv: Linear,
    qk_norms: Option<[Buffer; 2]>,
    output: Linear,
}

impl Layer {
    fn load(weights: &Weights, config: &Config, index: usize, rank: usize) -> Result<Self> {
        let (hidden, dim) = (config.hidden_size, config.head_dim);
        let (q, kv) = (config.q_heads * dim, config.kv_heads * dim);
        let name = |part| weights.in_model(&format!("layers.{index}.self_attn.{part}"));
        let [q_proj, k_proj, v_proj, o_proj] = ["q_proj", "k_proj", "v_proj", "o_proj"].map(name);
        let qkv = [(&*q_proj, config.q_heads * q_width(config)), (&k_proj, kv), (&v_proj, kv)];
        let norm = |part| weights.stack(&[(&name(part), dim)], "weight", &[]);
        Ok(Self {
            rank,
            qkv: Linear::load(weights, &qkv, hidden, config.qkv_bias)?,
            qk_norms: if config.qk_norm { Some([norm("q_norm")?, norm("k_norm")?]) } else { None },
            output: Linear::load(weights, &[(&o_proj, hidden)], q, config.output_bias)?,
        })
    }
}

/// The channels of each head of `q_proj`: a query, and then the gate of its output, if any.
fn q_width(config: &Config) -> usize {
    if config.output_gate { 2 * config.head_dim } else { config.head_dim }
}

pub struct Attention<'a> {
    config: &'a Config,
    /// By their index in the model.
    layers: BTreeMap<usize, Layer>,
    pool: Buffer, // [2 * layers, pages, PAGE_SIZE, kv_heads, head_dim]

    // Each of these has a row for every token of a step.
    slots: Buffer,
    positions: Buffer,
    qkv: Buffer,
    attended: Buffer,
}

impl<'a> Attention<'a> {
    pub fn load(weights: &Weights, config: &'a Config, capacity: Capacity) -> Result<Self> {
        let Capacity { tokens, pages, .. } = capacity;
        let (q_heads, kv_heads, dim) = (config.q_heads, config.kv_heads, config.head_dim);
        let mut layers = BTreeMap::new();
        for index in (0..config.layers()).filter(|&index| config.mixers[index] != Mixer::Delta) {
            layers.insert(index, Layer::load(weights, config, index, layers.len())?);
        }
        let data = |shape: &[usize]| Buffer::new(weights.context(), weights.dtype, shape);
        Ok(Self {
            config,
            pool: data(&[2 * layers.len(), pages, PAGE_SIZE, kv_heads, dim])
                .context("cannot allocate the KV cache; try a lower --cache-tokens")?,
            layers,
            slots: Buffer::new(weights.context(), DType::I32, &[tokens])?,
            positions: Buffer::new(weights.context(), DType::I32, &[tokens])?,
            qkv: data(&[tokens, q_heads * q_width(config) + 2 * kv_heads * dim])?,
            attended: data(&[tokens, q_heads, dim])?,
        })
    }

    /// Replaces `x` with the output of the model's layer `index`.
    pub fn run(
        &self,
        projector: &Projector,
        plan: &mut Plan,
        table: &Tensor,
        index: usize,
        x: &Tensor,
    ) -> Result<()> {
        let (stream, config) = (&projector.backend.stream, self.config);
        let (layer, count) = (&self.layers[&index], x.desc().shape[0]);
        let keys = self.pool.select(0, 2 * layer.rank)?;
        let values = self.pool.select(0, 2 * layer.rank + 1)?;
        let cache = Cache::new(Layout::Table, &keys).v(&values).pages(table);
        let (slots, positions) = (rows(&self.slots, count)?, rows(&self.positions, count)?);
        if layer.rank == 0 {
            // Every layer has the same table, and so the same slots.
            plan.slots(&cache, &PlanSlotsArgs::new().slots(&slots).positions(&positions))?;
        }

        let (qkv, attended) = (rows(&self.qkv, count)?, rows(&self.attended, count)?);
        let (dim, kv) = (config.head_dim, [config.kv_heads, config.head_dim]);
        let [q_and_gate, k, v] = heads(&qkv, [[config.q_heads, q_width(config)], kv, kv])?;
        let q = q_and_gate.narrow(2, 0..dim)?;
        let mut rotation = config.rope.apply(RopeArgs::new(&positions).q(&q));
        if let Some([q_norm, k_norm]) = &layer.qk_norms {
            rotation = rotation.q_weight(q_norm).k_weight(k_norm);
            rotation =
                rotation.epsilon(config.rms_norm_eps).one_plus_weight(config.one_plus_weight);
        }

        projector.apply(&layer.qkv, x, &qkv)?;
        stream.rope_write(&cache, &rotation, &KvWriteArgs::new(&k, &slots).v(&v))?;
        plan.run(&cache, &Args::new(&q, &attended))?;
        if config.output_gate {
            let gate = q_and_gate.narrow(2, dim..2 * dim)?;
            stream.gate(
                &GateArgs::new(&gate, &attended, &attended).activation(Activation::Sigmoid),
            )?;
        }
        projector.apply(&layer.output, &attended, x)
    }
}
