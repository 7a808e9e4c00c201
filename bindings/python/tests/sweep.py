"""Compares attn.transformers with eager attention, on every model type that takes token ids.

python sweep.py [MODEL_TYPE]...
"""

import collections
import contextlib
import inspect
import sys
import warnings
from unittest import mock

import torch
import transformers

import attn
import attn.transformers
import tiny_models
from attn import _transformers_ops as ops

TOKENS = 20
TOLERANCE = 1e-4  # relative L2 error after several fp32 layers; a wrong mask gives 1e-2 or more

RIGHT = "right"
REFUSED = "refused"
OWN_ATTENTION = "never calls libattn"  # and equals eager
NO_BACK_END = "takes no back end"  # transformers raises KeyError while it builds the model
NOT_BUILT = "not built"
WRONG = "WRONG"
INSENSITIVE = "INSENSITIVE"  # wrong attention would have passed
UNDOCUMENTED = "UNDOCUMENTED REFUSAL"  # such as of a new keyword, which may be harmless
FAILURES = (WRONG, INSENSITIVE, UNDOCUMENTED)

REFUSALS = ("do not use the attention interface", "block_indices:", "it needs a mask")


def prompts(model, padding):
    """Two prompts, with the second padded on the "left", on the "right" or not at all."""
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(10, 100, (2, TOKENS), generator=generator)
    mask = torch.ones_like(ids)
    mask[1, {"left": slice(7), "right": slice(-7, None), None: slice(0)}[padding]] = 0
    return {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device)}


def forward(model, padding=None, masked=True, **options):
    """The outputs for real tokens."""
    inputs = prompts(model, padding)
    real = inputs["attention_mask"].bool()
    if not masked:
        del inputs["attention_mask"]
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        inputs["decoder_input_ids"] = inputs["input_ids"][:, :9]
    torch.manual_seed(2)
    out = model(**inputs, **options)[0]
    return out[real] if out.shape[:2] == real.shape else out


def generate(model, padding, cache):
    """The logits of three steps."""
    torch.manual_seed(2)
    out = model.generate(
        **prompts(model, padding),
        max_new_tokens=3,
        do_sample=False,
        num_beams=1,
        eos_token_id=None,
        decoder_start_token_id=2,
        cache_implementation=cache,
        disable_compile=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(out.logits)


def trials(model):
    """Functions of a model, by name."""
    found = {
        "unpadded": forward,
        "no mask": lambda m: forward(m, masked=False),
        "left padding": lambda m: forward(m, "left"),
        "right padding": lambda m: forward(m, "right"),
    }
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        found["logits_to_keep"] = lambda m: forward(m, logits_to_keep=4)
    for cache in (None, "static") if model.can_generate() else ():
        for padding in (None, "left"):
            name = f"generate, {cache or 'dynamic'} cache, {padding or 'no'} padding"
            found[name] = lambda m, padding=padding, cache=cache: generate(m, padding, cache)
    return found


def error(got, want):
    got, want = (each.double().clamp(-1e4, 1e4) for each in (got, want))  # logits may hold -inf
    return ((got - want).norm() / want.norm()).item() if got.shape == want.shape else float("inf")


def describe(exception):
    return f"{type(exception).__name__}: {' '.join(str(exception).split())[:160]}"


def eager_results(kind, device):
    """The first recipe that eager runs, and its result in each trial that it can do."""
    problems = []
    for recipe in tiny_models.RECIPES:
        try:
            model = tiny_models.build(kind, recipe, "eager").to(device)
            if not forward(model).isfinite().all():
                raise ArithmeticError("eager's result is not finite")
        except Exception as exception:
            problems.append(exception)
            if isinstance(exception, (ImportError, TypeError)) and not recipe:
                break  # it needs another package or input, not other sizes
            continue
        results = {}
        for name, trial in trials(model).items():
            with contextlib.suppress(Exception):
                results[name] = trial(model)
        return recipe, {name: out for name, out in results.items() if not out.isnan().any()}
    raise problems[0]


@contextlib.contextmanager
def intercepted(change=lambda q: q):
    """Lists the keywords of the calls that reach libattn, and passes their q through `change`."""
    calls = []

    def watched(function):
        def call(q, k, v, **options):
            calls.append(options)
            return function(change(q), k, v, **options)

        return call

    entries = {"attention": attn.torch.attention, "ranged_attention": ops.ranged_attention}
    entries["selected_attention"] = ops.selected_attention
    with mock.patch.multiple(attn.transformers, **{x: watched(entries[x]) for x in entries}):
        yield calls


def compare(model, wanted):
    worst, refusal, runs = 0.0, None, trials(model)
    with intercepted() as calls:
        for name, want in wanted.items():
            try:
                off = error(runs[name](model), want)
            except attn.UnsupportedError as exception:
                refusal = f"{name}: {exception}"
                if not any(reason in refusal for reason in REFUSALS):
                    return UNDOCUMENTED, refusal
                continue
            except Exception as exception:
                return WRONG, f"{name}: {describe(exception)}"
            if not off <= TOLERANCE:
                return WRONG, f"{name}: relative error {off:.2g}"
            worst = max(worst, off)
    if refusal:
        return REFUSED, refusal
    if not calls:
        return OWN_ATTENTION, ""
    with intercepted(torch.zeros_like):
        moved = error(forward(model), wanted["unpadded"])
    verdict = RIGHT if moved > 10 * TOLERANCE else INSENSITIVE
    return verdict, f"{len(wanted)} of {len(runs)} trials; error {worst:.0e}, spoiled {moved:.0e}"


def judge(kind, device="cpu"):
    """A verdict on one model type, and the reason for it."""
    attn.transformers.register()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            recipe, wanted = eager_results(kind, device)
        except Exception as exception:
            return NOT_BUILT, describe(exception)
        try:
            model = tiny_models.build(kind, recipe, "libattn").to(device)
        except Exception as exception:
            return NO_BACK_END if exception.args == ("libattn",) else WRONG, describe(exception)
        return compare(model, wanted)


def main(kinds):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts = collections.Counter()
    for kind in kinds or filter(
        tiny_models.model_class, sorted(transformers.CONFIG_MAPPING.keys())
    ):
        verdict, reason = judge(kind)
        counts[verdict] += 1
        print(f"{kind:32} {verdict:20} {reason}", flush=True)
    totals = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    print(f"transformers {transformers.__version__}: {totals}")
    return int(any(counts[verdict] for verdict in FAILURES))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
