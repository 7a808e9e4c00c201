//! A linear layer: a matrix product, and perhaps a bias.

use anyhow::Result;
use attn::{Buffer, GatherArgs, Tensor};

use crate::backend::Backend;
use crate::views::rows;
use crate::weights::Weights;

pub struct Linear {
    weight: Buffer, // [outputs, inputs]
    bias: Option<Buffer>,
}

impl Linear {
    /// Takes the name and the outputs of each part. Layers that share an input become one.
    pub fn load(
        weights: &Weights,
        parts: &[(&str, usize)],
        inputs: usize,
        bias: bool,
    ) -> Result<Self> {
        Ok(Self {
            weight: weights.stack(parts, "weight", &[inputs])?,
            bias: bias.then(|| weights.stack(parts, "bias", &[])).transpose()?,
        })
    }
}

/// Applies linear layers to the tokens of a step.
pub struct Projector<'a> {
    pub backend: &'a Backend,
    zeros: Buffer, // one for each token
}

impl<'a> Projector<'a> {
    pub fn new(backend: &'a Backend, tokens: usize) -> Result<Self> {
        Ok(Self { backend, zeros: backend.stream.upload(&vec![0i32; tokens], &[tokens])? })
    }

    pub fn apply(&self, linear: &Linear, x: &Tensor, out: &Tensor) -> Result<()> {
        if let Some(bias) = &linear.bias {
            // A table of one row lays the bias down for the product to add to.
            let (count, width) = (x.desc().shape[0], bias.elements());
            let (table, out) = (bias.reshape(&[1, width])?, out.reshape(&[count, width])?);
            let zeros = rows(&self.zeros, count)?;
            self.backend.stream.gather(&GatherArgs::new(&table, &zeros, &out))?;
        }
        self.backend.matmul(x, &linear.weight, out, linear.bias.is_some())
    }
}
