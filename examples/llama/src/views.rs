//! Views of the buffers that hold a row for each token or request of a step.

use anyhow::{Result, ensure};
use attn::{Buffer, Tensor};

/// The first rows of a buffer.
pub fn rows(buffer: &Buffer, count: usize) -> attn::Result<Tensor<'_>> {
    buffer.narrow(0, 0..count)
}

/// Cuts a matrix's columns into consecutive parts, and views each as `[rows, heads, dim]`.
pub fn heads<'a, const N: usize>(
    matrix: &'a Tensor,
    parts: [[usize; 2]; N],
) -> Result<[Tensor<'a>; N]> {
    ensure!(matrix.desc().strides[1..] == [1], "only a matrix with packed rows has heads");
    let mut views = Vec::new();
    let mut start = 0;
    for [heads, dim] in parts {
        let mut part = matrix.narrow(1, start..start + heads * dim)?.desc();
        part.shape = vec![part.shape[0], heads, dim];
        part.strides = vec![part.strides[0], dim, 1];
        // SAFETY: These are the elements that `narrow` has checked, and `matrix` stays borrowed.
        views.push(unsafe { Tensor::from_raw(&part) }?);
        start += heads * dim;
    }
    Ok(views.try_into().expect("each part has a view"))
}
