"""Sampling. Nothing is sorted, and every draw is deterministic, given its seed and offset."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ..errors import InvalidArgumentError
from ._settings import refuse
from ._tensors import context_of

# The library's range for each filter. FlashInfer takes a value beyond it as the nearer end.
_RANGES = {"top_k": (0, 2**31 - 1), "top_p": (0.0, 1.0), "min_p": (0.0, 1.0)}

# Added to each request's seed, times its number. It is odd, so no two numbers give the same sum.
_SEED_STEP = 0x1E3779B97F4A7C15


def _filters(
    arguments: Mapping[str, Any], scores: Tensor, rows: Tensor | None = None
) -> dict[str, Any]:
    """The filters among a call's arguments, as Context.sample takes them.

    FlashInfer's tensors have a value for each row of `scores`, and the library's for each draw.
    """
    filters: dict[str, Any] = {"literal_top_ps": True}
    for name, (low, high) in _RANGES.items():
        value = arguments.get(name)
        if isinstance(value, Tensor):
            if value.shape != scores.shape[:1]:
                raise InvalidArgumentError(
                    f"{name}: it needs one value for each row: {len(scores)}"
                )
            if rows is not None:
                value = value[rows.clamp(0, len(scores) - 1)]
            value = value.long() if name == "top_k" else value.float()
            filters[f"{name}s"] = value.clamp(low, high)
        elif value is not None:
            filters[name] = min(max(value, low), high)
    return filters


def _word(
    value: int | Tensor | None, generator: torch.Generator | None, device: torch.device
) -> Tensor:
    """A seed or an offset on the device. One that is drawn there is new at each replay."""
    if value is None:
        source = generator.device if generator else device
        drawn = torch.empty(1, dtype=torch.int64, device=source).random_(generator=generator)
        return drawn.to(device, non_blocking=True)
    if isinstance(value, Tensor):
        return value.view(torch.int64) if value.dtype == torch.uint64 else value
    return torch.full((1,), (value + 2**63) % 2**64 - 2**63, dtype=torch.int64, device=device)


def _randomness(arguments: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """The generator gives whichever of the seed and the offset is missing."""
    seed, offset, generator = arguments["seed"], arguments["offset"], arguments["generator"]
    offsets = None if seed is None and offset is None else _word(offset, generator, device)
    seeds = _word(seed, generator, device)
    # The library draws alike for equal seeds. FlashInfer does so only for batch invariance.
    if seeds.numel() > 1 and not arguments.get("batch_invariant"):
        seeds = torch.add(seeds, torch.arange(len(seeds), device=device), alpha=_SEED_STEP)
    return {"seeds": seeds, "offsets": offsets}


def _result(
    name: str, given: Tensor | None, like: Tensor, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """The caller's buffer for a result, or else a new one on the device of `like`."""
    if given is None:
        return like.new_empty(shape, dtype=dtype)
    if given.shape != tuple(shape) or given.dtype != dtype or given.device != like.device:
        raise InvalidArgumentError(f"{name}: it must be {dtype} {list(shape)}, on {like.device}")
    return given


def _temperature(value: float | Tensor | None) -> dict[str, Any]:
    if isinstance(value, Tensor):
        return {"temperatures": value.float()}
    return {"temperature": 1.0 if value is None else value}


def _logprobs(
    arguments: Mapping[str, Any], scores: Tensor, tokens: Tensor, options: Mapping[str, Any]
) -> Iterator[Tensor]:
    """Those asked for: of each token before the filters, and then after. NaN if none was drawn."""
    unfiltered = {"rows": options["rows"], **_temperature(arguments.get("temperature"))}
    for name, settings in (("logprob", unfiltered), ("kept_logprob", options)):
        given = arguments.get(f"{name}_out")
        if given is not None or arguments.get(f"return_{name}"):
            out = _result(f"{name}_out", given, scores, tokens.shape, torch.float32)
            columns = tokens.clamp(min=0).long()[:, None]
            drawn = _distribution(scores, **settings).gather(1, columns)[:, 0]
            yield out.copy_(drawn.log().masked_fill(tokens < 0, torch.nan))


def _draw(arguments: Mapping[str, Any]) -> Any:
    """Do what the arguments of any *sampling_from_* function say."""
    name = "probs" if "probs" in arguments else "logits"
    scores, rows = arguments[name], arguments["indices"]
    order = arguments.get("filter_apply_order", "top_k_first")
    if order not in ("top_k_first", "joint"):
        raise InvalidArgumentError(f"filter_apply_order: {order!r} is unknown")
    if arguments["check_nan"] and scores.isnan().any():
        raise InvalidArgumentError(f"{name}: it holds NaN")

    count, dtype = (len(scores), torch.int32) if rows is None else (len(rows), rows.dtype)
    randomness = _randomness(arguments, scores.device)
    if arguments["batch_invariant"]:
        # With one seed for all, a draw would depend on its row's number.
        for key in ("seed", "offset"):
            value = arguments[key]
            if count > 1 and not (isinstance(value, Tensor) and value.numel() == count):
                raise InvalidArgumentError(f"{key}: batch_invariant needs one for each draw")

    tokens = _result("out", arguments["out"], scores, (count,), dtype)
    options = {
        "rows": rows,
        "given_probabilities": name == "probs",
        "joint": order == "joint",
        **_temperature(arguments.get("temperature")),
        **_filters(arguments, scores, rows),
    }
    context = context_of(scores)
    context.sample(scores, tokens, **options, **randomness)
    context.check()
    extras = [tokens >= 0] if arguments.get("return_valid") else []
    if name == "logits":
        extras += _logprobs(arguments, scores, tokens, options)
    tokens.clamp_(min=0)  # a row with no possible token gives 0, which an embedding can look up
    return (tokens, *extras) if extras else tokens


