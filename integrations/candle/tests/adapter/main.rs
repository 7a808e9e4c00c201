//! Every test runs on the CPU. With the feature `cuda` it needs a GPU, and runs there too, on both
//! kinds of stream that candle has.

mod dense;
mod errors;
mod paged;
mod support;
mod threads;
mod varlen;
