"""attn.transformers, against transformers' own attention."""

from unittest import mock

import pytest

from libraries import need_torch
from reference import assert_close

torch = pytest.importorskip("torch", minversion="2.4")
transformers = pytest.importorskip("transformers")

import attn.transformers  # noqa: E402
import tiny_models  # noqa: E402
from sweep import intercepted  # noqa: E402

attn.transformers.register()

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "Why is the sky blue?",
    "Name three rivers in Europe, and the seas that they flow into.",
]

BOTH = ("libattn", "eager")
TINY = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,  # large enough for every option to move the logits
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
DECODERS = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 9},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1},
}


def tiny(kind, device, implementation, auto=transformers.AutoModelForCausalLM, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TINY, **settings)
    return auto.from_config(config, attn_implementation=implementation).to(device).eval()


def prompts(device, padded):
    ids = torch.randint(1, 97, (3, 12), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(12) >= torch.tensor([0, 7, 2] if padded else [0] * 3)[:, None]
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


def logits_of_steps(model, padded, cache, disable_compile=True):
    out = model.generate(
        **prompts(model.device, padded),
        max_new_tokens=4,
        cache_implementation=cache,
        disable_compile=disable_compile,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(out.logits)


def assert_same(got, want):
    assert_close(got.cpu().double().numpy(), want.cpu().double().numpy(), "float32")


@pytest.mark.parametrize("padded", [False, True])
def test_autocast(device, padded):
    """Rotary embeddings leave q and k in float32, and v is in autocast's type."""
    inputs, real = prompts(device, padded), prompts(device, padded)["attention_mask"].bool()
    with torch.no_grad():
        exact = tiny("llama", device, "eager")(**inputs).logits[real]
        with torch.autocast(device, torch.float16):
            ours, sdpa = (tiny("llama", device, x)(**inputs).logits for x in ("libattn", "sdpa"))
    assert ours.dtype == sdpa.dtype
    assert (ours[real] - exact).norm() <= 2 * (sdpa[real] - exact).norm()


@pytest.mark.download
def test_greedy_tokens_of_a_real_model(device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        REAL_MODEL, dtype=torch.float32, attn_implementation="libattn"
    ).to(device)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    batches = [
        tokenizer.apply_chat_template(
            some, add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(device)
        for some in (chats[:1], chats)
    ]
    assert not batches[1]["attention_mask"].all()

    def generate():
        return [model.generate(**x, max_new_tokens=24, do_sample=False).tolist() for x in batches]

    assert model.config._attn_implementation == "libattn"
    ours = generate()
    model.set_attn_implementation("sdpa")
    assert ours == generate()


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padded", [False, True], ids=["whole", "padded"])
@pytest.mark.parametrize("kind", DECODERS)
def test_windows_caps_and_sinks(device, kind, padded, cache):
    ours, theirs = (tiny(kind, device, name, **DECODERS[kind]) for name in BOTH)
    assert_same(logits_of_steps(ours, padded, cache), logits_of_steps(theirs, padded, cache))


@pytest.mark.parametrize("padded", [False, True], ids=["whole", "padded"])
def test_encoder_cross_attention_and_position_bias(device, padded):
    inputs = prompts(device, padded)
    with torch.no_grad():
        ours, theirs = (
            tiny(
                "t5", device, implementation, transformers.AutoModel, d_ff=32, num_decoder_layers=2
            )(**inputs, decoder_input_ids=inputs["input_ids"][:, -5:]).last_hidden_state
            for implementation in BOTH
        )
    assert_same(ours, theirs)


@pytest.fixture
def calls():
    """The keywords of the calls that reach libattn."""
    with intercepted() as seen:
        yield seen


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padded", [False, True], ids=["whole", "padded"])
@pytest.mark.parametrize("kind", DECODERS)
def test_generation_needs_no_mask(calls, kind, padded, cache):
    logits_of_steps(tiny(kind, "cpu", "libattn", **DECODERS[kind]), padded, cache)
    assert len(calls) == 8
    assert all(call.get("mask") is None for call in calls)
    for call in calls[:2]:
        assert "ranges" in call if padded else call["causal"]


@pytest.mark.parametrize("kind", ["bert", "modernbert", "llama4_text"])
def test_encoders_and_chunks_need_no_mask(calls, kind):
    model = tiny_models.build(kind, {}, "libattn")
    with torch.no_grad():
        model(**prompts("cpu", padded=True))
    assert calls
    assert all("ranges" in call for call in calls)


def test_padding_with_a_gap_stays_one_row_of_bits(device, calls):
    inputs = prompts(device, padded=True)
    inputs["attention_mask"][0, 4] = 0
    with torch.no_grad():
        assert_same(*(tiny("mistral", device, x, sliding_window=5)(**inputs).logits for x in BOTH))
    assert [(call["window"], call["mask"].shape) for call in calls] == [(5, (3, 1, 1, 12))] * 2


def test_key_ranges_give_no_gradients():
    logits = tiny("llama", "cpu", "libattn")(**prompts("cpu", padded=True)).logits
    with pytest.raises(attn.UnsupportedError, match="gradients"):
        logits.sum().backward()


@pytest.mark.parametrize("padded", [False, True], ids=["whole", "padded"])
def test_compiles_whole(padded):
    model, inputs = tiny("llama", "cpu", "libattn"), prompts("cpu", padded)
    if not padded:
        del inputs["attention_mask"]
    with torch.no_grad():
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        assert_same(compiled(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("part", ["model", "layers"])
def test_compiled_code_takes_masks_made_outside_it(part):
    ops = set()

    def backend(graph, _):
        ops.update(str(node.target) for node in graph.graph.nodes if "libattn" in str(node.target))
        return graph

    ours, theirs = (tiny("mistral", "cpu", name, sliding_window=9) for name in BOTH)
    torch.compiler.reset()
    for module in [ours] if part == "model" else ours.model.layers:
        module.compile(backend=backend, fullgraph=True)
    cache = "static" if part == "model" else "dynamic"
    assert_same(logits_of_steps(ours, True, cache), logits_of_steps(theirs, True, cache))
    assert ops == {"libattn.ranged_attention.default"}


def test_static_cache_in_cuda_graphs():
    need_torch("cuda")
    ours, theirs = (tiny("llama", "cuda", name) for name in BOTH)
    got = logits_of_steps(ours, True, "static", disable_compile=False)
    assert hasattr(ours, "_compiled_call")
    assert_same(got, logits_of_steps(theirs, True, "static"))


def test_compiling_does_not_trace_the_table_of_modules():
    torch.compiler.reset()
    model = tiny("llama", "cpu", "libattn")
    with torch.no_grad():
        guards = torch._dynamo.explain(model)(**prompts("cpu", True)).out_guards
    assert guards
    assert not [each.name for each in guards if "attn" in each.name and "sys.modules" in each.name]


def test_exports():
    model, inputs = tiny("llama", "cpu", "libattn", use_cache=False), prompts("cpu", padded=True)
    with torch.no_grad():
        exported = torch.export.export(model, (), inputs).module()
        assert_same(exported(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("cached", [False, True], ids=["no-cache", "cache"])
@pytest.mark.parametrize("masked", [False, True], ids=["no-mask", "mask"])
@pytest.mark.parametrize("kind", DECODERS)
def test_packed_prompts_get_their_own_logits(device, calls, kind, masked, cached):
    settings = {**DECODERS[kind], "sliding_window": 8} if DECODERS[kind] else {}
    ours, theirs = (tiny(kind, device, name, **settings) for name in BOTH)
    lengths = [7, 12, 5]
    ids = prompts(device, False)["input_ids"].view(1, -1)[:, :24]
    bounds = torch.tensor([0, 7, 19, 24], dtype=torch.int32, device=device)
    with torch.no_grad():
        packed = ours(
            ids,
            attention_mask=torch.ones_like(ids) if masked else None,
            position_ids=torch.cat([torch.arange(n, device=device) for n in lengths])[None],
            use_cache=cached,
            cu_seq_lens_q=bounds,
            cu_seq_lens_k=bounds.clone(),
            max_length_q=12,
            max_length_k=12,
        ).logits
        assert_same(packed, torch.cat([theirs(one).logits for one in ids.split(lengths, 1)], 1))
    assert ["ranges" in call for call in calls] == [True, True]


def test_packed_sequences_may_span_rows_and_compile():
    forward = transformers.AttentionInterface()["libattn"]
    q, v = torch.zeros(2, 1, 3, 8), torch.arange(1.0, 7).view(2, 1, 3, 1).expand(2, 1, 3, 8)
    for run in (forward, torch.compile(forward, backend="aot_eager", fullgraph=True)):
        out, _ = run(None, q, q, v, None, cu_seq_lens_q=torch.tensor([0, 2, 4, 6]))
        assert out[..., 0].flatten().tolist() == pytest.approx([1.5, 1.5, 3, 4, 5.5, 5.5])


def attend(mask=None, queries=6, module=None, **options):
    """The mean of j + 1 over the keys j, of 6, that each query sees."""
    q, k = torch.zeros(1, 1, queries, 8), torch.zeros(1, 1, 6, 8)
    v = torch.arange(1.0, 7)[:, None].expand(1, 1, 6, 8)
    forward = transformers.AttentionInterface()["libattn"]
    return pytest.approx(forward(module, q, k, v, mask, **options)[0][0, :, 0, 0].tolist())


def test_no_mask_shows_every_key():
    assert attend(queries=4) == [3.5] * 4
    assert attend(cu_seq_lens_q=torch.tensor([0, 2, 2, 6])) == [1.5] * 2 + [4.5] * 4


def test_packing_applies_on_top_of_bits_and_a_bias():
    odd, bounds = (torch.arange(6) % 2 == 1).expand(1, 1, 6, 6), torch.tensor([0, 2, 6])
    for mask in (odd, odd.float().log()):
        assert attend(mask, cu_seq_lens_q=bounds) == [2] * 2 + [5] * 4


def test_sinks_by_head_and_by_query():
    weights = torch.tensor([1.0, 15.0])
    assert attend(queries=2, sinks=weights[:1].log()) == [3, 3]
    assert attend(queries=2, s_aux=weights[1:].log()) == [1, 1]
    assert attend(queries=2, sinks=weights.log().view(1, 1, 2, 1)) == [3, 1]


def test_a_query_that_sees_no_key_gets_what_eager_gives():
    mask = torch.tensor([[False] * 6, [True] + [False] * 5])
    assert attend(mask, queries=2) == [3.5, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"novelty": torch.ones(2)}, "novelty"),
        ({"novelty": 0}, "novelty"),
        ({"is_causal": True}, "is_causal: it needs a mask"),
        ({"module": mock.Mock(is_causal=True), "queries": 4}, "is_causal: it needs a mask"),
        ({"sliding_window": 3}, "sliding_window: it needs a mask"),
        ({"sinks": torch.ones(1), "s_aux": torch.ones(1)}, "sinks"),
        ({"cu_seq_lens_q": torch.tensor([0, 2]), "queries": 2}, "6 keys for 2"),
        ({"cu_seq_lens_q": torch.tensor([0, 4, 2, 6])}, "rises from 0"),
        ({"cu_seq_lens_q": torch.tensor([0, 2, 5])}, "end at 6"),
        ({"cu_seq_lens_k": torch.tensor([0, 6])}, "needs cu_seq_lens_q"),
        (
            {"cu_seq_lens_q": torch.tensor([0, 2, 6]), "cu_seq_lens_k": torch.tensor([0, 3, 6])},
            "cu_seq_lens_k: it differs",
        ),
        (
            {
                "cu_seq_lens_q": torch.tensor([0, 2, 6]),
                "module": mock.Mock(is_causal=False, config=mock.Mock(attention_chunk_size=4)),
            },
            "chunks",
        ),
    ],
)
def test_options_are_refused_by_name(options, message):
    with pytest.raises(attn.Error, match=message):
        attend(**options)


def test_refusals():
    model, inputs = tiny("llama", "cpu", "libattn", attention_dropout=0.1), prompts("cpu", False)
    with pytest.raises(attn.UnsupportedError, match="output_attentions"):
        model(**inputs, output_attentions=True)
    with pytest.raises(attn.UnsupportedError, match="dropout"):
        model.train()(**inputs)
    with pytest.raises(attn.UnsupportedError, match="bloom models"):
        tiny("bloom", "cpu", "libattn")(**inputs)
