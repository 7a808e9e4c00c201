"""A bf16 model in vLLM on a GPU, in each mode of graphs, beside vLLM's FlashAttention-3."""

import inspect

import pytest
import torch
from engine_device import needs_gpu
from engine_models import save_tiny
from serving import engine, generate
from torch.fx.passes.split_module import split_module
from vllm.platforms import current_platform

pytestmark = needs_gpu

LENGTHS, TOKENS, VOCABULARY = (3, 2100, 41, 1500, 1, 130), 24, 64
OPTIONS = {
    "dtype": "bfloat16",
    "max_model_len": 2304,
    "max_num_batched_tokens": 256,
    "max_logprobs": VOCABULARY,
}
SIZES = {"cudagraph_capture_sizes": [1, 4, 64, 256]}


def serve(llm, model):
    """Each answer, its log-probabilities, and those that transformers gives it in f32."""
    random = torch.Generator().manual_seed(2)
    prompts = [torch.randint(3, VOCABULARY, (n,), generator=random).tolist() for n in LENGTHS]
    answers, found, exact = [], [], []
    for prompt, output in zip(prompts, generate(llm, prompts, TOKENS, logprobs=VOCABULARY)):
        (result,) = output.outputs
        answers.append(list(result.token_ids))
        found.append([[place[i].logprob for i in range(VOCABULARY)] for place in result.logprobs])
        with torch.no_grad():
            logits = model(torch.tensor([prompt + answers[-1]])).logits
        exact.append(logits[0, len(prompt) - 1 : -1].log_softmax(1))
    return torch.tensor(answers), torch.tensor(found), torch.stack(exact)


@pytest.mark.parametrize(
    ("compilation", "runs_on_host"),
    [
        ({"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}, True),
        ({"mode": 0, "cudagraph_mode": "FULL"}, False),
        ({"mode": 3, "cudagraph_mode": "FULL_AND_PIECEWISE"}, True),
    ],
    ids=["graphs for decode", "full graphs", "compiled, with piecewise graphs"],
)
def test_tokens_and_log_probabilities(tmp_path, compilation, runs_on_host, steps, configs):
    if not current_platform.is_device_capability(90):
        pytest.skip("FlashAttention-3 needs sm90")
    if compilation["mode"] and "tuple_return" not in inspect.signature(split_module).parameters:
        pytest.skip(f"vLLM's compiler needs a later torch than {torch.__version__}")
    model = save_tiny("qwen3", tmp_path).bfloat16().float()
    with engine(tmp_path, attention_backend="FLASH_ATTN", **OPTIONS) as llm:
        their_tokens, theirs, their_exact = serve(llm, model)
    graphs = {"enforce_eager": False, "compilation_config": {**compilation, **SIZES}}
    with engine(tmp_path, **graphs, **OPTIONS) as llm:
        assert configs
        configs.clear()
        steps.clear()
        tokens, ours, exact = serve(llm, model)

    # Both errors are mostly the rounding of the model's other layers.
    error, their_error = (ours - exact).std(), (theirs - their_exact).std()
    agree = (tokens == their_tokens).cumprod(1).sum(1)
    print(f"error {error:.4f}, FA3's {their_error:.4f}; {agree.tolist()} of {TOKENS} tokens agree")
    assert their_error < 0.05 * exact.std()
    assert error < 1.25 * their_error
    # The answers may part only at a choice so close that FlashAttention-3's own error spans it.
    for row, place in enumerate(agree.tolist()):
        if place < TOKENS:
            a, b = exact[row, place, [tokens[row, place], their_tokens[row, place]]]
            assert abs(a - b) < 2 * (theirs - their_exact).abs().max()

    counts = [step.num_scheduled_tokens.values() for step in steps]
    assert any(1 in x and max(x) > 1 for x in counts), "no batch was mixed"
    # vLLM replays no decode graph for a new prompt. So the decode plan runs on the host too, when
    # the prompt of one token joins a batch of decodes.
    assert {config.max_q_len for config in configs} == ({0, 1} if runs_on_host else set())
