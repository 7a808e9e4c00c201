//! The contexts, streams and plans that callers never see.
//!
//! The process has one context for each device. Streams and plans belong to a thread, because
//! `Device::new_cuda` uses CUDA's per-thread stream, whose one handle means another stream in each
//! thread. libattn orders a plan's work by that handle, so threads that shared a plan would race.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{LazyLock, Mutex, PoisonError};

use attn::{Arch, Context, ContextOptions, Plan, Stream};
use candle_core::{Device, Result, bail};

use crate::argument::from_library;
use crate::attention::PlanKey;

/// The most plans that a thread keeps for a stream. The least recently used one makes room.
const MAX_PLANS: usize = 32;

/// The environment variable that makes a GPU run an older one's kernels.
const ARCH_CAP: &str = "CANDLE_ATTN_ARCH_CAP";

/// One thread's use of one of candle's streams.
pub(crate) struct Queue {
    stream: Stream,
    /// The most recently used is last.
    plans: Vec<(PlanKey, Plan)>,
    /// A fault of a plan that was dropped before [`synchronize`] could report it.
    unreported: attn::Result<()>,
}

pub(crate) fn library_device(device: &Device) -> Result<attn::Device> {
    match device {
        Device::Cpu => Ok(attn::Device::Cpu),
        #[cfg(feature = "cuda")]
        Device::Cuda(cuda) => Ok(attn::Device::Cuda(cuda.cuda_stream().context().ordinal())),
        _ => bail!(
            "candle-attn runs on the CPU, and on CUDA with its feature `cuda`; the tensors are on \
             {:?}",
            device.location()
        ),
    }
}

/// The options for a value of [`ARCH_CAP`].
fn capped(cap: &str) -> Result<ContextOptions> {
    let arch = match cap {
        "" => return Ok(ContextOptions::new()),
        "sm75" => Arch::Sm75,
        "sm80" => Arch::Sm80,
        "sm86" => Arch::Sm86,
        "sm89" => Arch::Sm89,
        _ => bail!("candle-attn: {ARCH_CAP} is {cap:?}, not sm75, sm80, sm86 or sm89"),
    };
    Ok(ContextOptions::new().arch_cap(arch))
}

fn new_context(device: attn::Device) -> Result<Context> {
    let cap = std::env::var_os(ARCH_CAP).filter(|_| device != attn::Device::Cpu);
    let options = capped(&cap.unwrap_or_default().to_string_lossy())?;
    Context::with_options(device, &options).map_err(from_library)
}

fn shared_context(device: attn::Device) -> Result<Context> {
    static CONTEXTS: LazyLock<Mutex<HashMap<attn::Device, Context>>> =
        LazyLock::new(Mutex::default);
    match CONTEXTS.lock().unwrap_or_else(PoisonError::into_inner).entry(device) {
        Entry::Occupied(entry) => Ok(entry.get().clone()),
        Entry::Vacant(entry) => Ok(entry.insert(new_context(device)?).clone()),
    }
}

fn stream_handle(device: &Device) -> attn::sys::attn_stream {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(cuda) => cuda.cuda_stream().cu_stream() as _,
        _ => 0,
    }
}

impl Queue {
    /// Runs `call` with this thread's queue for the device's stream.
    pub(crate) fn with<T>(device: &Device, call: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        thread_local! {
            static QUEUES: RefCell<HashMap<(attn::Device, u64), Queue>> = RefCell::default();
        }
        let (location, handle) = (library_device(device)?, stream_handle(device));
        QUEUES.with_borrow_mut(|queues| match queues.entry((location, handle)) {
            Entry::Occupied(entry) => call(entry.into_mut()),
            Entry::Vacant(entry) => {
                let context = shared_context(location)?;
                // SAFETY: The stream is the device's, and the clone keeps it valid. So no other
                // stream can get its handle while this entry exists.
                let stream = unsafe { Stream::from_raw(&context, handle, device.clone()) };
                call(entry.insert(Self { stream, plans: Vec::new(), unreported: Ok(()) }))
            }
        })
    }

    pub(crate) fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Whether work is done on return, so that a call can report its own faults.
    pub(crate) fn is_synchronous(&self) -> bool {
        self.stream.context().device() == attn::Device::Cpu
    }

    pub(crate) fn plan(&mut self, key: &PlanKey) -> attn::Result<&mut Plan> {
        let entry = match self.plans.iter().rposition(|(known, _)| known == key) {
            Some(place) => self.plans.remove(place),
            None => (*key, Plan::new(&self.stream, &key.config())?),
        };
        if self.plans.len() == MAX_PLANS {
            let (_, oldest) = self.plans.remove(0);
            self.unreported = self.unreported.clone().and(oldest.check());
        }
        Ok(&mut self.plans.push_mut(entry).1)
    }

    /// Clears every fault, and returns the first.
    fn take_faults(&mut self) -> attn::Result<()> {
        let mut first = std::mem::replace(&mut self.unreported, Ok(()));
        for (_, plan) in &self.plans {
            first = first.and(plan.check());
        }
        first.and(self.stream.context().check())
    }
}

/// Waits for the device's stream, and reports a bad length, page or slot that a kernel has met.
///
/// On CUDA a call returns before its kernels read those values. A bad one is never followed: the
/// sequence's output is NaN, or the token is not stored. Call this in the thread that made the
/// calls. On the CPU each call reports its own faults, and this does nothing.
pub fn synchronize(device: &Device) -> Result<()> {
    Queue::with(device, |queue| {
        if queue.is_synchronous() {
            return Ok(());
        }
        queue.stream.sync().and_then(|()| queue.take_faults()).map_err(from_library)
    })
}

#[test]
fn an_unknown_cap_is_refused_by_name() {
    assert!(["", "sm75", "sm80", "sm86", "sm89"].into_iter().all(|cap| capped(cap).is_ok()));
    let message = capped("75").unwrap_err().to_string();
    assert!(message.contains(r#"CANDLE_ATTN_ARCH_CAP is "75""#), "{message}");
}
