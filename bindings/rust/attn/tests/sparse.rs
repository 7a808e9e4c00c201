//! Learned sparse attention and grouped caches through the crate.

mod common;

use attn::*;
use common::*;

#[test]
fn top_k_lists_columns_or_slots() -> Result<()> {
    let stream = stream()?;
    let scores = stream.upload(&[5f32, 9., 5., f32::NAN, 1., 2., 3., 4.], &[2, 4])?;
    let (indices, values) =
        (output(&stream, DType::I32, &[2, 2])?, output(&stream, DType::F32, &[2, 2])?);
    let ranking = TopKArgs::new(&scores, &indices);
    stream.top_k(&ranking.values(&values))?;
    assert_eq!(stream.read::<i32>(&indices)?, [0, 1, 2, 3]);
    assert_eq!(stream.read::<f32>(&values)?, [5., 9., 3., 4.]);

    let (lengths, pages) = (stream.upload(&[4, 1], &[2])?, stream.upload(&[7, 0, 3, 0], &[2, 2])?);
    stream.top_k(&ranking.lengths(&lengths).pages(&pages).page_size(2))?;
    assert_eq!(stream.read::<i32>(&indices)?, [14, 15, 6, -1]);
    assert_refused(stream.top_k(&ranking.page_size(2)), "ranking.page_size");
    Ok(())
}

#[test]
fn compress_finishes_a_group_in_the_next_step() -> Result<()> {
    let stream = stream()?;
    let (slots, gate) = (stream.upload(&[0], &[1])?, stream.upload(&[0f32; 6], &[3, 2])?);
    let bias = stream.upload(&[0., 0., 0., 3f32.ln()], &[2, 2])?;
    let (state, out) =
        (output(&stream, DType::F32, &[1, 4, 2, 2])?, output(&stream, DType::F32, &[3, 1])?);
    let (entries, positions) =
        (output(&stream, DType::I32, &[3])?, output(&stream, DType::I32, &[3])?);
    let step = |x: [f32; 6], kv_len: i32| {
        let (x, kv_lens) = (stream.upload(&x, &[3, 2])?, stream.upload(&[kv_len], &[1])?);
        let args = CompressArgs::new(2, &x, &gate, &kv_lens, &slots, &state, &out);
        stream.compress(&args.overlap(true).bias(&bias).entries(&entries).positions(&positions))
    };

    // An entry weighs channel 0 of the group before by 1 and 1, and channel 1 of its own by 1 and 3.
    step([1., 4., 2., 8., 3., 6.], 3)?;
    assert_close(&stream.read(&out)?, &[0., 7., 0.], 1e-5);
    assert_eq!(stream.read::<i32>(&entries)?, [-1, 0, -1]);
    step([4., 5., 0., 2., 0., 1.], 6)?;
    assert_close(&stream.read(&out)?, &[4., 0., 2.], 1e-5);
    assert_eq!(stream.read::<i32>(&positions)?, [2, -1, 4]);
    Ok(())
}

const HEADS: usize = 16;
const KEYS: usize = 7;
const PAGE: usize = 4;
const TABLE: [i32; 2] = [1, 0];
const SLOTS: [i32; KEYS] = [4, 5, 6, 7, 0, 1, 2];

/// The three best keys of the last two tokens, from an indexer of two heads and two channels.
fn select(stream: &Stream, as_slots: bool) -> Result<Buffer> {
    let keys = [9f32, 0., 1., 0., 0., 3., 0., 0., 2., 0., 0., 5., 7., 0.];
    let pool = output(stream, DType::F32, &[2, PAGE, 1, 2])?;
    let (table, slots) = (stream.upload(&TABLE, &[1, 2])?, stream.upload(&SLOTS, &[KEYS])?);
    let cache = Cache::new(Layout::Table, &pool).pages(&table);
    stream.kv_write(&cache, &KvWriteArgs::new(&*stream.upload(&keys, &[KEYS, 1, 2])?, &slots))?;

    let config = IndexConfig::new(2, 2, DType::F32, 2, KEYS);
    let bytes = stream.context().target()?.index_query(&config)?.scratch_bytes;
    let (scratch, selected) =
        (output(stream, DType::U8, &[bytes])?, output(stream, DType::I32, &[2, 1, 3])?);
    let q = stream.upload(&[1f32, 0., 0., 1., 1., 0., 0., 1.], &[2, 2, 2])?;
    let weights = stream.upload(&[1f32, 1., 1., -1.], &[2, 2])?;
    let kv_lens = stream.upload(&[KEYS as i32], &[1])?;
    let args = IndexArgs::new(&q, &kv_lens, &scratch).weights(&weights).max_kv_len(KEYS);
    stream.index(&cache, &args.selected(&selected).slots(as_slots))?;
    Ok(selected)
}

/// Latent attention in fp64, of one head over some of the rows.
fn attend(q: &[f32], rows: &[f32], keys: &[usize]) -> Vec<f64> {
    let row = |key: usize| rows[key * 576..][..576].iter().map(|&x| f64::from(x));
    let score = |key| row(key).zip(q).map(|(k, &q)| k * f64::from(q)).sum::<f64>() / 24.;
    let weights: Vec<f64> = keys.iter().map(|&key| score(key).exp()).collect();
    let sum: f64 = weights.iter().sum();
    let term = |key: usize, channel: usize| f64::from(rows[key * 576 + channel]);
    let mean = |c| keys.iter().zip(&weights).map(|(&key, w)| w / sum * term(key, c)).sum();
    (0..512).map(mean).collect()
}

