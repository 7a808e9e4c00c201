"""Qwen3 and Qwen3.5 against transformers, on random checkpoints."""

import json
import shutil

import pytest
import torch
from checkpoints import QWEN3_5_HEADS, TINY, TINY_HYBRID, random_model, save
from harness import ABSENT, CROWDED, assert_as_transformers, assert_refused, edit_config, tokens_of

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
SHAPES = {"qwen3": {**TINY, "head_dim": 32}, "qwen3_5": TINY_HYBRID, "qwen3_5_text": TINY_HYBRID}
BATCHINGS = {"alone": ("--batch", 1), "together": (), "crowded": CROWDED}


def make(folder, family, stored_as=torch.float32, **settings):
    save(random_model(family, stored_as, **{**SHAPES[family], **settings}), folder, "2MB")
    return folder


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {family: make(tmp_path_factory.mktemp(family), family) for family in SHAPES}


@pytest.mark.parametrize("batching", BATCHINGS)
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_alone_and_batched(originals, family, batching):
    assert_as_transformers(originals[family], BATCHINGS[batching])


@pytest.mark.parametrize(
    ("family", "stored_as", "settings"),
    [
        ("qwen3", torch.bfloat16, {"attention_bias": True, "rms_norm_eps": 0.1}),
        (
            "qwen3",
            torch.float32,
            {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
        ),
        ("qwen3_5", torch.bfloat16, {"tie_word_embeddings": True}),
        ("qwen3_5_text", torch.float16, {"attention_bias": True, "rms_norm_eps": 0.1}),
        ("qwen3_5_text", torch.float32, {"layer_types": [FULL, LINEAR, FULL, LINEAR]}),
        ("qwen3_5_text", torch.float32, {"linear_value_head_dim": 20, "linear_conv_kernel_dim": 2}),
        (
            "qwen3_5_text",
            torch.float32,
            {
                "rope_parameters": {
                    "rope_type": "linear",
                    "factor": 2.0,
                    "partial_rotary_factor": 0.5,
                }
            },
        ),
    ],
)
def test_a_setting_means_what_it_does_to_transformers(tmp_path, family, stored_as, settings):
    assert_as_transformers(make(tmp_path, family, stored_as, **settings))


@pytest.mark.parametrize(
    ("family", "settings", "left_out"),
    [
        ("qwen3", {"head_dim": 128}, ["head_dim"]),
        ("qwen3_5_text", QWEN3_5_HEADS, [*QWEN3_5_HEADS, "linear_conv_kernel_dim"]),
    ],
)
def test_an_absent_key_has_transformers_default(tmp_path, family, settings, left_out):
    left_out = [*left_out, "layer_types", "rope_parameters", "partial_rotary_factor"]
    edit_config(make(tmp_path, family, **settings), **dict.fromkeys(left_out, ABSENT))
    assert_as_transformers(tmp_path)


def test_an_interval_stands_for_layer_types(tmp_path):
    make(tmp_path, "qwen3_5_text", layer_types=[LINEAR, FULL, LINEAR, FULL])
    expected = tokens_of("--model", tmp_path, "1 2 3")
    edit_config(tmp_path, layer_types=ABSENT, full_attention_interval=2)
    assert tokens_of("--model", tmp_path, "1 2 3") == expected


def test_embeddings_may_be_tied_outside_text_config(tmp_path):
    make(tmp_path, "qwen3_5", tie_word_embeddings=True)
    expected = tokens_of("--model", tmp_path, "1 2 3")
    text_config = json.loads((tmp_path / "config.json").read_text())["text_config"]
    edit_config(tmp_path, text_config={**text_config, "tie_word_embeddings": False})
    assert tokens_of("--model", tmp_path, "1 2 3") == expected


def test_a_request_keeps_its_state_when_another_ends_first(originals, tmp_path):
    folder = shutil.copytree(originals["qwen3_5"], tmp_path / "model")
    prompts = ["1 2 3", "4 5", "6 7 8 9"]
    [first] = tokens_of("--model", folder, prompts[0])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": first[2]}))
    alone = tokens_of("--model", folder, "--batch", 1, *prompts)
    assert len(alone[0]) < len(alone[1])
    assert tokens_of("--model", folder, "--batch", 2, *prompts) == alone


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3", {"model_type": "qwen3_moe", "num_experts": 8}, "has a mixture of experts"),
        ("qwen3", {"layer_types": [LINEAR, FULL]}, "linear_attention, which needs the model_type"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "is not supported, except in qwen3_5"),
        ("qwen3_5", {"model_type": "qwen3_5_moe", "text_config": {"num_experts": 8}}, "experts"),
        ("qwen3_5", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("qwen3_5", {"text_config": ABSENT}, "text_config: invalid type: null"),
        ("qwen3_5_text", {"layer_types": ["indexed_attention"] * 4}, "`indexed_attention`"),
        ("qwen3_5_text", {"layer_types": [SLIDING] * 4}, "another model_type than qwen3_5"),
        ("qwen3_5_text", {"layer_types": None, "full_attention_interval": 0}, "interval: invalid"),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 5}, "linear_conv_kernel_dim 5 is not"),
        ("qwen3_5_text", {"linear_key_head_dim": 512}, "linear_key_head_dim 512 is not"),
        ("qwen3_5_text", {"linear_num_key_heads": 3}, "is not a multiple of linear_num_key_heads"),
        ("qwen3_5_text", {"linear_value_head_dim": 16}, "in_proj_qkv.weight: its shape is"),
        ("qwen3_5_text", {"rope_parameters": {"partial_rotary_factor": 0.1}}, "whole pairs"),
    ],
)
def test_a_model_that_it_cannot_run_is_refused(originals, tmp_path, family, changes, message):
    folder = shutil.copytree(originals[family], tmp_path / "model")
    edit_config(folder, **changes)
    assert_refused(message, "--model", folder, "1")
