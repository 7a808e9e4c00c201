//! The device, and the one thing that libattn leaves to others: the matrix product.

use anyhow::{Context as _, Result, ensure};
use attn::{Buffer, Context, DType, Device, Stream, Tensor, TensorDesc};
use cudarc::cublas::{CudaBlas, result::gemm_ex, sys};
use cudarc::driver::CudaContext;

const WORKSPACE_BYTES: usize = 32 << 20; // what cuBLAS recommends for sm90

pub struct Backend {
    pub stream: Stream,
    /// With a workspace of its own, cuBLAS allocates nothing in a graph.
    cublas: Option<(CudaBlas, Buffer)>,
}

impl Backend {
    pub fn new(device: Device) -> Result<Self> {
        let context = Context::new(device)?;
        let Device::Cuda(ordinal) = device else {
            return Ok(Self { stream: Stream::new(&context)?, cublas: None });
        };
        // SAFETY: This only tries to load the library.
        let found = unsafe { sys::is_culib_present() };
        ensure!(found, "cannot load cuBLAS: add its folder to LD_LIBRARY_PATH, or pass --cpu");
        let stream = CudaContext::new(ordinal)?.new_stream()?;
        let cublas = CudaBlas::new(stream.clone())?;
        let workspace = Buffer::new(&context, DType::U8, &[WORKSPACE_BYTES])?;
        let address = workspace.desc().address as _;
        // SAFETY: The workspace lives as long as the handle.
        unsafe { sys::cublasSetWorkspace_v2(*cublas.handle(), address, WORKSPACE_BYTES) }
            .result()?;
        let stream = Stream::from_cudarc(&context, stream)?;
        Ok(Self { stream, cublas: Some((cublas, workspace)) })
    }

    pub fn has_graphs(&self) -> bool {
        self.cublas.is_some()
    }

    /// `out = x * weight^T`, plus `out` if `add`. The three are packed, apart, and on the device.
    pub fn matmul(&self, x: &Tensor, weight: &Tensor, out: &Tensor, add: bool) -> Result<()> {
        let (m, n, k) = (x.desc().shape[0], weight.desc().shape[0], weight.desc().shape[1]);
        let [x, weight, out] =
            [x.reshape(&[m, k])?, weight.reshape(&[n, k])?, out.reshape(&[m, n])?]
                .map(|matrix| matrix.desc());
        let Some((cublas, _)) = &self.cublas else {
            assert!([&x, &weight, &out].iter().all(|matrix| matrix.dtype == DType::F32));
            // SAFETY: `reshape` has checked the sizes. Strides are by column, then by row.
            #[rustfmt::skip]
            unsafe {
                gemm::gemm(
                    m, n, k,
                    out.address as *mut f32, 1, n as isize, add,
                    x.address as _, 1, k as isize,
                    weight.address as _, k as isize, 1,
                    1.0, 1.0, false, false, false, gemm::Parallelism::Rayon(0),
                );
            };
            return Ok(());
        };
        let (m, n, k) = (m.try_into()?, n.try_into()?, k.try_into()?);
        let (alpha, beta) = (1f32, f32::from(add));
        // SAFETY: Likewise. cuBLAS is column-major, so it computes out^T = weight * x^T.
        #[rustfmt::skip]
        let queued = unsafe {
            gemm_ex(
                *cublas.handle(),
                sys::cublasOperation_t::CUBLAS_OP_T, sys::cublasOperation_t::CUBLAS_OP_N,
                n, m, k, (&raw const alpha).cast(),
                weight.address as _, cuda_type(&weight), k,
                x.address as _, cuda_type(&x), k, (&raw const beta).cast(),
                out.address as _, cuda_type(&out), n,
                sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        };
        queued.with_context(|| format!("cuBLAS cannot multiply in {}", x.dtype))
    }
}

fn cuda_type(tensor: &TensorDesc) -> sys::cudaDataType {
    match tensor.dtype {
        DType::F16 => sys::cudaDataType::CUDA_R_16F,
        DType::BF16 => sys::cudaDataType::CUDA_R_16BF,
        _ => sys::cudaDataType::CUDA_R_32F,
    }
}
