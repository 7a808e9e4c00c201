//! The transformer: one pass from tokens to logits. `attention` and `delta` mix the tokens.

use std::collections::BTreeMap;

use anyhow::Result;
use attn::{Buffer, DType, GateArgs, GatherArgs, Plan, RmsNormArgs, StateBatch, Tensor};

use crate::attention::Attention;
use crate::backend::Backend;
use crate::config::Config;
use crate::delta::Delta;
use crate::family::Mixer;
use crate::linear::{Linear, Projector};
use crate::views::rows;
use crate::weights::Weights;

/// What memory is sized for.
#[derive(Clone, Copy)]
pub struct Capacity {
    /// Of one step, and so also the slots for recurrent states.
    pub requests: usize,
    /// Of one step.
    pub tokens: usize,
    pub pages: usize,
    pub pages_of_request: usize,
}

/// A plan for each window that the layers have.
pub type Plans = BTreeMap<usize, Plan>;

struct Layer {
    mlp_norm: Buffer,
    gate_up: Linear,
    down: Linear,
    /// The next layer's first norm, or the model's last, so that it joins the residual's addition.
    next_norm: Buffer,
}

impl Layer {
    fn load(weights: &Weights, config: &Config, index: usize) -> Result<Self> {
        let (hidden, inner) = (config.hidden_size, config.intermediate_size);
        let name = |part| weights.in_model(&format!("layers.{index}.{part}"));
        let [gate, up, down] = ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"].map(name);
        let mlp_norm = name("post_attention_layernorm");
        let next_norm = match index + 1 {
            next if next < config.layers() => {
                weights.in_model(&format!("layers.{next}.input_layernorm"))
            }
            _ => weights.in_model("norm"),
        };
        let gate_up = [(&*gate, inner), (&up, inner)];
        Ok(Self {
            mlp_norm: weights.stack(&[(&mlp_norm, hidden)], "weight", &[])?,
            gate_up: Linear::load(weights, &gate_up, hidden, config.mlp_bias)?,
            down: Linear::load(weights, &[(&down, hidden)], inner, config.mlp_bias)?,
            next_norm: weights.stack(&[(&next_norm, hidden)], "weight", &[])?,
        })
    }
}

/// The names of the embedding and, unless the two are one, of the head. As in transformers, tied
/// weights may be stored under either name, and are not tied if both are stored and differ.
fn table_names(weights: &Weights, config: &Config) -> (String, Option<String>) {
    let (embedding, head) = (weights.in_model("embed_tokens"), String::from("lm_head"));
    let stored = |name: &str| {
        weights.find(&format!("{name}.weight")).map(|(info, bytes)| (info.dtype, bytes))
    };
    match (stored(&embedding), stored(&head)) {
        _ if !config.tie_word_embeddings => (embedding, Some(head)),
        (Some(first), Some(second)) if first != second => {
            eprintln!("ignoring tie_word_embeddings, because {head} differs from {embedding}");
            (embedding, Some(head))
        }
        (None, Some(_)) => (head, None),
        _ => (embedding, None),
    }
}

pub struct Model<'a> {
    pub backend: &'a Backend,
    pub config: &'a Config,
    pub dtype: DType,
    embedding: Buffer,
    first_norm: Buffer,
    layers: Vec<Layer>,
    head: Option<Buffer>, // unless it is tied to the embedding
    attention: Attention<'a>,
    delta: Option<Delta>,
    projector: Projector<'a>,

    // Each of these has a row for every token of a step.
    residual: Buffer,
    x: Buffer,
    gate_up: Buffer,
    gated: Buffer,
}

impl<'a> Model<'a> {
    pub fn load(
        backend: &'a Backend,
        config: &'a Config,
        weights: Weights,
        capacity: Capacity,
    ) -> Result<Self> {
        let (dtype, tokens) = (weights.dtype, capacity.tokens);
        let (hidden, inner) = (config.hidden_size, config.intermediate_size);
        let table =
            |name: String| weights.stack(&[(&name, config.vocab_size)], "weight", &[hidden]);
        let (embedding, head) = table_names(&weights, config);
        let first_norm = weights.in_model("layers.0.input_layernorm");
        let layers = (0..config.layers()).map(|index| Layer::load(&weights, config, index));
        let delta = |shape| Delta::load(&weights, config, shape, capacity);
        let data = |shape: &[usize]| Buffer::new(weights.context(), dtype, shape);
        Ok(Self {
            backend,
            config,
            dtype,
            embedding: table(embedding)?,
            first_norm: weights.stack(&[(&first_norm, hidden)], "weight", &[])?,
            layers: layers.collect::<Result<_>>()?,
            head: head.map(table).transpose()?,
            attention: Attention::load(&weights, config, capacity)?,
            delta: config.delta.map(delta).transpose()?,
            projector: Projector::new(backend, tokens)?,
            residual: data(&[tokens, hidden])?,
            x: data(&[tokens, hidden])?,
            gate_up: data(&[tokens, 2 * inner])?,
            gated: data(&[tokens, inner])?,
        })
    }

    /// Runs the batch that `plans` have scheduled, and gives the logits of the tokens at `last_rows`.
    /// It only queues work, so it can be captured.
    pub fn forward(
        &self,
        plans: &mut Plans,
        table: &Tensor,
        states: &StateBatch,
        tokens: &Tensor,
        last_rows: &Tensor,
        logits: &Tensor,
    ) -> Result<()> {
        let (stream, count) = (&self.backend.stream, tokens.elements());
        let (x, residual) = (rows(&self.x, count)?, rows(&self.residual, count)?);
        let norm = |x, weight, out| {
            RmsNormArgs::new(x, weight, out)
                .epsilon(self.config.rms_norm_eps)
                .one_plus_weight(self.config.one_plus_weight)
        };

        stream.gather(&GatherArgs::new(&self.embedding, tokens, &residual))?;
        stream.rms_norm(&norm(&residual, &self.first_norm, &x))?;
        for (index, layer) in self.layers.iter().enumerate() {
            match self.config.mixers[index] {
                Mixer::Attention { window } => {
                    let plan = plans.get_mut(&window).expect("each window has a plan");
                    self.attention.run(&self.projector, plan, table, index, &x)?;
                }
                Mixer::Delta => {
                    let delta = self.delta.as_ref().expect("a delta layer has a shape");
                    delta.run(&self.projector, states, index, &x)?;
                }
            }
            stream.rms_norm(&norm(&x, &layer.mlp_norm, &x).residual(&residual))?;
            self.feed_forward(layer, &x)?;
            stream.rms_norm(&norm(&x, &layer.next_norm, &x).residual(&residual))?;
        }
        let last = rows(&self.residual, last_rows.elements())?;
        stream.gather(&GatherArgs::new(&x, last_rows, &last))?;
        self.backend.matmul(&last, self.head.as_ref().unwrap_or(&self.embedding), logits, false)
    }

    fn feed_forward(&self, layer: &Layer, x: &Tensor) -> Result<()> {
        let (count, inner) = (x.desc().shape[0], self.config.intermediate_size);
        let (gate_up, gated) = (rows(&self.gate_up, count)?, rows(&self.gated, count)?);
        let (gate, up) = (gate_up.narrow(1, 0..inner)?, gate_up.narrow(1, inner..2 * inner)?);

        self.projector.apply(&layer.gate_up, x, &gate_up)?;
        self.backend.stream.gate(&GateArgs::new(&gate, &up, &gated))?;
        self.projector.apply(&layer.down, &gated, x)
    }
}
