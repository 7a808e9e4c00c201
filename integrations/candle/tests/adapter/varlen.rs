use candle_attn::*;
use candle_core::{DType, Device, Result, Tensor};

use crate::support::*;

/// Prefill, a sequence with no queries, decode, one with no keys, and a chunk after a prefix.
const Q_ENDS: &[u32] = &[0, 17, 17, 18, 20, 25];
const K_ENDS: &[u32] = &[0, 17, 20, 60, 60, 72];

fn inputs(dtype: DType, device: &Device) -> Result<[Tensor; 5]> {
    let (q, kv) = (values(1, (25, 4, 64), dtype, device)?, values(2, (72, 4, 64), dtype, device)?);
    let (k, v) = (kv.narrow(1, 0, 2)?, kv.narrow(1, 2, 2)?);
    Ok([q, k, v, Tensor::new(Q_ENDS, device)?, Tensor::new(K_ENDS, device)?])
}

#[test]
fn every_function_matches_plain_attention() -> Result<()> {
    for device in &devices()? {
        for dtype in DTYPES {
            let ([q, k, v, sq, sk], slopes) = (&inputs(dtype, device)?, &slopes(device)?);
            let check =
                |out, plain: Plain| assert_close(&out, &plain.varlen([q, k, v], Q_ENDS, K_ENDS)?);
            for causal in [false, true] {
                let plain = Plain::causal(causal);
                check(flash_attn_varlen(q, k, v, sq, sk, 17, 40, SCALE, causal)?, plain)?;
                let out = flash_attn_varlen_alibi(q, k, v, slopes, sq, sk, 17, 40, SCALE, causal)?;
                check(out, Plain { slopes: Some(slopes), ..plain })?;
            }
            let (left, right) = (Some(4), Some(2));
            let plain = Plain { left, right, ..Plain::default() };
            check(flash_attn_varlen_windowed(q, k, v, sq, sk, 17, 40, SCALE, left, right)?, plain)?;
            let out = flash_attn_varlen_alibi_windowed(
                q, k, v, slopes, sq, sk, 17, 40, SCALE, left, right,
            )?;
            check(out, Plain { slopes: Some(slopes), ..plain })?;
            let out = flash_attn_varlen_alibi_windowed_softcap(
                q, k, v, None, sq, sk, 17, 40, SCALE, left, right, 2.,
            )?;
            check(out, Plain { softcap: Some(2.), ..plain })?;
        }
    }
    Ok(())
}

#[test]
fn lengths_may_be_signed_or_strided() -> Result<()> {
    for device in &devices()? {
        let [q, k, v, sq, sk] = &inputs(DType::F16, device)?;
        let want = Plain::causal(true).varlen([q, k, v], Q_ENDS, K_ENDS)?;
        let columns = Tensor::stack(&[sq, sk], 1)?;
        let as_i32 = Tensor::from_iter(Q_ENDS.iter().map(|&end| end as i32), device)?;
        let twice = Q_ENDS.iter().flat_map(|&end| [end as i32; 2]);
        let strided_i32 = Tensor::from_iter(twice, device)?.reshape(((), 2))?.get_on_dim(1, 1)?;
        for (sq, sk) in [
            (strided_i32, sk.clone()),
            (as_i32, sk.to_dtype(DType::I64)?),
            (columns.get_on_dim(1, 0)?, columns.get_on_dim(1, 1)?),
        ] {
            assert_close(&flash_attn_varlen(q, k, v, &sq, &sk, 17, 40, SCALE, true)?, &want)?;
        }
    }
    Ok(())
}

#[test]
fn keys_may_start_late_and_spare_queries_get_zeros() -> Result<()> {
    for device in &devices()? {
        let [q, k, v, ..] = &inputs(DType::F16, device)?;
        let (q_ends, k_ends) = (&[0, 3, 10], &[5, 9, 30]);
        let (sq, sk) = (&Tensor::new(q_ends, device)?, &Tensor::new(k_ends, device)?);
        let want = Plain::default().varlen([q, k, v], q_ends, k_ends)?.pad_with_zeros(0, 0, 15)?;
        assert_close(&flash_attn_varlen(q, k, v, sq, sk, 7, 21, SCALE, false)?, &want)?;
    }
    Ok(())
}
