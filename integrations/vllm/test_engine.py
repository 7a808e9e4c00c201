"""Whole models in vLLM: its scheduler, its GPU model runner and its one flag."""

import dataclasses
import re

import pytest
import torch
import transformers
from engine_device import ON_GPU
from engine_models import SMOL, NoExperts, greedy, load_smol, random_prompts, save_tiny
from serving import engine, generate

import attn

DRAFTS = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}


def check_serving(llm, model, prompts, tokens, steps):
    outputs = generate(llm, prompts[:1], 2) + generate(llm, prompts[1:], tokens)
    for prompt, output in zip(prompts, outputs):
        answer = list(output.outputs[0].token_ids)
        assert answer == greedy(model, prompt, answer)
    assert len(answer) == tokens
    assert outputs[1].num_cached_tokens >= 16
    assert any(step.scheduled_spec_decode_tokens for step in steps)


@pytest.mark.download
def test_smol(steps, configs):
    model, prompts = load_smol()
    with engine(SMOL, speculative_config=dict(DRAFTS)) as llm:
        check_serving(llm, model, prompts, 10, steps)
    assert {config.q_heads for config in configs} == {9}


@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("gemma2", {(16, 0, attn.Input.SOFT_CAP, True), (16, 12, attn.Input.SOFT_CAP, True)}),
        ("gpt_oss", {(16, 0, attn.Input.SINKS, True), (16, 12, attn.Input.SINKS, True)}),
        ("deepseek_v3", {(320, 0, 0, True), (96, 0, 0, True), (96, 0, 0, False)}),
    ],
)
def test_tiny_model(family, kinds, tmp_path, monkeypatch, steps, configs):
    if family == "gpt_oss":
        monkeypatch.setattr(
            "vllm.model_executor.models.gpt_oss.TransformerBlock.mlp_cls", NoExperts
        )
    model = save_tiny(family, tmp_path)
    with engine(tmp_path, speculative_config=dict(DRAFTS)) as llm:
        check_serving(llm, model, random_prompts(), 8, steps)
    assert {(x.qk_dim, x.window, x.inputs, x.causal) for x in configs} == kinds
    assert any(len(set(step.num_scheduled_tokens.values())) > 1 for step in steps)


def test_latent_fp8_cache_and_lse(tmp_path, monkeypatch):
    """Each decode is checked against the latents that its layer was asked to store."""
    from attn.vllm._mla import MLAImpl

    write, decode, latents, checked = MLAImpl.do_kv_cache_update, MLAImpl.forward_mqa, {}, []

    def spied_write(impl, latent, rotary, pool, slots, dtype, scale, *_):
        scale.fill_(0.5)
        rows = torch.cat((latent, rotary.squeeze(1)), 1)
        latents.setdefault(impl, []).append((rows * 2).to(torch.float8_e4m3fn).double() / 2)
        write(impl, latent, rotary, pool, slots, dtype, scale)

    def checked_decode(impl, q, *args):
        impl.need_to_return_lse_for_decode = True  # as under context parallelism
        out, lse = decode(impl, q, *args)
        keys = torch.cat(latents[impl])
        scores = torch.cat([x.double() for x in q], 2) @ keys.T * impl.scale
        expected = scores.softmax(2) @ keys[:, : impl.kv_lora_rank], scores.logsumexp(2)
        torch.testing.assert_close((out, lse), [x.float() for x in expected])
        checked.append(len(keys))
        return out, lse

    save_tiny("deepseek_v3", tmp_path, initializer_range=0.1)
    with engine(tmp_path, kv_cache_dtype="fp8") as llm:
        monkeypatch.setattr(MLAImpl, "do_kv_cache_update", spied_write)
        monkeypatch.setattr(MLAImpl, "forward_mqa", checked_decode)
        generate(llm, [random_prompts()[0][:20]], 3)
    assert checked == [21, 21, 22, 22]


