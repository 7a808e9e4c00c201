//! A model's chat template, applied to one message as transformers applies it.

use anyhow::{Context, Result, ensure};
use jiff::ZonedDateTime;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value, json};

use crate::files::{Files, read_json, read_text};

const NAME: &str = "chat_template";

pub struct Chat {
    jinja: Environment<'static>,
    /// The text that ends a turn, which `config.json` need not know.
    pub eos_token: Option<String>,
}

impl Chat {
    pub fn load(files: &Files) -> Result<Self> {
        let settings = tokenizer_settings(files)?;
        let template = match files.find("chat_template.jinja")? {
            Some(path) => read_text(&path, |text| Ok(text.to_owned()))?,
            None => default_template(&settings[NAME]).map(String::from).context(
                "the model has no chat_template.jinja, and no default chat_template in a \
                 tokenizer_config.json",
            )?,
        };

        let mut jinja = environment()?;
        // Jinja ends every line of a template with \n.
        jinja.add_template_owned(NAME, template.replace("\r\n", "\n"))?;
        for key in ["bos", "eos", "unk", "sep", "pad", "cls", "mask"].map(|k| format!("{k}_token"))
        {
            if let Some(text) = token_text(&settings[&key]) {
                jinja.add_global(key, text.to_owned());
            }
        }
        Ok(Self { jinja, eos_token: token_text(&settings["eos_token"]).map(String::from) })
    }

    /// The prompt that asks for the answer to a user's message. It has all its special tokens.
    pub fn prompt(&self, message: &str) -> Result<String> {
        let conversation = json!({
            "messages": [{"role": "user", "content": message}],
            "add_generation_prompt": true,
            "tools": null,
            "documents": null,
        });
        let prompt = self.jinja.get_template(NAME)?.render(Serde(conversation))?;
        ensure!(!prompt.is_empty(), "the chat template gives no text");
        Ok(prompt)
    }
}

/// The syntax, methods and functions that templates expect of transformers.
fn environment() -> Result<Environment<'static>> {
    let failure = |message: String| Error::new(ErrorKind::InvalidOperation, message);
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    // MiniJinja can iterate over none, but templates use this test to see if they have tools.
    jinja.add_test("iterable", |value: &minijinja::Value| {
        !value.is_none() && value.try_iter().is_ok()
    });
    jinja.add_function("raise_exception", move |message| Err::<(), _>(failure(message)));
    jinja.add_function("strftime_now", move |format: &str| {
        let now = ZonedDateTime::now();
        jiff::fmt::strtime::format(format, &now).map_err(|why| failure(why.to_string()))
    });
    Ok(jinja)
}

/// An older tokenizer, with no `added_tokens_decoder`, has its special tokens in a second file.
fn tokenizer_settings(files: &Files) -> Result<Value> {
    let mut settings = Map::new();
    for name in ["tokenizer_config.json", "special_tokens_map.json"] {
        if !settings.contains_key("added_tokens_decoder")
            && let Some(path) = files.find(name)?
        {
            settings.append(&mut read_json(&path)?);
        }
    }
    Ok(settings.into())
}

/// There is one template, or a list of named ones.
fn default_template(templates: &Value) -> Option<&str> {
    let Some(list) = templates.as_array() else { return templates.as_str() };
    list.iter().find(|entry| entry["name"] == "default")?["template"].as_str()
}

fn token_text(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}
