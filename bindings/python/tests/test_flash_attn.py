"""The calls of attn.flash_attn that have no cache."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import attn
from flash_reference import DIM, SLOPES, assert_results, expected, fa2, fa3, place, qkv
from libraries import need_torch, python
from reference import PagedBatch, assert_close, assert_lse_close, normal, offsets
from tensors import get, put, torch

GEOMETRIES = {
    "full": {},
    "causal": {"causal": True},
    "both-sides": {"window_size": (3, 2)},
    "left": {"window_size": (4, -1)},
    "own-key": {"window_size": (0, 0)},
    "causal-overrides-right": {"causal": True, "window_size": (5, 3)},
    "cap": {"softcap": 1.5, "softmax_scale": 0.3, "window_size": (2**31 - 1, 1)},
    "scale-0": {"softmax_scale": 0.0},
}
CASES = {
    **{f"2-{name}": (fa2, options) for name, options in GEOMETRIES.items()},
    **{f"3-{name}": (fa3, options) for name, options in GEOMETRIES.items()},
    "2-alibi": (fa2, {"alibi_slopes": SLOPES[0]}),
    "2-alibi-by-request": (fa2, {"alibi_slopes": SLOPES, "softcap": 2.0}),
    "2-causal-alibi-by-request": (fa2, {"alibi_slopes": SLOPES, "causal": True}),
    "3-chunk": (fa3, {"attention_chunk": 4}),
    "3-causal-chunk": (fa3, {"attention_chunk": 8, "causal": True, "window_size": (5, 0)}),
}
each_case = pytest.mark.parametrize(("version", "options"), CASES.values(), ids=CASES)


def ragged(device, q_lens, kv_lens, seed=0):
    """The first seven arguments of a varlen call, and q, k and v as lists by request."""
    q, k, v = qkv([sum(q_lens)], [sum(kv_lens)], seed)
    cu_q, cu_k = offsets(q_lens), offsets(kv_lens)
    parts = np.split(q, cu_q[1:-1]), np.split(k, cu_k[1:-1]), np.split(v, cu_k[1:-1])
    return [*put(device, q, k, v, cu_q, cu_k), max(q_lens), max(kv_lens)], parts


@each_case
@pytest.mark.parametrize(("queries", "keys"), [(9, 21), (12, 5), (1, 70)])
def test_batch(device, version, options, queries, keys):
    arrays = qkv([3, queries], [3, keys])
    tensors = put(device, *arrays)
    got = version.flash_attn_func(*tensors, return_attn_probs=True, **place(device, options))
    assert len(got) == (3 if version is fa2 else 2)
    assert_results(got, expected(*arrays, **options), version)


@each_case
@pytest.mark.parametrize("q_lens", [(37, 0, 6), (1, 1, 1)], ids=["prefill", "decode"])
def test_varlen(device, version, options, q_lens):
    arguments, parts = ragged(device, q_lens, (70, 0, 3))
    call = version.flash_attn_varlen_func
    got = call(*arguments, return_attn_probs=True, **place(device, options))
    assert_results(got, expected(*parts, np.concatenate, **options), version)


def test_varlen_on_pages_with_spare_rows(device):
    batch = PagedBatch([(37, 70), (1, 100), (3, 5)])
    lists = np.split(batch.pages, batch.page_offsets[1:-1])
    table = np.stack([np.pad(x, (0, 8 - len(x)), constant_values=-1) for x in lists])
    q = np.concatenate([batch.q, batch.q[:4]])
    arrays = q, batch.pool(batch.k), batch.pool(batch.v), batch.q_offsets, batch.token_offsets
    tensors, table = put(device, *arrays), put(device, table)
    out = get(fa2.flash_attn_varlen_func(*tensors, 37, 100, causal=True, block_table=table))
    assert_close(out[:-4], batch.expected(causal=True)[0])
    assert not out[-4:].any()


def test_packed_forms(device):
    packed = normal(0, 2, 7, 3, 4, DIM)
    options = {"causal": True, "window_size": (3, 0), "softcap": 2.0, "softmax_scale": 0.2}
    want = expected(*packed.transpose(2, 0, 1, 3, 4), **options)[0]
    x, cu = put(device, packed, offsets([7, 7]))
    rows = x.flatten(0, 1)
    for out in (
        fa2.flash_attn_qkvpacked_func(x, **options),
        fa2.flash_attn_kvpacked_func(x[:, :, 0], x[:, :, 1:], **options),
        fa2.flash_attn_varlen_qkvpacked_func(rows, cu, 7, **options),
        fa2.flash_attn_varlen_kvpacked_func(rows[:, 0], rows[:, 1:], cu, cu, 7, 7, **options),
        fa3.flash_attn_qkvpacked_func(x, **options),
    ):
        assert_close(get(out).reshape(want.shape), want)

    arrays = qkv([2, 7], [2, 7])
    out = fa3.flash_attn_qkvpacked_func(put(device, np.concatenate(arrays, 2)), num_heads_q=4)
    assert_close(get(out), expected(*arrays)[0])


@pytest.mark.parametrize("options", [o for version, o in CASES.values() if version is fa3])
def test_used_rows(device, options):
    arguments, (qs, ks, vs) = ragged(device, (9, 4, 6), (30, 8, 12))
    used_q, used_k = [5, 0, 6], [17, 8, 4]
    for x in arguments[1:3]:
        x[17:30] = x[42:] = torch.nan
    used = place(device, {"seqused_q": used_q, "seqused_k": used_k})
    out, lse = fa3.flash_attn_varlen_func(*arguments, return_attn_probs=True, **used, **options)
    parts = [[x[:n] for x, n in zip(*pair)] for pair in ((qs, used_q), (ks, used_k), (vs, used_k))]
    rows = [*range(5), *range(13, 19)]
    got = out[rows], lse[:, rows].contiguous()
    assert_results(got, expected(*parts, np.concatenate, **options), fa3)
    assert not out[5:13].any()
    assert (lse[:, 5:13] == -torch.inf).all()


@pytest.mark.parametrize("shared", [True, False], ids=["expanded", "by-request"])
def test_fp8_descales(device, shared):
    codes = [x.to(torch.float8_e4m3fn) for x in put("cpu", *qkv([3, 9], [3, 40]))]
    scales = np.random.default_rng(0).uniform(0.5, 1.5, (3, 1 if shared else 3, 2))
    scales = np.float32(scales)
    descales = {f"{x}_descale": put(device, s).expand(3, 2) for x, s in zip("qkv", scales)}
    out = fa3.flash_attn_func(*(x.to(device) for x in codes), causal=True, **descales)
    values = [
        get(x) * np.repeat(s, x.shape[2] // 2, 1)[:, None, :, None] for x, s in zip(codes, scales)
    ]
    assert out.dtype == torch.bfloat16
    assert_close(get(out), expected(*values, causal=True)[0], "bfloat16")


def test_latent_queries(device):
    q, qv = normal(0, 2, 3, 16, 64), normal(1, 2, 3, 16, 512)
    k, v = normal(2, 2, 50, 1, 64), normal(3, 2, 50, 1, 512)
    out = fa3.flash_attn_func(*put(device, q, k, v), qv=put(device, qv), causal=True)
    joined = np.concatenate([q, qv], 3), np.concatenate([k, v], 3)
    assert_close(get(out), expected(*joined, v, causal=True)[0])


def test_one_split_gives_the_same_bits_in_any_batch(device):
    q, k, v = put(device, *qkv([5, 1], [5, 3000]))
    alone = fa3.flash_attn_with_kvcache(q[:1], k[:1], v[:1], num_splits=1)
    assert torch.equal(alone, fa3.flash_attn_with_kvcache(q, k, v, num_splits=1)[:1])


def test_combine(device):
    arrays = qkv([2, 5], [2, 20])
    q, k, v = put(device, *arrays)
    halves = [
        fa3.flash_attn_func(q, k[:, keys], v[:, keys], return_attn_probs=True)
        for keys in (slice(8), slice(8, None))
    ]
    outs, lses = (torch.stack(x) for x in zip(*halves))
    out, lse = fa3.flash_attn_combine(outs.float(), lses.transpose(2, 3), out_dtype=torch.half)
    want = expected(*arrays)
    assert out.dtype == torch.half
    assert_close(get(out), want[0])
    assert_lse_close(get(lse), want[1].transpose(0, 2, 1))


def test_unpadding(device):
    arrays = qkv([2, 6], [2, 6])
    mask = np.array([[0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0]])
    unpadded = [fa2.bert_padding.unpad_input(*put(device, x, mask)) for x in arrays]
    _, indices, cu, longest, used = unpadded[0]
    assert (cu.tolist(), longest, used.tolist()) == ([0, 4, 7], 4, [4, 3])
    out = fa2.flash_attn_varlen_func(*(x[0] for x in unpadded), cu, cu, longest, longest)
    out = get(fa2.bert_padding.pad_input(out, indices, 2, 6))
    parts = [[row[kept == 1] for row, kept in zip(x, mask)] for x in arrays]
    assert_close(out[mask == 1], expected(*parts, np.concatenate)[0])
    assert not out[mask == 0].any()


def test_nothing_to_attend_to(device):
    q, k, v = put(device, *qkv([2, 3], [2, 4]))
    assert fa2.flash_attn_func(q[:0], k[:0], v[:0]).shape == (0, 3, 4, DIM)
    assert fa2.flash_attn_func(q[:, :0], k, v).shape == (2, 0, 4, DIM)
    assert not fa2.flash_attn_func(q, k[:, :0], v[:, :0]).any()


@pytest.mark.parametrize(
    ("version", "options", "error"),
    [
        (fa2, {"dropout_p": 0.1}, attn.UnsupportedError),
        (fa2, {"window_size": (1, 2, 3)}, attn.InvalidArgumentError),
        (fa2, {"alibi_slopes": SLOPES[:2]}, attn.InvalidArgumentError),
        (fa2, {"alibi_slopes": np.float16(SLOPES)}, attn.InvalidArgumentError),
        (fa2, {"k": normal(0, 2, 5, 2, DIM)}, attn.InvalidArgumentError),
        (fa2, {"v": normal(0, 3, 6, 2, DIM)}, attn.InvalidArgumentError),
        (fa2, {"q": np.zeros((3, 2, 4, DIM))}, attn.InvalidArgumentError),
        (fa3, {"k_descale": np.ones(2, np.float32)}, attn.InvalidArgumentError),
        (fa3, {"attention_chunk": -1}, attn.InvalidArgumentError),
        (fa3, {"qv": normal(0, 3, 2, 4, 32)}, attn.InvalidArgumentError),
    ],
)
def test_bad_arguments_are_named(version, options, error):
    arguments = place("cpu", {**dict(zip("qkv", qkv([3, 2], [3, 5]))), **options})
    with pytest.raises(error, match=f"^{next(iter(options))}: "):
        version.flash_attn_func(**arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"seqused_q": [2, 4]}, "seqused_q: .* at request 1"), ({"seqused_k": [6, 5]}, "request 0")],
)
def test_a_request_cannot_reach_its_neighbour(device, options, message):
    arguments, _ = ragged(device, (2, 3), (5, 5))

    def finish():
        fa3.flash_attn_varlen_func(*arguments, **place(device, options)).cpu()
        fa2.check(device)

    with pytest.raises(attn.DeviceFaultError, match=message):
        finish()


def test_backward_raises(device):
    q, k, v = put(device, *qkv([2, 3], [2, 4]))
    out = fa2.flash_attn_func(q, k, v.requires_grad_())
    with pytest.raises(attn.UnsupportedError, match="no gradients"):
        out.sum().backward()


def test_autocast(device):
    q, k, v = put(device, *qkv([2, 3], [2, 9]))
    with torch.autocast(device, torch.half):
        out = fa2.flash_attn_func(q.float(), k.float(), v)
        cached = fa2.flash_attn_with_kvcache(q.float(), k, v)
        wide = fa2.flash_attn_with_kvcache(q.float(), k.float(), v.float())
    assert (out.dtype, cached.dtype, wide.dtype) == (torch.half, torch.half, torch.float32)
    assert torch.equal(out, fa2.flash_attn_func(q, k, v))
    assert torch.equal(out, cached)


def test_compiled(device, compile_whole):
    @compile_whole
    def layer(*arguments):
        return fa2.flash_attn_varlen_func(*arguments, 40, 60, causal=True, window_size=(9, 0))

    for seed, lengths in enumerate([((30, 10), (35, 25)), ((1, 39), (20, 40))] * 2):
        arguments, parts = ragged(device, *lengths, seed)
        want = expected(*parts, np.concatenate, causal=True, window_size=(9, 0))
        assert_close(get(layer(*arguments[:5])), want[0])


def test_compiled_with_any_sizes_and_gradients():
    torch.compiler.reset()
    call = torch.compile(fa2.flash_attn_func, backend="aot_eager", fullgraph=True, dynamic=True)
    for batch, queries, keys in (3, 5, 9), (3, 7, 30):
        arrays = qkv([batch, queries], [batch, keys])
        q, k, v, slopes = put("cpu", *arrays, SLOPES)
        got = call(q.requires_grad_(), k, v, alibi_slopes=slopes, return_attn_probs=True)
        assert_results([x.detach() for x in got], expected(*arrays, alibi_slopes=SLOPES), fa2)
    with pytest.raises(attn.UnsupportedError, match="no gradients"):
        got[0].sum().backward()


@pytest.mark.parametrize("options", [{"causal": True}, {"alibi_slopes": SLOPES}])
def test_a_graph_follows_the_offsets(options):
    need_torch("cuda")
    fixed, _ = ragged("cuda", (20, 10, 10), (30, 20, 10))
    placed = place("cuda", options)
    fa2.flash_attn_varlen_func(*fixed, **placed)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = fa2.flash_attn_varlen_func(*fixed, **placed)
    arguments, parts = ragged("cuda", (1, 20, 19), (25, 4, 31), seed=5)
    for target, source in zip(fixed[:5], arguments):
        target.copy_(source)
    graph.replay()
    assert_close(get(out), expected(*parts, np.concatenate, **options)[0])


def test_arguments_keep_their_published_order():
    """Those of flash-attn 2.8.3, which callers give by position."""
    options = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic"
    lengths = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    for function, names in {
        fa2.flash_attn_func: f"q k v {options} return_attn_probs",
        fa2.flash_attn_varlen_func: f"q k v {lengths} {options} return_attn_probs block_table",
        fa2.flash_attn_with_kvcache: "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens "
        "cache_batch_idx cache_leftpad block_table softmax_scale causal window_size softcap "
        "rotary_interleaved alibi_slopes num_splits return_softmax_lse",
    }.items():
        assert list(inspect.signature(function).parameters) == names.split()


def test_the_program_in_the_docs():
    page = (Path(__file__).parents[3] / "docs/flash-attn.md").read_text()
    (program,) = (x for x in re.findall(r"```python\n(.*?)```", page, re.S) if "print(" in x)
    done = python("-c", program)
    assert done.stdout == "decode agrees with prefill\n", done.stderr
