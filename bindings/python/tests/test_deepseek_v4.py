"""DeepSeek V4's attention layer, built from libattn's calls, against transformers' on the CPU."""

import functools

import pytest

torch = pytest.importorskip("torch", minversion="2.7")
transformers = pytest.importorskip("transformers")

import attn  # noqa: E402
import packed_pages  # noqa: E402
from packed_pages import PAGE, cache_of  # noqa: E402
from reference import offsets  # noqa: E402

HEADS, DIM, WINDOW, INDEX_HEADS, BUDGET = 4, 512, 128, 32, 8
LAYER_TYPES = {4: "compressed_sparse_attention", 128: "heavily_compressed_attention"}
TABLE = torch.tensor([[5, 0, 7, 2, 9], [3, 6, 1, 4, 8]], dtype=torch.int32)
# Two requests' lengths after each step. In decode, the first completes groups of 4 and of 128.
LENGTHS = [(0, 0), (130, 3), (253, 133), *((253 + i, 133 + i) for i in range(1, 6))]
MOST_TOKENS = 256


@functools.lru_cache(maxsize=None)
def theirs(ratio):
    """transformers' layer, and its inputs and outputs on two whole sequences."""
    if "deepseek_v4" not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no deepseek_v4")
    sizes = {"hidden_size": 64, "q_lora_rank": 32, "o_lora_rank": 32, "moe_intermediate_size": 8}
    config = transformers.AutoConfig.for_model(
        "deepseek_v4",
        vocab_size=512,
        num_hidden_layers=1,
        layer_types=[LAYER_TYPES[ratio]],
        num_attention_heads=HEADS,
        o_groups=2,
        n_routed_experts=8,
        index_n_heads=INDEX_HEADS,
        index_topk=BUDGET,
        **sizes,
    )
    assert (config.head_dim, config.sliding_window) == (DIM, WINDOW)
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    layer, seen = model.eval().requires_grad_(False).layers[0].self_attn, []
    for name, weight in layer.named_parameters():
        if name.endswith("proj.weight"):
            weight.normal_(std=weight.shape[1] ** -0.5)
        else:  # norms, sinks and the compressors' biases
            weight.normal_(mean=4 if name == "sinks" else 1, std=0.3)

    def keep(_layer, args, keywords, result):
        seen.extend((args[0] if args else keywords["hidden_states"], result[0]))

    layer.register_forward_hook(keep, with_kwargs=True)
    model(torch.randint(512, (2, LENGTHS[-1][0])))
    return layer, *seen


def plain_rows(dim):
    pool = torch.full((TABLE.numel(), PAGE, 1, dim), torch.nan)
    return {"k": pool, "v": pool}


def fp8_rows():
    return packed_pages.v4_rows(packed_pages.new_pool(TABLE.numel(), 37440, "cpu"))


def integers(*shape):
    return torch.empty(shape, dtype=torch.int32)


class Compressor:
    """Pools tokens into entries, and norms and rotates each on its way into a paged cache."""

    def __init__(self, layer, weights, views):
        self.context, self.rope, self.weights = layer.context, layer.rope, weights
        self.ratio, width = weights.position_bias.shape
        self.cache, self.overlap = cache_of(views, TABLE), width > weights.head_dim
        self.state = torch.full((3, self.ratio * (1 + self.overlap), 2, width), torch.nan)

    def append(self, x, batch, requests):
        context, weights = self.context, self.weights
        pooled = torch.empty(len(x), 1, weights.head_dim)
        entries, positions, slots = integers(3, len(x))
        context.compress(
            weights.kv_proj(x),
            weights.gate_proj(x),
            self.state,
            pooled[:, 0],
            ratio=self.ratio,
            overlap=self.overlap,
            bias=weights.position_bias,
            slots=torch.tensor([2, 0]),
            entries=entries,
            positions=positions,
            **batch,
        )
        context.cache_slots(self.cache, requests, entries, slots)
        norm = weights.kv_norm.weight
        context.rope_write(self.cache, pooled, None, slots, positions, k_weight=norm, **self.rope)


