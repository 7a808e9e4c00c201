"""The example against transformers, in fp32: its models, files and options."""

import json
import os
import re
import shutil
import subprocess

import pytest
import safetensors.torch
import torch
import transformers
from checkpoints import TINY, random_model, save
from harness import (
    ABSENT,
    LLAMA,
    NEW_TOKENS,
    REAL_MODEL,
    assert_as_transformers,
    assert_refused,
    edit_config,
    generate,
    run,
    tokens_of,
)

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Über den Wolken, 雲の上で, the pilot looked down on the fields, rivers and towns, and said",
    "<|im_start|>user\nWhat is 2 + 2?<|im_end|>\n<|im_start|>assistant\n2 + 2 =",
]
FULL, SLIDING = "full_attention", "sliding_attention"
QWEN2_WINDOW = {"use_sliding_window": True, "sliding_window": 9}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 2.0,
    "high_freq_factor": 6.0,
    "original_max_position_embeddings": 64,
}


@pytest.fixture(scope="module")
def expected():
    """The tokens and texts that transformers gets from the real model."""
    model = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    tokens = [generate(model, tokenizer(prompt).input_ids) for prompt in PROMPTS]
    assert len(tokens[-1]) < NEW_TOKENS, "the chat should end by itself"
    return tokens, tokenizer.batch_decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("batching", [["--batch", 1], ["--batch", 3, "--chunk", 7]])
def test_a_real_model_alone_and_batched(expected, batching):
    assert tokens_of("--model", REAL_MODEL, *batching, *PROMPTS) == expected[0]


