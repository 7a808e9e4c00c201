//! Runs a step on the device. Decode steps feed one another there, from a graph on a GPU.

use std::collections::hash_map::{Entry, HashMap};

use anyhow::Result;
use attn::{Batch, BatchAdvanceArgs, Buffer, DType, Graph, Plan, SampleArgs, StateBatch, Stream};

use crate::attention::PAGE_SIZE;
use crate::family::Mixer;
use crate::model::{Capacity, Model, Plans};
use crate::views::rows;

/// Decode steps between two visits to the host, on a GPU.
const DECODES_PER_SYNC: usize = 8;

/// How tokens are drawn.
#[derive(Clone, Copy, clap::Args)]
pub struct Filters {
    /// 0 takes the most likely token [default: 1 with --top-k, --top-p or --min-p, and else 0]
    #[arg(long)]
    temperature: Option<f32>,
    /// Draw from so many tokens; 0 is all
    #[arg(long)]
    top_k: Option<usize>,
    /// Draw from the fewest tokens that hold this much probability; 0 is the most likely one
    #[arg(long)]
    top_p: Option<f32>,
    /// Draw from the tokens at least this fraction as likely as the first
    #[arg(long)]
    min_p: Option<f32>,
}

impl Filters {
    fn apply<'a>(&self, mut sampling: SampleArgs<'a>) -> SampleArgs<'a> {
        sampling = self.temperature.map_or(sampling, |value| sampling.temperature(value));
        sampling = self.top_k.map_or(sampling, |value| sampling.top_k(value));
        sampling = self.top_p.map_or(sampling, |value| sampling.top_p(value));
        self.min_p.map_or(sampling, |value| sampling.min_p(value))
    }
}

/// A batch, as the host describes it.
#[derive(Default)]
pub struct Step {
    pub tokens: Vec<i32>,
    pub q_offsets: Vec<i32>,
    pub last_rows: Vec<i32>,
    pub kv_lens: Vec<i32>,
    pub seeds: Vec<i64>,
    pub table: Vec<i32>,
    pub state_slots: Vec<i32>,
    /// 0 in a request's first step, when its slot still holds another's states.
    pub has_state: Vec<i32>,
    /// If every request is past its prompt, how many steps all of them have room for.
    pub decodes: Option<usize>,
}

/// A step on the device, at addresses that a graph may keep.
struct Pass<'a> {
    model: Model<'a>,
    filters: Filters,
    tokens: Buffer,
    q_offsets: Buffer,
    last_rows: Buffer,
    kv_lens: Buffer,
    seeds: Buffer,
    table: Buffer,
    state_slots: Buffer,
    has_state: Buffer,
    logits: Buffer,
}

impl Pass<'_> {
    fn upload(&self, step: &Step) -> Result<()> {
        let (stream, requests) = (&self.model.backend.stream, step.kv_lens.len());
        stream.write(&step.tokens, &rows(&self.tokens, step.tokens.len())?)?;
        stream.write(&step.q_offsets, &rows(&self.q_offsets, requests + 1)?)?;
        stream.write(&step.last_rows, &rows(&self.last_rows, requests)?)?;
        stream.write(&step.kv_lens, &rows(&self.kv_lens, requests)?)?;
        stream.write(&step.seeds, &rows(&self.seeds, requests)?)?;
        if self.model.config.delta.is_some() {
            stream.write(&step.state_slots, &rows(&self.state_slots, requests)?)?;
            stream.write(&step.has_state, &rows(&self.has_state, requests)?)?;
        }
        Ok(stream.write(&step.table, &rows(&self.table, requests)?)?)
    }

    /// Leaves the drawn tokens and the new lengths in place as the input of a next decode step.
    fn queue(&self, plans: &mut Plans, step: &Step) -> Result<()> {
        let (stream, requests) = (&self.model.backend.stream, step.kv_lens.len());
        let (tokens, drawn) =
            (rows(&self.tokens, step.tokens.len())?, rows(&self.tokens, requests)?);
        let (q_offsets, kv_lens) =
            (rows(&self.q_offsets, requests + 1)?, rows(&self.kv_lens, requests)?);
        let (last_rows, seeds) = (rows(&self.last_rows, requests)?, rows(&self.seeds, requests)?);
        let logits = rows(&self.logits, requests)?;
        let batch = Batch::new().q_offsets(&q_offsets).kv_lens(&kv_lens);
        let (state_slots, has_state) =
            (rows(&self.state_slots, requests)?, rows(&self.has_state, requests)?);
        let mut states = StateBatch::new(&state_slots);
        // A decode step needs neither, and without offsets it launches no kernel for long prompts.
        if step.decodes.is_none() {
            states = states.q_offsets(&q_offsets).has_state(&has_state);
        }
        let sampling = self.filters.apply(SampleArgs::new(&logits));

        plans.values_mut().try_for_each(|plan| plan.schedule(&batch))?;
        self.model.forward(plans, &self.table, &states, &tokens, &last_rows, &logits)?;
        stream.sample(&sampling.seeds(&seeds).offsets(&kv_lens).tokens(&drawn))?;
        Ok(stream.batch_advance(&BatchAdvanceArgs::new(&kv_lens))?)
    }
}

