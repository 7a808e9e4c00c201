"""What FlashInfer 0.7 added to the calls of attn.flashinfer."""

import functools

import numpy as np
import pytest

import attn
import reference
from flashinfer_engine import (
    DECODES,
    HEADS,
    MIXED,
    SLOPES,
    Engine,
    each_prefill,
    each_wrapper,
    graph_buffers,
    load_next_batch,
    paged_indices,
    pools,
)
from libraries import need_torch
from reference import PagedBatch, assert_close, assert_lse_close, normal, offsets
from tensors import assert_state, flashinfer, get, put, torch, workspace

SINKS = np.float32([1, 2, 3, 0, -1, 4])


@each_prefill
@pytest.mark.parametrize("base", ["log2", "ln"])
@pytest.mark.parametrize("layout", ["NH", "HN"])
def test_forms_of_the_lse(kind, device, base, layout):
    engine = Engine(kind, device)
    engine.plan(uniform_q_len=None)
    _, lse = engine.run(return_lse=True, lse_base=base, lse_layout=layout)
    want = engine.batch.expected()[1] / (np.log(2) if base == "log2" else 1)
    assert lse.is_contiguous()
    assert_lse_close(get(lse), want if layout == "NH" else want.T)
    given = torch.zeros_like(lse)
    engine.run(lse=given, lse_base=base, lse_layout=layout)
    assert torch.equal(given, lse)


def test_ragged_sinks(device):
    engine = Engine("ragged", device)
    engine.plan(causal=True)
    engine.assert_right(engine.run(sinks=put(device, SINKS)), causal=True, sinks=SINKS)
    engine.assert_right(engine.run(), causal=True)
    engine.wrapper._sinks = put(device, -SINKS)
    engine.assert_right(engine.run(), causal=True, sinks=-SINKS)


@each_wrapper
@pytest.mark.parametrize("declared", [False, True])
def test_declared_sinks(kind, declared):
    engine = Engine(kind, "cpu", batch_invariant=True)
    engine.plan(has_sinks=declared)
    right, wrong = ({"sinks": SINKS}, {}) if declared else ({}, {"sinks": SINKS})
    engine.assert_right(engine.run(**{k: put("cpu", v) for k, v in right.items()}), **right)
    with pytest.raises(attn.InvalidArgumentError, match="has_sinks"):
        engine.run(**{k: put("cpu", v) for k, v in wrong.items()})


@each_wrapper
def test_batch_invariant_is_disable_split_kv(kind, device):
    outs = []
    for made, planned in ({"batch_invariant": True}, {}), ({}, {"disable_split_kv": True}):
        engine = Engine(kind, device, **made)
        engine.plan(**planned)
        assert engine.wrapper._layer.plan.config.batch_invariant
        outs.append(engine.run())
    assert torch.equal(*outs)


@pytest.mark.parametrize("kind", ["decode", "paged"])
def test_sink_wrappers(kind, device):
    engine = Engine(kind, device)
    name = "BatchDecode" if kind == "decode" else "BatchAttention"
    make = getattr(flashinfer, f"{name}WithAttentionSinkWrapper")
    engine.wrapper = make(workspace(device), q_data_type=torch.half, window_left=8)
    engine.plan(window_left=8, **({} if kind == "decode" else {"causal": True}))
    q, *kv = engine.inputs()
    for scale in 0.05, 0.1:
        state = engine.wrapper.run_return_lse(q, kv, put(device, SINKS), scale, k_scale=2.0)
        want = engine.batch.expected(causal=True, window=9, sinks=SINKS, scale=2 * scale)
        assert_state(state, want)
    with pytest.raises(attn.InvalidArgumentError, match="sm_scale"):
        engine.wrapper.run(q, kv, put(device, SINKS))


@pytest.mark.parametrize("is_causal", [None, True, False])
def test_causality_of_drafts(device, is_causal):
    engine = Engine("decode", device)
    engine.batch = PagedBatch([(3, 70), (3, 5)])
    engine.plan(q_len_per_req=3, is_causal=is_causal)
    engine.assert_right(engine.run(), causal=is_causal is not False)