def test_the_default_downloads_a_model_and_streams_its_text(expected, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    done = run("--max-tokens", NEW_TOKENS, PROMPTS[0])
    assert done.stdout == expected[1][0] + "\n", done.stderr
    assert "tokens/s; time to first token" in done.stderr
    assert list(tmp_path.rglob("model.safetensors"))


@pytest.mark.parametrize(
    ("family", "stored_as", "settings"),
    [
        ("llama", torch.float32, {"rope_parameters": {**LLAMA3_ROPE, "rope_theta": 5e4}}),
        ("llama", torch.float32, {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
        ("llama", torch.bfloat16, {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
        ("mistral", torch.float16, {"sliding_window": 9}),
        ("mistral", torch.float32, {"sliding_window": None}),
        ("ministral", torch.float32, {"sliding_window": 9, "head_dim": 64}),
        ("qwen2", torch.float32, {"tie_word_embeddings": True}),
    ],
)
def test_a_random_checkpoint_in_shards(tmp_path, family, stored_as, settings):
    save(random_model(family, stored_as, **TINY, **settings), tmp_path, "1MB")
    assert_as_transformers(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"sliding_window": 9, "layer_types": [FULL, SLIDING]}),
        ("mistral", {"sliding_window": 9, "layer_types": [SLIDING, FULL]}),
        ("qwen2", {**QWEN2_WINDOW, "layer_types": [SLIDING, FULL], "max_window_layers": 1}),
        ("qwen2", {**QWEN2_WINDOW, "layer_types": ABSENT, "max_window_layers": 1}),
        ("qwen2", {**QWEN2_WINDOW, "layer_types": ABSENT, "max_window_layers": ABSENT}),
        ("qwen2", {"sliding_window": 9, "layer_types": ABSENT, "max_window_layers": 0}),
        ("qwen2", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"rms_norm_eps": 0.0}),
        ("llama", dict.fromkeys(["rms_norm_eps", "max_position_embeddings", "head_dim"], ABSENT)),
        ("llama", {"rope_scaling": {}, "rope_parameters": {"rope_theta": 500.0}}),
        ("llama", {"rope_scaling": LLAMA3_ROPE, "original_max_position_embeddings": 16}),
    ],
)
def test_a_config_means_what_it_does_to_transformers(tmp_path, family, changes):
    save(random_model(family, torch.float32, **TINY), tmp_path, "1GB")
    edit_config(tmp_path, **changes)
    assert_as_transformers(tmp_path)


@pytest.mark.parametrize("left_out", [None, "model.embed_tokens.weight", "lm_head.weight"])
def test_tied_embeddings_follow_what_the_checkpoint_holds(tmp_path, left_out):
    save(random_model("llama", torch.float32, **TINY), tmp_path, "1GB")
    edit_config(tmp_path, tie_word_embeddings=True)
    path = tmp_path / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    tensors.pop(left_out, None)
    safetensors.torch.save_file(tensors, path)
    assert_as_transformers(tmp_path)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    rope = {**LLAMA3_ROPE, "rope_theta": 5e4}
    save(random_model("llama", torch.float32, **TINY, rope_parameters=rope), folder, "3MB")
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def test_a_config_from_before_transformers_5(original, folder):
    edit_config(folder, rope_parameters=None, rope_scaling=LLAMA3_ROPE, rope_theta=50000)
    assert tokens_of("--model", folder, "1 2 3") == tokens_of("--model", original, "1 2 3")


def test_any_of_several_tokens_ends_the_text(folder):
    [tokens] = tokens_of("--model", folder, "1 2 3")
    stops = {"eos_token_id": [tokens[5], tokens[3]]}
    (folder / "generation_config.json").write_text(json.dumps(stops))
    assert tokens_of("--model", folder, "1 2 3") == [tokens[:4]]


def test_a_draw_depends_on_its_seed_and_not_on_its_batch(folder):
    options = ["--model", folder, "--temperature", 1, "--top-p", 0.9]
    first, second = tokens_of(*options, "1 2 3", "1 2 3")
    assert first != second
    assert tokens_of(*options, "--seed", 1, "1 2 3") == [second]


@pytest.mark.parametrize(
    "option", [("--top-p", 0.9), ("--top-k", 5), ("--min-p", 0.01), ("--top-k", 0), ("--min-p", 0)]
)
def test_a_filter_draws_at_temperature_1_unless_another_is_given(original, option):
    request = ["--model", original, "1 2 3"]
    drawn, greedy = tokens_of(*request, *option), tokens_of(*request)
    assert drawn == tokens_of(*request, *option, "--temperature", 1) != greedy
    assert tokens_of(*request, *option, "--temperature", 0) == greedy


def test_a_top_p_of_0_keeps_the_best_token(original):
    request = ["--model", original, "1 2 3"]
    assert tokens_of(*request, "--top-p", 0, "--temperature", 2) == tokens_of(*request)


def test_it_says_why_it_runs_on_the_cpu(original, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [LLAMA, "--model", original, "--max-tokens", "1", "1"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert re.search(r"using the CPU, because no GPU can be used: .*(CUDA|driver)", done.stderr)
    asked = subprocess.run([*command, "--cpu"], capture_output=True, text=True, check=True)
    assert "because" not in asked.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(original, folder, encoding):
    (folder / "prompts").write_text("1 2\n\n3\n")
    for path in [folder / "prompts", *folder.glob("*.json")]:
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    expected = tokens_of("--model", original, "1 2", "3")
    assert tokens_of("--model", folder, "--prompts-file", folder / "prompts") == expected


@pytest.mark.parametrize("pattern", ["config.json", "tokenizer.json", "*index*", "model-00002*"])
def test_a_damaged_or_missing_file_is_named(folder, pattern):
    [path] = folder.glob(pattern)
    os.truncate(path, path.stat().st_size // 2)
    assert_refused(f"cannot read {path}", "--model", folder, "1")
    path.unlink()
    assert_refused(f"has no {path.name}", "--model", folder, "1")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, 'model_type "gpt2" is not supported'),
        ({"hidden_act": "relu"}, 'hidden_act "relu" is not supported'),
        ({"is_causal": False}, "is_causal false is not supported"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 1.0}}}, "per_layer_config"),
        ({"layer_types": [FULL]}, "layer_types lists 1 layers, not 2"),
        ({"layer_types": [FULL, "chunked_attention"]}, "layer_types: unknown variant"),
        ({"layer_types": [FULL, SLIDING]}, "needs another model_type than llama"),
        ({"model_type": "qwen2", "layer_types": [FULL, SLIDING]}, "needs use_sliding_window"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window: invalid value"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5 is not supported"),
        ({"rope_parameters": {FULL: {"rope_theta": 500.0}}}, "for each type of layer"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor: invalid type: null"),
        ({"rope_parameters": {"rope_theta": 0}}, "rope_theta must be above 0"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn scaling is not supported"),
        ({"hidden_size": "256"}, 'hidden_size: invalid type: string "256"'),
        ({"model_type": "qwen2"}, "q_proj.bias: the checkpoint has no such tensor"),
        ({"intermediate_size": 99}, "is [384, 256], and config.json implies [99, 256]"),
    ],
)
def test_a_model_that_it_cannot_run_is_refused(folder, changes, message):
    edit_config(folder, **changes)
    assert_refused(message, "--model", folder, "1")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["1", "2 " * 900], "prompt 2 cannot fit: it has 900 tokens, --max-tokens is 128, and the"),
        (["--cache-tokens", 100, "1"], "and --cache-tokens is 100"),
        ([""], "prompt 1 is empty"),
        (["--top-p", 2, "1"], "top_p"),
        (["--prompts-file", "absent.txt"], "--prompts-file: cannot read absent.txt"),
    ],
)
def test_a_request_that_it_cannot_serve_is_refused(original, arguments, message):
    assert_refused(message, "--model", original, *arguments)


def test_a_missing_folder_is_named(tmp_path):
    assert_refused("is neither a folder nor a hub name", "--model", tmp_path / "absent", "1")
