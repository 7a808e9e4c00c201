"""flash_attn_with_kvcache, of both versions."""

import numpy as np
import pytest

import attn
from flash_reference import DIM, SLOPES, assert_results, expected, fa2, fa3, place, qkv
from libraries import need_torch
from reference import assert_close, offsets, rotate
from tensors import get, put, torch

ROOM, PAGE = 48, 16
TABLE = np.int32([[7, 2, 9], [0, 11, 4], [5, 1, 8], [10, 3, 6]])
FREQUENCIES = 100.0 ** (-np.arange(16) / 16)  # half of each head turns
ANGLES = np.arange(ROOM)[:, None] * FREQUENCIES
ROTARY = {"rotary_cos": np.float32(np.cos(ANGLES)), "rotary_sin": np.float32(np.sin(ANGLES))}
_GEOMETRY = "causal", "window_size", "attention_chunk", "softcap", "alibi_slopes"


class Step:
    """A call on three requests, and what it must do. Slots that hold no key hold NaN."""

    def __init__(self, device, version, paged, q_lens=(3, 3, 3), new_lens=(3, 3, 3), **options):
        self.version, self.paged = version, paged
        self.options = options = {"cache_seqlens": [20, 5, 31], **options}
        self.starts = np.broadcast_to(options["cache_seqlens"], 3)
        self.rows = options.get("cache_batch_idx", [0, 1, 2])
        self.pads = options.get("cache_leftpad", [0, 0, 0])
        self.cache = np.full((2, 4, ROOM, 2, DIM), np.nan, np.float16)
        for row, pad, end in zip(self.rows, self.pads, self.starts):
            self.cache[:, row, pad:end] = np.stack(qkv([0], [ROOM], row)[1:])[:, pad:end]

        q, k, v = qkv([sum(q_lens)], [sum(new_lens)], seed=9)
        self.qs = np.split(q, offsets(q_lens)[1:-1])
        self.ks, self.vs = (np.split(x, offsets(new_lens)[1:-1]) for x in (k, v))
        self.join = np.stack if len(set(q_lens)) == 1 else np.concatenate
        arguments = {"q": self.join(self.qs), **options}
        if self.join is np.concatenate:
            arguments.update(cu_seqlens_q=offsets(q_lens), max_seqlen_q=max(q_lens))
        if len(set(new_lens)) > 1:
            arguments.update(k=k, v=v, cu_seqlens_k_new=offsets(new_lens))
        elif new_lens[0]:
            arguments.update(k=np.stack(self.ks), v=np.stack(self.vs))
        arguments["k_cache"], arguments["v_cache"] = self.as_stored(self.cache)
        if paged:
            table = TABLE if "cache_batch_idx" in options else TABLE[:3]
            arguments["block_table" if version is fa2 else "page_table"] = table
        self.arguments = place(device, arguments)

    def as_stored(self, cache):
        if not self.paged:
            return cache
        pools = np.empty((2, TABLE.size, PAGE, 2, DIM), np.float16)
        pools[:, TABLE.ravel()] = cache.reshape(pools.shape)
        return pools

    def stored(self):
        return np.stack([get(self.arguments[name]) for name in ("k_cache", "v_cache")])

    def call(self, **changes):
        return self.version.flash_attn_with_kvcache(**{**self.arguments, **changes})

    def turned(self, x, request, advance=True):
        if "rotary_cos" not in self.options:
            return x
        first = self.options.get("rotary_seqlens", self.starts)[request]
        interleaved = self.options.get("rotary_interleaved", True)
        return np.float16(rotate(x, first + advance * np.arange(len(x)), FREQUENCIES, interleaved))

    def expected(self):
        """The results, and the cache afterwards."""
        geometry = {name: self.options[name] for name in _GEOMETRY if name in self.options}
        advance = bool({"causal", "window_size", "attention_chunk"} & set(geometry))
        cache, parts = self.cache.copy(), []
        for r, (row, pad, start) in enumerate(zip(self.rows, self.pads, self.starts)):
            end = start + len(self.ks[r])
            cache[:, row, start:end] = self.turned(self.ks[r], r), self.vs[r]
            parts.append((self.turned(self.qs[r], r, advance), *cache[:, row, pad:end]))
        return expected(*zip(*parts), self.join, **geometry), self.as_stored(cache)

    def assert_stored(self, want):
        got = self.stored()
        assert (np.isnan(got) == np.isnan(want)).all()
        np.testing.assert_array_equal(got[1], want[1])
        # A rotated key may round the other way: by one unit in float16's last place.
        exact = "rotary_cos" not in self.options
        np.testing.assert_allclose(got[0], want[0], *((0, 0) if exact else (2**-10, 1e-6)))

    def verify(self):
        results, cache = self.expected()
        assert_results(self.call(return_softmax_lse=True), results, self.version)
        self.assert_stored(cache)


