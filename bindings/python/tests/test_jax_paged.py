"""attn.jax.paged_attention: results, the pools, one trace, faults, and the plans behind it."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import attn
from attn.errors import DeviceFaultError
from jax_support import adapter, fetch, jax, jnp, on_each_device, place, random
from reference import PagedBatch, assert_close, assert_lse_close

pytestmark = on_each_device
TOKENS, REQUESTS, MOST_PAGES = 80, 4, 20
MIXED = [(33, 33), (1, 300), (0, 7), (20, 70)]


class Step(PagedBatch):
    """A batch padded to fixed shapes, whose pools still lack the new tokens."""

    def arguments(self):
        counts = list(zip(self.token_offsets[1:], np.diff(self.q_offsets)))
        new = np.array([key for end, count in counts for key in range(end - count, end)], int)
        rows, pools = [self.q, self.k[new], self.v[new]], []
        for tokens in self.k, self.v:
            old = tokens.copy()
            old[new] = np.nan
            pools.append(self.pool(old))
        pages = np.full((REQUESTS, MOST_PAGES), -1, np.int32)
        for row, ids in zip(pages, np.split(self.pages, self.page_offsets[1:-1])):
            row[: len(ids)] = ids
        spare = 0, REQUESTS - len(self.requests)
        return [
            *(np.pad(x, [(0, TOKENS - len(x)), (0, 0), (0, 0)], constant_values=9) for x in rows),
            *pools,
            pages,
            np.pad(self.q_offsets, spare, "edge"),
            np.pad(self.kv_lens, spare),
        ]

    def verify(self, results, **options):
        out, k_pool, v_pool, *lse = map(fetch, results)
        want, want_lse = self.expected(**{"causal": True, **options})
        assert_close(out[: len(want)], want)
        assert not out[len(want) :].any()
        np.testing.assert_array_equal(k_pool, self.pool(self.k))
        np.testing.assert_array_equal(v_pool, self.pool(self.v))
        if lse:
            assert_lse_close(lse[0][: len(want)], want_lse)


def test_one_trace_serves_every_batch_in_place(platform):
    traces = []

    @functools.partial(jax.jit, donate_argnums=(3, 4))
    def layer(*arguments):
        traces.append(arguments)
        return adapter.paged_attention(*arguments)

    for seed, requests in enumerate([MIXED, [(80, 80)], [(1, 17), (1, 200)], [(0, 0)], MIXED]):
        step = Step(requests, seed=seed)
        arguments = place(platform, step.arguments())
        arguments[3:5] = map(jnp.copy, arguments[3:5])  # JAX cannot donate memory that is NumPy's
        addresses = [pool.unsafe_buffer_pointer() for pool in arguments[3:5]]
        results = layer(*arguments)
        assert [pool.unsafe_buffer_pointer() for pool in results[1:]] == addresses
        step.verify(results)
    assert len(traces) == 1


def test_a_loop_of_steps_holds_no_copy_of_a_pool(platform):
    def decode(q, k, v, k_pool, v_pool, *batch):
        def layer(_, state):
            return adapter.paged_attention(state[0], k, v, *state[1:], *batch, max_q_len=1)

        return jax.lax.fori_loop(0, 3, layer, (q, k_pool, v_pool))

    arguments = place(platform, Step([(1, 9)]).arguments())
    shape = 2**15, *arguments[3].shape[1:]
    arguments[3:5] = [jax.ShapeDtypeStruct(shape, np.float16, sharding=arguments[0].sharding)] * 2
    memory = jax.jit(decode, donate_argnums=(3, 4)).lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2 * np.prod(shape) == memory.alias_size_in_bytes / 2


def test_pools_that_are_not_donated_stay_as_they_are(platform):
    step = Step(MIXED)
    arguments = place(platform, step.arguments())
    step.verify(adapter.paged_attention(*arguments))
    np.testing.assert_array_equal(fetch(arguments[3]), step.arguments()[3])


@pytest.mark.parametrize(
    "options",
    [
        {"causal": False, "scale": 0.05},
        {"window": 24, "soft_cap": 3.0, "sinks": random(4, Step.Q_HEADS)},
        {"alibi_slopes": np.linspace(0, 0.2, Step.Q_HEADS, dtype=np.float32)},
    ],
    ids=", ".join,
)
def test_options(platform, options):
    step = Step(MIXED)
    arguments = place(platform, step.arguments())
    results = adapter.paged_attention(*arguments, **place(platform, options), return_lse=True)
    step.verify(results, **options)


def test_decode_alone(platform):
    step = Step([(1, 17), (1, 300), (1, 1)])
    step.verify(adapter.paged_attention(*place(platform, step.arguments()), max_q_len=1))


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2], ids=["e4m3", "e5m2"])
def test_fp8_pools(platform, dtype):
    step, scales = Step(MIXED), (0.5, 0.25)
    step.k, step.v = (
        (x / scale).astype(dtype).astype(np.float16) * scale
        for x, scale in zip((step.k, step.v), scales)
    )
    arguments = step.arguments()
    arguments[3:5] = ((pool / scale).astype(dtype) for pool, scale in zip(arguments[3:5], scales))
    out, *pools = adapter.paged_attention(*place(platform, arguments), k_scale=0.5, v_scale=0.25)
    step.verify([out, *(fetch(pool) * scale for pool, scale in zip(pools, scales))])


def test_vmap(platform):
    steps = Step(MIXED), Step([(5, 40)], seed=9)
    stacked = [np.stack(each) for each in zip(*(step.arguments() for step in steps))]
    results = jax.vmap(adapter.paged_attention)(*place(platform, stacked))
    for index, step in enumerate(steps):
        step.verify([np.asarray(each)[index] for each in results])


def spoiled(platform, argument, index, value):
    arguments = Step(MIXED).arguments()
    arguments[argument][index] = value
    return place(platform, arguments)


XLA_ERRORS = jax.errors.JaxRuntimeError, ValueError  # which depends on how JAX dispatched the call
FAULTS = {
    "pages: request 1 lists page 48": (5, (1, 3), Step.POOL),
    "q_offsets: ": (6, 2, 5),
    "kv_lens: request 3 has length -2": (7, 3, -2),
    "pages: leaves no place for the 321 keys of request 1": (7, 1, 321),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_batch_is_an_error_once(platform, message):
    def finish():
        jax.block_until_ready(adapter.paged_attention(*spoiled(platform, *FAULTS[message])))
        assert platform == "cuda", "the CPU raises in the call itself"
        adapter.check()

    with pytest.raises((*XLA_ERRORS, DeviceFaultError), match=message):
        finish()
    step = Step(MIXED)
    step.verify(adapter.paged_attention(*place(platform, step.arguments())))
    adapter.check()


def test_a_fault_needs_no_check(platform):
    """By the next step, however many layers met the fault. The step after that is good."""
    step = Step(MIXED)
    good = place(platform, step.arguments())

    @jax.jit
    def model(q, k, v, k_pool, v_pool, *batch):
        for window in 0, 30, 0, 30:
            q, k_pool, v_pool = adapter.paged_attention(
                q, k, v, k_pool, v_pool, *batch, window=window
            )
        return q

    def two_steps():
        model(*spoiled(platform, 5, (0, 0), -5)).block_until_ready()
        model(*good).block_until_ready()

    want = fetch(model(*good))
    with pytest.raises(XLA_ERRORS, match="request 0 lists page -5"):
        two_steps()
    np.testing.assert_array_equal(fetch(model(*good)), want)
    adapter.check()


def test_a_broken_promise_of_max_q_len_is_an_error(platform):
    def finish():
        arguments = place(platform, Step(MIXED).arguments())
        jax.block_until_ready(adapter.paged_attention(*arguments, max_q_len=1))
        adapter.check()

    with pytest.raises((*XLA_ERRORS, DeviceFaultError), match="max_q_len"):
        finish()


def test_threads_share_a_function(platform):
    steps = [Step([(1 + 9 * i, 100 + 40 * i), (3, 5 + i)], seed=i) for i in range(4)]
    placed = [place(platform, step.arguments()) for step in steps]

    def work(step, arguments):
        for results in [adapter.paged_attention(*arguments) for _ in range(20)]:
            step.verify(results)

    with ThreadPoolExecutor(len(steps)) as pool:
        list(pool.map(work, steps, placed))


def test_plans_are_bounded(platform):
    q = random(0, 300, 1, 64)

    @jax.jit
    def every_window(x):
        return [attn.attention(x, x, x, causal=True, window=1 + i) for i in range(260)]

    for _ in range(2):
        outs = every_window(place(platform, q))
        assert_close(fetch(outs[0]), fetch(q))
        assert attn.jax._handler.library.attn_jax_idle_plans() == 256
