"""--chat against transformers' apply_chat_template, and answers that are empty."""

import json
import shutil

import pytest
import tokenizers
import torch
import transformers
from checkpoints import TINY, random_model
from harness import REAL_MODEL, assert_refused, generate, results, run, tokens_of

QUESTION = "What is the capital of France?"
MESSAGES = [QUESTION, " Über <b>'雲'</b> & {{ braces }}\r\nand a second line \n"]
# It has no dashes in its tags, so the prompt shows how the white space around them is trimmed.
TEMPLATE = """{{ bos_token }}{{ sep_token }}
{% macro shout(text) %}{{ text.upper() }}{% endmacro %}
{% set seen = namespace(turns=0) %}
{% if tools is iterable or documents is not none or enable_thinking is defined %}
    {{ raise_exception("only a message was given") }}
{% endif %}
{% for message in messages[::-1] if messages is iterable %}
    {% if message.role.startswith("system") %}{% continue %}{% endif %}
    {% set seen.turns = seen.turns + 1 %}
  {{ shout(message["role"]) }}: {{ message.content.strip().split("&")[-1] }}{{ eos_token }}
  {{ message.content }}
{% endfor %}
{% if add_generation_prompt %}
Turn {{ seen.turns + 1 }} of {{ strftime_now("%Y") }}:
{% endif %}
"""
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}


def chat_tokens(tokenizer, message):
    conversation = [{"role": "user", "content": message}]
    return tokenizer.apply_chat_template(conversation, add_generation_prompt=True)["input_ids"]


def write_files(folder, files):
    for name, content in files.items():
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name).write_text(text, encoding="utf-8", newline="")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A model whose tokens are bytes, and whose tokenizer starts a plain prompt with <s>."""
    folder = tmp_path_factory.mktemp("model")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {byte: token for token, byte in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(list(SPECIAL.values()))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {**TINY, "vocab_size": tokenizer.get_vocab_size()}
    random_model("llama", torch.float32, **settings).save_pretrained(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def test_the_default_model_answers_as_in_transformers():
    model = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    requests = results("--chat", *MESSAGES)
    for message, request in zip(MESSAGES, requests, strict=True):
        assert request["prompt_tokens"] == chat_tokens(tokenizer, message)
        assert request["tokens"] == generate(model, request["prompt_tokens"])
    assert "Paris" in requests[0]["text"]


def configured(**settings):
    return {"tokenizer_config.json": {**SPECIAL, **settings}}


def named(**templates):
    return [{"name": name, "template": template} for name, template in templates.items()]


PLACES = {
    "config": configured(chat_template=TEMPLATE),
    "named": configured(chat_template=named(tool_use="unused", default=TEMPLATE)),
    "file": {**configured(chat_template="unused"), "chat_template.jinja": TEMPLATE},
    "crlf": {**configured(), "chat_template.jinja": TEMPLATE.replace("\n", "\r\n")},
    "token objects": configured(
        chat_template=TEMPLATE, bos_token={"__type": "AddedToken", "content": "<s>"}, sep_token=None
    ),
    "token map": {
        **configured(chat_template=TEMPLATE),
        "special_tokens_map.json": {"bos_token": "</s>"},
    },
    "stale token map": {
        **configured(chat_template=TEMPLATE, added_tokens_decoder={}),
        "special_tokens_map.json": {"bos_token": "</s>"},
    },
}


@pytest.mark.parametrize("place", PLACES)
def test_a_template_gives_the_tokens_that_it_does_in_transformers(folder, place):
    write_files(folder, PLACES[place])
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    requests = results("--model", folder, "--chat", *MESSAGES)
    expected = [chat_tokens(tokenizer, message) for message in MESSAGES]
    assert [request["prompt_tokens"] for request in requests] == expected


def test_the_tokenizers_eos_token_ends_an_answer(folder):
    write_files(folder, {"chat_template.jinja": "{{ messages[0].content }}"})
    request = ["--model", folder, "--chat", QUESTION]
    [tokens] = tokens_of(*request)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    write_files(folder, configured(eos_token=tokenizer.id_to_token(tokens[3])))
    assert tokens_of(*request) == [tokens[: tokens.index(tokens[3]) + 1]]
    assert tokens_of(*request, "--ignore-eos") == [tokens]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "--chat: the model has no chat_template.jinja, and no default chat_template"),
        (configured(chat_template=named(rag=TEMPLATE)), "no default chat_template"),
        ({"tokenizer_config.json": "{"}, "tokenizer_config.json: EOF while parsing"),
        ({"chat_template.jinja": ""}, "the chat template gives no text"),
        ({"chat_template.jinja": "\n{% fi %}"}, "unknown statement fi (in chat_template:2)"),
        ({"chat_template.jinja": "{{ raise_exception('no system turn') }}"}, "no system turn"),
    ],
)
def test_a_template_that_it_cannot_apply_is_refused(folder, files, message):
    write_files(folder, files)
    assert_refused(message, "--model", folder, "--chat", QUESTION)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--max-tokens", 2], "which ends its text; a chat model needs --chat"),
        (["--ignore-eos", "--max-tokens", 1], "before --max-tokens stopped it"),
    ],
)
def test_an_empty_answer_says_why(options, reason):
    done = run(*options, "The capital of France is", QUESTION)
    assert done.returncode == 0
    assert f'answer 2 is empty: the model wrote only "<|im_end|>", {reason}' in done.stderr
    assert "answer 1" not in done.stderr
