"""The indexer's op at vLLM's interface, and the sparse layers that are refused."""

import dataclasses

import pytest
import torch
from engine_device import DEVICE
from host_reads import NoHostReads
from rig import STEPS, Rig, new_rows
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache, Indexer
from vllm.platforms import current_platform

import attn
from attn.vllm._sparse import SparseImpl

NAME, BUDGET, HEADS = "layers.0.indexer.k_cache", 8, 16
# Whole numbers, and a largest channel of 3.5 = 448 / 128 in every key, so that fp8 is exact.
_random = torch.Generator().manual_seed(0)
Q, K, W = (
    torch.randint(-3, 4, (3, 48, *shape), generator=_random).float()
    for shape in ((HEADS, 128), (128,), (HEADS,))
)
K[..., 0] = 3.5


@pytest.fixture
def dtype():
    return "bfloat16"


def new_indexer(config, kind=Indexer):
    """Its projections are left out, since they need a process group."""
    indexer = kind.__new__(kind)
    torch.nn.Module.__init__(indexer)
    with set_current_vllm_config(config):
        indexer.k_cache = DeepseekV32IndexerCache(132, torch.uint8, NAME, config.cache_config)
    indexer.topk_indices_buffer = torch.full((128, BUDGET), 99, dtype=torch.int32, device=DEVICE)
    indexer.max_model_len, indexer.use_fused_indexer_q = 128, True
    return indexer


def new_layer(config, indexer, **changes):
    dims = {"num_heads": 4, "head_size": 576, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
    layer = {"scale": 0.1, "kv_cache_dtype": "auto", "topk_indices_buffer": None, **dims}
    with set_current_vllm_config(config):
        return SparseImpl(indexer=indexer, **{**layer, **changes})


def best_keys(step):
    for request, (a, b) in enumerate(step):
        for p in range(a, b):
            scores = W[request, p] @ (Q[request, p] @ K[request, : p + 1].T).relu()
            best = sorted(scores.argsort(descending=True, stable=True)[:BUDGET].tolist())
            yield best + [-1] * (BUDGET - len(best))


@pytest.mark.parametrize("mode", ["eager", "full graphs", "compiled"])
def test_selection(configure, mode):
    config = configure()
    if mode == "full graphs":
        config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL
    indexer, rig, padding = new_indexer(config), Rig(config), 2
    new_layer(config, indexer)
    layer, op = indexer.k_cache, indexer.indexer_op
    assert config.compilation_config.static_forward_context[NAME] is layer
    pool = torch.full((9, 1, 16, 132), 255, dtype=torch.uint8, device=DEVICE)
    layer.bind_kv_cache(pool)
    builder = layer.get_attn_backend().get_builder_cls()(None, [NAME], config, torch.device(DEVICE))
    if mode == "compiled":
        op = torch.compile(op, backend="aot_eager", fullgraph=True)

    for step in STEPS:
        batch = rig.batch(step, padding)
        q, k, w = (torch.cat((new_rows(x, step), x[0, :padding])).to(DEVICE) for x in (Q, K, W))
        with NoHostReads(batch.query_start_loc, batch.seq_lens):
            metadata = builder.build(0, batch)
        with set_forward_context({NAME: metadata}, config, slot_mapping={}):
            selected = op(None, q.to(torch.float8_e4m3fn), k.bfloat16(), w)
        assert selected[: len(q)].tolist() == [*best_keys(step), *[[-1] * BUDGET] * padding]
        is_repeated = mode == "full graphs" or batch.max_query_len == 1
        assert metadata.max_kv_len == (0 if is_repeated else batch.max_seq_len)

    first_block = pool[rig.table[0, 0]].flatten().cpu()
    codes = first_block[:2048].view(torch.float8_e4m3fn).float().view(16, 128)
    assert torch.equal(codes * first_block[2048:].view(torch.float32)[:, None], K[0, :16])


def test_the_op_stays_out_of_piecewise_graphs(configure):
    config = configure()
    config.compilation_config.splitting_ops = ["vllm::sparse_attn_indexer"]
    new_layer(config, new_indexer(config))
    assert config.compilation_config.splitting_ops[1:] == ["libattn::vllm_index"]


def test_vllm_s_fused_indexer_is_kept_on_sm90_and_refused_before(configure, monkeypatch):
    from vllm.models.deepseek_v32.attention import DeepseekV32Indexer

    config = configure()
    indexer = new_indexer(config, DeepseekV32Indexer)
    monkeypatch.setattr(current_platform, "has_device_capability", lambda least: least <= 90)
    assert new_layer(config, indexer).topk_indices_buffer is indexer.topk_indices_buffer
    assert type(indexer.k_cache) is DeepseekV32IndexerCache
    monkeypatch.setattr(current_platform, "has_device_capability", lambda least: least <= 80)
    with pytest.raises(attn.UnsupportedError, match=r"needs sm90.*--model-class-overrides"):
        new_layer(config, indexer)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"sinks": torch.zeros(4)}, "no sinks"),
        ({"qk_rope_head_dim": 0}, "needs rotary channels"),
        ({"kv_lora_rank": 256, "kv_cache_dtype": "fp8_ds_mla"}, "fp8_ds_mla has rows of"),
    ],
)
def test_refused_layers(configure, changes, reason):
    with pytest.raises(attn.UnsupportedError, match=reason):
        new_layer(configure(), None, **changes)


def test_refused_indexers(configure):
    config = configure()
    with pytest.raises(attn.UnsupportedError, match="models with a PooledIndexer"):
        new_layer(config, type("PooledIndexer", (), {})())
    config.attention_config = dataclasses.replace(config.attention_config, indexer_kv_dtype="mxfp4")
    with pytest.raises(attn.UnsupportedError, match="in fp8 alone"):
        new_layer(config, new_indexer(config))
