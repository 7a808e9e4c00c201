//! Attention for LLM serving: safe bindings to libattn, on NVIDIA GPUs and on the CPU.
//!
//! A [`Plan`] computes attention for one kind of layer. The other operators are methods of
//! [`Stream`]. Each call takes an option struct whose `new` has what must be given, and whose other
//! methods set the fields of the same names in `attn.h`, which has the full rules. What is not set
//! has its default. A 0 that is set means 0 wherever that has a use, as in [`Batch::requests`], and
//! is otherwise the default too.
//!
//! ```
//! use attn::{Args, Batch, Cache, Config, Context, DType, Device, Layout, Plan, Stream, Tensor};
//!
//! let stream = Stream::new(&Context::new(Device::Cpu)?)?;
//! let mut plan = Plan::new(&stream, &Config::new(1, 2, DType::F32, 1, 1))?;
//!
//! // One query that likes its two keys equally, so its output is the mean of their values.
//! let q = Tensor::from_slice(&[1f32, 1.], &[1, 1, 2])?;
//! let k = Tensor::from_slice(&[1f32, 0., 0., 1.], &[2, 1, 2])?;
//! let v = Tensor::from_slice(&[2f32, 4., 6., 8.], &[2, 1, 2])?;
//! let mut out = [0f32; 2];
//!
//! plan.schedule(&Batch::new().requests(1).q_len(1).kv_len(2))?;
//! plan.run(
//!     &Cache::new(Layout::Ragged, &k).v(&v),
//!     &Args::new(&q, &Tensor::from_mut_slice(&mut out, &[1, 1, 2])?),
//! )?;
//! assert_eq!(out, [4., 6.]);
//! # Ok::<(), attn::Error>(())
//! ```
//!
//! # Memory and threads
//!
//! | Type | Is like | `Send` | `Sync` |
//! |---|---|---|---|
//! | [`Buffer`] | `Box<[Cell<T>]>` | yes | no |
//! | [`Tensor<'a>`] | `&'a [Cell<T>]` | no | no |
//! | [`Tensor<'a, ReadOnly>`] | `&'a [T]` | yes | yes |
//! | [`Context`], [`Stream`] | `Arc` | yes | yes |
//! | [`Plan`], [`Graph`] | `Box`, used through `&mut` | yes | yes |
//!
//! Operators work in place and on interleaved views, so they write through shared references, as
//! with a `Cell`. Work on the CPU is done when a call returns, and a [`Buffer`] on a GPU waits for
//! queued work before it is freed. So `unsafe` is left to where the GPU may use memory after its
//! borrow has ended: memory from elsewhere, [`Stream::copy_async`] and [`Graph::launch`].
//!
//! # Features
//!
//! - `cudarc` takes that crate's buffers and streams.
//! - `half` makes that crate's `f16` and `bf16` [`Element`]s.
#![warn(missing_docs)]

#[macro_use]
mod options;

mod batch;
mod buffer;
mod cache;
mod config;
mod context;
#[cfg(feature = "cudarc")]
mod cudarc;
mod dtype;
mod error;
mod layers;
mod plan;
mod queues;
mod recurrent;
mod sampling;
mod sparse;
mod stream;
mod support;
mod tensor;
mod version;
mod view;

pub use attn_sys as sys;

#[cfg(feature = "cudarc")]
pub use self::cudarc::*;
pub use self::{
    batch::*, buffer::*, cache::*, config::*, context::*, dtype::*, error::*, layers::*, plan::*,
    recurrent::*, sampling::*, sparse::*, stream::*, support::*, tensor::*, version::*,
};
