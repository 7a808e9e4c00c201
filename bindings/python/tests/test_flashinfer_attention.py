"""attn.flashinfer: single requests, BatchAttention, latent attention and merges."""

import numpy as np
import pytest

from flashinfer_engine import HEADS, MIXED, pools, request
from reference import PagedBatch, assert_close, assert_lse_close, attention, normal, offsets
from tensors import LOG2_E, assert_state, flashinfer, get, put, torch, workspace

each_option = pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"kv_layout": "HND"}, {}),
        ({"window_left": 6, "sm_scale": 0.2}, {"window": 7, "scale": 0.2}),
        ({"logits_soft_cap": 1.5, "k_scale": 2.0}, {"soft_cap": 1.5, "scale": 2 / 128**0.5}),
        ({"pos_encoding_mode": "ALIBI"}, {"alibi_slopes": 2.0 ** -np.array([2, 4, 6, 8, 1, 3])}),
        ({"pos_encoding_mode": "ROPE_LLAMA"}, {"frequencies": 1e4 ** (-np.arange(64) / 64)}),
    ],
    ids=["hnd", "window", "cap", "alibi", "rope"],
)


def single_inputs(device, arrays, options):
    q, *kv = put(device, *arrays)
    return q, *(x.transpose(0, 1).contiguous() if "kv_layout" in options else x for x in kv)


@each_option
def test_single_decode(device, theirs, ours):
    arrays = request(1, 90)
    q, k, v = single_inputs(device, arrays, theirs)
    state = flashinfer.single_decode_with_kv_cache(q[0], k, v, return_lse=True, **theirs)
    out, lse = attention(*arrays, **ours)
    assert_state(state, (out[0], lse[0]))
    halved = flashinfer.decode.single_decode_with_kv_cache(q[0], k, v, v_scale=0.5, **theirs)
    assert_close(get(halved), out[0] / 2)


@each_option
@pytest.mark.parametrize("causal", [False, True])
def test_single_prefill(device, theirs, ours, causal):
    arrays = request(21, 50)
    inputs = single_inputs(device, arrays, theirs)
    state = flashinfer.single_prefill_with_kv_cache_return_lse(*inputs, causal=causal, **theirs)
    assert_state(state, attention(*arrays, causal=causal, **ours))


@pytest.mark.parametrize("name", ["sm_scale", "k_scale", "v_scale"])
def test_a_single_request_with_a_scale_of_zero(device, name):
    q, k, v = request(21, 50)
    out = flashinfer.single_prefill_with_kv_cache(*put(device, q, k, v), causal=True, **{name: 0})
    assert_close(get(out), attention(0 * q, k, v * (name != "v_scale"), causal=True)[0])


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0), (0, 0)])
def test_an_empty_single_request(device, queries, keys):
    arrays = request(queries, keys)
    state = flashinfer.single_prefill_with_kv_cache_return_lse(*put(device, *arrays))
    assert_state(state, attention(*arrays))


def test_single_prefill_masks(device):
    arrays, mask = request(21, 50), normal(4, 21, 50) > 0
    flags, bits, *inputs = put(device, mask, np.packbits(mask, bitorder="little"), *arrays)
    for options in ({"custom_mask": flags}, {"packed_custom_mask": bits}):
        out = flashinfer.single_prefill_with_kv_cache(*inputs, causal=True, **options)
        assert_close(get(out), attention(*arrays, mask=mask)[0])
    with pytest.raises(ValueError, match="custom_mask: it is not 21 x 50"):
        flashinfer.single_prefill_with_kv_cache(*inputs, custom_mask=flags[1:])
    with pytest.raises(ValueError, match="packed_custom_mask: it has under 21 x 50 bits"):
        flashinfer.single_prefill_with_kv_cache(*inputs, packed_custom_mask=bits[1:])


def test_single_prefill_in_fp8(device):
    inputs = [x.to(torch.float8_e4m3fn) for x in put(device, *request(21, 50))]
    scales = put(device, np.float32([[0.5, 0.5], [1, 2], [4, 0.25]]))
    out = flashinfer.single_prefill_with_kv_cache(*inputs, *scales, o_dtype=torch.half)
    q, k, v = (get(x.float()) for x in inputs)
    assert_close(get(out), attention(q / 2, k * [[1], [2]], v * [[4], [0.25]])[0])
    by_head = np.float32([0.5, 2, 1, 0.25, 1, 1.5])
    out = flashinfer.single_prefill_with_kv_cache(*inputs, put(device, by_head), o_dtype=torch.half)
    assert_close(get(out), attention(q * by_head[:, None], k, v)[0])


def test_fp8_queries_give_fp8_output(device):
    inputs = [x.to(torch.float8_e4m3fn) for x in put(device, *request(21, 50))]
    out = flashinfer.single_prefill_with_kv_cache(*inputs)
    want = attention(*(get(x.float()) for x in inputs))[0]
    assert out.dtype == torch.float8_e4m3fn
    np.testing.assert_allclose(get(out.float()), want, rtol=2**-4, atol=2**-9)