def _distribution(scores: Tensor, **options: Any) -> Tensor:
    """What would be drawn from, in float32."""
    rows = options.get("rows")
    shape = scores.shape if rows is None else (len(rows), *scores.shape[1:])
    out = scores.new_empty(shape, dtype=torch.float32)
    context = context_of(scores)
    context.sample(scores, probabilities=out, **options)
    context.check()
    return out


def _renormalised(probs: Tensor, arguments: Mapping[str, Any]) -> Tensor:
    filters = _filters(arguments, probs)
    return _distribution(probs, temperature=1.0, given_probabilities=True, **filters)


def softmax(
    logits: Tensor,
    temperature: float | Tensor | None = None,
    enable_pdl: bool | None = None,
    *,
    batch_invariant: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The softmax of logits / temperature, for each row. It is float32 by default."""
    refuse(batch_invariant=batch_invariant)
    probs, dtype = _distribution(logits, **_temperature(temperature)), out_dtype or torch.float32
    if out is None:
        return probs.to(dtype)
    return _result("out", out, logits, logits.shape, dtype).copy_(probs)


def sampling_from_logits(
    logits: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    *,
    batch_invariant: bool = False,
    temperature: float | Tensor | None = None,
    return_logprob: bool = False,
    out: Tensor | None = None,
    logprob_out: Tensor | None = None,
) -> Any:
    """Draw a token for each row, or for each of the rows that `indices` lists."""
    return _draw(locals())


def sampling_from_probs(
    probs: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Likewise from probabilities. `return_valid` adds whether each row had a possible token."""
    return _draw(locals())


def top_p_sampling_from_probs(
    probs: Tensor,
    top_p: float | Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Draw from the fewest tokens that hold `top_p` of the probability."""
    return _draw(locals())


def top_k_sampling_from_probs(
    probs: Tensor,
    top_k: int | Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Draw from the `top_k` most likely tokens."""
    return _draw(locals())


def min_p_sampling_from_probs(
    probs: Tensor,
    min_p: float | Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Draw from the tokens that are at least `min_p` times as likely as the first."""
    return _draw(locals())


def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: int | Tensor,
    top_p: float | Tensor,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    top_k_max: int | None = None,
    *,
    batch_invariant: bool = False,
    temperature: float | Tensor | None = None,
    return_logprob: bool = False,
    return_kept_logprob: bool = False,
    out: Tensor | None = None,
    logprob_out: Tensor | None = None,
    kept_logprob_out: Tensor | None = None,
) -> Any:
    """`top_k_top_p_sampling_from_probs` on the softmax of logits."""
    return _draw(locals())


def top_k_top_p_sampling_from_probs(
    probs: Tensor,
    top_k: int | Tensor,
    top_p: float | Tensor,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    return_valid: bool = False,
    top_k_max: int | None = None,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Apply both filters. `top_p` is of what `top_k` keeps, or if "joint" of the whole row."""
    return _draw(locals())


def top_p_renorm_probs(
    probs: Tensor, top_p: float | Tensor, is_deterministic: bool = False
) -> Tensor:
    """The float32 distribution that `top_p_sampling_from_probs` draws from."""
    return _renormalised(probs, locals())


def top_k_renorm_probs(
    probs: Tensor, top_k: int | Tensor, is_deterministic: bool = False
) -> Tensor:
    """The distribution that `top_k_sampling_from_probs` draws from, in the type of `probs`."""
    return _renormalised(probs, locals()).to(probs.dtype)


def top_k_mask_logits(logits: Tensor, top_k: int | Tensor) -> Tensor:
    """The logits, with -inf for all but the `top_k` largest of each row."""
    # At this temperature no finite logit is so unlikely that its probability is 0.
    kept = _distribution(logits, temperature=2.0**125, **_filters(locals(), logits))
    return logits.masked_fill(kept == 0, -torch.inf)


def chain_speculative_sampling(
    draft_probs: Tensor,
    draft_token_ids: Tensor,
    target_probs: Tensor,
    maybe_output_accepted_token_num: Tensor | None = None,
    maybe_output_emitted_draft_token_num: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Verify drafts [n, k] by rejection sampling.

    Returns the tokens [n, k + 1], padded with -1; the count of drafts that pass, each on its own;
    and the count of drafts among the tokens. Counts are added to the tensors given for them.
    """
    requests, drafts = draft_token_ids.shape
    tokens = draft_token_ids.new_empty(requests, drafts + 1, dtype=torch.int32)
    passed, rejected = tokens.new_empty(2, requests)
    context = context_of(target_probs)
    context.chain_verify(
        draft_token_ids,
        target_probs.float(),
        tokens,
        draft_probabilities=draft_probs.float(),
        rejected=rejected,
        passed=passed,
        **_randomness(locals(), tokens.device),
    )
    context.check()
    accepted, emitted = maybe_output_accepted_token_num, maybe_output_emitted_draft_token_num
    return (
        tokens,
        passed if accepted is None else accepted.add_(passed),
        drafts - rejected if emitted is None else emitted.add_(drafts - rejected),
    )


top_p_renorm_prob = top_p_renorm_probs
top_k_renorm_prob = top_k_renorm_probs
