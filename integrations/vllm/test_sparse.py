"""Sparse latent attention and its indexer, in vLLM with tiny DeepSeek V3.2 and GLM-5 models."""

import pytest
import torch
import transformers
from engine_device import ON_GPU, assert_matches
from engine_models import greedy, random_prompts
from serving import engine, generate
from vllm.forward_context import get_forward_context
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.platforms import current_platform

import attn
from attn.vllm import _indexer
from attn.vllm._sparse import SparseImpl

BUDGET, E4M3 = 16, torch.float8_e4m3fn
GENERIC = {"model_class_overrides": _indexer.GENERIC_CLASSES}
DRAFTS = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}


def save_tiny(folder, family="deepseek_v32", **changes):
    sizes = {
        "vocab_size": 64,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "first_k_dense_replace": 2,
        "moe_layer_freq": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "v_head_dim": 16,
        "index_n_heads": 16,
        "index_topk": BUDGET,
        "max_position_embeddings": 256,
        "initializer_range": 0.1,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{**sizes, **changes})
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.save_pretrained(folder)
    return model.eval()


def quantise_queries(q, _group, **_layout):
    """In place of vLLM's compiled op: e4m3 codes, and a power of two for each head."""
    scales = (q.float().abs().amax(-1, True) / 448).log2().ceil().exp2()
    return (q / scales).to(E4M3), scales


@pytest.fixture(autouse=True)
def _without_compiled_ops(monkeypatch):
    if not ON_GPU:
        module = "vllm.model_executor.models.deepseek_v2"
        monkeypatch.setattr(f"{module}.per_token_group_quant_fp8", quantise_queries)


@pytest.fixture(autouse=True)
def _own_overrides(monkeypatch):
    """vLLM applies each override of a class only once in a process."""
    monkeypatch.setattr("vllm.config.model._REGISTERED_MODEL_CLASS_OVERRIDES", set())


def index_in_fp8(monkeypatch):
    """Make transformers' indexers round the operands of their first product as the engine's do."""
    matmul = torch.matmul

    def rounded(q, keys):
        if q.shape[-1] == 128:
            codes, q_scales = quantise_queries(q, 128)
            k_scales = keys.abs().amax(-2, True) / 448
            q, keys = codes.float() * q_scales, (keys / k_scales).to(E4M3).float() * k_scales
        return matmul(q, keys)

    monkeypatch.setattr(torch, "matmul", rounded)


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
def test_tiny_model(tmp_path, monkeypatch, steps, configs, family):
    glm = {"indexer_rope_interleave": True} if family == "glm_moe_dsa" else {}
    model, prompts = save_tiny(tmp_path, family, **glm), random_prompts()
    with engine(tmp_path, speculative_config=dict(DRAFTS), **GENERIC) as llm:
        outputs = generate(llm, prompts[:1], 2) + generate(llm, prompts[1:], 6)
    answers = [list(output.outputs[0].token_ids) for output in outputs]
    index_in_fp8(monkeypatch)
    assert [greedy(model, *pair) for pair in zip(prompts, answers)] == answers
    assert {(x.page_budget, x.inputs) for x in configs} == {(BUDGET, attn.Input.SPLIT_QK)}
    assert outputs[1].num_cached_tokens >= 16
    assert any(len(set(step.num_scheduled_tokens.values())) > 1 for step in steps)

    for layer in model.model.layers:  # the selection matters to these tokens
        layer.self_attn.indexer.index_topk = 128
    assert [greedy(model, *pair) for pair in zip(prompts, answers)] != answers


def stored_rows(pool, cache_dtype):
    """Every slot's 576 channels, read by nothing but their offsets."""
    rows = pool.flatten(0, 1).cpu()
    if cache_dtype != "fp8_ds_mla":
        return rows.float()
    assert rows.shape[1] == 656
    scales = rows[:, 512:528].view(torch.float32).repeat_interleave(128, 1)
    latents = rows[:, :512].view(E4M3).float() * scales
    return torch.cat((latents, rows[:, 528:].view(torch.bfloat16).float()), 1)