def test_pools_have_room_for_scales_by_token(tmp_path, configs):
    model, prompt = save_tiny("qwen3", tmp_path), random_prompts()[0][:20]
    with engine(tmp_path, kv_cache_dtype="int8_per_token_head") as llm:
        answer = list(generate(llm, [prompt], 3)[0].outputs[0].token_ids)
        layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
        assert {layer.kv_cache.shape[3] for layer in layers} == {264}
    assert answer == greedy(model, prompt, answer)
    assert {config.k_dtype for config in configs} == {torch.int8}


def convolve_one_token(x, states, weights, bias, activation, conv_state_indices):
    """In place of a compiled op. `states` is [requests, channels, earlier tokens]."""
    assert (bias, activation) == (None, None)
    recent = torch.cat((states[conv_state_indices], x.unsqueeze(2)), 2)
    states[conv_state_indices] = recent[..., 1:]
    return (recent * weights).sum(2)


def test_hybrid_model(tmp_path, monkeypatch, configs):
    convolutions = "vllm.model_executor.layers.mamba.ops.cpu.causal_conv1d"
    monkeypatch.setattr(f"{convolutions}.causal_conv1d_update_cpu", convolve_one_token)
    model, prompts = save_tiny("lfm2", tmp_path), random_prompts()
    with engine(tmp_path, enable_prefix_caching=False) as llm:
        outputs = generate(llm, prompts, 6)
    for prompt, output in zip(prompts, outputs):
        answer = list(output.outputs[0].token_ids)
        assert answer == greedy(model, prompt, answer)
    assert configs


def test_dummy_batches_raise_no_fault(tmp_path, configs):
    save_tiny("gemma2", tmp_path)
    with engine(tmp_path) as llm:
        runner = llm.llm_engine.model_executor.driver_worker.model_runner
        runner._dummy_run(32)
        runner._dummy_run(4, uniform_decode=True)
    assert {config.max_q_len for config in configs} == {0, 1}


def test_encoder(tmp_path, configs):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.BertConfig(
        vocab_size=64, num_hidden_layers=2, initializer_range=0.3, **sizes
    )
    model = transformers.BertModel(config).eval()
    model.save_pretrained(tmp_path)
    prompts = random_prompts()
    transformers.BertTokenizer(vocab={str(i): i for i in range(64)}).save_pretrained(tmp_path)
    options = {"runner": "pooling", "skip_tokenizer_init": False, "max_num_batched_tokens": 128}
    with engine(tmp_path, **options) as llm:
        outputs = llm.embed([{"prompt_token_ids": x} for x in prompts], use_tqdm=False)
    for prompt, output in zip(prompts, outputs):
        first = model(torch.tensor([prompt])).last_hidden_state[0, 0].detach()
        torch.testing.assert_close(torch.tensor(output.outputs.embedding), first / first.norm())
    assert {(x.page_size, x.causal) for x in configs} == {(0, False)}


def test_a_fault_reaches_the_log_with_its_request(tmp_path, monkeypatch, caplog, steps):
    from attn.vllm import logger
    from attn.vllm._builder import Builder

    build = Builder.build

    def with_a_bad_page(builder, prefix, batch, *args):
        table = batch.block_table_tensor.clone()
        if batch.max_query_len == 1:
            table[batch.seq_lens.argmax(), 0] = 1 << 30
        return build(builder, prefix, dataclasses.replace(batch, block_table_tensor=table), *args)

    save_tiny("gemma2", tmp_path)
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    with engine(tmp_path) as llm:
        monkeypatch.setattr(Builder, "build", with_a_bad_page)
        with pytest.raises(attn.DeviceFaultError):
            generate(llm, [[3, 4], [5, 6, 7, 8], [9]], 16)
    (longest,) = (x for step in steps for x, n in step.num_scheduled_tokens.items() if n == 4)
    suspects = re.search("libattn found a fault in request (.*?): ", caplog.text)[1].split(" or ")
    assert longest in suspects
    assert ON_GPU or len(suspects) == 1  # a GPU reports late, and the row may have changed hands
    assert str(1 << 30) in caplog.text
