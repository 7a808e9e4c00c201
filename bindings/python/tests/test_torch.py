"""attn.torch."""

import itertools

import numpy as np
import pytest

import attn
import reference
from reference import PagedBatch, assert_close, assert_lse_close, normal

torch = pytest.importorskip("torch", minversion="2.4")

import attn.torch as ops  # noqa: E402

Q, K, V = normal(0, 3, 5, 4, 64), normal(1, 3, 11, 2, 64), normal(2, 3, 11, 2, 64)


def put(device, *arrays):
    return [torch.tensor(array, device=device) for array in arrays]


def get(tensor):
    return tensor.detach().cpu().double().numpy()


FORMS = {
    "packed": lambda mask: mask,
    "expanded": lambda mask: mask.expand(3, 4, 5, 11),
    "strided": lambda mask: torch.stack([mask, mask], -1)[..., 1],
    "sliced": lambda mask: torch.cat([mask, mask])[len(mask) :] if mask.dim() else mask,
    "heads first": lambda mask: (
        mask.transpose(0, 1).contiguous().transpose(0, 1) if mask.dim() > 1 else mask
    ),
}


@pytest.mark.parametrize(
    "shape", [(), (11,), (4, 5, 11), *itertools.product((1, 3), (1, 4), (1, 5), (1, 11))], ids=str
)
@pytest.mark.parametrize("kind", ["mask", "bias"])
def test_masks_broadcast(device, shape, kind):
    mask = normal(3, *shape) > 0 if kind == "mask" else normal(3, *shape)
    q, k, v, given = put(device, Q, K, V, mask)
    for form in FORMS.values():
        out, lse = ops.attention(q, k, v, mask=form(given), causal=True, return_lse=True)
        for r, own in enumerate(np.broadcast_to(mask, (3, 4, 5, 11))):
            want, want_lse = reference.attention(Q[r], K[r], V[r], causal=True, **{kind: own})
            assert_close(get(out[r]), want)
            assert_lse_close(get(lse[r]), want_lse)


