"""vLLM's attention layers on the back end, for what no whole model here reaches."""

import dataclasses
import types

import numpy as np
import pytest
import torch
from engine_device import DEVICE, ON_GPU, assert_matches, capture, needs_gpu
from host_reads import NoHostReads
from rig import HEADS, STEPS, K, Q, Rig, V, new_rows, reference
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.attention import (
    ChunkedLocalAttention,
    CrossAttention,
    EncoderOnlyAttention,
)

SLOPES = [0.5, 0.25, 0.125, 0.0625]
SINKS = torch.tensor([2.0, -1.0, 0.5, 3.0])
SPANS = {0: [(2, 14), (25, 30)], 1: [], 2: [(1, 3)]}


def windowed(_request, p, j):
    return (j <= p) & (j > p - 6)


def alibi(scores, p, j):
    return scores - torch.tensor(SLOPES)[:, None, None] * (j - p).abs()


def with_spans(window, clips):
    def sees(request, p, j):
        recent = j > p - window if window else j >= 0
        seen = (j <= p) & recent
        for first, last in SPANS[request]:
            together = (first <= p) & (p <= last) & (first <= j) & (j <= last)
            seen |= together & recent if clips else together
        return seen

    return sees


@pytest.mark.parametrize(
    ("options", "meaning"),
    [
        ({}, {}),
        ({"block": 40}, {}),
        ({"per_layer_sliding_window": 6}, {"sees": windowed}),
        ({"logits_soft_cap": 1.5}, {"adjust": lambda s, *_: 1.5 * torch.tanh(s / 1.5)}),
        ({"alibi_slopes": SLOPES}, {"adjust": alibi}),
        ({"sinks": torch.nn.Parameter(SINKS.bfloat16())}, {"sinks": SINKS}),
        (
            {"kind": ChunkedLocalAttention, "attention_chunk_size": 4, "block": 4},
            {"sees": lambda _, p, j: (j <= p) & (j // 4 == p // 4)},
        ),
    ],
    ids=["plain", "odd block", "window", "soft cap", "alibi", "sinks", "chunks"],
)
def test_decoder(configure, options, meaning):
    rig = Rig(configure(), **options)
    for step in STEPS:
        assert_matches(rig.run(step), reference(step, **meaning))


def test_narrow_values(configure):
    rig, v = Rig(configure(), head_size_v=8), V[..., :8]
    for step in STEPS:
        assert_matches(rig.run(step, v=v), reference(step, v=v))


@pytest.mark.parametrize(
    ("name", "stored"), [("fp8", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)]
)
@pytest.mark.parametrize("scales", [[0.25], [0.25, 2.0]], ids=["by tensor", "by head"])
def test_fp8_cache(configure, name, stored, scales):
    rig = Rig(configure(kv_cache_dtype=name))
    k_scale, v_scale = torch.tensor(scales), torch.tensor(scales) / 8
    rig.layer._k_scale, rig.layer._v_scale = k_scale.to(DEVICE), v_scale.to(DEVICE)
    k, v = (
        (x / scale[:, None]).to(stored).float() * scale[:, None]
        for x, scale in ((K, k_scale), (V, v_scale))
    )
    for step in STEPS:
        assert_matches(rig.run(step), reference(step, k=k, v=v))


@pytest.mark.parametrize(
    ("name", "stored"),
    [("fp8_per_token_head", torch.float8_e4m3fn), ("int8_per_token_head", torch.int8)],
)
def test_cache_with_scales_by_token_and_head(configure, name, stored):
    rig = Rig(configure(kv_cache_dtype=name))
    pool = torch.full((9, 2, 16, 40), -1, dtype=torch.int8, device=DEVICE)
    rig.layer.kv_cache = pool.view(rig.layer.kv_cache_torch_dtype)
    outs = [rig.run(step) for step in STEPS]

    rows = pool.cpu()[rig.table].transpose(2, 3).flatten(1, 2)  # as K is: [request, token, head]
    k, v = (
        x[..., :16].view(stored).float() * x[..., 16:].view(torch.float32) for x in rows.chunk(2, 3)
    )
    for got, given in ((k, K), (v, V)):
        assert (got[0, :42] - given[0, :42]).norm() < 0.04 * given[0, :42].norm()
    for step, out in zip(STEPS, outs):
        assert_matches(out, reference(step, k=k, v=v))


def test_encoder_with_a_window_and_alibi(configure):
    rig = Rig(configure(), EncoderOnlyAttention, per_layer_sliding_window=5, alibi_slopes=SLOPES)
    expected = reference(STEPS[0], lambda _, p, j: (j - p).abs() < 5, alibi)
    assert_matches(rig.run(STEPS[0]), expected)


def test_cross_attention(configure):
    rig, lengths = Rig(configure(), CrossAttention), [33, 2, 17]
    on_host = np.array(lengths, np.int32)
    encoded = rig.rows([(0, length) for length in lengths], tensors=(K, V))
    for step, new in zip(STEPS, (encoded, [None, None], [None, None])):
        batch = rig.batch(
            step,
            encoder_seq_lens=torch.tensor(on_host, device=DEVICE),
            encoder_seq_lens_cpu=on_host,
        )
        out = rig.forward(rig.builder.build(0, batch), rig.rows(step)[0], *new)
        assert_matches(out, reference(step, lambda _, p, j: j >= 0, kv_lens=lengths))


@pytest.mark.parametrize(("window", "clips"), [(None, False), (6, False), (6, True)])
def test_image_spans(configure, window, clips):
    config = configure()
    config.model_config.is_mm_prefix_lm = True
    rig = Rig(config, per_layer_sliding_window=window, mm_prefix_clamp_sliding_window=clips)
    for step in STEPS:
        out = rig.run(step, mm_req_doc_ranges=SPANS)
        assert_matches(out, reference(step, with_spans(window, clips)))


def test_batch_invariance(configure, monkeypatch):
    config = configure(enable_chunked_prefill=False, enable_prefix_caching=False)
    monkeypatch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", True)
    together, alone = Rig(config), Rig(config)
    for step in STEPS:
        first = alone.run(step[:1])
        assert torch.equal(together.run(step)[: len(first)], first)
    assert alone.builder.scheduled.plan_for(alone.name).config.batch_invariant


def test_torch_compile(configure):
    rig = Rig(configure())
    backend = "inductor" if ON_GPU else "aot_eager"
    compiled = torch.compile(rig.layer, fullgraph=True, dynamic=True, backend=backend)
    for step in STEPS:
        assert_matches(rig.run(step, layer=compiled), reference(step))


def with_full_graphs(config, has_images):
    config.model_config.is_mm_prefix_lm = has_images
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL
    config.compilation_config.max_cudagraph_capture_size = 32
    return config


@pytest.mark.parametrize("has_images", [False, True])
def test_a_full_graph_serves_every_batch(configure, has_images):
    """A graph repeats the runs that it captured, so each later build must schedule their plans."""
    rig = Rig(with_full_graphs(configure(), has_images))
    captured = rig.builder.build_for_cudagraph_capture(rig.batch([(0, 1)] * 3, padding=29))
    for step in STEPS:
        tokens = len(new_rows(Q, step))
        batch = rig.batch(step, 32 - tokens, mm_req_doc_ranges=SPANS if has_images else None)
        rows = rig.rows(step, 32 - tokens)
        tables = batch.block_table_tensor, batch.slot_mapping
        with NoHostReads(batch.query_start_loc, batch.seq_lens, *tables):
            metadata = rig.builder.build(0, batch)
            assert metadata.plan_for(rig.name) is captured.schedules[0][0]
            out = rig.forward(metadata, *rows)
        meaning = {"sees": with_spans(None, False)} if has_images else {}
        assert_matches(out[:tokens], reference(step, **meaning))
        assert not out[tokens:].any()


@needs_gpu
@pytest.mark.parametrize("has_images", [False, True])
def test_one_captured_graph_replays_prefill_mixed_and_decode(configure, has_images):
    rig, dummy = Rig(with_full_graphs(configure(), has_images)), [(0, 1)] * 3
    fixed, rows = rig.batch(dummy, padding=29), rig.rows(dummy, 29)
    metadata = rig.builder.build_for_cudagraph_capture(fixed)
    replay = capture(lambda: rig.forward(metadata, *rows))
    for step in STEPS:
        tokens = len(new_rows(Q, step))
        batch = rig.batch(step, 32 - tokens, mm_req_doc_ranges=SPANS if has_images else None)
        rig.builder.build(0, batch)
        fixed.slot_mapping.copy_(batch.slot_mapping)
        for buffer, new in zip(rows, rig.rows(step, 32 - tokens)):
            buffer.copy_(new)
        out = replay()
        meaning = {"sees": with_spans(None, False)} if has_images else {}
        assert_matches(out[:tokens], reference(step, **meaning))
        assert not out[tokens:].any()


@needs_gpu
def test_a_drafters_graph_holds_its_scheduling(configure):
    rig, first = Rig(configure()), [(20, 21), (7, 8)]
    rig.run(STEPS[0])
    metadata, rows = rig.builder.build(0, rig.batch(first)), rig.rows(first)

    def draft():
        rig.builder.update_draft_decode_metadata(metadata)
        return rig.forward(metadata, *rows)

    replay = capture(draft)
    for step in [(21, 22), (8, 9)], [(22, 23), (9, 10)]:
        metadata.seq_lens.add_(1)
        metadata.slot_mapping.copy_(rig.batch(step).slot_mapping)
        for buffer, new in zip(rows, rig.rows(step)):
            buffer.copy_(new)
        assert_matches(replay(), reference(step))


def test_a_drafter_reschedules_from_the_same_buffers(configure):
    rig, first, second = Rig(configure()), [(20, 21), (7, 8)], [(21, 22), (8, 9)]
    rig.run(STEPS[0])
    metadata = rig.builder.build(0, rig.batch(first))
    rig.forward(metadata, *rig.rows(first))
    metadata.seq_lens.add_(1)
    metadata.slot_mapping.copy_(rig.batch(second).slot_mapping)
    rig.builder.update_draft_decode_metadata(metadata)
    out = rig.forward(metadata, *rig.rows(second))
    assert_matches(out, reference(second))


def test_a_step_built_before_another_keeps_its_schedule(configure):
    rig = Rig(configure())
    early, _late = (rig.builder.build(0, rig.batch(step)) for step in STEPS[:2])
    out = rig.forward(early, *rig.rows(STEPS[0]))
    assert_matches(out, reference(STEPS[0]))


@pytest.mark.parametrize(
    ("options", "meaning"),
    [
        ({}, {}),
        ({"per_layer_sliding_window": 6}, {"sees": windowed}),
        ({"sinks": SINKS}, {"sinks": SINKS}),
    ],
    ids=["plain", "window", "sinks"],
)
def test_context_parallelism(configure, monkeypatch, options, meaning):
    """Two ranks hold runs of 4 keys in turn. The collectives are stand-ins that see both ranks."""
    config, ranks, parts = configure(), [], []
    config.parallel_config.cp_kv_cache_interleave_size = 4
    # The ranks have the same heads, and gathering puts a copy after each KV head's own.
    copies = types.SimpleNamespace(all_gather=lambda q, dim: q.repeat_interleave(2, dim))

    def merge(out, lse, _group, return_lse):
        parts.append((out[:, ::2], lse[:, ::2]))
        outs, lses = map(torch.stack, zip(*parts))
        return (outs * lses.softmax(0).unsqueeze(3)).sum(0), lses.logsumexp(0)

    monkeypatch.setattr("attn.vllm._layer.get_dcp_group", lambda: copies)
    monkeypatch.setattr("vllm.v1.attention.ops.dcp.cp_lse_ag_out_rs", merge)
    for rank in range(2):
        rig = Rig(config, **options)
        rig.layer.impl.dcp_world_size, rig.layer.impl.dcp_rank = 2, rank
        rig.spec = dataclasses.replace(rig.spec, dcp_sharded=True)
        rig.make_builder()
        rig.slot = lambda request, p, rig=rig, rank=rank: (
            Rig.slot(rig, request, p // 8 * 4 + p % 4) if p // 4 % 2 == rank else -1
        )
        ranks.append(rig)
    for step in STEPS:
        parts.clear()
        _, out = (rig.run(step) for rig in ranks)
        assert parts[0][1].shape == (len(out), HEADS)
        assert_matches(out, reference(step, **meaning))