@each_wrapper
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_scales_by_token_and_head(kind, device, layout):
    engine = Engine(kind, device, kv_layout=layout)
    batch, caches, factors = engine.batch, [], []
    for seed, name in enumerate("kv"):
        codes = get(put("cpu", getattr(batch, name)).to(torch.float8_e4m3fn))
        scales = np.float32(2.0 ** np.random.default_rng(seed).integers(-2, 1, codes.shape[:2]))
        setattr(batch, name, codes * scales[..., None])
        if kind != "ragged":
            codes, scales = np.nan_to_num(batch.pool(codes)), np.nan_to_num(batch.pool(scales))
        if layout == "HND":
            codes, scales = codes.swapaxes(-2, -3).copy(), scales.swapaxes(-1, -2).copy()
        caches.append(put("cpu", codes).to(torch.float8_e4m3fn).to(device))
        factors.append(put(device, scales))
    inputs = [put(device, batch.q), *caches]
    engine.plan(kv_data_type=torch.float8_e4m3fn, use_token_head_sf=True)
    engine.assert_right(engine.run(inputs, kv_cache_sf=tuple(factors)))
    with pytest.raises(attn.InvalidArgumentError, match=r"^kv_cache_sf"):
        engine.run(inputs)


def test_fast_decode_plan(device):
    engine = Engine("decode", device)
    engine.plan(o_data_type=torch.float32)
    engine.wrapper.plan = functools.partial(flashinfer.fast_decode_plan, engine.wrapper)
    engine.batch = PagedBatch(DECODES[::-1], seed=3)
    host = put("cpu", engine.batch.page_offsets)
    engine.plan(window_left=20, data_type=torch.half, global_override_indptr_cpu=host)
    out = engine.run()
    assert out.dtype == torch.float32
    engine.assert_right(out, causal=True, window=21)


