"""attn.transformers, against transformers' own attention."""

import pytest

import attn
from reference import assert_close

torch = pytest.importorskip("torch", minversion="2.4")
transformers = pytest.importorskip("transformers")
pytest.importorskip("attn.transformers").register()

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "Why is the sky blue?",
    "Name three rivers in Europe, and the seas that they flow into.",
]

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


def assert_same(got, want):
    assert_close(got.cpu().double().numpy(), want.cpu().double().numpy(), "float32")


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
    ours, theirs = (
        tiny(kind, device, implementation, **DECODERS[kind]).generate(
            **prompts(device, padded),
            max_new_tokens=4,
            cache_implementation=cache,
            disable_compile=True,
            output_logits=True,
            return_dict_in_generate=True,
        )
        for implementation in ("libattn", "eager")
    )
    assert_same(torch.stack(ours.logits), torch.stack(theirs.logits))


@pytest.mark.parametrize("padded", [False, True], ids=["whole", "padded"])
def test_encoder_cross_attention_and_position_bias(device, padded):
    inputs = prompts(device, padded)
    with torch.no_grad():
        ours, theirs = (
            tiny(
                "t5", device, implementation, transformers.AutoModel, d_ff=32, num_decoder_layers=2
            )(**inputs, decoder_input_ids=inputs["input_ids"][:, -5:]).last_hidden_state
            for implementation in ("libattn", "eager")
        )
    assert_same(ours, theirs)


def test_compiles_whole():
    model, inputs = tiny("llama", "cpu", "libattn"), prompts("cpu", padded=True)
    with torch.no_grad():
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        assert_same(compiled(**inputs).logits, model(**inputs).logits)


def test_refusals():
    model, inputs = tiny("llama", "cpu", "libattn", attention_dropout=0.1), prompts("cpu", False)
    with pytest.raises(attn.UnsupportedError, match="output_attentions"):
        model(**inputs, output_attentions=True)
    with pytest.raises(attn.UnsupportedError, match="dropout"):
        model.train()(**inputs)
    with pytest.raises(attn.UnsupportedError, match="bloom models"):
        tiny("bloom", "cpu", "libattn")(**inputs)
