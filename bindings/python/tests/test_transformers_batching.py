"""Continuous batching, against eager attention on one prompt at a time.

`generate_batch` runs on the CPU alone, since on a GPU transformers brings streams, graphs and
kernels of its own. The attention that it calls is tested on each device.
"""

from types import SimpleNamespace
from unittest import mock

import pytest

torch = pytest.importorskip("torch", minversion="2.4")
transformers = pytest.importorskip("transformers")

import attn.transformers  # noqa: E402
import sweep_batching as sweep  # noqa: E402
from attn import _transformers_batching as batching  # noqa: E402
from sweep_batching import PROMPTS, STEPS, TAKES_ANY_NAME, generate_batch  # noqa: E402
from test_transformers import DECODERS, assert_same, prompts, tiny  # noqa: E402

without_a_gpu = pytest.mark.skipif(
    torch.cuda.is_available(), reason="generate_batch is tested only where torch sees no GPU"
)


@pytest.fixture(autouse=True)
def own_registry():
    interfaces = transformers.AttentionInterface, transformers.AttentionMaskInterface
    attention, masks = (mock.patch.dict(each._global_mapping) for each in interfaces)
    with attention, masks:
        yield


@without_a_gpu
@pytest.mark.parametrize("name", ["libattn", "paged|eager"])
@pytest.mark.parametrize("kind", DECODERS)
def test_generate_batch(kind, name):
    if name == "libattn" and not TAKES_ANY_NAME:
        pytest.skip(f"transformers {transformers.__version__} takes only names of its own")
    attn.transformers.register(name)
    ours, theirs = (tiny(kind, "cpu", each, **DECODERS[kind]) for each in (name, "eager"))
    entry = "ragged_attention" if name == "libattn" else "ranged_attention"
    with mock.patch.object(batching, entry, wraps=getattr(batching, entry)) as spy:
        results = generate_batch(ours)
    assert [result.error for result in results] == [None] * len(PROMPTS)
    assert spy.call_count >= 2 * STEPS
    for prompt, result in zip(PROMPTS, results):
        best = sweep.log_probabilities(theirs, prompt, result.generated_tokens).max(-1)
        assert len(result.generated_tokens) == STEPS
        assert result.generated_tokens == best.indices.tolist()
        assert_same(torch.tensor(result.logprobs), best.values)


@without_a_gpu
@pytest.mark.skipif(TAKES_ANY_NAME, reason="this transformers takes any name")
def test_a_version_that_takes_only_its_own_names_says_so():
    with pytest.raises(ValueError, match=r"libattn is not supported.*'paged\|eager'"):
        generate_batch(tiny("llama", "cpu", "libattn"))


def test_paged_eager_serves_a_plain_call_too():
    attn.transformers.register("paged|eager")
    models = (tiny("mistral", "cpu", name, sliding_window=5) for name in ("paged|eager", "eager"))
    with torch.no_grad():
        assert_same(*(model(**prompts("cpu", padded=True)).logits for model in models))


def step(device="cpu", mask=None, window=1, config=None, **options):
    """The mean of j + 1 over the keys j that each query sees. The last of 4 queries is padding."""
    q, k = torch.zeros(1, 1, 4, 64, device=device), torch.zeros(7, 1, 64, device=device)
    v = torch.arange(1.0, 8, device=device)[:, None, None].repeat(1, 1, 64)
    offsets = torch.tensor([[0, 1, 3, 3], [0, 2, 6, 6]], dtype=torch.int32, device=device)
    cache = SimpleNamespace(update=lambda *_: (k, v), sliding_windows=[window])
    arguments = {
        "cache": cache if mask is None else None,
        "read_index": [],
        "cu_seq_lens_q": offsets[0],
        "cu_seq_lens_k": offsets[1],
        **options,
    }
    module = SimpleNamespace(layer_idx=0, config=config)
    key, value = (each.transpose(0, 1)[None] for each in (k, v))
    out, _ = batching.paged_forward(module, q, key, value, mask, **arguments)
    return pytest.approx(out[0, :, 0, 0].tolist(), rel=1e-5)


def test_a_step_by_offsets(device):
    assert step(device) == [1.5, 4, 4.5, 0]
    assert step(device, window=2) == [1.5, 4.5, 5.5, 0]


def test_a_step_by_a_mask_that_changes_in_place(device):
    mask = torch.full((1, 1, 4, 7), torch.finfo(torch.float32).min, device=device)
    mask[..., :2] = 0
    assert step(device, mask) == [1.5] * 4
    mask[..., 0, 2] = 0  # a longer range
    assert step(device, mask) == [2, 1.5, 1.5, 1.5]
    mask[..., 1, 2] = torch.tensor(2.0).log().item()  # a bias
    assert step(device, mask) == [2, 2.25, 1.5, 1.5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"novelty": 1}, "novelty"),
        ({"block_table": torch.zeros(1)}, "block_table"),
        ({"is_causal": False}, "is_causal"),
        ({"config": SimpleNamespace(is_causal=False)}, "is_causal"),
        ({"config": SimpleNamespace(attention_chunk_size=4)}, "attention_chunk_size"),
        ({"config": SimpleNamespace(model_type="diffllama")}, "diffllama models"),
        ({"sliding_window": 3}, "sliding_window"),
        ({"read_index": None}, "only continuous batching"),
        ({"cache": None}, "only continuous batching"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(attn.UnsupportedError, match=message):
        step(**options)
