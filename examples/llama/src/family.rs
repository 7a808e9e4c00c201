//! The families of models, and what a `config.json` says about the kind of each layer.

use std::num::NonZeroUsize;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{field, flag};

#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    Llama,
    /// With `ministral`, which is its name where layers differ in their windows.
    Mistral,
    Qwen2,
    Qwen3,
    Qwen3_5,
}

/// How a layer looks at earlier tokens.
#[derive(Clone, Copy, PartialEq)]
pub enum Mixer {
    /// A window of 0 sees all keys.
    Attention { window: usize },
    /// The gated delta rule.
    Delta,
}

#[derive(Deserialize)]
enum LayerType {
    #[serde(rename = "full_attention", alias = "attention")]
    Full,
    #[serde(rename = "sliding_attention")]
    Sliding,
    #[serde(rename = "linear_attention")]
    Linear,
}

impl Family {
    pub fn of(json: &Value) -> Result<Self> {
        let model_type = &json["model_type"];
        let has_experts = |json: &Value| {
            ["num_experts", "num_local_experts", "n_routed_experts"]
                .iter()
                .any(|key| json[key].as_u64() > Some(0))
        };
        ensure!(
            !has_experts(json) && !has_experts(&json["text_config"]),
            "model_type {model_type} has a mixture of experts, which is not supported"
        );
        Ok(match model_type.as_str() {
            Some("llama") => Self::Llama,
            Some("mistral" | "ministral") => Self::Mistral,
            Some("qwen2") => Self::Qwen2,
            Some("qwen3") => Self::Qwen3,
            Some("qwen3_5" | "qwen3_5_text") => Self::Qwen3_5,
            _ => bail!(
                "model_type {model_type} is not supported; llama, mistral, ministral, qwen2, \
                 qwen3, qwen3_5 and qwen3_5_text are"
            ),
        })
    }

    /// What transformers assumes for a key that the file leaves out. A null is not left out.
    pub fn defaults(self) -> Value {
        match self {
            Self::Llama => json!({"max_position_embeddings": 2048, "eos_token_id": 2}),
            Self::Mistral => json!({
                "max_position_embeddings": 131072, "eos_token_id": 2,
                "num_key_value_heads": 8, "sliding_window": 4096,
            }),
            Self::Qwen2 => json!({
                "max_position_embeddings": 32768, "num_key_value_heads": 32,
                "sliding_window": 4096, "max_window_layers": 28,
            }),
            Self::Qwen3 => json!({
                "max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128,
                "sliding_window": 4096, "max_window_layers": 28,
            }),
            Self::Qwen3_5 => json!({
                "max_position_embeddings": 32768, "num_key_value_heads": 4, "head_dim": 256,
                "partial_rotary_factor": 0.25, "full_attention_interval": 4,
                "linear_num_key_heads": 16, "linear_key_head_dim": 128,
                "linear_num_value_heads": 32, "linear_value_head_dim": 128,
                "linear_conv_kernel_dim": 4,
            }),
        }
    }

    pub fn mixers(self, json: &Value, layers: usize) -> Result<Vec<Mixer>> {
        let window: Option<NonZeroUsize> = match self {
            Self::Mistral => field(json, "sliding_window")?,
            Self::Qwen2 | Self::Qwen3 if flag(json, "use_sliding_window")? => {
                field(json, "sliding_window")?
            }
            _ => None,
        };
        let types: Vec<LayerType> = match field(json, "layer_types")? {
            Some(types) => types,
            None => (0..layers)
                .map(|layer| self.implied_type(json, layer, window.is_some()))
                .collect::<Result<_>>()?,
        };
        ensure!(types.len() == layers, "layer_types lists {} layers, not {layers}", types.len());
        let mixer = |layer_type| match (layer_type, window) {
            (LayerType::Full, _) => Ok(Mixer::Attention { window: 0 }),
            (LayerType::Sliding, Some(window)) => Ok(Mixer::Attention { window: window.get() }),
            (LayerType::Sliding, None) => bail!(
                "layer_types has sliding_attention, which needs {}",
                match self {
                    Self::Llama => "another model_type than llama",
                    Self::Mistral => "a sliding_window",
                    Self::Qwen2 | Self::Qwen3 => "use_sliding_window and a sliding_window",
                    Self::Qwen3_5 => "another model_type than qwen3_5",
                }
            ),
            (LayerType::Linear, _) if self == Self::Qwen3_5 => Ok(Mixer::Delta),
            (LayerType::Linear, _) => {
                bail!("layer_types has linear_attention, which needs the model_type qwen3_5")
            }
        };
        types.into_iter().map(mixer).collect()
    }

    /// A layer's type, where there is no `layer_types`.
    fn implied_type(self, json: &Value, layer: usize, has_window: bool) -> Result<LayerType> {
        let interval = || field::<NonZeroUsize>(json, "full_attention_interval");
        Ok(match self {
            Self::Mistral if has_window => LayerType::Sliding,
            Self::Qwen2 | Self::Qwen3
                if has_window && layer >= field(json, "max_window_layers")? =>
            {
                LayerType::Sliding
            }
            Self::Qwen3_5 if (layer + 1) % interval()? != 0 => LayerType::Linear,
            _ => LayerType::Full,
        })
    }
}
