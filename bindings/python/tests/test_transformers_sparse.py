"""Models with a learned indexer, through attn.transformers, against eager."""

import pytest

torch = pytest.importorskip("torch", minversion="2.4")
transformers = pytest.importorskip("transformers")

import attn.transformers  # noqa: E402
import sweep  # noqa: E402
import tiny_models  # noqa: E402

attn.transformers.register()


@pytest.mark.parametrize("kind", ["deepseek_v32", "glm_moe_dsa"])
def test_models_reach_libattn_as_selected_tokens(kind):
    """On the CPU alone: a GPU's rounding could decide a near tie in a later indexer otherwise."""
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {kind}")
    recipe, results = sweep.eager_results(kind, "cpu")
    model = tiny_models.build(kind, recipe, "libattn")
    assert model.config.index_topk < sweep.TOKENS - 7  # the shorter prompt, less its padding
    assert {"left padding", "right padding", "generate, dynamic cache, left padding"} < {*results}
    with sweep.intercepted() as calls:
        for name, want in results.items():
            assert sweep.error(sweep.trials(model)[name](model), want) <= sweep.TOLERANCE, name
    assert {call["indices"].shape[1] for call in calls} == {1, sweep.TOKENS}
    assert all(call["mask"] is None for call in calls)


def selection(device):
    """q, k and v, and lists that have padding, and keys that a causal mask hides."""
    random = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, heads, 9, 16, generator=random) for heads in (4, 2, 2))
    indices = torch.rand(2, 9, 8, generator=random).argsort(2)[..., :5] + 1
    indices[..., 0], indices[0, :, 1] = 0, -1
    return [x.to(device) for x in (q, k, v, indices)]


def attend(q, k, v, mask, indices):
    forward = transformers.AttentionInterface()["libattn"]
    return forward(torch.nn.Module(), q, k, v, mask, indices=indices)[0]


@pytest.mark.parametrize("kind", ["bool", "additive", "bias", "bias by head"])
def test_a_mask_applies_on_top_of_the_indices(device, kind):
    q, k, v, indices = selection(device)
    causal = torch.ones(1, 1, 9, 9, dtype=torch.bool).tril()
    bias = torch.linspace(-2, 2, 4 * 81).view(1, 4, 9, 9)[:, : 4 if kind == "bias by head" else 1]
    bias = torch.where(causal, bias * kind.startswith("bias"), torch.finfo(torch.float32).min)
    got = attend(q, k, v, (causal if kind == "bool" else bias).to(device), indices)

    listed = (indices.cpu()[:, None, :, :, None] == torch.arange(9)).any(3)
    q, k, v = (x.cpu().double().repeat_interleave(4 // x.shape[1], 1) for x in (q, k, v))
    scores = (q @ k.mT / 4 + bias).masked_fill(~listed, -torch.inf)
    assert sweep.error(got.cpu(), (scores.softmax(3) @ v).transpose(1, 2)) < 1e-5


def test_it_compiles_whole():
    q, k, v, indices = selection("cpu")
    mask = torch.full((9, 9), -torch.inf).triu(1)[None, None]
    forward, module = transformers.AttentionInterface()["libattn"], torch.nn.Module()
    compiled = torch.compile(forward, backend="aot_eager", fullgraph=True)
    got = compiled(module, q, k, v, mask, indices=indices)[0]
    assert sweep.error(got, attend(q, k, v, mask, indices)) < 1e-5


def test_bad_indices():
    q, k, v, indices = selection("cpu")
    mask = torch.ones(1, 1, 9, 9, dtype=torch.bool).tril()
    with pytest.raises(attn.UnsupportedError, match="indices: their shape"):
        attend(q, k, v, mask, indices[:, None])
    with pytest.raises(attn.InvalidArgumentError, match="indices: they are not"):
        attend(q, k, v, mask, indices.float())
    with pytest.raises(attn.DeviceFaultError):
        attend(q, k, v, mask, indices + 9)
