"""attn.flash_attn on a T4, which FlashAttention 2 refuses. A newer GPU acts as one."""

import numpy as np
import pytest

import attn
from attn import _context, _kept
from flash_reference import assert_results, expected, fa2
from libraries import need_torch
from test_flash_attn import ragged
from test_flash_attn_kvcache import DECODE, ROTARY, Step


@pytest.fixture
def turing(monkeypatch):
    """Makes the calls use a context that is capped to sm75, and checks that they did."""
    index = need_torch("cuda").cuda.current_device()
    context = attn.Context(attn.Device.CUDA, index, arch_cap=attn.Arch.SM75)
    assert context.target.arch == attn.Arch.SM75
    try:
        attn.Plan(context, attn.Config(4, 64, "float16", max_requests=1, max_tokens=1)).close()
    except attn.UnsupportedError as error:
        pytest.skip(str(error))  # a build without older_on_sm90
    monkeypatch.setitem(_context._shared, (attn.Device.CUDA, index), context)
    monkeypatch.setattr(_kept, "_plans", {})
    yield
    assert {plan.context for plan, _ in _kept._plans.values()} == {context}
    fa2.check(f"cuda:{index}")
    attn.release_memory()


@pytest.mark.usefixtures("turing")
@pytest.mark.parametrize("q_lens", [(37, 0, 6), (1, 1, 1)], ids=["prefill", "decode"])
def test_varlen(q_lens):
    arguments, parts = ragged("cuda", q_lens, (70, 0, 9))
    got = fa2.flash_attn_varlen_func(*arguments, causal=True, return_attn_probs=True)
    assert_results(got, expected(*parts, np.concatenate, causal=True), fa2)


@pytest.mark.usefixtures("turing")
@pytest.mark.parametrize("paged", [False, True], ids=["padded", "paged"])
@pytest.mark.parametrize("lengths", [{}, DECODE], ids=["append", "decode"])
def test_with_kvcache_appends_and_rotates(lengths, paged):
    Step("cuda", fa2, paged, causal=True, **lengths, **ROTARY).verify()
