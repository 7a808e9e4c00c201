//! Which keys a query sees, and what a fault leaves behind.

mod common;

use std::f32::consts::LN_2;

use attn::*;
use common::*;

const NAN: f64 = f64::NAN;

/// One head of one channel, queries of 0, and keys and values that count from 1. So an output is
/// the mean of `j + 1` over the keys that its query sees. Each of two requests has one page of 4.
struct Probe {
    stream: Stream,
    q: Buffer,
    pool: Buffer,
    pages: Buffer,
    indptr: Buffer,
    out: Buffer,
}

fn config() -> Config {
    Config::new(1, 1, DType::F32, 2, 4).page_size(4)
}

/// One query for each request, which has all four of its keys.
fn decode<'a>() -> Batch<'a> {
    Batch::new().requests(2).q_len(1).kv_len(4)
}

impl Probe {
    fn new(rows: usize) -> Result<Self> {
        let (stream, zeros) = (stream()?, vec![0f32; rows]);
        Ok(Self {
            q: stream.upload(&zeros, &[rows, 1, 1])?,
            pool: stream.upload(&[1f32, 2., 3., 4., 5., 6., 7., 8.], &[2, 4, 1, 1])?,
            pages: stream.upload(&[0, 1], &[2])?,
            indptr: stream.upload(&[0, 1, 2], &[3])?,
            out: stream.upload(&zeros, &[rows, 1, 1])?,
            stream,
        })
    }

    fn list<T: Element>(&self, values: &[T]) -> Result<Buffer> {
        self.stream.upload(values, &[values.len()])
    }

    fn args(&self) -> Args<'_> {
        Args::new(&self.q, &self.out)
    }

    fn with_cache(&self, call: impl FnOnce(&Cache) -> Result<()>) -> Result<()> {
        let ends = self.indptr.narrow(0, 1..3)?;
        let cache = Cache::new(Layout::Csr, &self.pool).v(&self.pool).pages(&self.pages);
        call(&cache.starts(&self.indptr).ends(&ends))
    }

    /// Checks the output of a new plan, and returns its fault.
    #[track_caller]
    fn gives(
        &self,
        config: Config,
        batch: Batch,
        args: Args,
        expected: &[f64],
    ) -> Result<Option<Fault>> {
        let mut plan = Plan::new(&self.stream, &config)?;
        plan.schedule(&batch)?;
        self.with_cache(|cache| plan.run(cache, &args))?;
        assert_close(&self.stream.read(&self.out)?, expected, 1e-5);
        Ok(plan.check().err().and_then(|error| error.fault))
    }

    fn slots(&self, batch: Batch) -> Result<Vec<i32>> {
        let (mut plan, slots) = (Plan::new(&self.stream, &config())?, self.list(&[9, 9])?);
        plan.schedule(&batch)?;
        self.with_cache(|cache| plan.slots(cache, &PlanSlotsArgs::new().slots(&slots)))?;
        self.stream.read(&slots)
    }
}

#[test]
fn a_request_ends_with_its_part_of_the_list() -> Result<()> {
    let probe = Probe::new(2)?;
    let kv_lens = probe.list(&[4, 4])?;
    let batch = Batch::new().q_len(1).kv_lens(&kv_lens);
    assert_eq!(probe.gives(config(), batch, probe.args(), &[2.5, 6.5])?, None);
    probe.stream.batch_advance(&BatchAdvanceArgs::new(&kv_lens.narrow(0, 0..1)?))?;
    assert_eq!(probe.gives(config(), batch, probe.args(), &[NAN, 6.5])?, Some(Fault::Table));
    assert_eq!(probe.slots(batch)?, [-1, 7]);
    Ok(())
}

#[test]
fn void_and_spoiled_rows_are_nan() -> Result<()> {
    let probe = Probe::new(2)?;
    let mut unscheduled = Plan::new(&probe.stream, &config())?;
    probe.with_cache(|cache| unscheduled.run(cache, &probe.args()))?;
    assert_close(&probe.stream.read(&probe.out)?, &[NAN, NAN], 0.0);
    assert_eq!(unscheduled.check().unwrap_err().fault, Some(Fault::NoSchedule));

    probe.stream.write(&[0, 99], &probe.pages)?;
    assert_eq!(probe.gives(config(), decode(), probe.args(), &[2.5, NAN])?, Some(Fault::PageId));

    let q_offsets = probe.list(&[0, 3])?;
    let batch = Batch::new().q_offsets(&q_offsets).kv_len(4);
    assert_eq!(probe.gives(config(), batch, probe.args(), &[NAN, NAN])?, Some(Fault::TokenCount));
    Ok(())
}