def test_single_prefill_compiles_whole(device):
    def layer(q, k, v, mask):
        return flashinfer.single_prefill_with_kv_cache(q, k, v, custom_mask=mask, v_scale=0.5)

    on_gpu = device == "cuda"
    options = {"mode": "reduce-overhead"} if on_gpu else {"backend": "aot_eager"}
    compiled = torch.compile(layer, fullgraph=True, **options)
    q, k, v = request(21, 50)
    for seed in range(4):
        mask = normal(seed, 21, 50) > 0
        out = compiled(*put(device, q, k, v, mask))
        assert_close(get(out), attention(q, k, v, mask=mask)[0] / 2)


def test_batch_attention(device):
    b, wrapper = PagedBatch(MIXED), flashinfer.BatchAttention(device=device)
    indices = put(device, b.q_offsets, b.page_offsets, b.pages, b.kv_lens)
    types = {"q_data_type": torch.half, "kv_data_type": torch.half}
    wrapper.plan(*indices, *HEADS, 128, 16, causal=True, logits_soft_cap=3.0, **types)
    inputs = put(device, b.q), pools(b, device)
    assert_state(wrapper.run(*inputs, logits_soft_cap=2.0), b.expected(causal=True, soft_cap=2))
    assert_state(wrapper.run(*inputs), b.expected(causal=True, soft_cap=3))


class LatentBatch(PagedBatch):
    Q_HEADS, KV_HEADS, DIM = 16, 1, 576


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("rotary", [64, 0])
def test_latent_append_and_attention(device, page_size, rotary):
    b = LatentBatch([(3, 20), (1, 0), (1, 17)], page_size)
    b.q, b.k, b.v = b.q[..., : 512 + rotary], b.k[..., : 512 + rotary], b.k[..., :512]
    q_offsets, token_offsets, page_offsets, pages, kv_lens, last_page_len = put(
        device, b.q_offsets, b.token_offsets, b.page_offsets, b.pages, b.kv_lens, b.last_page_len
    )
    parts = (512, rotary)
    caches = [torch.full((b.POOL, page_size, n), torch.nan, device=device).half() for n in parts]
    places = flashinfer.get_batch_indices_positions(token_offsets, kv_lens, len(b.k))
    keys = put(device, b.k[:, 0]).split(parts, -1)
    flashinfer.append_paged_mla_kv_cache(
        *keys, *places, *caches, pages, page_offsets, last_page_len
    )
    np.testing.assert_array_equal(get(torch.cat(caches, -1)), b.pool(b.k)[:, :, 0])

    buffers = [torch.zeros(n, dtype=torch.int32, device=device) for n in (4, 4, b.POOL, 3)]
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace(device), True, *buffers)
    indices = q_offsets, page_offsets, pages, kv_lens
    wrapper.plan(*indices, 16, *parts, page_size, True, 0.07, torch.half, torch.half)
    inputs = *put(device, b.q).split(parts, -1), *caches
    expected = b.expected(causal=True, scale=0.07)
    assert_state(wrapper.run(*inputs, return_lse=True), expected)
    _, lse = wrapper.run(*inputs, return_lse=True, return_lse_base_on_e=True)
    assert_lse_close(get(lse), expected[1])

    b.k, b.v = b.k * np.repeat([0.5, 2], parts), b.v / 2
    out = wrapper.run(*inputs, ckv_scale=0.5, kpe_scale=2.0)
    assert_close(get(out), b.expected(causal=True, scale=0.07)[0])
    with pytest.raises(NotImplementedError, match="page_table"):
        wrapper.run(*inputs, page_table=pages)


def latent_wrapper(device, b, kv_dtype, spare=0):
    """Planned with indptrs that describe `spare` more requests than there are lengths."""
    indptrs = (np.pad(x, (0, spare), "edge") for x in (b.q_offsets, b.page_offsets))
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace(device))
    indices = put(device, *indptrs, b.pages, b.kv_lens)
    wrapper.plan(*indices, 16, 512, 64, b.page_size, True, 0.07, torch.half, kv_dtype)
    return wrapper


def latent_inputs(device, b, kv_dtype):
    cache = put(device, b.pool(b.k)[:, :, 0]).to(kv_dtype)
    return *put(device, b.q).split([512, 64], -1), *cache.split([512, 64], -1)


def test_the_lengths_give_a_latent_batch_its_size(device):
    b = LatentBatch([(3, 20), (1, 17)])
    b.v = b.k[..., :512]
    out = latent_wrapper(device, b, torch.half, spare=3).run(*latent_inputs(device, b, torch.half))
    assert_close(get(out), b.expected(causal=True, scale=0.07)[0])
    b.page_offsets = b.page_offsets[:-1]
    with pytest.raises(ValueError, match="kv_indptr: it has 2 values, but 2 requests need 3"):
        latent_wrapper(device, b, torch.half)


