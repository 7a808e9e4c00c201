//! Devices, inputs, and attention from candle's own ops.

use candle_core::{D, DType, Device, Result, Shape, Tensor};

pub const SCALE: f32 = 0.2;
pub const DTYPES: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

pub fn devices() -> Result<Vec<Device>> {
    let mut devices = vec![Device::Cpu];
    if cfg!(feature = "cuda") {
        devices.extend([Device::new_cuda(0)?, Device::new_cuda_with_stream(0)?]);
    }
    Ok(devices)
}

/// Values in `[-2, 2)` that depend on `seed` alone.
pub fn values(seed: u64, shape: impl Into<Shape>, dtype: DType, device: &Device) -> Result<Tensor> {
    let (shape, mut state) = (shape.into(), seed);
    let mut next = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 40) as f32 / (1 << 22) as f32 - 2.
    };
    let data: Vec<f32> = (0..shape.elem_count()).map(|_| next()).collect();
    Tensor::from_vec(data, shape, &Device::Cpu)?.to_dtype(dtype)?.to_device(device)
}

pub fn slopes(device: &Device) -> Result<Tensor> {
    Tensor::new(&[0.5f32, 0.25, 0.125, 0.0625], device)
}

fn exact(tensor: &Tensor) -> Result<Tensor> {
    tensor.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.contiguous()
}

/// Attention in f32 on the CPU, with the whole matrix of scores.
#[derive(Clone, Copy, Default)]
pub struct Plain<'a> {
    pub left: Option<usize>,
    pub right: Option<usize>,
    pub slopes: Option<&'a Tensor>,
    pub softcap: Option<f64>,
}

impl Plain<'_> {
    pub fn causal(causal: bool) -> Self {
        Self { right: causal.then_some(0), ..Self::default() }
    }

    /// One sequence: each tensor is `[tokens, heads, head_size]`.
    pub fn sequence(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let ((q_len, heads, _), (kv_len, kv_heads, v_dim)) = (q.dims3()?, v.dims3()?);
        if q_len == 0 || kv_len == 0 {
            return Tensor::zeros((q_len, heads, v_dim), DType::F32, &Device::Cpu);
        }
        let by_head = |x: &Tensor| exact(x)?.transpose(0, 1)?.contiguous();
        let groups = (0..heads).map(|head| (head * kv_heads / heads) as u32);
        let groups = Tensor::from_iter(groups, &Device::Cpu)?;
        let (k, v) = (by_head(k)?.index_select(&groups, 0)?, by_head(v)?.index_select(&groups, 0)?);

        let matrix = |cell: &dyn Fn(i128) -> f32| {
            let first = kv_len as i128 - q_len as i128;
            let row = |p| (0..kv_len as i128).map(move |j| cell(j - p));
            let cells = (first..kv_len as i128).flat_map(row).collect();
            Tensor::from_vec(cells, (q_len, kv_len), &Device::Cpu)
        };
        let within = |size: Option<usize>, distance| size.is_none_or(|s| distance <= s as i128);
        let seen =
            matrix(&|ahead| f32::from(within(self.left, -ahead) && within(self.right, ahead)))?;

        let mut scores = (by_head(q)?.matmul(&k.t()?)? * f64::from(SCALE))?;
        if let Some(cap) = self.softcap {
            scores = ((scores / cap)?.tanh()? * cap)?;
        }
        if let Some(slopes) = self.slopes {
            let distances = matrix(&|ahead| ahead.abs() as f32)?;
            scores =
                (scores - exact(slopes)?.reshape((heads, 1, 1))?.broadcast_mul(&distances)?)?;
        }
        let scores = scores.broadcast_add(&((&seen - 1.)? * 1e30)?)?;
        let weights = candle_nn::ops::softmax(&scores, D::Minus1)?.broadcast_mul(&seen)?;
        weights.matmul(&v)?.transpose(0, 1)
    }

    pub fn dense(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let each = (0..q.dim(0)?).map(|i| self.sequence(&q.get(i)?, &k.get(i)?, &v.get(i)?));
        Tensor::stack(&each.collect::<Result<Vec<_>>>()?, 0)
    }

    pub fn varlen(
        &self,
        [q, k, v]: [&Tensor; 3],
        q_ends: &[u32],
        k_ends: &[u32],
    ) -> Result<Tensor> {
        let rows = |x: &Tensor, at: &[u32]| x.narrow(0, at[0] as usize, (at[1] - at[0]) as usize);
        let each =
            q_ends.windows(2).zip(k_ends.windows(2)).filter(|(at, _)| at[0] < at[1]).map(
                |(q_at, k_at)| self.sequence(&rows(q, q_at)?, &rows(k, k_at)?, &rows(v, k_at)?),
            );
        Tensor::cat(&each.collect::<Result<Vec<_>>>()?, 0)
    }
}

pub fn elements(tensor: &Tensor) -> Result<Vec<f32>> {
    exact(tensor)?.flatten_all()?.to_vec1()
}

/// Values are below 2. A 16-bit result may be off by one rounding of the weights and one of itself.
#[track_caller]
pub fn assert_close(got: &Tensor, want: &Tensor) -> Result<()> {
    let tolerance = match got.dtype() {
        DType::F16 => 2e-3,
        DType::BF16 => 1.6e-2,
        _ => 1e-5,
    };
    assert_eq!(got.dims(), want.dims());
    for (i, (x, y)) in elements(got)?.into_iter().zip(elements(want)?).enumerate() {
        assert!((x - y).abs() <= tolerance, "element {i} of {got:?} is {x}, not {y}");
    }
    Ok(())
}