#[test]
fn an_output_over_an_input_is_refused() -> Result<()> {
    let probe = Probe::new(2)?;
    let page = probe.pool.select(0, 1)?;
    let keys = page.narrow(0, 1..3)?;
    for out in [&*probe.q, &keys] {
        assert_refused(probe.gives(config(), decode(), Args::new(&probe.q, out), &[]), "args.out");
    }
    let (table, ids) = (probe.pool.reshape(&[8, 1])?, probe.list(&[1, 0])?);
    let lookup = probe.stream.gather(&GatherArgs::new(&table, &ids, &table.narrow(0, 0..2)?));
    assert_refused(lookup, "gather.out");
    Ok(())
}

/// A root and its two children follow one key. A slope of ln 2 halves a weight with each step back.
#[test]
fn alibi_measures_a_tree_by_depth() -> Result<()> {
    let probe = Probe::new(3)?;
    let (mask, slopes) = (probe.list(&[0b0101_1001u8, 0b1])?, probe.list(&[LN_2])?);
    let positions = probe.list(&[1, 2, 2])?;
    let tree = config().mask_tail(true).takes_mask(true).takes_positions(true).takes_alibi(true);
    let batch = Batch::new().requests(1).q_len(3).kv_len(4).positions(&positions);
    let args = probe.args().mask(&mask).alibi_slopes(&slopes);
    assert_eq!(probe.gives(tree, batch, args, &[5. / 3., 17. / 7., 21. / 7.])?, None);
    Ok(())
}

#[test]
fn a_mask_may_have_one_row_or_one_column() -> Result<()> {
    let probe = Probe::new(2)?;
    let batch = Batch::new().requests(1).q_len(2).kv_len(4);
    let (row, column) = (probe.list(&[0b1100u8])?, probe.list(&[f32::NEG_INFINITY, 3.])?);
    let args = probe.args().mask(&row).mask_one_row(true);
    assert_eq!(probe.gives(config().takes_mask(true), batch, args, &[3.5, 3.5])?, None);
    let args = probe.args().mask(&column).mask_one_column(true);
    assert_eq!(probe.gives(config().takes_bias(true), batch, args, &[0., 2.5])?, None);
    Ok(())
}

#[test]
fn scales_multiply_even_when_they_are_zero() -> Result<()> {
    let probe = Probe::new(2)?;
    probe.stream.write(&[1f32, 1.], &probe.q)?;
    assert_eq!(probe.gives(config(), decode(), probe.args().scale(0.0), &[2.5, 6.5])?, None);
    assert_eq!(probe.gives(config(), decode(), probe.args().out_scale(0.0), &[0., 0.])?, None);

    let doubling = probe.list(&[LN_2])?; // the weights are 1, 2, 4 and 8
    let (config, args) = (config().takes_q_scales(true), probe.args().q_scales(&doubling));
    assert_eq!(probe.gives(config, decode(), args, &[49. / 15., 4. + 49. / 15.])?, None);
    Ok(())
}

#[test]
fn a_run_writes_its_new_keys() -> Result<()> {
    let probe = Probe::new(2)?;
    let new = probe.stream.upload(&[14f32, 22.], &[2, 1, 1])?;
    let mut plan = Plan::new(&probe.stream, &config().takes_new_kv(true))?;
    plan.schedule(&decode())?;
    probe.with_cache(|cache| plan.write_and_run(cache, &new, None, &probe.args()))?;
    assert_close(&probe.stream.read(&probe.out)?, &[5., 10.], 1e-5);
    assert_close(&probe.stream.read(&probe.pool)?, &[1., 2., 3., 14., 5., 6., 7., 22.], 0.);
    plan.check()
}

#[test]
fn a_batch_may_have_no_requests_queries_or_keys() -> Result<()> {
    let probe = Probe::new(2)?;
    let stale = probe.list(&[4, 4])?;
    let batch = Batch::new().q_len(1).kv_lens(&stale);
    assert_eq!(probe.slots(batch)?, [3, 7]);
    assert_eq!(probe.slots(batch.requests(0))?, [-1, -1]);
    assert_eq!(probe.slots(batch.q_len(0))?, [-1, -1]);
    probe.stream.write(&[9f32, 9.], &probe.out)?;
    assert_eq!(probe.gives(config(), decode().kv_len(0), probe.args(), &[0., 0.])?, None);
    Ok(())
}
