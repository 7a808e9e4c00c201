//! Continuous batching: which requests run in each step, and where their pages and states lie.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::attention::PAGE_SIZE;
use crate::model::Capacity;
use crate::runner::{Runner, Step};

pub struct Request {
    /// The prompt, then what has been generated.
    pub tokens: Vec<u32>,
    pub prompt_len: usize,
    pub max_len: usize,
    pub seed: i64,
    pub finished: bool,
    pub time_to_first_token: Duration,
    /// What the last token was drawn from, if the engine keeps that.
    pub logits: Vec<f32>,
    /// How many of `tokens` the cache holds.
    cached: usize,
    pages: Vec<i32>,
    /// Where every recurrent layer keeps its states.
    state_slot: i32,
}

impl Request {
    pub fn new(prompt: Vec<u32>, max_new_tokens: usize, seed: i64) -> Self {
        Self {
            prompt_len: prompt.len(),
            max_len: prompt.len().saturating_add(max_new_tokens),
            tokens: prompt,
            seed,
            finished: false,
            time_to_first_token: Duration::ZERO,
            logits: Vec::new(),
            cached: 0,
            pages: Vec::new(),
            state_slot: -1,
        }
    }

    pub fn generated(&self) -> &[u32] {
        &self.tokens[self.prompt_len..]
    }

    pub fn pages_needed(&self) -> usize {
        self.max_len.div_ceil(PAGE_SIZE)
    }

    fn pending(&self) -> &[u32] {
        &self.tokens[self.cached..]
    }
}

pub struct Engine<'a> {
    pub runner: Runner<'a>,
    pub capacity: Capacity,
    pub stop_tokens: &'a [u32],
    pub keep_logits: bool,
}

impl Engine<'_> {
    /// Completes the requests, each of which must fit the cache, and reports every new token.
    pub fn serve(
        &mut self,
        requests: &mut [Request],
        mut on_token: impl FnMut(&Request) -> Result<()>,
    ) -> Result<()> {
        let start = Instant::now();
        let mut free_pages: Vec<i32> = (0..self.capacity.pages.try_into()?).collect();
        let mut free_slots: Vec<i32> = (0..self.capacity.requests.try_into()?).collect();
        let mut waiting = requests.iter_mut().peekable();
        let mut running: Vec<&mut Request> = Vec::new();
        loop {
            // A request gets all its pages at once, so none is ever preempted.
            while self.has_room(&running)
                && let Some(request) =
                    waiting.next_if(|next| next.pages_needed() <= free_pages.len())
            {
                request.pages = free_pages.split_off(free_pages.len() - request.pages_needed());
                request.state_slot = free_slots.pop().expect("a batch with room has a free slot");
                running.push(request);
            }
            if running.is_empty() {
                return Ok(());
            }

            let step = self.next_step(&mut running);
            for drawn in self.runner.run(&step)?.chunks(running.len()) {
                for (request, &token) in running.iter_mut().zip(drawn) {
                    if request.cached >= request.prompt_len && !request.finished {
                        if request.generated().is_empty() {
                            request.time_to_first_token = start.elapsed();
                        }
                        self.append(request, token)?;
                        on_token(request)?;
                    }
                }
            }
            for (row, request) in running.iter_mut().enumerate().filter(|(_, r)| r.finished) {
                free_pages.append(&mut request.pages);
                free_slots.push(request.state_slot);
                if self.keep_logits {
                    request.logits = self.runner.logits(row)?;
                }
            }
            running.retain(|request| !request.finished);
        }
    }

    /// Serves one full batch of dummies no longer than `like`, so that cuBLAS loads its kernels and
    /// a graph is captured before any request waits for them.
    pub fn warm_up(&mut self, like: &Request) -> Result<()> {
        let Capacity { requests, tokens, .. } = self.capacity;
        let prompt = vec![0; like.prompt_len.min(tokens / requests)];
        let dummy = |_| Request::new(prompt.clone(), (like.max_len - like.prompt_len).min(2), 0);
        self.serve(&mut (0..requests).map(dummy).collect::<Vec<_>>(), |_| Ok(()))
    }

    fn has_room(&self, running: &[&mut Request]) -> bool {
        let pending: usize = running.iter().map(|request| request.pending().len()).sum();
        running.len() < self.capacity.requests && pending < self.capacity.tokens
    }

    /// Each request brings its pending tokens. Only the newest can have too many for a step.
    fn next_step(&self, running: &mut [&mut Request]) -> Step {
        let mut step = Step { q_offsets: vec![0], ..Step::default() };
        if running.iter().all(|request| !request.generated().is_empty()) {
            step.decodes = running.iter().map(|r| r.max_len - r.tokens.len()).min();
        }
        for request in running {
            let count = request.pending().len().min(self.capacity.tokens - step.tokens.len());
            step.tokens.extend(request.pending()[..count].iter().map(|&token| token as i32));
            step.state_slots.push(request.state_slot);
            step.has_state.push((request.cached > 0).into());
            request.cached += count;
            step.q_offsets.push(step.tokens.len() as i32);
            step.last_rows.push(step.tokens.len() as i32 - 1);
            step.kv_lens.push(request.cached as i32);
            step.seeds.push(request.seed);
            step.table.extend(&request.pages);
            step.table.resize(step.kv_lens.len() * self.capacity.pages_of_request, -1);
        }
        step
    }

    fn append(&self, request: &mut Request, token: i32) -> Result<()> {
        let token =
            token.try_into().ok().context("the logits are not numbers; try another --dtype")?;
        request.cached = request.tokens.len();
        request.tokens.push(token);
        request.finished =
            self.stop_tokens.contains(&token) || request.tokens.len() == request.max_len;
        Ok(())
    }
}
