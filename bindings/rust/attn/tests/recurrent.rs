//! The recurrent layers through the crate, against values worked out by hand.

mod common;

use attn::*;
use common::*;

#[test]
fn causal_conv_continues_from_its_state() -> Result<()> {
    let stream = stream()?;
    let (slots, offsets) = (stream.upload(&[1, 0], &[2])?, stream.upload(&[0, 2, 3], &[3])?);
    let has_state = stream.upload(&[1, 0], &[2])?;
    let batch = StateBatch::new(&slots).q_offsets(&offsets).has_state(&has_state);
    let x = stream.upload(&[1f32, 2., 3.], &[3, 1])?;
    let (weight, bias) = (stream.upload(&[10f32, 1.], &[1, 2])?, stream.upload(&[0.5f32], &[1])?);
    let state = stream.upload(&[f32::NAN, 7.], &[2, 1, 1])?;
    let out = output(&stream, DType::F32, &[3, 1])?;
    stream.causal_conv(&batch, &CausalConvArgs::new(&x, &weight, &state, &out).bias(&bias))?;
    assert_eq!(stream.read::<f32>(&out)?, [71.5, 12.5, 3.5]);
    assert_eq!(stream.read::<f32>(&state)?, [3., 2.]);
    Ok(())
}

#[test]
fn recur_stores_the_state_after_each_draft() -> Result<()> {
    let stream = stream()?;
    let (slots, accepted) = (stream.upload(&[0, 1], &[1, 2])?, stream.upload(&[2], &[1])?);
    let (k, v) = (stream.upload(&[1f32; 2], &[2, 1, 1])?, stream.upload(&[6f32, 8.], &[2, 1, 1])?);
    let halves = stream.upload(&[0.5f32; 2], &[2, 1])?;
    let state = stream.upload(&[f32::NAN, 4.], &[2, 1, 1, 1])?;
    let out = output(&stream, DType::F32, &[2, 1, 1])?;
    let args = RecurArgs::new(&k, &k, &v, &halves, &state, &out).decay(Decay::Factor).scale(2.);
    let batch = StateBatch::new(&slots).accepted(&accepted);
    assert_refused(stream.recur(&batch, &args), "recurrence.b");

    // Each token halves the state, and then moves it half of the way to its value.
    stream.recur(&batch, &args.b(&halves).no_sigmoid(true))?;
    assert_close(&stream.read(&state)?, &[4., 5.], 1e-5);
    assert_close(&stream.read(&out)?, &[8., 10.], 1e-5);
    Ok(())
}

#[test]
fn rms_norm_gates_before_it_norms() -> Result<()> {
    let stream = stream()?;
    let (x, gate) = (stream.upload(&[3f32, 5.], &[1, 2])?, stream.upload(&[50f32, -50.], &[1, 2])?);
    let weight = stream.upload(&[1f32; 2], &[2])?;
    let norm = RmsNormArgs::new(&x, &weight, &x).gate(&gate).gate_first(true).gate_sigmoid(true);
    stream.rms_norm(&norm)?;
    assert_close(&stream.read(&x)?, &[2f64.sqrt(), 0.], 1e-5);
    Ok(())
}

#[test]
fn recur_query_gives_the_tier() -> Result<()> {
    let (cpu, config) = (Target::new(Arch::Cpu), RecurConfig::new(128, DType::F32));
    assert_eq!(cpu.recur_query(&config.rule(Rule::Mamba2).v_dim(64))?.tier, Tier::Plain);
    assert_refused(cpu.recur_query(&config.state_dtype(DType::I8)), "config.state_dtype");
    Ok(())
}