pub struct Runner<'a> {
    stream: &'a Stream,
    pass: Pass<'a>,
    mixed: Plans,
    decode: Plans,
    /// A decode step for each count of requests, since cuBLAS takes its sizes by value.
    graphs: HashMap<usize, Graph>,
    drawn: Buffer,
}

impl<'a> Runner<'a> {
    pub fn new(model: Model<'a>, capacity: Capacity, filters: Filters) -> Result<Self> {
        let (stream, config) = (&model.backend.stream, model.config);
        let Capacity { requests, tokens, pages_of_request, .. } = capacity;
        let layer =
            attn::Config::new(config.q_heads, config.head_dim, model.dtype, requests, tokens)
                .kv_heads(config.kv_heads)
                .page_size(PAGE_SIZE)
                .causal(true);
        let plans = |layer: attn::Config| -> Result<Plans> {
            let mut plans = Plans::new();
            for &mixer in &config.mixers {
                if let Mixer::Attention { window } = mixer
                    && !plans.contains_key(&window)
                {
                    plans.insert(window, Plan::new(stream, &layer.window(window))?);
                }
            }
            Ok(plans)
        };
        let integers = |shape: &[usize]| Buffer::new(stream.context(), DType::I32, shape);
        Ok(Self {
            stream,
            pass: Pass {
                model,
                filters,
                tokens: integers(&[tokens])?,
                q_offsets: integers(&[requests + 1])?,
                last_rows: integers(&[requests])?,
                kv_lens: integers(&[requests])?,
                seeds: Buffer::new(stream.context(), DType::I64, &[requests])?,
                table: integers(&[requests, pages_of_request])?,
                state_slots: integers(&[requests])?,
                has_state: integers(&[requests])?,
                logits: Buffer::new(stream.context(), DType::F32, &[requests, config.vocab_size])?,
            },
            mixed: plans(layer)?,
            decode: plans(layer.max_q_len(1))?,
            graphs: HashMap::new(),
            drawn: integers(&[DECODES_PER_SYNC * requests])?,
        })
    }

    /// Returns a token for each request, for each of one or more steps.
    pub fn run(&mut self, step: &Step) -> Result<Vec<i32>> {
        let (requests, has_graphs) = (step.kv_lens.len(), self.pass.model.backend.has_graphs());
        let steps = step.decodes.unwrap_or(1).min(if has_graphs { DECODES_PER_SYNC } else { 1 });
        self.pass.upload(step)?;
        for done in 0..steps {
            match step.decodes {
                None => self.pass.queue(&mut self.mixed, step)?,
                Some(_) if has_graphs => self.replay(step)?,
                Some(_) => self.pass.queue(&mut self.decode, step)?,
            }
            let drawn = self.drawn.narrow(0, done * requests..(done + 1) * requests)?;
            self.stream.copy(&rows(&self.pass.tokens, requests)?, &drawn)?;
        }
        let drawn = self.stream.read(&rows(&self.drawn, steps * requests)?)?;
        self.mixed.values().chain(self.decode.values()).try_for_each(Plan::check)?;
        self.stream.context().check()?;
        Ok(drawn)
    }

    fn replay(&mut self, step: &Step) -> Result<()> {
        let graph = match self.graphs.entry(step.kv_lens.len()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(self.stream.capture(|| self.pass.queue(&mut self.decode, step))?)
            }
        };
        // SAFETY: The graph uses only the buffers of `self.pass`, which wait for it when dropped.
        Ok(unsafe { graph.launch() }?)
    }

    /// One request's logits in the last step.
    pub fn logits(&self, request: usize) -> Result<Vec<f32>> {
        Ok(self.stream.read(&self.pass.logits.select(0, request)?)?)
    }
}
