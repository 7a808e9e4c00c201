//! Copies weights from safetensors files to the device.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use attn::{Buffer, Context, DType, Stream, Tensor, TensorDesc};
use bytemuck::pod_collect_to_vec as collect;
use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;
use half::{bf16, f16};
use memmap2::{Mmap, MmapOptions};
use safetensors::tensor::{Dtype, Metadata, SafeTensors, TensorInfo};
use serde::Deserialize;

use crate::files::{Files, read_json};

struct Shard {
    bytes: Mmap,
    data_start: usize,
    tensors: Metadata,
}

impl Shard {
    fn open(path: &Path) -> Result<Self> {
        // SAFETY: As every loader of weights does, this trusts the file not to change meanwhile.
        let bytes = unsafe { MmapOptions::new().populate().map(&File::open(path)?)? };
        let (header_size, tensors) = SafeTensors::read_metadata(&bytes)?;
        Ok(Self { bytes, data_start: size_of::<u64>() + header_size, tensors })
    }
}

#[derive(Deserialize)]
struct Index {
    weight_map: HashMap<String, String>,
}

pub struct Weights<'a> {
    shards: Vec<Shard>,
    stream: &'a Stream,
    pub dtype: DType,
    /// How the names in the text model start, which differs if there is a vision model too.
    prefix: &'static str,
}

impl<'a> Weights<'a> {
    pub fn open(files: &Files, stream: &'a Stream, dtype: DType) -> Result<Self> {
        let paths = if let Some(path) = files.find("model.safetensors")? {
            vec![path]
        } else {
            let index = files.get("model.safetensors.index.json");
            let index: Index = read_json(&index.context("there is no model.safetensors")?)?;
            let names: BTreeSet<_> = index.weight_map.values().collect();
            names.into_iter().map(|name| files.get(name)).collect::<Result<_>>()?
        };
        let shards = paths.iter().map(|path| {
            Shard::open(path).with_context(|| format!("cannot read {}", path.display()))
        });
        let shards: Vec<Shard> = shards.collect::<Result<_>>()?;
        let nested =
            |shard: &Shard| shard.tensors.info("model.language_model.norm.weight").is_some();
        let prefix = if shards.iter().any(nested) { "model.language_model" } else { "model" };
        Ok(Self { shards, stream, dtype, prefix })
    }

    pub fn context(&self) -> &Context {
        self.stream.context()
    }

    /// The checkpoint's name for a part of the text model.
    pub fn in_model(&self, part: &str) -> String {
        format!("{}.{part}", self.prefix)
    }

    /// Stacks tensors, given by name and rows, whose rows all have one shape.
    pub fn stack(&self, parts: &[(&str, usize)], suffix: &str, row: &[usize]) -> Result<Buffer> {
        let shape = [&[parts.iter().map(|(_, rows)| rows).sum()], row].concat();
        let stack = Buffer::new(self.context(), self.dtype, &shape)?;
        let mut start = 0;
        for (name, rows) in parts {
            let name = format!("{name}.{suffix}");
            self.load(&name, &stack.narrow(0, start..start + rows)?).context(name)?;
            start += rows;
        }
        Ok(stack)
    }

    /// A vector that stays in f32, whatever the model computes in.
    pub fn f32_vector(&self, name: &str, length: usize) -> Result<Buffer> {
        let vector = Buffer::new(self.context(), DType::F32, &[length])?;
        self.load(name, &vector).context(name.to_owned())?;
        Ok(vector)
    }

    /// A tensor's description and bytes, if the checkpoint has it.
    pub fn find(&self, name: &str) -> Option<(&TensorInfo, &[u8])> {
        self.shards.iter().find_map(|shard| {
            let info = shard.tensors.info(name)?;
            Some((info, &shard.bytes[shard.data_start..][info.data_offsets.0..info.data_offsets.1]))
        })
    }

    fn load(&self, name: &str, to: &Tensor) -> Result<()> {
        let (info, bytes) = self.find(name).context("the checkpoint has no such tensor")?;
        let (shape, TensorDesc { shape: wanted, dtype, .. }) = (&info.shape, to.desc());
        ensure!(*shape == wanted, "its shape is {shape:?}, and config.json implies {wanted:?}");
        let values: Vec<f32> = match (info.dtype, dtype) {
            (Dtype::F32, DType::F32) | (Dtype::F16, DType::F16) | (Dtype::BF16, DType::BF16) => {
                return Ok(self
                    .stream
                    .write(bytes, &to.reinterpret(DType::U8, &[bytes.len()])?)?);
            }
            (Dtype::F32, _) => collect(bytes),
            (Dtype::F16, _) => collect::<_, f16>(bytes).to_f32_vec(),
            (Dtype::BF16, _) => collect::<_, bf16>(bytes).to_f32_vec(),
            (other, _) => bail!("its type is {other}, not F32, F16 or BF16"),
        };
        Ok(match dtype {
            DType::F16 => self.stream.write(&Vec::<f16>::from_f32_slice(&values), to),
            DType::BF16 => self.stream.write(&Vec::<bf16>::from_f32_slice(&values), to),
            _ => self.stream.write(&values, to),
        }?)
    }
}