#[test]
fn attention_over_the_indexers_tokens_in_rows_of_656_bytes() -> Result<()> {
    let stream = stream()?;
    let pool = output(&stream, DType::E4M3, &[2, PAGE, 1, 656])?;
    let (words, halves) = (
        pool.reinterpret(DType::F32, &[2, PAGE, 1, 164])?,
        pool.reinterpret(DType::BF16, &[2, PAGE, 1, 328])?,
    );
    let (codes, scales, rotary) =
        (pool.narrow(3, 0..512)?, words.narrow(3, 128..132)?, halves.narrow(3, 264..328)?);
    let (table, slots) = (stream.upload(&TABLE, &[1, 2])?, stream.upload(&SLOTS, &[KEYS])?);
    let cache = Cache::new(Layout::Table, &codes).k_scales(&scales).k_tail(&rotary).pages(&table);
    let cache = cache.v(&codes).v_scales(&scales);

    // Each group has sevenths of its largest value, so its codes are exact multiples of 64.
    let mut rows = noise(1, KEYS * 576);
    for (i, x) in rows.iter_mut().enumerate() {
        let eighths = if i % 64 == 0 { 7. } else { (*x * 7.).round() };
        *x = eighths / (8 << (i % 576 / 128)) as f32;
    }
    stream.kv_write(&cache, &KvWriteArgs::new(&*stream.upload(&rows, &[KEYS, 1, 576])?, &slots))?;

    let queries = noise(2, 2 * HEADS * 576);
    let q = stream.upload(&queries, &[2, HEADS, 576])?;
    let best = [[0, 2, 5], [0, 4, 6]];
    let heads = queries.chunks(576).enumerate();
    let expected: Vec<_> = heads.flat_map(|(i, q)| attend(q, &rows, &best[i / HEADS])).collect();
    let layer = Config::new(HEADS, 576, DType::F32, 1, 2).kv_heads(1).v_dim(512).page_size(PAGE);
    let layer = layer.k_dtype(DType::E4M3).scale_group(128).tail_dtype(DType::BF16).page_budget(3);
    for (config, as_slots, listed) in [
        (layer.selection_size(1).causal(true), false, [0, 2, 5, 0, 4, 6]),
        (layer.selected_slots(true), true, [4, 6, 1, 4, 0, 2]),
    ] {
        let selected = select(&stream, as_slots)?;
        assert_eq!(stream.read::<i32>(&selected)?, listed);
        let out = output(&stream, DType::F32, &[2, HEADS, 512])?;
        let mut plan = Plan::new(&stream, &config)?;
        plan.schedule(&Batch::new().requests(1).q_len(2).kv_len(KEYS))?;
        plan.run(&cache, &Args::new(&q, &out).selected_pages(&selected))?;
        assert_close(&stream.read(&out)?, &expected, 1e-5);
        plan.check()?;
    }
    Ok(())
}

#[test]
fn values_may_have_a_tail_beside_ggmls_blocks() -> Result<()> {
    let stream = stream()?;
    let (blocks, tail) =
        (output(&stream, DType::Q4_0, &[1, 1, 18])?, output(&stream, DType::F32, &[1, 1, 32])?);
    let cache = Cache::new(Layout::Ragged, &blocks).k_tail(&tail).v(&blocks).v_tail(&tail);
    let row: Vec<_> = (0..64).map(|i| if i < 32 { i % 16 - 8 } else { i * 100 } as f32).collect();
    let (x, slots) = (stream.upload(&row, &[1, 1, 64])?, stream.upload(&[0], &[1])?);
    stream.kv_write(&cache, &KvWriteArgs::new(&x, &slots))?;

    let config = Config::new(1, 64, DType::F32, 1, 1).k_dtype(DType::Q4_0).tail_dtype(DType::F32);
    let (mut plan, out) = (Plan::new(&stream, &config)?, output(&stream, DType::F32, &[1, 1, 64])?);
    plan.schedule(&Batch::new().requests(1).q_len(1).kv_len(1))?;
    plan.run(&cache, &Args::new(&x, &out))?;
    assert_eq!(stream.read::<f32>(&out)?, row);
    Ok(())
}

/// Buffers and views count a shape in these sizes, so no view can end within a block unnoticed.
#[test]
fn an_element_of_a_grouped_format_is_a_byte() -> Result<()> {
    for dtype in [DType::E2M1X2, DType::E8M0, DType::Q8_0, DType::Q4_0] {
        assert_eq!(dtype.size(), 1);
    }
    let stream = stream()?;
    let short = output(&stream, DType::Q8_0, &[1, 1, 32])?;
    let (x, slots) = (stream.upload(&[0f32; 32], &[1, 1, 32])?, stream.upload(&[0], &[1])?);
    let cache = Cache::new(Layout::Ragged, &short);
    assert_refused(stream.kv_write(&cache, &KvWriteArgs::new(&x, &slots)), "cache.k");
    Ok(())
}
