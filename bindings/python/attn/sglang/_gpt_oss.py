"""Admits the back end for gpt-oss, for which SGLang lists the back ends that have sinks."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from sglang.srt.arg_groups.model_override_base import model_config_of
from sglang.srt.arg_groups.overrides import declare_resolution

from . import NAME

_LISTED = "triton"


def adjust_for_model(arguments: Any, adjust: Callable[[Any], None], flags: Sequence[str]) -> None:
    """Run SGLang's step `adjust`, which checks that list. `flags` are those that chose libattn.

    No plug-in can add to the list, so the step sees a name that is on it. For gpt-oss, nothing else
    in the step depends on which back end was chosen.
    """
    if model_config_of(arguments).hf_config.architectures[0] != "GptOssForCausalLM":
        adjust(arguments)
        return
    declare_resolution(arguments, NAME, **dict.fromkeys(flags, _LISTED))
    adjust(arguments)
    declare_resolution(arguments, NAME, **dict.fromkeys(flags, NAME))
