"""The known hard cases of sweep.py, and a seeded sample of the rest."""

import random
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", minversion="2.4")
transformers = pytest.importorskip("transformers")

from transformers.models.auto import modeling_auto  # noqa: E402

import sweep  # noqa: E402
import tiny_models  # noqa: E402

KNOWN = {
    "deepseek_v4": sweep.RIGHT,  # extends the mask with a bias of its own
    "splinter": sweep.RIGHT,  # an encoder that does not say so
    "gemma4_text": sweep.RIGHT,  # layers that share keys get the last queries alone
    "inkling2_text": sweep.RIGHT,  # a sink for each query
    "llama4_text": sweep.RIGHT,  # chunks
    "modernbert": sweep.RIGHT,  # a window on both sides
    "t5": sweep.RIGHT,  # cross-attention and a position bias
    "bloom": sweep.REFUSED,
    "deberta": sweep.OWN_ATTENTION,
    "gpt_neo": sweep.NO_BACK_END,
}
LANGUAGE_MODELS = {
    *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
SAMPLE = random.Random(0).sample(sorted(LANGUAGE_MODELS - set(KNOWN)), 24)


@pytest.mark.parametrize("kind", KNOWN)
def test_known_cases(device, kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {kind}")
    verdict, reason = sweep.judge(kind, device)
    assert verdict == KNOWN[kind], reason
    if verdict != sweep.RIGHT:
        assert f"`{kind}`" in (Path(__file__).parents[3] / "docs/transformers.md").read_text()


@pytest.mark.parametrize("kind", SAMPLE)
def test_sample(kind):
    verdict, reason = sweep.judge(kind)
    if verdict == sweep.NOT_BUILT:
        pytest.skip(f"{kind} has no tiny model: {reason}")
    assert verdict not in sweep.FAILURES, reason


@pytest.mark.parametrize("kind", ["mistral", "gemma4_text"])
def test_the_sweep_sees_a_lost_window(monkeypatch, kind):
    attention = sweep.attn.torch.attention
    monkeypatch.setattr(
        sweep.attn.torch, "attention", lambda *qkv, **more: attention(*qkv, **{**more, "window": 0})
    )
    assert sweep.judge(kind)[0] == sweep.WRONG


@pytest.mark.parametrize(
    ("kind", "image_tokens", "more"),
    [
        ("mistral3", 4, {"image_sizes": [[64, 64]] * 2}),
        ("gemma3", 4, {"token_type_ids": [[0] + [1] * 4 + [0] * 15] * 2}),  # which see each other
        ("clip", 0, {}),
    ],
)
def test_images(monkeypatch, kind, image_tokens, more):
    monkeypatch.setitem(tiny_models.SIZES, "mm_tokens_per_image", image_tokens)
    monkeypatch.setitem(tiny_models.SIZES, "image_token_index", 3)
    monkeypatch.setitem(tiny_models.SIZES, "patch_size", 16)
    sweep.attn.transformers.register()
    ours, theirs = (tiny_models.build(kind, {}, name) for name in ("libattn", "eager"))
    inputs = sweep.prompts(ours, None)
    inputs["input_ids"][:, 1 : 1 + image_tokens] = 3
    inputs.update({name: torch.tensor(value) for name, value in more.items()})
    inputs["pixel_values"] = torch.randn(2, 3, 64, 64)
    assert sweep.error(ours(**inputs)[0], theirs(**inputs)[0]) <= sweep.TOLERANCE