def test_fast_decode_plan_serves_a_graph():
    need_torch("cuda")
    engine = Engine("decode", "cuda", use_cuda_graph=True, **graph_buffers("decode", "cuda"))
    engine.plan()
    inputs, graph = engine.inputs(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = engine.run(inputs)
    load_next_batch(engine, inputs, DECODES[::-1])
    flashinfer.fast_decode_plan(engine.wrapper, *engine.plan_arguments(None), data_type=torch.half)
    graph.replay()
    engine.assert_right(out)


@pytest.mark.parametrize(
    ("made", "planned", "run"),
    [
        ({"variant_owns_mask": True}, {}, {}),
        ({}, {"v_sf_swizzled": True}, {}),
        ({}, {}, {"lse_base": "e"}),
        ({}, {}, {"lse_layout": "NHD"}),
    ],
)
def test_refusals(made, planned, run):
    def step():
        engine = Engine("paged", "cpu", **made)
        engine.plan(**planned)
        engine.run(**run)

    with pytest.raises(attn.Error, match=f"^{next(iter({**made, **planned, **run}))}: "):
        step()


def range_wrapper(device, **options):
    make = flashinfer.BatchPrefillWithCausalBidirectionalRangesWrapper
    return make(workspace(device), q_data_type=torch.half, kv_data_type=torch.half, **options)


def spans_and_masks(requests, causal_window_left=-1, range_window_left=-1):
    """Random spans, which need not hold their queries, and the masks that they mean."""
    generator, spans, masks = np.random.default_rng(2), [], []
    for queries, keys in requests:
        span = np.sort(generator.integers(0, keys + 3, (queries, 2)))
        span[1::3] = -1
        behind = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
        causal = (behind >= 0) & ((behind <= causal_window_left) | (causal_window_left < 0))
        inside = (span[:, :1] <= np.arange(keys)) & (np.arange(keys) <= span[:, 1:])
        masks.append(causal | inside & ((behind < range_window_left) | (range_window_left <= 0)))
        spans.append(span)
    return np.int32(np.concatenate(spans)), masks


@pytest.mark.parametrize("windows", [(-1, -1), (4, 0), (0, 9), (12, 3)], ids=str)
def test_ranges(device, windows):
    wrapper, batch = range_wrapper(device), PagedBatch(MIXED)
    wrapper.plan(*paged_indices(batch), *HEADS, 16, sm_scale=0.05)
    spans, masks = spans_and_masks(MIXED, *windows)
    q, spans = put(device, batch.q, spans)
    state = wrapper.run_return_lse(q, pools(batch, device), spans, *windows, k_scale=2.0)
    assert_state(state, batch.expected(masks, scale=0.1))
    out = torch.empty_like(q)
    assert wrapper.run(q, pools(batch, device), spans, *windows, k_scale=2.0, out=out) is out
    assert torch.equal(out, state[0])


@pytest.mark.parametrize(
    "options", [{"causal": True}, {"window_left": 3}, {"q_data_type": "bfloat16"}], ids=str
)
def test_ranges_refuse_another_mask_or_type(options):
    with pytest.raises(attn.InvalidArgumentError, match=f"^{next(iter(options))}: "):
        range_wrapper("cpu").plan(*paged_indices(PagedBatch(MIXED)), *HEADS, 16, **options)


def test_a_graph_follows_the_ranges():
    need_torch("cuda")
    wrapper = range_wrapper("cuda", use_cuda_graph=True, **graph_buffers("paged", "cuda"))
    batch = PagedBatch(MIXED)
    wrapper.plan(*paged_indices(batch), *HEADS, 16)
    q, spans = put("cuda", batch.q, spans_and_masks(MIXED)[0])
    kv, graph = pools(batch, "cuda"), torch.cuda.CUDAGraph()
    wrapper.run(q, kv, spans, 4)
    with torch.cuda.graph(graph):
        out = wrapper.run(q, kv, spans, 4)

    batch = PagedBatch([(9, 30), (20, 90)], seed=4)
    new_spans, masks = spans_and_masks(batch.requests, 4)
    news = *put("cuda", batch.q, new_spans), *pools(batch, "cuda")
    for fixed, new in zip((q, spans, *kv), news):
        fixed[: len(new)] = new
    wrapper.plan(*paged_indices(batch), *HEADS, 16)
    graph.replay()
    assert_close(get(out[:29]), batch.expected(masks)[0])
    assert not out[29:].any()


class Latent:
    """Two requests of MLA, whose queries and cache each join the latent and the rotary part."""

    TABLE, LENGTHS = np.int32([[3, 0], [2, 1]]), np.int32([20, 9])

    def __init__(self, device):
        self.q, self.pool = normal(0, 3, 16, 576), normal(1, 4, 16, 576)
        self.wrapper = flashinfer.BatchMLAPagedAttentionWrapper(workspace(device))
        self.inputs = dict(zip(("query", "kv_cache"), put(device, self.q, self.pool)))
        names = "cum_seq_lens_q", "block_tables", "seq_lens"
        self.dense = dict(zip(names, put(device, offsets([2, 1]), self.TABLE, self.LENGTHS)))
        self.lists = put(device, offsets([2, 1]), offsets([2, 2]), self.TABLE.ravel(), self.LENGTHS)

    def plan(self, **options):
        shape = {"num_heads": 16, "head_dim_ckv": 512, "head_dim_kpe": 64, "page_size": 16}
        types = {"q_data_type": torch.half, "kv_data_type": torch.half}
        self.wrapper.plan(**{**shape, **types, "causal": True, "sm_scale": 0.04, **options})

    def expected(self, scale=0.04, **options):
        keys = [self.pool[row].reshape(-1, 1, 576)[:n] for row, n in zip(self.TABLE, self.LENGTHS)]
        states = [
            reference.attention(q, k, k[..., :512], causal=True, scale=scale, **options)
            for q, k in zip(np.split(self.q, [2]), keys)
        ]
        return [np.concatenate(parts) for parts in zip(*states)]


@pytest.mark.parametrize("form", ["csr", "dense", "dual", "flat-dense"])
def test_mla_metadata(device, form):
    mla, metadata = Latent(device), flashinfer.mla.MLAPlanMetadata
    batch = {
        "csr": {"metadata": metadata.csr(*mla.lists)},
        "dense": {"metadata": metadata.dense(**mla.dense)},
        "dual": {"metadata": metadata.dual(*mla.lists, **mla.dense)},
        "flat-dense": mla.dense,
    }[form]
    mla.plan(**batch, lse_mode="base2")
    assert_state(mla.wrapper.run(**mla.inputs, return_lse=True), mla.expected())
    pairs = {name: x.split([512, 64], -1) for name, x in mla.inputs.items()}
    assert_close(get(mla.wrapper.run(**pairs)), mla.expected()[0])


def test_mla_scales_and_sinks(device):
    mla, sinks = Latent(device), np.linspace(0, 3, 16, dtype=np.float32)
    mla.plan(**mla.dense, use_sinks=True)
    run = functools.partial(mla.wrapper.run, **mla.inputs, sinks=put(device, sinks))
    want = mla.expected(0.02, sinks=sinks)[0]
    assert_close(get(run(q_scale=0.5)), want)
    assert_close(get(run(bmm1_scale=0.02, bmm2_scale=2.0)), 2 * want)
    first, second = put(device, np.float32([0.02]), np.float32([2]))
    assert_close(get(run(bmm1_scale=first, bmm2_scale=second)), 2 * want)


@pytest.mark.parametrize(
    ("planned", "run", "name"),
    [
        ({"skip_softmax": True}, {}, "skip_softmax"),
        ({"output_scale": "per-tensor"}, {}, "output_scale"),
        ({"lse_mode": "e"}, {}, "lse_mode"),
        ({"causal": None}, {}, "causal"),
        ({"seq_lens": None}, {}, "metadata"),
        ({"use_sinks": True}, {}, "sinks"),
        ({"lse_mode": "basee"}, {"return_lse": True}, "return_lse_base_on_e"),
        ({}, {"bmm1_scale": 1.0}, "bmm1_scale"),
        ({}, {"query": None}, "query"),
    ],
)
def test_mla_refusals(planned, run, name):
    mla = Latent("cpu")

    def step():
        mla.plan(**{**mla.dense, **planned})
        mla.wrapper.run(**{**mla.inputs, **run})

    with pytest.raises(attn.Error, match=f"^{name}"):
        step()


def test_a_batch_invariant_draw_ignores_its_row(device):
    logits = put(device, normal(0, 16, 500, dtype=np.float32))
    seeds = torch.arange(16, device=device)
    draw = functools.partial(flashinfer.sampling_from_logits, batch_invariant=True)
    out = torch.empty(16, dtype=torch.int32, device=device)
    assert draw(logits, seed=seeds, offset=seeds * 3, out=out) is out
    assert torch.equal(draw(logits[5:9], seed=seeds[5:9], offset=seeds[5:9] * 3), out[5:9])
    assert draw(logits[7:8], seed=7, offset=21) == out[7]
    with pytest.raises(attn.InvalidArgumentError, match=r"^seed"):
        draw(logits, seed=1, offset=seeds)
    with pytest.raises(attn.InvalidArgumentError, match=r"^out"):
        draw(logits, seed=seeds, offset=seeds, out=out[:3])


def test_log_probabilities(device):
    logits, rows, temperatures = normal(0, 3, 200, dtype=np.float32), [2, 0, 2, 1], [0.5, 1, 2, 3]
    tokens, whole, kept = flashinfer.top_k_top_p_sampling_from_logits(
        *(put(device, logits), 5, 1.0, put(device, np.int32(rows))),
        top_k_max=8,
        temperature=put(device, np.float32(temperatures)),
        return_logprob=True,
        kept_logprob_out=torch.empty(4, device=device),
    )
    weights = np.exp(np.float64(logits[rows]) / np.array(temperatures)[:, None])
    drawn, best = weights[range(4), tokens.tolist()], np.sort(weights)[:, -5:]
    assert (drawn >= best[:, 0]).all()
    np.testing.assert_allclose(get(whole), np.log(drawn / weights.sum(1)), atol=1e-4)
    np.testing.assert_allclose(get(kept), np.log(drawn / best.sum(1)), atol=1e-4)


def test_softmax_into_a_buffer(device):
    logits = put(device, normal(0, 3, 200, dtype=np.float32))
    out = torch.empty_like(logits, dtype=torch.half)
    assert flashinfer.softmax(logits, out_dtype=torch.half, out=out) is out
    assert_close(get(out), get(logits.double().softmax(1)))
    with pytest.raises(attn.UnsupportedError, match="batch_invariant"):
        flashinfer.softmax(logits, batch_invariant=True)


def test_utils(device):
    utils, where = flashinfer.utils, torch.device(device)
    np.testing.assert_allclose(get(utils.get_alibi_slopes(6, where)), SLOPES, rtol=1e-6)
    assert [utils.next_positive_power_of_2(x) for x in (-3, 1, 4, 5)] == [1, 1, 4, 8]
    assert (utils.ceil_div(9, 4), utils.round_up(9, 4)) == (3, 12)
    if device == "cpu":
        assert not utils.device_support_pdl(where)
        assert not utils.is_sm90a_supported(where)
        with pytest.raises(ValueError, match="no CUDA device"):
            utils.get_compute_capability(where)
        return
    major, minor = utils.get_compute_capability(where)
    assert (major, minor) == torch.cuda.get_device_capability()
    assert utils.get_device_sm_count(where) == attn.device_info().workers
    assert utils.device_support_pdl(where) == (major >= 9)
    assert not utils.is_sm90a_supported(where) or major == 9