@pytest.mark.parametrize(
    ("cache_dtype", "loss"), [("auto", 0), ("fp8", 0.04), ("fp8_ds_mla", 0.04)]
)
def test_bf16_model_on_each_cache(tmp_path, monkeypatch, cache_dtype, loss):
    """Each run is checked against the pool, and the pool against what the layer was given."""
    write, attend, given, checked = SparseImpl.do_kv_cache_update, SparseImpl.forward_mqa, [], []

    def spied_write(impl, latent, rotary, pool, slots, *more):
        given.append((torch.cat((latent, rotary.squeeze(1)), 1).float().cpu(), slots.cpu()))
        write(impl, latent, rotary, pool, slots, *more)

    def checked_run(impl, q, pool, metadata, layer):
        out, lse = attend(impl, q, pool, metadata, layer)
        rows, (new, slots), page = stored_rows(pool, cache_dtype), given[-1], pool.shape[1]
        assert (rows[slots] - new).norm() <= loss * new.norm()
        chosen = impl.topk_indices_buffer[: len(out)].cpu()
        keys = rows[metadata.block_table[0].cpu()[chosen // page] * page + chosen % page]
        keys = keys.masked_fill(chosen[..., None] < 0, 0)
        scores = torch.cat(q, 2).float().cpu() @ keys.mT * impl.scale
        weights = scores.masked_fill(chosen[:, None] < 0, -torch.inf).softmax(2)
        assert_matches(out, weights @ keys[..., :512])
        checked.append((chosen >= 0).sum(1).tolist())
        return out, lse

    save_tiny(tmp_path, num_hidden_layers=1)
    with engine(tmp_path, dtype="bfloat16", kv_cache_dtype=cache_dtype, **GENERIC) as llm:
        monkeypatch.setattr(SparseImpl, "do_kv_cache_update", spied_write)
        monkeypatch.setattr(SparseImpl, "forward_mqa", checked_run)
        generate(llm, [random_prompts()[0][:20]], 2)
        monkeypatch.setattr(SparseImpl, "forward_mqa", attend)
        runner = llm.llm_engine.model_executor.driver_worker.model_runner
        runner._dummy_run(32)  # such batches must raise no fault
        runner._dummy_run(4, uniform_decode=True)
    assert checked == [[min(n, BUDGET) for n in range(1, 21)], [BUDGET]]


@pytest.mark.skipif(ON_GPU, reason="it stands in for DeepGEMM, which a GPU would run")
def test_vllm_s_fused_class_writes_rows_that_libattn_reads(tmp_path, monkeypatch, configs):
    """That class is CUDA's default. The prompt is so short that any indexer selects every key."""

    def select_all(_hidden, name, _pool, q, *arguments, **_):
        length, selected = int(get_forward_context().attn_metadata[name].seq_lens[0]), arguments[9]
        keys, positions = torch.arange(BUDGET), torch.arange(length - len(q), length)[:, None]
        selected[: len(q)] = torch.where(keys <= positions, keys, -1)

    monkeypatch.setattr("vllm.models.deepseek_v32.attention.sparse_attn_indexer", select_all)
    monkeypatch.setattr(
        DeepseekV32IndexerCache, "get_attn_backend", lambda _: _indexer.IndexBackend
    )
    monkeypatch.setattr(current_platform, "has_device_capability", lambda least: least == 90)
    fused = "vllm.models.deepseek_v32.nvidia.model:DeepseekV32ForCausalLM"
    options = {"dtype": "bfloat16", "model_class_overrides": {"DeepseekV32ForCausalLM": fused}}
    model, prompt = save_tiny(tmp_path, num_hidden_layers=1), random_prompts()[0][:6]
    with engine(tmp_path, kv_cache_dtype="fp8_ds_mla", **options) as llm:
        layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
        assert "DeepseekV32Attention" in {type(layer).__name__ for layer in layers}
        answer = list(generate(llm, [prompt], 4)[0].outputs[0].token_ids)
    assert answer == greedy(model, prompt, answer)
    assert {config.scale_group for config in configs} == {128}