class Layer:
    """torch does only the matrix products. The indexer stays in f32, so it chooses as theirs."""

    def __init__(self, weights, ratio, is_fp8):
        self.context, self.weights, self.ratio = attn.Context(), weights, ratio
        frequencies = weights.compressor.rotary_emb.compress_inv_freq
        self.rope = {"frequencies": frequencies, "trailing": True, "interleaved": True}
        new_rows = fp8_rows if is_fp8 else functools.partial(plain_rows, DIM)
        self.window_cache = cache_of(new_rows(), TABLE)
        self.compressor = Compressor(self, weights.compressor, new_rows())
        self.dtype = torch.bfloat16 if is_fp8 else torch.float32
        types = {"k_dtype": "e4m3", "tail_dtype": "bf16", "scale_group": 64} if is_fp8 else {}

        def plan(**options):
            sizes = {"kv_heads": 1, "page_size": PAGE, **types, **options}
            return attn.Plan(
                self.context, attn.Config(HEADS, DIM, self.dtype, 2, MOST_TOKENS, **sizes)
            )

        self.window = plan(causal=True, window=WINDOW, inputs=attn.Input.SINKS)
        if ratio == 4:
            indexer = weights.compressor.indexer
            self.index_keys = Compressor(self, indexer, plain_rows(indexer.head_dim))
            self.compressed = plan(page_budget=BUDGET, selection_size=1)
        else:
            self.compressed = plan(inputs=attn.Input.KEY_RANGES)

    def select(self, x, latent, positions, entries, counts):
        """A positive factor on the scores changes no choice, so theirs are left out."""
        indexer, context = self.weights.compressor.indexer, self.context
        q = indexer.q_b_proj(latent).view(len(x), INDEX_HEADS, -1)
        context.rope(positions, q, **self.rope)
        limits = {"max_tokens": len(x), "max_kv_len": TABLE.shape[1] * PAGE}
        size = attn.index_query(context.target, *q.shape[1:], q.dtype, **limits).scratch_bytes
        selected, weights = integers(len(x), 1, BUDGET), indexer.scorer.weights_proj(x)
        options = {"weights": weights, "key_counts": counts, "scratch": context.empty([size], "u8")}
        context.index(self.index_keys.cache, q, selected, **options, **entries)
        return selected

    def step(self, x, q_offsets, kv_lens):
        context, weights, tokens = self.context, self.weights, len(x)
        batch = {"q_offsets": q_offsets, "kv_lens": kv_lens}
        slots, positions, requests = integers(3, tokens)
        self.window.schedule(**batch)
        self.window.slots(self.window_cache, slots=slots, positions=positions, requests=requests)

        latent = weights.q_a_proj(x)
        context.rms_norm(latent, weights.q_a_norm.weight, latent)
        q = weights.q_b_proj(latent).view(tokens, HEADS, DIM).to(self.dtype)
        k = weights.kv_proj(x)[:, None].to(self.dtype)
        norms = {"norm_q": True, "k_weight": weights.kv_norm.weight}
        context.rope_write(self.window_cache, k, None, slots, positions, q=q, **norms, **self.rope)
        self.compressor.append(x, batch, requests)

        outs, lses = q.new_empty(2, *q.shape), torch.empty(2, tokens, HEADS)
        self.window.run(self.window_cache, q, outs[0], lse=lses[0], sinks=weights.sinks)
        entries = {"q_offsets": q_offsets, "kv_lens": kv_lens // self.ratio}
        counts, selected = (positions + 1) // self.ratio, None
        if self.ratio == 4:
            self.index_keys.append(x, batch, requests)
            selected = self.select(x, latent, positions, entries, counts)
            self.compressed.schedule(**entries)
        else:
            self.compressed.schedule(**entries, key_ranges=torch.stack((0 * counts, counts), 1))
        self.compressed.run(self.compressor.cache, q, outs[1], lse=lses[1], selected_pages=selected)

        out = torch.empty(q.shape)
        context.merge(outs, lses, out=out)
        context.rope(positions, out, **{**self.rope, "frequencies": -self.rope["frequencies"]})
        for each in (context, self.window, self.compressed):
            each.check()
        return weights.o_b_proj(weights.o_a_proj(out.view(tokens, 2, -1)).flatten(1))


def errors_of_rows(ratio, is_fp8):
    """The relative error of every token's output, over all steps."""
    weights, inputs, outputs = theirs(ratio)
    layer, errors = Layer(weights, ratio, is_fp8), []
    for before, after in zip(LENGTHS, LENGTHS[1:]):
        x, want = (
            torch.cat([rows[a:b] for rows, a, b in zip(whole, before, after)])
            for whole in (inputs, outputs)
        )
        q_offsets = torch.from_numpy(offsets([b - a for a, b in zip(before, after)]))
        got = layer.step(x, q_offsets, torch.tensor(after))
        errors.append((got - want).norm(dim=1) / want.norm(dim=1))
    return torch.cat(errors)


@pytest.mark.parametrize("ratio", LAYER_TYPES)
def test_f32(ratio):
    assert errors_of_rows(ratio, is_fp8=False).max() < 2e-5


@pytest.mark.parametrize("ratio", LAYER_TYPES)
def test_584_byte_pages(ratio):
    """e4m3 rounds by up to 2^-4, and by 2.6% in the mean square, in the keys and in the values."""
    errors = errors_of_rows(ratio, is_fp8=True)
    assert 2**-7 < errors.square().mean().sqrt() < 0.026 * 2**0.5
    assert errors.max() < 2 * 2**-4
