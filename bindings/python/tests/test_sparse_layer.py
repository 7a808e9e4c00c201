"""DeepSeek V3.2's whole sparse layer on its own caches: two writes, the indexer and attention."""

import attn
import packed_pages
from libraries import context_on, need_torch
from packed_pages import E4M3, PAGE, cache_of, new_pool, stored_keys
from reference import offsets
from tensors import torch

HEADS, INDEX_HEADS, BUDGET, SCALE = 16, 64, 64, 192**-0.5
TOKENS, POOL = 200, 8
TABLE = [[5, 0, 7, 2], [3, 6, 1, 4]]
# Each request's new tokens and its length after them: prefill, a mixed batch, and decode.
STEPS = [((150, 40), (150, 40)), ((1, 60), (151, 100)), ((1, 1), (152, 101))]


class Layer:
    """Its tensors stay in place from step to step, as a graph needs."""

    def __init__(self, device):
        def new(*shape, dtype=torch.bfloat16):
            return torch.zeros(shape, dtype=dtype, device=device)

        self.context = context_on(attn.Device[device.upper()])
        table = torch.tensor(TABLE, dtype=torch.int32, device=device)
        self.latents = packed_pages.v32_rows(new_pool(POOL, PAGE * 656, device))
        self.index_keys = packed_pages.index_keys(new_pool(POOL, PAGE * 132, device))
        self.cache, self.index_cache = (cache_of(x, table) for x in (self.latents, self.index_keys))
        self.q_offsets, self.kv_lens = new(3, dtype=torch.int32), new(2, dtype=torch.int32)
        self.q, self.latent = new(TOKENS, HEADS, 576), new(TOKENS, 1, 576)
        self.index_q = new(TOKENS, INDEX_HEADS, 128, dtype=torch.uint8).view(E4M3)
        self.index_k = new(TOKENS, 1, 128)
        self.weights = new(TOKENS, INDEX_HEADS, dtype=torch.float32)
        self.slots = new(TOKENS, dtype=torch.int32)
        self.selected = new(TOKENS, 1, BUDGET, dtype=torch.int32)
        self.out = new(TOKENS, HEADS, 512)

        limits = {"max_tokens": TOKENS, "max_kv_len": 4 * PAGE}
        support = attn.index_query(self.context.target, INDEX_HEADS, 128, E4M3, **limits)
        self.scratch = new(support.scratch_bytes, dtype=torch.uint8)
        config = attn.Config(
            q_heads=HEADS,
            kv_heads=1,
            qk_dim=576,
            v_dim=512,
            q_dtype=torch.bfloat16,
            k_dtype=E4M3,
            tail_dtype=torch.bfloat16,
            scale_group=128,
            page_size=PAGE,
            page_budget=BUDGET,
            selection_size=1,
            causal=True,
            max_requests=2,
            max_tokens=TOKENS,
        )
        self.plan = attn.Plan(self.context, config)

    def load(self, q_lens, kv_lens):
        random = torch.Generator().manual_seed(sum(kv_lens))
        for x in (self.q, self.latent, self.index_q, self.index_k, self.weights):
            x.copy_(torch.randn(x.shape, generator=random).to(x.dtype))
        self.q_offsets.copy_(torch.from_numpy(offsets(q_lens)))
        self.kv_lens.copy_(torch.tensor(kv_lens))

    def run(self):
        context, plan = self.context, self.plan
        lengths = {"q_offsets": self.q_offsets, "kv_lens": self.kv_lens}
        plan.schedule(**lengths)
        plan.slots(self.cache, slots=self.slots)
        context.kv_write(self.cache, self.latent, None, self.slots)
        context.kv_write(self.index_cache, self.index_k, None, self.slots)
        indexing = {"weights": self.weights, "scratch": self.scratch, **lengths}
        context.index(self.index_cache, self.index_q, self.selected, **indexing)
        plan.run(self.cache, self.q, self.out, selected_pages=self.selected, scale=SCALE)

    def verify(self, q_lens, kv_lens):
        """Each stage is compared with float64 on what the stage before it gave."""
        latents, index_keys = stored_keys(self.latents), stored_keys(self.index_keys)
        self.plan.check()
        self.context.check()
        first = 0
        for pages, count, length in zip(TABLE, q_lens, kv_lens):
            slots = (torch.tensor(pages)[:, None] * PAGE + torch.arange(PAGE)).flatten()[:length]
            rows, first = slice(first, first + count), first + count
            assert error(latents[slots[-count:]], on_host(self.latent[rows, 0])) < 2**-5
            assert error(index_keys[slots[-count:]], on_host(self.index_k[rows, 0])) < 2**-5
            chosen = self.verify_selection(rows, index_keys[slots])
            scores = on_host(self.q[rows]) @ latents[slots].T * SCALE
            weights = scores.masked_fill(~chosen[:, None], -torch.inf).softmax(2)
            # Keys, values, weights and the output may each be rounded to bf16.
            assert error(on_host(self.out[rows]), weights @ latents[slots, :512]) < 2**-7

    def verify_selection(self, rows, keys):
        """Returns it as a mask. fp8 tensor cores may swap keys whose scores nearly tie."""
        products = (on_host(self.index_q[rows]) @ keys.T).relu()
        scores = (on_host(self.weights[rows])[..., None] * products).sum(1)
        visible = torch.ones_like(scores, dtype=torch.bool).tril(len(keys) - len(scores))
        chosen = (self.selected[rows, 0, :, None].cpu() == torch.arange(len(keys))).any(1)
        assert not (chosen & ~visible).any()
        assert torch.equal(chosen.sum(1), visible.sum(1).clamp(max=BUDGET))
        worst_taken = scores.masked_fill(~chosen, torch.inf).amin(1)
        best_left = scores.masked_fill(chosen | ~visible, -torch.inf).amax(1)
        assert (worst_taken >= best_left - 0.01 * scores.std()).all()
        return chosen


def on_host(tensor):
    return tensor.cpu().float().double()


def error(got, want):
    return (got - want).norm() / want.norm()


def test_steps(device):
    layer = Layer(device)
    for step in STEPS:
        layer.load(*step)
        layer.run()
        layer.verify(*step)


def test_one_graph_replays_every_step():
    need_torch("cuda")
    layer, graph = Layer("cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layer.run()
    for step in STEPS:
        layer.load(*step)
        graph.replay()
        layer.verify(*step)
