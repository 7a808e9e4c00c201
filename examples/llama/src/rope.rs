//! The RoPE settings of a `config.json`.

use anyhow::{Result, bail, ensure};
use attn::RopeArgs;
use serde_json::{Map, Value, json};

use crate::config::field;
use crate::family::Family;

pub struct Rope {
    theta: f32,
    /// The leading channels that turn, unless all do.
    width: Option<usize>,
    scaling: Scaling,
}

enum Scaling {
    None,
    Linear { factor: f32 },
    Llama3 { factor: f32, original_length: usize, low_turns: f32, high_turns: f32 },
}

impl Rope {
    pub fn parse(config: &Value, family: Family, head_dim: usize) -> Result<Self> {
        let json = &gather_settings(config)?;
        let part = field::<Option<f64>>(json, "partial_rotary_factor")?.unwrap_or(1.0);
        let width = (part != 1.0).then_some((head_dim as f64 * part) as usize);
        if let Some(width) = width {
            ensure!(
                family == Family::Qwen3_5,
                "partial_rotary_factor {part} is not supported, except in qwen3_5"
            );
            ensure!(
                width % 2 == 0 && (2..=head_dim).contains(&width),
                "partial_rotary_factor {part} must turn some whole pairs of {head_dim} channels"
            );
        }
        // libattn would take a 0 for its default.
        let positive = |key| {
            let value: f32 = field(json, key)?;
            ensure!(value > 0.0, "{key} must be above 0, not {value}");
            Ok(value)
        };
        let kind = field::<Option<String>>(json, "rope_type")?.or(field(json, "type")?);
        let scaling = match kind.as_deref() {
            None | Some("default") => Scaling::None,
            Some("linear") => Scaling::Linear { factor: positive("factor")? },
            Some("llama3") => Scaling::Llama3 {
                factor: positive("factor")?,
                original_length: positive("original_max_position_embeddings")? as usize,
                low_turns: field(json, "low_freq_factor")?,
                high_turns: positive("high_freq_factor")?,
            },
            Some(other) => bail!("{other} scaling is not supported; linear and llama3 are"),
        };
        Ok(Self { theta: positive("rope_theta")?, width, scaling })
    }

    pub fn apply<'a>(&self, rotation: RopeArgs<'a>) -> RopeArgs<'a> {
        let rotation = self.width.map_or(rotation, |width| rotation.width(width)).theta(self.theta);
        match self.scaling {
            Scaling::None => rotation,
            Scaling::Linear { factor } => rotation.factor(factor),
            Scaling::Llama3 { factor, original_length, low_turns, high_turns } => rotation
                .factor(factor)
                .original_length(original_length)
                .low_turns(low_turns)
                .high_turns(high_turns),
        }
    }
}

/// transformers 5 writes all settings in `rope_parameters`. Before, some stood beside
/// `rope_scaling`. Of a setting in several places, the one that transformers prefers comes last.
fn gather_settings(config: &Value) -> Result<Value> {
    let section = |key| field::<Option<Map<String, Value>>>(config, key);
    let scaling = section("rope_scaling")?.filter(|section| !section.is_empty());
    let section = scaling.or(section("rope_parameters")?).unwrap_or_default();
    ensure!(
        !section.values().any(Value::is_object),
        "settings for each type of layer are not supported"
    );
    let beside = |key: &str| (key.to_owned(), config[key].clone());
    let settings = [beside("rope_theta"), beside("partial_rotary_factor")]
        .into_iter()
        .chain(section)
        .chain([beside("original_max_position_embeddings")]);

    let mut json = json!({
        "rope_theta": 10000,
        "original_max_position_embeddings": config["max_position_embeddings"],
    });
    settings.filter(|(_, value)| !value.is_null()).for_each(|(key, value)| json[key] = value);
    Ok(json)
}
