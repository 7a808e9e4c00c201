"""Whole models in SGLang: its scheduler, its radix cache, its model runner and its one flag."""

import logging.handlers

import pytest
import torch
from engine_models import SMOL, greedy, load_smol, random_prompts, save_tiny
from huggingface_hub import snapshot_download
from serving import Engine, in_a_new_process

import attn
import attn.sglang

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def check_serving(engine, model, prompts, tokens):
    """The later prompts arrive while the first is decoding."""
    requests = [engine.submit("0", prompts[0], tokens)]
    while len(requests[0].output_ids) < 2:
        assert engine.step()
    requests += [engine.submit(str(i), prompts[i], tokens) for i in range(1, len(prompts))]
    engine.finish()
    for prompt, request in zip(prompts, requests):
        answer = list(request.output_ids)
        assert len(answer) == tokens
        assert answer == greedy(model, prompt, answer)
    assert requests[1].cached_tokens >= 16
    assert engine.modes == {"EXTEND", "MIXED", "DECODE"}


@pytest.mark.download
@in_a_new_process
def test_smol():
    model, prompts = load_smol()
    folder = snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors", "merges.txt"])
    check_serving(Engine(folder), model, prompts, 8)


@pytest.mark.parametrize(
    ("family", "options", "kinds"),
    [
        ("gemma2", {}, {(16, 0, attn.Layout.TABLE), (16, 12, attn.Layout.CSR)}),
        (
            "gemma2",
            {"disable_hybrid_swa_memory": True, "page_size": 4},
            {(16, 0, attn.Layout.TABLE), (16, 12, attn.Layout.TABLE)},
        ),
        ("gpt_oss", {}, {(16, 0, attn.Layout.TABLE), (16, 12, attn.Layout.CSR)}),
        ("deepseek_v3", {}, {(320, 0, attn.Layout.TABLE), (96, 0, attn.Layout.RAGGED)}),
    ],
    ids=["gemma2 with a window pool", "gemma2 with pages of 4", "gpt_oss", "deepseek_v3"],
)
@in_a_new_process
def test_tiny_model(family, options, kinds, tmp_path, monkeypatch):
    seen, run = set(), attn.Plan.run

    def spy(plan, cache, *args, **keywords):
        seen.add((plan.config.qk_dim, plan.config.window, cache._numbers["layout"]))
        run(plan, cache, *args, **keywords)

    monkeypatch.setattr(attn.Plan, "run", spy)
    model = save_tiny(family, tmp_path)
    check_serving(Engine(tmp_path, **options), model, random_prompts(), 8)
    assert seen == kinds


@in_a_new_process
def test_a_fault_reaches_the_log_with_its_request(tmp_path):
    save_tiny("gemma2", tmp_path)
    engine, log = Engine(tmp_path), logging.handlers.BufferingHandler(100)
    logging.getLogger().addHandler(log)
    engine.submit("sound", [3, 4], 4)
    engine.submit("spoiled", list(range(5, 25)), 4)
    engine.step()
    row = engine.scheduler.last_batch.req_pool_indices[1]
    engine.runner.req_to_token_pool.req_to_token[row, 0] = 1 << 30
    with pytest.raises(attn.DeviceFaultError):
        engine.finish()
    (message,) = (x.getMessage() for x in log.buffer if x.levelno == logging.ERROR)
    assert message.startswith("libattn found a fault in request spoiled: ")
    assert str(1 << 30) in message
