//! Serves the requests, and prints their text and how long it took.

use std::io::{Write, stdout};
use std::time::Instant;

use anyhow::{Error, Result};
use indicatif::ProgressBar;
use serde_json::json;
use tokenizers::Tokenizer;

use crate::engine::{Engine, Request};

pub enum Format {
    /// The text of a single request, as it comes.
    Stream,
    Texts,
    Json,
}

pub fn serve(
    engine: &mut Engine,
    requests: &mut [Request],
    tokenizer: &Tokenizer,
    format: Format,
) -> Result<()> {
    let start = Instant::now();
    if let Format::Stream = format {
        let mut decoder = tokenizer.decode_stream(true);
        engine.serve(requests, |request| {
            let text =
                decoder.step(request.tokens[request.tokens.len() - 1]).map_err(Error::msg)?;
            write!(stdout(), "{}", text.unwrap_or_default())?;
            Ok(stdout().flush()?)
        })?;
    } else {
        let bar = ProgressBar::new(requests.len() as u64);
        engine.serve(requests, |request| {
            bar.inc(request.finished.into());
            Ok(())
        })?;
    }
    let seconds = start.elapsed().as_secs_f64();

    let text = |tokens| tokenizer.decode(tokens, true).map_err(Error::msg);
    let mut results = Vec::new();
    for request in &*requests {
        let (prompt, generated) = request.tokens.split_at(request.prompt_len);
        match format {
            Format::Stream => writeln!(stdout())?,
            Format::Texts => writeln!(stdout(), "> {}\n{}\n", text(prompt)?, text(generated)?)?,
            Format::Json => results.push(json!({
                "prompt_tokens": prompt,
                "tokens": generated,
                "text": text(generated)?,
                "seconds_to_first_token": request.time_to_first_token.as_secs_f64(),
                "logits": request.logits,
            })),
        }
    }
    if let Format::Json = format {
        writeln!(stdout(), "{}", json!({"seconds": seconds, "requests": results}))?;
    }
    print_speed(requests, seconds);
    Ok(())
}

/// Names the tokens of each answer that shows no text, and what ended it.
pub fn explain_empty_answers(
    requests: &[Request],
    tokenizer: &Tokenizer,
    stop_tokens: &[u32],
    is_chat: bool,
) -> Result<()> {
    for (number, request) in (1..).zip(requests) {
        let text = |skip_special| tokenizer.decode(request.generated(), skip_special);
        if !text(true).map_err(Error::msg)?.trim().is_empty() {
            continue;
        }
        let ending = match request.generated().iter().any(|token| stop_tokens.contains(token)) {
            false => "before --max-tokens stopped it",
            true if is_chat => "which ends its text",
            true => "which ends its text; a chat model needs --chat",
        };
        let written = text(false).map_err(Error::msg)?;
        eprintln!("answer {number} is empty: the model wrote only {written:?}, {ending}");
    }
    Ok(())
}

fn print_speed(requests: &[Request], seconds: f64) {
    let tokens: usize = requests.iter().map(|request| request.generated().len()).sum();
    let mut waits: Vec<_> = requests.iter().map(|request| request.time_to_first_token).collect();
    waits.sort();
    eprintln!(
        "{tokens} tokens in {seconds:.2} s: {:.1} tokens/s; \
         time to first token: median {:.1?}, longest {:.1?}",
        tokens as f64 / seconds,
        waits[waits.len() / 2],
        waits[waits.len() - 1],
    );
}
