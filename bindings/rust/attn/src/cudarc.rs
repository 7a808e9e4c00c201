//! cudarc's streams and buffers.

use std::ops::Deref;
use std::sync::Arc;

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};

use crate::{
    Context, Device, Element, Error, ReadOnly, Result, Stream, Tensor, TensorDesc, Writable,
};

impl Stream {
    /// Queues the context's work on a stream of cudarc's.
    pub fn from_cudarc(context: &Context, stream: Arc<CudaStream>) -> Result<Self> {
        let (theirs, ours) = (Device::Cuda(stream.context().ordinal()), context.device());
        if theirs != ours || !stream.context().is_primary() {
            return Err(Error::invalid(format!(
                "stream: is of a context on {theirs:?}, not of the primary one on {ours:?}"
            )));
        }
        // SAFETY: It is of the same device, and the `Arc` keeps it valid.
        Ok(unsafe { Self::from_raw(context, stream.cu_stream() as u64, stream) })
    }
}

/// A buffer or view of cudarc's as a packed [`Tensor`]. It takes part in cudarc's ordering of
/// streams: later work waits for what was queued on its stream before it was dropped.
#[derive(Debug)]
pub struct CudarcTensor<'a, A = Writable> {
    tensor: Tensor<'a, A>,
    _record: SyncOnDrop<'a>,
}

impl<'a> CudarcTensor<'a, ReadOnly> {
    /// Views `data` as an input.
    ///
    /// # Safety
    ///
    /// The tensor must be used on `stream` alone, and be dropped, not leaked. Otherwise cudarc may
    /// free the memory under queued work.
    pub unsafe fn new<T: Element>(
        data: &'a impl DevicePtr<T>,
        shape: &[usize],
        stream: &'a CudaStream,
    ) -> Result<Self> {
        let (device, bytes) = (data.stream().context().ordinal(), data.num_bytes());
        // SAFETY: It is borrowed, and the caller answers for the stream.
        unsafe { Self::view::<T>(device, data.device_ptr(stream), shape, bytes) }
    }
}

impl<'a> CudarcTensor<'a> {
    /// Views `data` as an input or output.
    ///
    /// # Safety
    ///
    /// As for [`new`](CudarcTensor::new).
    pub unsafe fn new_mut<T: Element>(
        data: &'a mut impl DevicePtrMut<T>,
        shape: &[usize],
        stream: &'a CudaStream,
    ) -> Result<Self> {
        let (device, bytes) = (data.stream().context().ordinal(), data.num_bytes());
        // SAFETY: It is borrowed exclusively, and the caller answers for the stream.
        unsafe { Self::view::<T>(device, data.device_ptr_mut(stream), shape, bytes) }
    }
}

impl<'a, A> CudarcTensor<'a, A> {
    unsafe fn view<T: Element>(
        device: usize,
        (address, _record): (u64, SyncOnDrop<'a>),
        shape: &[usize],
        bytes: usize,
    ) -> Result<Self> {
        let desc = TensorDesc::filling(Device::Cuda(device), T::DTYPE, address, shape, bytes)?;
        // SAFETY: The description covers just the memory that the caller vouches for.
        Ok(Self { tensor: unsafe { Tensor::from_raw(&desc)? }, _record })
    }
}

impl<'a, A> Deref for CudarcTensor<'a, A> {
    type Target = Tensor<'a, A>;

    fn deref(&self) -> &Self::Target {
        &self.tensor
    }
}