DECODE = {"q_lens": (1, 1, 1), "new_lens": (1, 1, 1)}
BOTH = {
    "no-append": {"new_lens": (0, 0, 0), "cache_seqlens": [20, 0, 48]},
    "int-length": {"cache_seqlens": 17, "causal": True},
    "fills-the-cache": {"cache_seqlens": [45, 0, 14], "causal": True},
    "fewer-queries": {"q_lens": (2, 2, 2), "new_lens": (5, 5, 5), "causal": True, **ROTARY},
    "rows": {"cache_batch_idx": [3, 0, 2], "softcap": 2.0},
    "left-pad": {"cache_leftpad": [17, 0, 3]},
    "left-pad-window": {"cache_leftpad": [17, 5, 3], "window_size": (6, 1), **ROTARY},
    "left-pad-decode": {"cache_leftpad": [17, 5, 3], "cache_batch_idx": [3, 0, 2], **DECODE},
    "rotary-decode": {**ROTARY, **DECODE},
    "rotary-halves": {**ROTARY, "rotary_interleaved": False, "causal": True},
    "rotary-not-causal": ROTARY,
}
CASES = {
    **{f"2-{name}": (fa2, options) for name, options in BOTH.items()},
    **{f"3-{name}": (fa3, options) for name, options in BOTH.items()},
    "2-alibi": (fa2, {"alibi_slopes": SLOPES, "cache_leftpad": [17, 5, 3], "causal": True}),
    "2-alibi-decode": (fa2, {"alibi_slopes": SLOPES, "cache_batch_idx": [3, 0, 2], **DECODE}),
    "3-chunk": (fa3, {"attention_chunk": 8, "cache_leftpad": [17, 5, 3], **ROTARY}),
    "3-rotary-seqlens": (fa3, {"rotary_seqlens": [3, 40, 0], "causal": True, **ROTARY}),
    "3-ragged": (fa3, {"q_lens": (4, 0, 7), "new_lens": (6, 1, 0), "causal": True, **ROTARY}),
    "3-ragged-not-causal": (fa3, {"q_lens": (4, 1, 7), "cache_leftpad": [2, 0, 9], **ROTARY}),
}


@pytest.mark.parametrize("paged", [False, True], ids=["padded", "paged"])
@pytest.mark.parametrize(("version", "options"), CASES.values(), ids=CASES)
def test_step(device, version, options, paged):
    Step(device, version, paged, **options).verify()


def test_with_no_lengths_the_cache_is_full(device):
    step = Step(device, fa2, True, new_lens=(0, 0, 0), cache_seqlens=ROOM)
    assert_close(get(step.call(cache_seqlens=None)), step.expected()[0][0])


def test_an_expanded_length_in_inference_mode(device):
    with torch.inference_mode():
        step = Step(device, fa2, False, new_lens=(0, 0, 0), cache_seqlens=17)
        out = step.call(cache_seqlens=put(device, np.int32([17])).expand(3))
        assert_close(get(out), step.expected()[0][0])
        Step(device, fa2, False, **ROTARY).verify()


def test_scheduler_metadata_changes_nothing(device):
    step = Step(device, fa3, True)
    metadata = fa3.get_scheduler_metadata(3, 3, ROOM, 4, 2, DIM, step.arguments["cache_seqlens"])
    assert torch.equal(step.call(scheduler_metadata=metadata), step.call())


