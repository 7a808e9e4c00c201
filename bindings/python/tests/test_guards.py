"""A plan's later runs test their torch tensors with guards, which must miss no change."""

import functools
import weakref

import pytest

import attn
from attn._guards import guard_like
from libraries import need_torch

CONFIG = attn.Config(
    q_heads=2, kv_heads=2, qk_dim=64, q_dtype="f16", page_size=2, max_requests=1, max_tokens=2
)


class Layer:
    """One that has run often enough for its guards to pass."""

    def __init__(self, device):
        self.torch = torch = need_torch(device)
        self.random = functools.partial(torch.randn, dtype=torch.half, device=device)
        self.context = attn.Context(attn.Device[device.upper()])
        self.plan = self.new_plan()
        self.q, self.out = self.random(2, 2, 64), self.random(2, 2, 64)
        self.k, self.v = self.random(2, 2, 2, 64), self.random(2, 2, 2, 64)
        self.pages = torch.tensor([[1, 0]], dtype=torch.int32, device=device)
        self.cache = attn.Cache(self.k, self.v, pages=self.pages)
        for _ in range(2):
            self.run()

    def new_plan(self):
        plan = attn.Plan(self.context, CONFIG)
        plan.schedule(requests=1, q_len=2, kv_len=3)
        return plan

    def run(self):
        self.plan.run(self.cache, self.q, self.out)

    def assert_right(self):
        want = self.random(2, 2, 64)
        self.new_plan().run(attn.Cache(self.k, self.v, pages=self.pages), self.q, want)
        for _ in range(2):
            self.out.zero_()
            self.run()
            assert self.torch.equal(self.out, want)


@pytest.fixture
def layer(device):
    return Layer(device)


def test_guards_pass_in_the_steady_state(layer):
    assert layer.plan._args.set(layer.q.clone(), layer.out.clone(), {})
    assert layer.cache._guarded_struct()
    shared = attn.Cache(layer.k, layer.k, pages=layer.pages)
    with layer.torch.inference_mode():
        for cache in (layer.cache, shared):
            layer.plan.run(cache, layer.q, layer.out)
            assert cache._guarded_struct()


@pytest.mark.parametrize("name", ["q", "out", "k", "v"])
def test_a_run_follows_a_tensor_that_changes_in_place(layer, name):
    x = getattr(layer, name)
    x.set_(layer.random(x.shape))
    layer.assert_right()
    x.transpose_(0, 1)  # only its strides differ
    layer.assert_right()
    x.data = layer.random(x.shape)
    layer.assert_right()


@pytest.mark.parametrize("name", ["q", "out"])
def test_a_tensor_of_another_form_is_refused(layer, name):
    x = getattr(layer, name)
    for other in (x.view(layer.torch.bfloat16), x[..., :32], x.to("meta")):
        setattr(layer, name, other)
        with pytest.raises(attn.InvalidArgumentError):
            layer.run()
        setattr(layer, name, x)
        layer.assert_right()


def test_a_refused_output_leaves_no_trace_of_its_query(layer):
    with pytest.raises(TypeError):
        layer.plan.run(layer.cache, layer.q.transpose(0, 1), "out")
    layer.assert_right()


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_a_tensor_may_come_to_require_grad(layer, name):
    getattr(layer, name).requires_grad_()
    for _ in range(2):
        layer.out = layer.random(2, 2, 64)
        layer.run()
        with pytest.raises(attn.UnsupportedError):
            layer.out.sum().backward()


def test_a_tangent_is_refused(layer):
    forward_ad = layer.torch.autograd.forward_ad
    with forward_ad.dual_level():
        layer.q = forward_ad.make_dual(layer.q, layer.q.clone())
        with pytest.raises(attn.UnsupportedError):
            layer.run()


def test_a_guard_keeps_no_tensor():
    x = need_torch("cpu").zeros(2)
    guard, alive = guard_like(x), weakref.ref(x)
    x = x.clone()
    assert alive() is None
    assert guard(x)


def test_runs_need_no_guards(device, monkeypatch):
    monkeypatch.delattr(need_torch(device)._C._dynamo.guards, "TensorGuards")
    Layer(device).assert_right()