def test_options_and_strides(device):
    by_head = np.float32([0.5, 0.25, 0.125, 2])
    numbers = {"causal": True, "window": 4, "scale": 0.3, "soft_cap": 2.0}
    q, k, v, given = put(device, Q, K, V, by_head)
    q, k = q.transpose(1, 2).contiguous().transpose(1, 2), k.mT.contiguous().mT
    out = ops.attention(q, k, v, sinks=given, alibi_slopes=given / 2, **numbers)
    for r in range(3):
        arrays = {"sinks": by_head, "alibi_slopes": by_head / 2}
        assert_close(get(out[r]), reference.attention(Q[r], K[r], V[r], **arrays, **numbers)[0])


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 11), (3, 0, 11), (3, 5, 0)])
def test_empty(device, batch, queries, keys):
    q, k, v = put(device, Q[:batch, :queries], K[:batch, :keys], V[:batch, :keys])
    out = ops.attention(q, k, v, mask=q.new_ones(queries, keys, dtype=torch.bool))
    assert out.shape == q.shape
    assert not out.any()


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"k": K[0]}, "k: its shape"),
        ({"v": V[:2]}, "v: .*batch of 3"),
        ({"v": V.astype(np.float64)}, "v: float64"),
        ({"mask": np.ones((5, 11))}, "mask: float64"),
        ({"mask": np.ones((5, 10), bool)}, "mask: .*broadcast"),
        ({"mask": np.ones((5, 11), np.uint8)}, "mask: .*uint8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(arguments, reason):
    arrays = {"q": Q, "k": K, "v": V, **arguments}
    with pytest.raises(attn.InvalidArgumentError, match=reason):
        ops.attention(**{name: torch.tensor(array) for name, array in arrays.items()})


def test_backward_raises():
    q, k, v = put("cpu", Q, K, V)
    out = ops.attention(q, k.requires_grad_(), v)
    with pytest.raises(attn.UnsupportedError, match="no gradients"):
        out.sum().backward()


def test_ops_keep_torch_s_rules(device):
    q, k, v, slots, lses = put(device, Q, K, V, np.arange(11), np.float32(Q[..., 0]))
    for op, arguments in [
        (torch.ops.libattn.attention, (q, k, v, None, None, None, True, 0, None, 0.0)),
        (torch.ops.libattn.kv_write, (k.clone(), v.clone(), k[1], v[1], slots, 1.0, 1.0)),
        (torch.ops.libattn.merge, (q, lses)),
    ]:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


class Prefill(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(64, (64 + 8 + 8) * 128, bias=False)
        torch.nn.init.normal_(self.linear.weight, std=1 / 8)

    def forward(self, x, mask):
        q, k, v = self.linear(x).view(len(x), -1, 128).split([64, 8, 8], dim=1)
        return ops.attention(q, k, v, causal=mask is None, mask=mask), q, k, v


@pytest.mark.parametrize("masked", [False, True], ids=["causal", "mask"])
def test_compiled_prefill(device, compile_whole, masked):
    torch.manual_seed(0)
    model = compile_whole(Prefill().to(device, torch.bfloat16))
    for step in range(10):
        x = torch.randn(1024, 64, device=device, dtype=torch.bfloat16)
        visible = torch.rand(1024, 1024, device=device) < 0.5
        if not masked:
            visible = torch.ones_like(visible).tril()
        with torch.no_grad():
            out, q, k, v = model(x, visible if masked else None)
        rows = slice(step, None, 128)
        want, _ = reference.attention(*map(get, (q[rows], k, v)), mask=get(visible[rows]))
        assert_close(get(out[rows]), want, "bfloat16")


def test_compiled_with_gradients_enabled(device):
    torch.compiler.reset()
    model = Prefill().to(device, torch.bfloat16)
    x = torch.randn(9, 64, device=device, dtype=torch.bfloat16)
    out, *inputs = torch.compile(model, backend="aot_eager", fullgraph=True)(x, None)
    assert_close(get(out), reference.attention(*map(get, inputs), causal=True)[0], "bfloat16")
    with pytest.raises(attn.UnsupportedError, match="no gradients"):
        out.sum().backward()


def test_compiling_does_not_trace_the_table_of_modules():
    """torch.compile iterates over a dict that it traces, and may import a module meanwhile."""
    torch.compiler.reset()
    q = torch.randn(3, 2, 16, requires_grad=True)
    guards = torch._dynamo.explain(ops.attention)(q, q, q).out_guards
    assert guards
    assert not [guard.name for guard in guards if ".modules" in guard.name]


def test_compiled_layer_follows_the_schedule(device, compile_whole):
    shapes = {"q_heads": 6, "kv_heads": 2, "qk_dim": 128, "q_dtype": torch.float16, "page_size": 16}
    config = attn.Config(**shapes, max_requests=4, max_tokens=64, causal=True)
    plan = ops.Plan(attn.Context(attn.Device[device.upper()]), config)
    pools = put(device, *np.zeros((2, PagedBatch.POOL, 16, 2, 128), np.float16))
    for pool in pools:
        torch._dynamo.mark_static_address(pool)

    @compile_whole
    def layer(q, k, v, slots, pages):
        ops.kv_write(*pools, k, v, slots, v_scale=0.5)
        return plan.attend(q, *pools, pages, v_scale=0.5)

    def padded(array, rows):
        return np.concatenate(
            [array, np.full((rows - len(array), *array.shape[1:]), -1, array.dtype)]
        )

    steps = [[(37, 70), (1, 100)], [(1, 9)] * 4, [(64, 64)], [(2, 150), (0, 0), (5, 5)]]
    for seed, requests in enumerate(steps):
        batch = PagedBatch(requests, seed=seed)
        lists = np.split(batch.pages, batch.page_offsets[1:-1])
        table = padded(np.stack([padded(pages, 10) for pages in lists]), 4)
        q_offsets, kv_lens = put(device, batch.q_offsets, batch.kv_lens)
        plan.schedule(q_offsets=q_offsets, kv_lens=kv_lens)
        new = (padded(x, 170) for x in (batch.k, batch.v, batch.slots))
        out = get(layer(*put(device, padded(batch.q, 64), *new, table)))
        assert_close(out[: len(batch.q)], batch.expected(causal=True)[0])
        assert not out[len(batch.q) :].any()
    plan.check()
