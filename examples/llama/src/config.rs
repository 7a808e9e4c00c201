//! A model's `config.json`, read as transformers reads it. A setting that would change the results
//! is honoured or refused.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use attn::DType;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::family::{Family, Mixer};
use crate::files::{Files, read_json};
use crate::rope::Rope;

pub struct Config {
    pub q_heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub vocab_size: usize,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f32,
    pub tie_word_embeddings: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    /// Each head of q and k is normed before RoPE.
    pub qk_norm: bool,
    /// Attention's output is multiplied by the sigmoid of a gate, which `q_proj` also gives.
    pub output_gate: bool,
    /// Norms multiply by 1 + weight.
    pub one_plus_weight: bool,
    /// One for each layer.
    pub mixers: Vec<Mixer>,
    /// Present if any of them is `Mixer::Delta`.
    pub delta: Option<DeltaShape>,
    pub rope: Rope,
    /// The checkpoint's type, unless that is bf16 or not given.
    pub dtype: Option<DType>,
    pub stop_tokens: Vec<u32>,
}

/// The sizes of a layer of the gated delta rule.
#[derive(Clone, Copy)]
pub struct DeltaShape {
    pub qk_heads: usize,
    pub qk_dim: usize,
    pub v_heads: usize,
    pub v_dim: usize,
    pub conv_width: usize,
}

impl DeltaShape {
    fn parse(json: &Value) -> Result<Self> {
        let size = |key| field(json, key).map(NonZeroUsize::get);
        let (qk_heads, v_heads) = (size("linear_num_key_heads")?, size("linear_num_value_heads")?);
        let (qk_dim, v_dim) = (size("linear_key_head_dim")?, size("linear_value_head_dim")?);
        let conv_width = size("linear_conv_kernel_dim")?;
        ensure!(
            v_heads % qk_heads == 0,
            "linear_num_value_heads {v_heads} is not a multiple of linear_num_key_heads {qk_heads}"
        );
        ensure!(qk_dim <= 256, "linear_key_head_dim {qk_dim} is not supported; up to 256 is");
        ensure!(
            (2..=4).contains(&conv_width),
            "linear_conv_kernel_dim {conv_width} is not supported; 2 to 4 are"
        );
        Ok(Self { qk_heads, qk_dim, v_heads, v_dim, conv_width })
    }

    /// Of q, k and v together, which is what the convolution covers.
    pub fn channels(&self) -> usize {
        2 * self.qk_heads * self.qk_dim + self.v_heads * self.v_dim
    }
}

/// The value of a key, which is null if it is absent. An error names the key.
pub fn field<T: DeserializeOwned>(json: &Value, key: &'static str) -> Result<T> {
    T::deserialize(&json[key]).context(key)
}

pub fn flag(json: &Value, key: &'static str) -> Result<bool> {
    Ok(field::<Option<_>>(json, key)?.unwrap_or(false))
}

impl Config {
    pub fn load(files: &Files) -> Result<Self> {
        let path = files.get("config.json")?;
        let mut config =
            Self::parse(read_json(&path)?).with_context(|| path.display().to_string())?;
        if let Some(path) = files.find("generation_config.json")? {
            config.stop_tokens =
                stop_tokens(&read_json(&path)?).with_context(|| path.display().to_string())?;
        }
        Ok(config)
    }

    fn parse(given: Map<String, Value>) -> Result<Self> {
        let given = Value::Object(given);
        let family = Family::of(&given)?;
        let mut json = family.defaults();
        text_settings(&given)?.into_iter().for_each(|(key, value)| json[key] = value);
        let json = &json;
        refuse_unsupported(json)?;

        let size = |key| field(json, key).map(NonZeroUsize::get);
        let size_or = |key, default| if json[key].is_null() { Ok(default) } else { size(key) };
        let (q_heads, hidden_size) = (size("num_attention_heads")?, size("hidden_size")?);
        let head_dim = size_or("head_dim", hidden_size / q_heads)?;
        let mixers = family.mixers(json, size("num_hidden_layers")?)?;
        // The other families have their biases whatever these keys say.
        let output_bias = matches!(family, Family::Llama | Family::Qwen3 | Family::Qwen3_5)
            && flag(json, "attention_bias")?;
        let mlp_bias = family == Family::Llama && flag(json, "mlp_bias")?;
        let dtype = field::<Option<String>>(json, "dtype")?.or(field(json, "torch_dtype")?);
        Ok(Self {
            q_heads,
            kv_heads: size_or("num_key_value_heads", q_heads)?,
            head_dim,
            hidden_size,
            intermediate_size: size("intermediate_size")?,
            vocab_size: size("vocab_size")?,
            max_position_embeddings: size("max_position_embeddings")?,
            rms_norm_eps: field::<Option<_>>(json, "rms_norm_eps")?.unwrap_or(1e-6),
            tie_word_embeddings: flag(json, "tie_word_embeddings")?,
            qkv_bias: output_bias || family == Family::Qwen2,
            output_bias,
            mlp_bias,
            qk_norm: matches!(family, Family::Qwen3 | Family::Qwen3_5),
            output_gate: family == Family::Qwen3_5,
            one_plus_weight: family == Family::Qwen3_5,
            delta: mixers.contains(&Mixer::Delta).then(|| DeltaShape::parse(json)).transpose()?,
            mixers,
            rope: Rope::parse(json, family, head_dim).context("RoPE")?,
            dtype: match dtype.as_deref() {
                Some("float16") => Some(DType::F16),
                Some("float32") => Some(DType::F32),
                _ => None,
            },
            stop_tokens: stop_tokens(json)?,
        })
    }

    pub fn layers(&self) -> usize {
        self.mixers.len()
    }
}

/// Each of these keys is absent, null, or has the one value that changes nothing.
fn refuse_unsupported(json: &Value) -> Result<()> {
    for (key, supported) in [
        ("hidden_act", json!("silu")),
        ("is_causal", json!(true)),
        ("per_layer_config", json!({})),
        ("attention_chunk_size", Value::Null),
        ("dual_chunk_attention_config", Value::Null),
        ("quantization_config", Value::Null),
        ("transformers_weights", Value::Null),
    ] {
        let value = &json[key];
        ensure!(value.is_null() || *value == supported, "{key} {value} is not supported");
    }
    Ok(())
}

/// A `qwen3_5` also has a vision model, and keeps the text model's settings in `text_config`. Those
/// that concern the whole checkpoint may stand outside.
fn text_settings(json: &Value) -> Result<Map<String, Value>> {
    if json["model_type"] != "qwen3_5" {
        return Ok(Map::deserialize(json)?);
    }
    let mut text: Map<_, _> = field(json, "text_config")?;
    for key in [
        "dtype",
        "torch_dtype",
        "eos_token_id",
        "tie_word_embeddings",
        "quantization_config",
        "transformers_weights",
    ] {
        if matches!(text.get(key), None | Some(Value::Null | Value::Bool(false))) {
            text.insert(key.into(), json[key].clone());
        }
    }
    Ok(text)
}

fn stop_tokens(json: &Value) -> Result<Vec<u32>> {
    match json["eos_token_id"] {
        Value::Null => Ok(Vec::new()),
        Value::Number(_) => Ok(vec![field(json, "eos_token_id")?]),
        _ => field(json, "eos_token_id"),
    }
}
