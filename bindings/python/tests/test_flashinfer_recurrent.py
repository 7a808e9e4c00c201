"""attn.flashinfer: the gated delta rule, KDA, Mamba-2 and the convolution."""

import pytest

import attn
from reference import assert_close
from tensors import flashinfer, get, torch

functional = torch.nn.functional
HEADS, QK_DIM, V_DIM = 4, 16, 8


class Layer:
    """Two requests of `tokens` each, as [2, tokens, ...], and a pool of six states."""

    def __init__(self, device, tokens, *, by_channel=False):
        torch.manual_seed(0)
        self.device, channels = device, (QK_DIM,) * by_channel
        self.q, self.k = (self.normal(2, tokens, HEADS // 2, QK_DIM) for _ in "qk")
        self.v, self.b = self.normal(2, tokens, HEADS, V_DIM), self.normal(2, tokens, HEADS)
        self.a = self.normal(2, tokens, HEADS, *channels)
        self.a_log, self.dt_bias = self.normal(HEADS) - 2, self.normal(HEADS, *channels)
        self.pool = self.normal(6, HEADS, V_DIM, QK_DIM)
        self.first, self.offsets = self.pool.clone(), self.ints(0, tokens, 2 * tokens)
        self.qkv, self.gates = (self.q, self.k, self.v), (self.a_log, self.a, self.dt_bias, self.b)

    def normal(self, *shape):
        return torch.randn(shape, device=self.device)

    def ints(self, *values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def log_decay(self):
        return -self.a_log.exp() * functional.softplus(self.a + self.dt_bias)

    def expected(self, state, g=None, beta=None, *, delta=True):
        """The output, and the states after each token: [2, tokens, ...]."""
        q, k = (x.double().repeat_interleave(2, 2) for x in (self.q, self.k))
        if delta:
            q, k = functional.normalize(q, dim=-1) / QK_DIM**0.5, functional.normalize(k, dim=-1)
        g = self.log_decay() if g is None else g
        beta = self.b.sigmoid() if beta is None else beta
        state, states = state.double(), []
        for t in range(q.shape[1]):
            state = state * g[:, t].exp().view(2, HEADS, 1, -1)
            u = self.v[:, t] - delta * (state * k[:, t, :, None]).sum(-1)
            state = state + (beta[:, t, :, None] * u)[..., None] * k[:, t, :, None]
            states.append(state)
        states = torch.stack(states, 1)
        return (states * q[..., None, :]).sum(-1), states


def close(got, want):
    assert_close(get(got), get(want), "float32")


def test_decode_in_either_order(device):
    x = Layer(device, 1)
    want, states = x.expected(x.first[:2])
    transposed = x.first[:2].mT.contiguous()
    out, state = flashinfer.gdn_decode.gated_delta_rule_decode(*x.qkv, transposed, *x.gates)
    assert state is transposed
    close(out, want)
    close(state.mT, states[:, -1])
    decode = flashinfer.gdn_decode.gated_delta_rule_decode_pretranspose
    close(decode(*x.qkv, x.pool[:2], *x.gates)[0], want)
    close(x.pool[:2], states[:, -1])


def test_decode_in_a_pool(device):
    x = Layer(device, 2)
    want, states = x.expected(x.first[[3, 0]])
    options = {"initial_state": x.pool, "initial_state_indices": x.ints(3, -1)}
    decode = flashinfer.gdn_decode.gated_delta_rule_decode_pretranspose
    out, _ = decode(*x.qkv, None, *x.gates, output_state_indices=x.ints(1, 2), **options)
    close(out[0], want[0])
    assert not out[1].any()
    close(x.pool[1], states[0, -1])
    assert torch.equal(x.pool[[0, 2, 3]], x.first[[0, 2, 3]])
    with pytest.raises(attn.InvalidArgumentError, match="state: give it alone"):
        decode(*x.qkv, x.pool, *x.gates, **options)


def test_drafts(device):
    x = Layer(device, 2)
    want, states = x.expected(x.first[[5, 0]])
    arguments = *x.qkv, x.pool, x.ints(5, 0), *x.gates
    verify, slots = flashinfer.gdn_decode.gated_delta_rule_mtp, x.ints(1, 2, 3, 4).view(2, 2)
    close(verify(*arguments)[0], want)
    assert torch.equal(x.pool, x.first)
    verify(*arguments, ssm_state_indices=slots, disable_state_update=False)
    close(x.pool[slots], states)
    with pytest.raises(attn.InvalidArgumentError, match="ssm_state_indices"):
        verify(*arguments, ssm_state_indices=slots)
    with pytest.raises(NotImplementedError, match="intermediate_states_buffer"):
        verify(*arguments, intermediate_states_buffer=x.pool)


def prefill(x, g, beta, **options):
    rows = [each if each is None else each.flatten(0, 1) for each in (*x.qkv, g, beta)]
    return flashinfer.chunk_gated_delta_rule(
        *rows, cu_seqlens=x.offsets, use_qk_l2norm_in_kernel=True, **options
    )


def test_prefill_s_gates(device):
    x = Layer(device, 20)
    g, beta, zeros = x.log_decay(), x.b.sigmoid(), torch.zeros_like(x.first[:2])
    want = x.expected(zeros)[0].flatten(0, 1)
    close(prefill(x, g.exp(), beta), want)
    close(prefill(x, g, beta, gate_domain="log"), want)
    inside = {"use_gate_in_kernel": True, "A_log": x.a_log, "dt_bias": x.dt_bias}
    close(prefill(x, x.a, x.b, beta_is_logit=True, **inside), want)
    close(prefill(x, None, None), x.expected(zeros, g * 0, beta * 0 + 1)[0].flatten(0, 1))


def test_prefill_s_states(device):
    x = Layer(device, 20)
    gates, finish = (x.log_decay().exp(), x.b.sigmoid()), {"output_final_state": True}
    _, final = prefill(x, *gates, initial_state=x.pool[:2], **finish)
    close(final, x.expected(x.first[:2])[1][:, -1])
    assert torch.equal(x.pool, x.first)

    pooled = {"initial_state": x.pool, "state_indices": x.ints(4, -1), **finish}
    prefill(x, *gates, output_state=x.pool, output_state_indices=x.ints(1, 2), **pooled)
    close(x.pool[1:3], x.expected(torch.stack([x.first[4], x.first[0] * 0]))[1][:, -1])
    with pytest.raises(NotImplementedError, match="output_state"):
        prefill(x, *gates, output_state=x.first, **pooled)
    with pytest.raises(NotImplementedError, match="checkpoint_every_n_tokens"):
        prefill(x, *gates, checkpoint_every_n_tokens=64)


def test_kda(device):
    x = Layer(device, 20, by_channel=True)
    g = -x.a.abs()
    want, states = x.expected(torch.zeros_like(x.first[:2]), g)
    packed = [each.flatten(0, 1)[None] for each in (*x.qkv, g, x.b.sigmoid())]
    out, final = flashinfer.recurrent_kda(*packed, cu_seqlens=x.offsets, output_final_state=True)
    close(out.view_as(want), want)
    close(final, states[:, -1])


def test_kda_with_drafts_and_a_bounded_gate(device):
    x = Layer(device, 3, by_channel=True)
    a_log, bias = x.a_log[::2], x.dt_bias[::2]  # by head of q and k
    rate, biased = a_log.exp().repeat_interleave(2)[:, None], x.a + bias.repeat_interleave(2, 0)
    want, states = x.expected(x.first[[1, 5]], -4 * (rate * biased).sigmoid())
    options = {"use_gate_in_kernel": True, "lower_bound": -4.0, "beta_is_logit": True}
    drafts = {"initial_state": x.pool, "num_spec_tokens": 2, "num_accepted_tokens": x.ints(2, 3)}
    out, final = flashinfer.recurrent_kda(
        *x.qkv, x.a, x.b, a_log, bias.flatten(), **options, **drafts
    )
    assert final is None
    close(out, want)
    close(x.pool, states.flatten(0, 1))


@pytest.mark.parametrize("tokens", [1, 3])
def test_mamba(device, tokens):
    x = Layer(device, tokens)
    dt, skip, z = functional.softplus(x.a + x.dt_bias), x.normal(HEADS), x.normal(*x.v.shape)
    want, states = x.expected(x.first[[4, 0]], beta=dt, delta=False)
    want = (want + skip[:, None] * x.v) * functional.silu(z)

    def expanded(by_head):
        return by_head[..., None].expand(*by_head.shape, V_DIM)

    v, a, k, q, z = (each.squeeze(1) for each in (x.v, expanded(x.a), x.k, x.q, z))
    rates = expanded(-x.a_log.exp())[..., None].expand(-1, -1, QK_DIM)
    rest = k, q, expanded(skip), z, expanded(x.dt_bias), True, x.ints(4, 3), 3
    out = flashinfer.mamba.selective_state_update(x.pool, v, a, rates, *rest)
    close(out.view_as(want)[0], want[0])
    assert not out[1].any()
    close(x.pool[4], states[0, -1])
    assert torch.equal(x.pool[:4], x.first[:4])
    with pytest.raises(NotImplementedError, match="A: it must be expanded"):
        flashinfer.mamba.selective_state_update(x.pool, v, a, rates.contiguous(), *rest)


def test_convolution(device):
    layer = Layer(device, 1)
    x, weight, pool = layer.normal(6, 8), layer.normal(8, 4), layer.normal(2, 8, 5)
    first, slots = pool.clone(), layer.ints(1)
    windows = functional.pad(x, (0, 0, 3, 0)).unfold(0, 4, 1)
    prompt = flashinfer.mamba.causal_conv1d_fn(x[:5], weight, pool, layer.ints(0, 5), slots)
    last = flashinfer.mamba.causal_conv1d_update(x[5:], weight, pool, slots)
    close(torch.cat([prompt, last]), functional.silu((windows.double() * weight).sum(-1)))
    first[1, :, :3] = x[3:].T
    assert torch.equal(pool, first)
