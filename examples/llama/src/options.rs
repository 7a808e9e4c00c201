//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use attn::DType;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::files::read_text;
use crate::runner::Filters;

/// Continues prompts with a Llama, Mistral or Qwen model, on the GPU or else the CPU.
#[derive(clap::Parser)]
pub struct Options {
    /// One prompt is streamed, and many are batched
    #[arg(value_name = "PROMPT", required_unless_present = "prompts_file")]
    prompts: Vec<String>,
    /// More prompts, one to a line, in UTF-8
    #[arg(long, value_name = "FILE")]
    prompts_file: Option<PathBuf>,
    /// Make each prompt a user's message, with the model's chat template
    #[arg(long)]
    pub chat: bool,
    /// A name on the Hugging Face Hub, or a folder
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    pub model: String,
    /// Leave the GPU alone
    #[arg(long)]
    pub cpu: bool,
    /// What to compute in [default: the checkpoint's type on a GPU, and f32 on the CPU]
    #[arg(long, value_parser = dtype_parser())]
    pub dtype: Option<DType>,

    /// The most new tokens for each prompt
    #[arg(long, default_value = "128")]
    pub max_tokens: NonZeroUsize,
    /// Go on after the model has ended its text
    #[arg(long)]
    pub ignore_eos: bool,
    #[command(flatten)]
    pub filters: Filters,
    /// The first prompt's seed; each later one has the next
    #[arg(long, default_value_t = 0)]
    pub seed: u32,

    /// The most requests in a step
    #[arg(long, default_value = "64")]
    pub batch: NonZeroUsize,
    /// The most tokens in a step; longer prompts take several
    #[arg(long, default_value = "2048")]
    pub chunk: NonZeroUsize,
    /// The most tokens in the KV cache
    #[arg(long, default_value_t = 32768)]
    pub cache_tokens: usize,

    /// Print the tokens, texts and times as JSON
    #[arg(long)]
    pub json: bool,
    /// Add the logits that each last token was drawn from
    #[arg(long, requires_all = ["json", "ignore_eos"])]
    pub logits: bool,
}

fn dtype_parser() -> impl TypedValueParser<Value = DType> {
    PossibleValuesParser::new(["f32", "f16", "bf16"]).map(|name| match name.as_str() {
        "f16" => DType::F16,
        "bf16" => DType::BF16,
        _ => DType::F32,
    })
}

impl Options {
    pub fn all_prompts(&self) -> Result<Vec<String>> {
        let mut prompts = self.prompts.clone();
        if let Some(path) = &self.prompts_file {
            let text = read_text(path, |text| Ok(text.to_owned())).context("--prompts-file")?;
            let lines = text.split(['\r', '\n']);
            prompts.extend(lines.filter(|line| !line.trim().is_empty()).map(String::from));
            ensure!(!prompts.is_empty(), "--prompts-file: {} has no prompts", path.display());
        }
        Ok(prompts)
    }
}
