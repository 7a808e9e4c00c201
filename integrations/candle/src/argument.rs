//! Checks of the caller's tensors, and errors that name them.

use attn::Fault;
use candle_core::{DType, Device, Error, Result, Shape, Tensor};

pub(crate) const FLOATS: &[DType] = &[DType::F32, DType::F16, DType::BF16];
pub(crate) const INTEGERS: &[DType] = &[DType::U32, DType::I32, DType::I64];

/// `error` inside an [`Error::Context`] that names the argument.
pub(crate) fn blame(name: &str, error: Error) -> Error {
    error.context(format!("candle-attn: argument `{name}`")).bt()
}

pub(crate) fn invalid(name: &str, reason: impl Into<String>) -> Error {
    blame(name, Error::Msg(reason.into()))
}

/// An error of libattn's. For a fault, it names the argument that held the bad value.
pub(crate) fn from_library(error: attn::Error) -> Error {
    let name = match error.fault {
        Some(Fault::QOffsets | Fault::TokenCount) => "seqlens_q",
        Some(Fault::KvLen | Fault::Table) => "seqlens_k` or `context_lens",
        Some(Fault::PageId) => "block_table",
        Some(Fault::Slot) => "slot_mapping",
        _ => return Error::wrap(error),
    };
    blame(name, Error::Wrapped(Box::new(error)))
}

/// A tensor, and the name that the caller knows it by.
#[derive(Clone, Copy)]
pub(crate) struct Argument<'a>(pub(crate) &'static str, pub(crate) &'a Tensor);

impl Argument<'_> {
    /// Checks that it is on `first`'s device and has one of `dtypes`, and returns its `RANK` axes.
    pub(crate) fn check<const RANK: usize>(
        self,
        first: &Tensor,
        dtypes: &[DType],
    ) -> Result<[usize; RANK]> {
        let Self(name, tensor) = self;
        if !tensor.device().same_device(first.device()) {
            let (lhs, rhs) = (first.device().location(), tensor.device().location());
            return Err(blame(name, Error::DeviceMismatchBinaryOp { lhs, rhs, op: "attention" }));
        }
        let got = tensor.dtype();
        if !dtypes.contains(&got) {
            let error = Error::UnexpectedDType { msg: "wrong dtype", expected: dtypes[0], got };
            return Err(blame(name, error));
        }
        tensor.dims().try_into().map_err(|_| {
            let (got, shape) = (tensor.rank(), tensor.shape().clone());
            blame(name, Error::UnexpectedNumberOfDims { expected: RANK, got, shape })
        })
    }

    /// As [`check`](Self::check), for a tensor whose whole shape is known.
    pub(crate) fn check_shape<const RANK: usize>(
        self,
        first: &Tensor,
        dtypes: &[DType],
        expected: [usize; RANK],
    ) -> Result<()> {
        self.check::<RANK>(first, dtypes)?;
        self.has_shape(&expected)
    }

    pub(crate) fn has_shape(self, expected: &[usize]) -> Result<()> {
        if self.1.dims() == expected {
            return Ok(());
        }
        let (expected, got) = (Shape::from(expected), self.1.shape().clone());
        Err(blame(self.0, Error::UnexpectedShape { msg: "wrong shape".into(), expected, got }))
    }

    /// Checks a pool of pages, which is too large to copy into another layout at each call.
    pub(crate) fn has_packed_channels(self) -> Result<()> {
        if has_packed_rows(self.1) {
            return Ok(());
        }
        let strides = self.1.stride();
        Err(invalid(self.0, format!("the last axis needs stride 1, but strides are {strides:?}")))
    }
}

fn has_packed_rows(tensor: &Tensor) -> bool {
    tensor.stride().last() == Some(&1) || tensor.dims().last() == Some(&1)
}

/// The tensor itself if its last axis has stride 1, or else a contiguous copy.
pub(crate) fn with_packed_rows(tensor: &Tensor) -> Result<Tensor> {
    if has_packed_rows(tensor) {
        return Ok(tensor.clone());
    }
    // candle 0.11 has no CUDA kernel that copies strided i32.
    if tensor.dtype() == DType::I32 && tensor.device().is_cuda() {
        return tensor.to_device(&Device::Cpu)?.contiguous()?.to_device(tensor.device());
    }
    tensor.contiguous()
}