def test_fp8_cache(device):
    q, k, v = put("cpu", *qkv([2, 1], [2, 20]))
    k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
    caches = [x.clone() for x in (k, v)]
    for cache in caches:
        cache.view(torch.uint8)[:, 19] = 0
    tensors = [x.to(device) for x in (q, *caches, k[:, 19:].clone(), v[:, 19:].clone())]
    half = torch.full((1, 1), 0.5, device=device).expand(2, 2)
    out = fa3.flash_attn_with_kvcache(*tensors, cache_seqlens=19, k_descale=half, v_descale=half)
    assert_close(get(out), expected(get(q), get(k) / 2, get(v) / 2)[0])
    with pytest.raises(attn.InvalidArgumentError, match=r"^k: it is torch\.float16"):
        fa3.flash_attn_with_kvcache(*tensors[:3], tensors[3].half(), tensors[4], cache_seqlens=19)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"v": None}, "k, v"),
        ({"cache_seqlens": None}, "cache_seqlens"),
        ({"cache_seqlens": -1}, "cache_seqlens"),
        ({"cache_seqlens": [1, 2]}, "cache_seqlens"),
        ({"rotary_sin": None}, "rotary_cos, rotary_sin"),
        ({"rotary_sin": ROTARY["rotary_sin"][:5]}, "rotary_sin"),
        ({"k": None, "v": None}, "rotary_cos"),
        ({"block_table": np.int64(TABLE[:3])}, "block_table"),
        ({"block_table": TABLE[:2]}, "block_table"),
        ({"alibi_slopes": SLOPES[0, :3]}, "alibi_slopes"),
    ],
)
def test_a_refused_call_stores_nothing(changes, name):
    step = Step("cpu", fa2, True, **ROTARY)
    before = step.stored()
    with pytest.raises(attn.InvalidArgumentError, match=f"^{name}: "):
        step.call(**place("cpu", changes))
    np.testing.assert_array_equal(step.stored(), before)


@pytest.mark.parametrize("paged", [False, True], ids=["padded", "paged"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache_seqlens": [20, 46, 31], "rotary_seqlens": [20, 5, 31]}, "cache_seqlens"),
        ({"cache_seqlens": [20, -2, 31]}, "cache_seqlens"),
        ({"cache_seqlens": [20, 2**31 - 1, 31]}, "cache_seqlens"),
        ({"rotary_seqlens": [20, 46, 31]}, "rotary_cos"),
        ({"cache_leftpad": [0, -1, 0]}, "cache_leftpad"),
    ],
)
def test_a_bad_value_spoils_only_its_request(device, paged, changes, message):
    step = Step(device, fa3, paged, causal=True, **ROTARY)
    (want, _), cache = step.expected()
    outs = []

    def finish():
        outs.append(get(step.call(**place(device, changes))))
        fa2.check(device)

    with pytest.raises(attn.DeviceFaultError, match=f"^{message}: .* at request 1$"):
        finish()
    assert len(outs) == (device == "cuda")  # the CPU raises at once
    for out in outs:
        assert np.isnan(out[1]).all()
        assert_close(out[::2], want[::2])
    if message != "cache_leftpad":
        cache[:, TABLE[1, 0] if paged else 1, 5:8] = np.nan
    step.assert_stored(cache)


def test_bad_offsets_of_new_keys_store_nothing():
    step = Step("cpu", fa3, False, new_lens=(2, 1, 3))
    with pytest.raises(attn.DeviceFaultError, match=r"^cu_seqlens_k_new: "):
        step.call(cu_seqlens_k_new=put("cpu", np.int32([0, 4, 3, 6])))
    step.assert_stored(step.cache)


@pytest.mark.parametrize("name", ["q", "k", "rotary_cos"])
def test_backward_raises(name):
    step = Step("cpu", fa2, False, **ROTARY)
    step.arguments[name].requires_grad_()
    out = step.call()
    assert_close(get(out.detach()), step.expected()[0][0])
    with pytest.raises(attn.UnsupportedError, match="no gradients"):
        out.sum().backward()


def load(step, other):
    """Put another step's values in this one's tensors."""
    for name, tensor in step.arguments.items():
        if isinstance(tensor, torch.Tensor):
            tensor.copy_(other.arguments[name])


def test_compiled(device, compile_whole):
    options = {"causal": True, **ROTARY, **DECODE}
    step = Step(device, fa2, True, **options)
    for name in "k_cache", "v_cache":
        torch._dynamo.mark_static_address(step.arguments[name])
    call = compile_whole(fa2.flash_attn_with_kvcache)
    for length in 0, 15, 16, 47:
        other = Step(device, fa2, True, cache_seqlens=[length, 9, 47 - length], **options)
        load(step, other)
        (want, _), cache = other.expected()
        assert_close(get(call(**step.arguments)), want)
        step.assert_stored(cache)


@pytest.mark.parametrize("case", ["2-rotary-decode", "2-alibi", "3-ragged", "3-left-pad-window"])
def test_a_graph_follows_the_lengths(case):
    need_torch("cuda")
    version, options = CASES[case]
    step = Step("cuda", version, True, **options)
    step.call(return_softmax_lse=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step.call(return_softmax_lse=True)
    for lengths in [40, 16, 7], [18, 31, 3]:
        other = Step("cuda", version, True, cache_seqlens=lengths, **options)
        load(step, other)
        graph.replay()
        want, cache = other.expected()
        assert_results(results, want, version)
        step.assert_stored(cache)
