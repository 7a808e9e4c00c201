"""top_k, index and compress, and caches with scales by group. Scores are small whole numbers, so
every device ranks them alike, ties included."""

import numpy as np
import pytest

import attn
import reference
from libraries import LIBRARIES, OnlyDLPack, need_torch
from reference import assert_close, normal, offsets


def whole_numbers(seed, *shape, dtype=np.float16):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def best(scores, k):
    """The columns of the k highest, the earlier of equals, in ascending order and then -1."""
    columns = np.sort(np.argsort(-scores, kind="stable")[:k])
    return np.pad(columns, (0, k - len(columns)), constant_values=-1)


def test_top_k(mutable):
    scores = whole_numbers(0, 3, 300)
    indices, values = mutable.put(np.zeros((3, 20), np.int64)), mutable.put(scores[:, :20].copy())
    mutable.context.top_k(mutable.put(scores), indices, values=values)
    want = np.stack([best(row, 20) for row in scores])
    np.testing.assert_array_equal(mutable.get(indices), want)
    np.testing.assert_array_equal(mutable.get(values), np.take_along_axis(scores, want, 1))


def test_top_k_within_ranges_and_through_pages(host):
    scores, starts, lengths = whole_numbers(1, 3, 90), np.int32([0, 11, 50]), np.int32([40, 5, 33])
    local = np.stack([best(row[a : a + n], 8) for row, a, n in zip(scores, starts, lengths)])
    table, rows = np.int32([[9, 2, 5], [1, 7, 4]]), np.int32([1, 0, 0])

    def ranked(**options):
        indices = host.put(np.zeros((3, 8), np.int32))
        host.context.top_k(host.put(scores), indices, **host.place({"starts": starts, **options}))
        return host.get(indices)

    firsts = np.int32([100, 200, 300])
    shifted = ranked(ends=starts + lengths, offsets=firsts)
    np.testing.assert_array_equal(shifted, np.where(local < 0, -1, local + firsts[:, None]))
    slots = table[rows[:, None], local // 16] * 16 + local % 16
    paged = ranked(lengths=lengths, pages=table, page_rows=rows, page_size=16)
    np.testing.assert_array_equal(paged, np.where(local < 0, -1, slots))


class Indexed:
    """Two requests on pages of 16, with 3 and 2 queries."""

    TABLE, KV_LENS = np.int32([[4, 0, 2], [5, 1, 3]]), np.int32([45, 6])
    REQUESTS, COUNTS = (0, 0, 0, 1, 1), (43, 44, 45, 5, 6)

    def __init__(self, library):
        self.library, self.q = library, whole_numbers(2, 5, 4, 128)
        pool = whole_numbers(3, 6, 16, 1, 128)
        self.cache = attn.Cache(library.put(pool), None, pages=library.put(self.TABLE))
        keys = pool[self.TABLE].reshape(2, 48, 128).astype(np.float64)
        self.products = [q @ keys[r].T for q, r in zip(self.q, self.REQUESTS)]

    def select(self, lists, k, **options):
        context, put = self.library.context, self.library.put
        limits = {"max_kv_len": 48, "block_size": options.get("block_size", 0)}
        support = attn.index_query(context.target, 4, 128, "float16", max_tokens=5, **limits)
        scratch = context.empty([support.scratch_bytes], "u8")
        selected = put(np.zeros((5, lists, k), np.int32))
        batch = {"q_offsets": offsets([3, 2]), "kv_lens": self.KV_LENS, **limits, **options}
        arguments = {"q": put(self.q), **self.library.place(batch)}
        context.index(self.cache, selected=selected, scratch=scratch, **arguments)
        first = self.library.get(selected).copy()
        selected = put(np.zeros_like(first))
        context.index(self.cache, selected=selected, scratch=scratch, same_batch=True, **arguments)
        np.testing.assert_array_equal(self.library.get(selected), first)
        return first


def test_index(mutable):
    layer, weights = Indexed(mutable), whole_numbers(4, 5, 4, dtype=np.float32)
    scores = [w @ np.maximum(products, 0) for w, products in zip(weights, layer.products)]
    want = np.stack([best(row[:count], 8) for row, count in zip(scores, layer.COUNTS)])
    np.testing.assert_array_equal(layer.select(1, 8, weights=weights)[:, 0], want)

    slots = layer.TABLE[np.array(layer.REQUESTS)[:, None], want // 16] * 16 + want % 16
    got = layer.select(1, 8, weights=weights, slots=True)[:, 0]
    np.testing.assert_array_equal(got, np.where(want < 0, -1, slots))


def test_index_with_given_keys_and_scores(host):
    layer, counts = Indexed(host), np.int32([10, 0, 45, 2, 6])
    sums = np.stack([np.maximum(products, 0).sum(0) for products in layer.products])
    want = np.stack([best(row[:count], 4) for row, count in zip(sums, counts)])
    np.testing.assert_array_equal(layer.select(1, 4, key_counts=counts)[:, 0], want)

    scores = host.put(np.full((5, 1, 48), -1, np.float32))
    layer.select(1, 4, key_ranges=np.stack([counts // 2, counts], 1), scores=attn.Tensor(scores))
    seen = (np.arange(48) >= counts[:, None] // 2) & (np.arange(48) < counts[:, None])
    np.testing.assert_array_equal(host.get(scores)[:, 0], np.where(seen, sums, -1))


def test_index_of_blocks(host):
    layer = Indexed(host)
    for got, products, count in zip(layer.select(4, 3, block_size=8), layer.products, layer.COUNTS):
        blocks = np.maximum.reduceat(products[:, :count], range(0, count, 8), axis=1)
        blocks[:, -1] = np.inf
        np.testing.assert_array_equal(got, [best(head, 3) for head in blocks])


def test_attention_over_selected_tokens_and_slots(host):
    batch = reference.PagedBatch([(3, 40)])
    chosen = np.int32([[0, 17, 37, -1], [5, 6, 31, 38], [39, -1, -1, -1]])
    mask = (chosen[:, :, None] == np.arange(40)).any(1)
    pools = host.put(batch.pool(batch.k)), host.put(batch.pool(batch.v))
    cache, q = attn.Cache(*pools, pages=host.put(batch.pages[None])), host.put(batch.q)
    layer = {"kv_heads": 2, "page_size": 16, "page_budget": 4, "selection_size": 1}
    for by_slot in (False, True):
        config = attn.Config(6, 128, "float16", 1, 3, selected_slots=by_slot, **layer)
        lists = np.where(chosen < 0, -1, batch.slots[chosen]) if by_slot else chosen
        lists, out = host.put(np.repeat(lists[:, None], 2, 1)), host.put(np.zeros_like(batch.q))
        with attn.Plan(host.context, config) as plan:
            plan.schedule(requests=1, q_len=3, kv_len=40)
            plan.run(cache, q, out, selected_pages=lists)
            assert_close(host.get(out), batch.expected(masks=[mask])[0])


E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()


def check_mxfp4(library, codes, scales, as_codes, as_scales):
    """Writes a cache whose arrays of bytes are typed by those functions, and attends to it."""
    q, rows = normal(0, 2, 4, 128), normal(1, 20, 1, 128)
    views = as_codes(codes), as_scales(scales)
    layout = {"layout": attn.Layout.RAGGED, "k_scales": views[1], "v_scales": views[1]}
    cache = attn.Cache(views[0], views[0], **layout)
    arrays = [library.put(x) for x in (rows, np.arange(20), q, np.zeros_like(q))]
    library.context.kv_write(cache, arrays[0], None, arrays[1])
    config = attn.Config(4, 128, "float16", 1, 2, kv_heads=1, k_dtype="e2m1x2", scale_group=32)
    with attn.Plan(library.context, config) as plan:
        plan.schedule(requests=1, q_len=2, kv_len=20)
        plan.run(cache, *arrays[2:])
        out, codes, scales = map(library.get, (arrays[3], codes, scales))
    nibbles = np.stack([codes & 15, codes >> 4], -1).reshape(rows.shape)
    steps = np.repeat(2.0 ** (scales - 127.0), 32, -1)
    stored = E2M1[nibbles] * steps
    assert (abs(stored - rows) <= steps).all()  # half of the widest gap between codes
    assert np.linalg.norm(stored - rows) < 0.2 * np.linalg.norm(rows)
    assert_close(out, reference.attention(q, stored, stored)[0])


def mxfp4_bytes(library):
    return [library.put(np.zeros((20, 1, width), np.uint8)) for width in (64, 4)]


def test_mxfp4_by_name(host):
    def named(dtype):
        return lambda array: attn.Tensor(array, dtype=dtype)

    check_mxfp4(host, *mxfp4_bytes(host), named("e2m1x2"), named("e8m0"))


def test_torch_s_4_bit_and_scale_types_pass_as_they_are(device):
    torch, library = need_torch(device), LIBRARIES[f"torch-{device}"]()
    if not hasattr(torch, "float4_e2m1fn_x2"):
        pytest.skip("this torch has no 4-bit type")
    types = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
    check_mxfp4(
        library, *mxfp4_bytes(library), lambda x: x.view(types[0]), lambda x: x.view(types[1])
    )
    exported = [OnlyDLPack(torch.zeros(2, dtype=torch.uint8).view(each)) for each in types]
    found = [attn.Tensor(each).describe()[1:3] for each in exported]
    assert found == [(attn.DType.E2M1X2, (2,)), (attn.DType.E8M0, (2,))]


@pytest.mark.parametrize("overlap", [False, True])
def test_compress(mutable, overlap):
    """One request brings 6 tokens and then 5, so its second group spans the steps."""
    width, put = 32 if overlap else 16, mutable.put
    x, gate = normal(0, 2, 11, width, dtype=np.float32)
    bias, state = normal(1, 4, width, dtype=np.float32), put(np.zeros((2, 8, 2, width), np.float32))
    out, entries, positions = put(np.ones((11, 16), np.float32)), *map(put, np.zeros((2, 11), int))
    for rows in (slice(0, 6), slice(6, 11)):
        options = {"kv_lens": np.int32([rows.stop]), "slots": np.int32([1]), "bias": bias}
        mutable.context.compress(
            put(x[rows]),
            put(gate[rows]),
            state,
            out[rows],
            ratio=4,
            overlap=overlap,
            entries=entries[rows],
            positions=positions[rows],
            **mutable.place(options),
        )

    both = np.float64([x, np.exp(gate + np.tile(bias, (3, 1))[:11])])
    want = np.zeros((11, 16))
    for first in (0, 4):
        earlier = both[:, : first * overlap, :16]
        values, weights = np.concatenate([earlier, both[:, first : first + 4, -16:]], 1)
        want[first + 3] = (values * weights).sum(0) / weights.sum(0)
    assert_close(mutable.get(out), want, "float32")
    assert mutable.get(entries).tolist() == [-1, -1, -1, 0, -1, -1, -1, 1, -1, -1, -1]
    assert mutable.get(positions).tolist() == [-1, -1, -1, 0, -1, -1, -1, 4, -1, -1, -1]
