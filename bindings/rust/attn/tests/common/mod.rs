//! What the suites share. They run on `ATTN_TEST_TARGET`, or else on a GPU if there is one.
#![allow(dead_code)] // no suite uses all of it

use attn::{Arch, Buffer, Context, ContextOptions, DType, Device, Result, Stream};

fn context() -> Result<Context> {
    let capped =
        |arch| Context::with_options(Device::Cuda(0), &ContextOptions::new().arch_cap(arch));
    match std::env::var("ATTN_TEST_TARGET").unwrap_or_default().as_str() {
        "" if Device::cuda_count().is_ok_and(|count| count > 0) => Context::new(Device::Cuda(0)),
        "" | "cpu" => Context::new(Device::Cpu),
        "cuda" => Context::new(Device::Cuda(0)),
        "sm75" => capped(Arch::Sm75),
        "sm80" => capped(Arch::Sm80),
        "sm86" => capped(Arch::Sm86),
        "sm89" => capped(Arch::Sm89),
        other => panic!("ATTN_TEST_TARGET is {other:?}, not cpu, cuda, sm75, sm80, sm86 or sm89"),
    }
}

pub fn stream() -> Result<Stream> {
    Stream::new(&context()?)
}

pub fn output(stream: &Stream, dtype: DType, shape: &[usize]) -> Result<Buffer> {
    Buffer::new(stream.context(), dtype, shape)
}

/// Numbers in [-1, 1) that bf16 holds exactly.
pub fn noise(seed: u32, count: usize) -> Vec<f32> {
    let states = std::iter::successors(Some(seed), |state| {
        Some(state.wrapping_mul(1664525).wrapping_add(1013904223))
    });
    states.skip(2).take(count).map(|state| (state >> 24) as f32 / 128.0 - 1.0).collect()
}

#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(result: Result<T>, argument: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.starts_with(&format!("invalid argument: {argument}")), "{message}");
}

/// NaN matches NaN.
#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f64], tolerance: f64) {
    assert_eq!(actual.len(), expected.len());
    for (index, (&actual, expected)) in actual.iter().zip(expected).enumerate() {
        let error = (f64::from(actual) - expected).abs();
        let both_nan = actual.is_nan() && expected.is_nan();
        assert!(error <= tolerance || both_nan, "element {index} is {actual}, not {expected}");
    }
}
