"""Compares `generate_batch` through libattn with eager attention, on every causal model type.

python sweep_batching.py [MODEL_TYPE]...
"""

import collections
import logging
import sys
import warnings
from unittest import mock

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import attn.transformers
import sweep
import tiny_models
from attn import _transformers_batching as batching

TAKES_ANY_NAME = transformers.__version__.startswith("5.17.")
START = list(range(3, 20))
PROMPTS = [[*START, 40, 41], [50], list(range(60, 67)), [*START, 30, 31, 32, 33]]
STEPS = 5

FAILS = "fails with an error"  # of transformers or of libattn
OWN_ATTENTION = "never calls libattn"


def generate_batch(model):
    """Long prompts take several steps, beside other requests' decoding."""
    size, asker = ("block_size", "cache") if TAKES_ANY_NAME else ("page_size", "continuous_api")
    settings = transformers.ContinuousBatchingConfig(
        num_blocks=64, max_batch_tokens=12, return_logprobs=True, **{size: 4}
    )
    greedy = transformers.GenerationConfig(max_new_tokens=STEPS, do_sample=False, eos_token_id=-1)
    # Without psutil, transformers finds no memory on the CPU.
    memory = f"transformers.generation.continuous_batching.{asker}.get_device_and_memory_breakdown"
    with mock.patch(memory, return_value=(torch.device("cpu"), 2**30, 0, 0)):
        return list(model.generate_batch(PROMPTS, greedy, settings).values())


def log_probabilities(model, prompt, tokens):
    """[tokens, vocabulary], from one plain call."""
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokens])).logits
    return logits[0, len(prompt) - 1 : -1].log_softmax(-1)


def judge(kind, name):
    """A verdict on one model type, and the reason for it."""
    try:
        eager = tiny_models.build(kind, {}, "eager")
        log_probabilities(eager, START, START)
    except Exception as exception:
        return sweep.NOT_BUILT, sweep.describe(exception)
    try:
        with mock.patch.object(batching, "refuse_unknown", wraps=batching.refuse_unknown) as spy:
            results = generate_batch(tiny_models.build(kind, {}, name))
    except Exception as exception:
        return FAILS, sweep.describe(exception)
    errors = [result.error for result in results if result.error is not None]
    if errors or len(results) < len(PROMPTS):
        return FAILS, " ".join(str(errors[:1]).split())[:160]
    if not spy.called:
        return OWN_ATTENTION, ""
    off = []
    for prompt, result in zip(PROMPTS, results):
        tokens = result.generated_tokens
        want = log_probabilities(eager, prompt, tokens)[range(len(tokens)), tokens]
        off.append(sweep.error(torch.tensor(result.logprobs), want))
    right = all(each <= sweep.TOLERANCE for each in off)
    return sweep.RIGHT if right else sweep.WRONG, f"error {max(off):.0e}"


def main(kinds):
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    name = "libattn" if TAKES_ANY_NAME else "paged|eager"
    attn.transformers.register(name)
    counts = collections.Counter()
    for kind in kinds or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        verdict, reason = judge(kind, name)
        counts[verdict] += 1
        print(f"{kind:32} {verdict:20} {reason}", flush=True)
    totals = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    print(f"generate_batch of transformers {transformers.__version__}: {totals}")
    return int(counts[sweep.WRONG] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
