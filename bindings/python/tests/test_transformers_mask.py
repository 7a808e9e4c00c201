"""To model code, libattn's mask is eager's, whatever that code does with it."""

import pytest

torch = pytest.importorskip("torch", minversion="2.4")
masking = pytest.importorskip("transformers.masking_utils")

from types import SimpleNamespace  # noqa: E402

from attn import _key_ranges  # noqa: E402
from attn._eager_mask import eager_mask  # noqa: E402

PADDING = torch.arange(9) >= torch.tensor([[0], [3]])
PADDINGS = {
    "whole": None,
    "left": PADDING,
    "right": PADDING.flip(1),
    "gap": torch.arange(9) != torch.tensor([[1], [4]]),
    "empty row": torch.arange(9) >= torch.tensor([[0], [9]]),
}
WINDOW = {
    "mask_function": masking.sliding_window_causal_mask_function(3),
    "local_size": 3,
    "config": SimpleNamespace(sliding_window=3),
}
CHUNKS = {
    "mask_function": masking.chunked_causal_mask_function(4, torch.zeros(2, dtype=torch.long)),
    "local_size": 4,
    "config": SimpleNamespace(sliding_window=4, attention_chunk_size=4),
}
BIDIRECTIONAL = {"mask_function": masking.bidirectional_mask_function}
SPANS = {
    "prefill": {"q_length": 9, "kv_length": 9},
    "append": {"q_length": 4, "kv_length": 9, "q_offset": 5},
    "static": {"q_length": 4, "kv_length": 12, "q_offset": torch.tensor(5)},
    "sliding": {"q_length": 4, "kv_length": 6, "q_offset": 5, "kv_offset": 3},
    "first chunk": {"q_length": 3, "kv_length": 3},
}


def both(**arguments):
    return (make(batch_size=2, **arguments) for make in (eager_mask, masking.eager_mask))


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("span", SPANS)
@pytest.mark.parametrize(
    "kind", [{}, WINDOW, CHUNKS, BIDIRECTIONAL], ids=["causal", "window", "chunks", "bidirectional"]
)
def test_values(kind, span, padding):
    ours, theirs = both(
        **kind,
        **SPANS[span],
        attention_mask=PADDINGS[padding],
        allow_is_causal_skip=kind != BIDIRECTIONAL,
    )
    assert padding == "gap" or ours.pattern().visible is None
    assert torch.equal(ours, theirs)


def test_a_large_mask_is_read_in_parts(monkeypatch):
    monkeypatch.setattr(_key_ranges, "_CELLS_AT_ONCE", 10)
    visible = torch.ones(1, 1, 5, 5, dtype=torch.bool).tril().triu(-1)
    ranges = _key_ranges.find_ranges(visible)
    assert ranges[0, 0].tolist() == [[0, 1], [0, 2], [1, 3], [2, 4], [3, 5]]
    visible[..., 4, 0] = True
    assert _key_ranges.find_ranges(visible) is None


@pytest.mark.parametrize(
    ("use", "keeps_pattern"),
    [
        (lambda mask: mask.contiguous(), True),
        (lambda mask: mask.to("cpu", torch.float32), True),
        (lambda mask: mask[:, :, -2:, :], True),
        (lambda mask: mask[:, :, -20:, :], True),
        (lambda mask: mask[:, :, 0:, :], True),
        (lambda mask: mask.to(torch.float64), False),
        (lambda mask: mask[:, :, -2:, 1:], False),
        (lambda mask: mask[:, :, :2, :], False),
        (lambda mask: torch.cat(tensors=[mask, mask], dim=-1), False),
        (lambda mask: 1 + mask.mT, False),
    ],
)
@pytest.mark.parametrize("compiled", [False, True], ids=["plain", "compiled"])
def test_uses(use, keeps_pattern, compiled):
    ours, theirs = both(**WINDOW, **SPANS["prefill"], attention_mask=PADDING)
    ours = (torch.compile(use, backend="aot_eager", fullgraph=True) if compiled else use)(ours)
    theirs = use(theirs)
    if keeps_pattern:
        ours = ours.pattern().additive(ours.shape, ours.dtype, ours.device)
    assert type(ours) is torch.Tensor
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("edited", [0, 1], ids=["whole", "rows"])
def test_an_edit_in_place_ends_the_pattern(edited):
    ours, theirs = ((mask, mask[:, :, -2:, :]) for mask in both(**SPANS["prefill"]))
    for masks in (ours, theirs):
        masks[edited][..., 0] = -1.5
    assert [mask.pattern() for mask in ours] == [None, None]
    assert all(map(torch.equal, ours, theirs))
