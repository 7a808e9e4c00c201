"""A prefill and then a decode step over a paged cache, on the CPU with NumPy.

On a GPU, give the context attn.Device.CUDA and use arrays of torch or CuPy.
"""

import numpy as np

import attn

HEADS, KV_HEADS, DIM, PAGE_SIZE = 8, 2, 64, 16


def main() -> None:
    context = attn.Context()
    config = attn.Config(
        q_heads=HEADS,
        kv_heads=KV_HEADS,
        qk_dim=DIM,
        q_dtype=np.float32,
        page_size=PAGE_SIZE,
        max_requests=2,
        max_tokens=64,
        causal=True,
    )
    plan = attn.Plan(context, config)
    k_pool, v_pool = np.zeros((2, 8, PAGE_SIZE, KV_HEADS, DIM), np.float32)
    table = np.array([[5, 0, 3], [6, 2, -1]], np.int32)  # each request's pages
    cache = attn.Cache(k_pool, v_pool, pages=table)

    random, kv_lens = np.random.default_rng(0), np.zeros(2, np.int32)
    for q_lens in ([40, 20], [1, 1]):
        tokens = sum(q_lens)
        q = random.standard_normal((tokens, HEADS, DIM), np.float32)
        k, v = random.standard_normal((2, tokens, KV_HEADS, DIM), np.float32)
        out, slots = np.empty_like(q), np.empty(tokens, np.int32)
        kv_lens += q_lens

        plan.schedule(q_offsets=np.cumsum([0, *q_lens]), kv_lens=kv_lens)  # once a step
        plan.slots(cache, slots=slots)
        context.kv_write(cache, k, v, slots)  # each layer
        plan.run(cache, q, out)
        plan.check()

    # The first head of the last token, by the definition.
    keys, values = (pool[table[1, :2], :, 0].reshape(-1, DIM)[:21] for pool in (k_pool, v_pool))
    weights = np.exp(keys @ q[1, 0] / DIM**0.5)
    np.testing.assert_allclose(out[1, 0], weights @ values / weights.sum(), atol=1e-5)
    print("Paged attention agrees with NumPy.")


if __name__ == "__main__":
    main()
