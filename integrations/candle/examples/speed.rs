//! Times libattn beside attention from candle's own ops, and fails if their results differ.
//!
//! Usage: speed [BATCH TOKENS]
//!
//! The default is 32 sequences of 512 tokens. On a GPU the data is f16, and on the CPU f32.

use std::process::ExitCode;
use std::time::Instant;

use candle_core::{DType, Device, Error, Result, Tensor, bail};
use candle_nn::ops::softmax_last_dim;

/// The heads and head sizes of three encoders.
const MODELS: [(&str, usize, usize); 3] =
    [("MiniLM", 12, 32), ("BERT base", 12, 64), ("BERT large", 16, 64)];
const ROUNDS: usize = 3;

/// Takes and returns `[batch, tokens, heads, head_size]`, as `flash_attn` does.
fn plain_attention(qkv: &[Tensor; 3], scale: f32) -> Result<Tensor> {
    let [q, k, v] = qkv.each_ref().map(|x| x.transpose(1, 2)?.contiguous());
    let scores = (q?.matmul(&k?.t()?)? * f64::from(scale))?;
    softmax_last_dim(&scores)?.matmul(&v?)?.transpose(1, 2)?.contiguous()
}

/// Microseconds a call, with the host's work, in the median round.
fn time(device: &Device, call: impl Fn() -> Result<Tensor>) -> Result<f64> {
    // CUDA releases freed memory at each wait, so a round must be long enough to hide getting it back.
    let calls = if device.is_cuda() { 100 } else { 1 };
    call()?;
    let mut rounds = [0.; ROUNDS];
    for round in &mut rounds {
        device.synchronize()?;
        let start = Instant::now();
        (0..calls).try_for_each(|_| call().map(drop))?;
        device.synchronize()?;
        *round = start.elapsed().as_secs_f64() * 1e6 / f64::from(calls);
    }
    rounds.sort_by(f64::total_cmp);
    Ok(rounds[ROUNDS / 2])
}

/// NaN if any difference is NaN, which a maximum alone may drop.
fn largest_difference(got: &Tensor, want: &Tensor) -> Result<f32> {
    let differences = (got.to_dtype(DType::F32)? - want)?.abs()?;
    let sum = differences.sum_all()?.to_scalar::<f32>()?;
    if sum.is_nan() { Ok(sum) } else { differences.max_all()?.to_scalar() }
}

fn run(batch: usize, tokens: usize) -> Result<()> {
    let device = &Device::cuda_if_available(0)?;
    let (dtype, tolerance) = if device.is_cuda() { (DType::F16, 2e-3) } else { (DType::F32, 1e-5) };
    println!("{batch} x {tokens} tokens in {dtype:?} on {:?}\n", device.location());
    println!("| Model | Heads | Plain, µs | libattn, µs | Speed-up | Largest error |");
    println!("|---|---|--:|--:|--:|--:|");
    for (model, heads, head_size) in MODELS {
        let shape = (batch, tokens, heads, head_size);
        let draw = || Tensor::rand(-2f32, 2., shape, device)?.to_dtype(dtype);
        let (qkv, scale) = (&[draw()?, draw()?, draw()?], (head_size as f32).sqrt().recip());
        let attend = || candle_attn::flash_attn(&qkv[0], &qkv[1], &qkv[2], scale, false);

        let [q, k, v] = qkv.each_ref().map(|x| x.to_dtype(DType::F32));
        let error = largest_difference(&attend()?, &plain_attention(&[q?, k?, v?], scale)?)?;
        if error.is_nan() || error > tolerance {
            bail!("{model}: libattn is {error:e} from plain attention in f32");
        }
        let (plain, ours) = (time(device, || plain_attention(qkv, scale))?, time(device, attend)?);
        let ratio = plain / ours;
        println!(
            "| {model} | {heads} × {head_size} | {plain:.0} | {ours:.0} | {ratio:.1}× | {error:.1e} |"
        );
    }
    candle_attn::synchronize(device)
}

fn main() -> ExitCode {
    let sizes: Option<Vec<usize>> =
        std::env::args().skip(1).map(|size| size.parse().ok()).collect();
    let result = match sizes.as_deref() {
        Some([]) => run(32, 512),
        Some(&[batch, tokens]) if batch > 0 && tokens > 0 => run(batch, tokens),
        _ => Err(Error::msg("usage: speed [BATCH TOKENS]")),
    };
    result
        .inspect_err(|error| eprintln!("speed: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
