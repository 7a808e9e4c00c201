//! Serves a Llama, Mistral or Qwen model with libattn and a matrix product.
//!
//! `engine` picks each step's batch, `runner` puts it on the device, and `model` is the forward
//! pass, with `attention` and `delta` for its two kinds of layer. The rest reads files and prints.

mod attention;
mod backend;
mod chat;
mod config;
mod delta;
mod engine;
mod family;
mod files;
mod linear;
mod model;
mod options;
mod report;
mod rope;
mod runner;
mod views;
mod weights;

use std::process::ExitCode;

use anyhow::{Context, Error, Result, ensure};
use attn::{Arch, DType, Device};
use clap::Parser;
use tokenizers::Tokenizer;

use crate::attention::PAGE_SIZE;
use crate::backend::Backend;
use crate::chat::Chat;
use crate::config::Config;
use crate::engine::{Engine, Request};
use crate::files::{Files, read_text};
use crate::model::{Capacity, Model};
use crate::options::Options;
use crate::report::Format;
use crate::runner::Runner;
use crate::weights::Weights;

fn main() -> ExitCode {
    if let Err(error) = run(&Options::parse()) {
        eprintln!("llama: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run(options: &Options) -> Result<()> {
    let prompts = options.all_prompts()?;
    let files = Files::open(&options.model)?;
    let config = Config::load(&files)?;
    let tokenizer = load_tokenizer(&files)?;
    let chat = options.chat.then(|| Chat::load(&files)).transpose().context("--chat")?;
    let mut requests = make_requests(&prompts, &tokenizer, chat.as_ref(), &config, options)?;
    let end_of_turn = chat.and_then(|chat| tokenizer.token_to_id(&chat.eos_token?));
    let stop_tokens = [&config.stop_tokens, end_of_turn.as_slice()].concat();
    let capacity = capacity_for(&requests, options);

    let (device, dtype) = choose_device(&config, options)?;
    let backend = Backend::new(device)?;
    let weights = Weights::open(&files, &backend.stream, dtype)?;
    let model = Model::load(&backend, &config, weights, capacity)?;
    let mut engine = Engine {
        runner: Runner::new(model, capacity, options.filters)?,
        capacity,
        stop_tokens: if options.ignore_eos { &[] } else { &stop_tokens },
        keep_logits: options.logits,
    };
    if device != Device::Cpu {
        engine.warm_up(&requests[0])?;
    }

    let format = match requests.len() {
        _ if options.json => Format::Json,
        1 => Format::Stream,
        _ => Format::Texts,
    };
    report::serve(&mut engine, &mut requests, &tokenizer, format)?;
    report::explain_empty_answers(&requests, &tokenizer, engine.stop_tokens, options.chat)
}

fn load_tokenizer(files: &Files) -> Result<Tokenizer> {
    let path = files.get("tokenizer.json")?;
    let mut tokenizer: Tokenizer = read_text(&path, |text| text.parse().map_err(Error::msg))?;
    tokenizer.with_padding(None).with_truncation(None).map_err(Error::msg)?;
    Ok(tokenizer)
}

fn make_requests(
    prompts: &[String],
    tokenizer: &Tokenizer,
    chat: Option<&Chat>,
    config: &Config,
    options: &Options,
) -> Result<Vec<Request>> {
    let limits = [
        (config.max_position_embeddings, "the model's context"),
        (options.cache_tokens, "--cache-tokens"),
    ];
    let mut requests = Vec::new();
    for (number, prompt) in (1..).zip(prompts) {
        let encoding = match chat {
            Some(chat) => tokenizer.encode(chat.prompt(prompt).context("--chat")?, false),
            None => tokenizer.encode(prompt.as_str(), true),
        };
        let tokens = encoding.map_err(Error::msg)?.get_ids().to_vec();
        ensure!(!tokens.is_empty(), "prompt {number} is empty");
        let seed = i64::from(options.seed) + number - 1;
        let request = Request::new(tokens, options.max_tokens.get(), seed);
        for (limit, name) in limits {
            ensure!(
                request.max_len <= limit,
                "prompt {number} cannot fit: it has {} tokens, --max-tokens is {}, and {name} is \
                 {limit}",
                request.prompt_len,
                options.max_tokens
            );
        }
        requests.push(request);
    }
    Ok(requests)
}

/// What the options allow, and no more than these requests can use.
fn capacity_for(requests: &[Request], options: &Options) -> Capacity {
    let pages = requests.iter().map(Request::pages_needed);
    let tokens = options.chunk.get().min(requests.iter().map(|request| request.prompt_len).sum());
    Capacity {
        requests: options.batch.get().min(requests.len()).min(tokens),
        tokens,
        pages: options.cache_tokens.div_ceil(PAGE_SIZE).min(pages.clone().sum()),
        pages_of_request: pages.max().unwrap_or(0),
    }
}

fn first_gpu_or_cpu() -> Device {
    let Err(error) = Device::cuda_count() else { return Device::Cuda(0) };
    eprintln!("using the CPU, because no GPU can be used: {}", error.message);
    Device::Cpu
}

fn choose_device(config: &Config, options: &Options) -> Result<(Device, DType)> {
    let device = if options.cpu { Device::Cpu } else { first_gpu_or_cpu() };
    let info = device.describe()?;
    let dtype = options.dtype.unwrap_or(match info.arch {
        Arch::Cpu => DType::F32,
        Arch::Sm75 => config.dtype.unwrap_or(DType::F16), // it has no bf16
        _ => config.dtype.unwrap_or(DType::BF16),
    });
    ensure!(device != Device::Cpu || dtype == DType::F32, "--dtype: the CPU computes in f32 alone");
    eprintln!("{} in {dtype} on {}", options.model, info.name);
    Ok((device, dtype))
}