def test_an_fp8_latent_cache_needs_its_scales(device):
    b, fp8 = LatentBatch([(3, 20), (1, 17)]), torch.float8_e4m3fn
    b.k = torch.tensor(b.k).to(fp8).half().numpy()
    wrapper, inputs = latent_wrapper(device, b, fp8), latent_inputs(device, b, fp8)
    for given, missing in (({}, "ckv"), ({"kpe_scale": 1}, "ckv"), ({"ckv_scale": 1}, "kpe")):
        with pytest.raises(ValueError, match=f"{missing}_scale: an fp8 cache needs it"):
            wrapper.run(*inputs, **given)
    b.k, b.v = b.k / 2, b.k[..., :512] / 2
    out = wrapper.run(*inputs, ckv_scale=0.5, kpe_scale=0.5)
    assert_close(get(out), b.expected(causal=True, scale=0.07)[0])


def test_merges(device):
    q, k, v = request(5, 60)
    parts = [attention(q, k[i : i + 20], v[i : i + 20]) for i in (0, 20, 40)]
    outs = put(device, np.stack([out for out, _ in parts], 1)).half()
    lses = put(device, np.stack([lse for _, lse in parts], 1) * LOG2_E).float()
    assert_state(flashinfer.merge_states(outs, lses), attention(q, k, v))

    a, b = ((outs[:, i], lses[:, i]) for i in (0, 1))
    both = attention(q, k[:40], v[:40])
    assert_state(flashinfer.merge_state(*a, *b), both)
    chosen = np.array([True, False, True, True, False])
    flashinfer.cascade.merge_state_in_place(*a, *b, put(device, chosen))
    for rows, expected in ((chosen, both), (~chosen, parts[0])):
        assert_state([x.cpu()[rows] for x in a], [x[rows] for x in expected])


class Model:
    """Three layers that append and attend, on tensors that stay where they are."""

    LAYERS, REQUESTS, TOKENS, PAGE, POOL = 3, 9, 56, 256, 40

    def __init__(self, device):
        sizes = self.REQUESTS + 1, self.REQUESTS + 1, self.POOL, self.REQUESTS
        self.buffers = [torch.zeros(n, dtype=torch.int32, device=device) for n in sizes]
        self.wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            workspace(device), "NHD", True, *self.buffers
        )
        self.places = torch.zeros(2, self.TOKENS, dtype=torch.int32, device=device)
        torch.manual_seed(0)
        self.caches = torch.randn(
            self.LAYERS, self.POOL, 2, self.PAGE, 8, 128, device=device
        ).half()
        self.qkv = self.caches.new_empty(self.LAYERS, self.TOKENS, 64 + 8 + 8, 128)

    def plan(self, requests):
        """Loads a step. Returns each layer's expected output."""
        q_lens, kv_lens = np.int32(requests).T
        page_offsets = offsets(-(-kv_lens // self.PAGE))
        pages = np.random.default_rng(len(requests)).permutation(self.POOL).astype(np.int32)
        batch = offsets(q_lens), page_offsets, pages, (kv_lens - 1) % self.PAGE + 1
        q_offsets, indptr, indices, last_page_len = put(self.qkv.device, *batch)
        self.wrapper.plan(
            q_offsets, indptr, indices, last_page_len, 64, 8, 128, self.PAGE, causal=True
        )
        lengths = flashinfer.get_seq_lens(indptr, last_page_len, self.PAGE)
        flashinfer.get_batch_indices_positions(q_offsets, lengths, self.TOKENS, *self.places)
        self.qkv.normal_()
        lists = np.split(pages, page_offsets[1:])
        return [list(self.expected(layer, requests, lists)) for layer in range(self.LAYERS)]

    def expected(self, layer, requests, lists):
        qkv, cache = get(self.qkv[layer]), self.caches[layer].cpu().numpy()
        for (queries, keys), pages in zip(requests, lists):
            (q, *new), qkv = np.split(qkv[:queries], [64, 72], 1), qkv[queries:]
            old = cache[pages].swapaxes(0, 1).reshape(2, -1, 8, 128)[:, : keys - queries]
            yield attention(q, *np.concatenate([old, new], 1), causal=True)[0]

    def step(self):
        _, indptr, indices, last_page_len = self.buffers
        outs = []
        for qkv, cache in zip(self.qkv, self.caches):
            q, k, v = qkv.split([64, 8, 8], 1)
            flashinfer.append_paged_kv_cache(
                k, v, *self.places, cache, indices, indptr, last_page_len
            )
            outs.append(self.wrapper.run(q, cache))
        return outs


def test_a_captured_step_serves_a_smaller_batch_of_longer_requests(device):
    """The CPU has no graphs, so it runs the same calls on the same tensors again."""
    model, graph = Model(device), None
    for chunk, decodes, keys in ((48, 8, 70), (24, 4, 16 * 70)):
        expected = model.plan([(chunk, keys)] + [(1, keys)] * decodes)
        if device == "cpu":
            outs = model.step()
        else:
            if graph is None:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph):
                    outs = model.step()
            graph.replay()
        for out, parts in zip(outs, expected):
            assert_close(get(out[: chunk + decodes]), np.concatenate(parts))
            assert not out[chunk + decodes :].any()
        model.wrapper.check()
