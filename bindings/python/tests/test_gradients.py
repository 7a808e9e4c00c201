"""No call lets autograd take its result for a constant."""

import numpy as np
import pytest

import attn
from probe import CONFIG

torch = pytest.importorskip("torch", minversion="2.4")

from torch.autograd import forward_ad  # noqa: E402

import attn.torch  # noqa: E402


class Calls:
    """Each method makes a result from x, [4, 1, 64], by one way through the package."""

    def __init__(self, device):
        self.context = attn.Context(attn.Device[device.upper()])
        self.plan = attn.torch.Plan(self.context, CONFIG)
        self.plan.schedule(requests=1, q_len=4, kv_len=4)
        self.c, self.out = (torch.ones(4, 1, 64, device=device) for _ in range(2))
        self.pools = [self.c[None].clone() for _ in "kv"]
        self.slots = torch.arange(4, device=device)
        self.pages = self.slots[:1, None].int()
        self.cache = attn.Cache(*self.pools, pages=self.pages)

    def _run(self, cache=None, **options):
        self.plan.run(cache or self.cache, self.c, self.out, **options)
        return self.out

    def attention(self, x):
        return attn.attention(x, x, x)

    def attention_values(self, x):
        return attn.attention(self.c, self.c, x, out=self.out)

    def attention_lse(self, x):
        return attn.attention(self.c, x, self.c, return_lse=True)[1]

    def attention_sinks(self, x):
        return attn.attention(self.c, self.c, self.c, sinks=x[0, 0, :1])

    def attention_scale(self, x):
        return attn.attention(self.c, self.c, self.c, scale=x[0, 0, 0])

    def attention_wrapped(self, x):
        return attn.attention(self.c, attn.Tensor(x), self.c)

    def run_cache(self, x):
        return self._run(attn.Cache(self.pools[0], x[None], pages=self.pages))

    def run_over_a_tracked_output(self, x):
        self.out = 2 * x
        return self._run()

    def prepared(self, x):
        self.plan.prepare(self.cache, x, attn.Tensor(self.out))()
        return self.out

    def kv_write(self, x):
        self.context.kv_write(self.cache, self.c, x, self.slots)
        return self._run()

    def kv_copy(self, x):
        source = attn.Cache(self.c[None], x[None])
        self.context.kv_copy(source, self.cache, self.slots, self.slots)
        return self._run()

    def rope_write(self, x):
        self.context.rope_write(self.cache, x, self.c, self.slots, self.slots)
        return self._run()

    def rope(self, x):
        self.context.rope(self.slots, q := x.clone())
        return q

    def rms_norm(self, x):
        self.context.rms_norm(self.c, x[0, 0], self.out)
        return self.out

    def residual(self, x):
        self.context.rms_norm(x, self.c[0, 0], self.out, residual=self.pools[0][0])
        return self.pools[0]

    def gather(self, x):
        self.context.gather(x[:, 0], self.slots, self.out[:, 0])
        return self.out

    def copy(self, x):
        self.context.copy(x, self.out)
        return self.out

    def torch_attention(self, x):
        return attn.torch.attention(x, self.c, self.c)

    def torch_mask(self, x):
        return attn.torch.attention(self.c, self.c, self.c, mask=x[0, 0, :4])

    def torch_scale(self, x):
        return attn.torch.attention(self.c, self.c, self.c, scale=x[0, 0, 0])

    def torch_merge(self, x):
        return attn.torch.merge(x[None], self.c[None, ..., 0].contiguous())[0]

    def torch_kv_write(self, x):
        attn.torch.kv_write(*self.pools, self.c, x, self.slots)
        return self.plan.attend(self.c, *self.pools, self.pages)


NAMES = [name for name in vars(Calls) if not name.startswith("_")]

# torch warns when a tracked tensor is read as a number.
pytestmark = pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")


def tracked(device="cpu"):
    return torch.linspace(1, 2, 256, device=device).view(4, 1, 64).clone().requires_grad_()


@pytest.mark.parametrize("name", NAMES)
def test_forward_works_and_backward_raises(device, name):
    x = tracked(device)
    with torch.no_grad():
        want = getattr(Calls(device), name)(x)
    assert not want.requires_grad
    out = getattr(Calls(device), name)(x)
    assert torch.equal(out, want)
    with pytest.raises(attn.UnsupportedError, match="no gradients"):
        torch.autograd.grad(x.sum() + out.sum(), x)


@pytest.mark.parametrize("name", NAMES)
def test_forward_mode_raises(name):
    with torch.no_grad(), forward_ad.dual_level():
        x = forward_ad.make_dual(tracked().detach(), torch.ones(4, 1, 64))
        with pytest.raises(attn.UnsupportedError, match="forward mode"):
            getattr(Calls("cpu"), name)(x)


@pytest.mark.parametrize("name", ["attention", "rms_norm", "torch_attention"])
@pytest.mark.parametrize("transform", ["jacfwd", "jacrev"])
def test_torch_s_transforms_raise(name, transform):
    with pytest.raises(RuntimeError):
        getattr(torch.func, transform)(getattr(Calls("cpu"), name))(tracked().detach())


def test_a_compiled_write(device):
    x, calls = tracked(device), Calls(device)
    out = torch.compile(calls.torch_kv_write, backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(out, x.mean(0).expand_as(x))
    with pytest.raises(attn.UnsupportedError, match="no gradients"):
        torch.autograd.grad(x.sum() + out.sum(), x)


def test_an_output_that_torch_cannot_track_is_refused():
    x, leaf = tracked(), tracked()
    for out in (np.zeros((4, 1, 64), np.float32), leaf):
        with pytest.raises(attn.UnsupportedError, match="no_grad"):
            attn.attention(x, x, x, out=out)
    assert torch.equal(leaf, x)


def test_tokens_have_no_gradient_to_lose():
    tokens = np.zeros(4, np.int32)
    attn.Context().sample(tracked()[:, 0], tokens)
    assert tokens.tolist() == [63] * 4


def test_jax_cannot_differentiate():
    jax = pytest.importorskip("jax")
    with pytest.raises(attn.UnsupportedError, match="computes no gradients"):
        jax.grad(lambda x: (x + attn.attention(x, x, x)).sum())(jax.numpy.ones((4, 1, 64)))
