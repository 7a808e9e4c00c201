"""libattn as an attention back end of SGLang, which `--attention-backend libattn` selects.

SGLang calls `register` through an entry point. The rest is imported only once it is selected.
"""

from __future__ import annotations

import logging
from typing import Any, Callable

__all__ = ["register"]

NAME = "libattn"
RELEASE = "1.0"
logger = logging.getLogger("sglang.libattn")

_FLAGS = "attention_backend", "prefill_attention_backend", "decode_attention_backend"


def register() -> None:
    """Add the name libattn to SGLang's back ends. It never raises, since every start calls it."""
    try:
        from sglang.srt.arg_groups.choices import add_attention_backend_choices
        from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
        from sglang.srt.layers.attention import attention_registry

        if NAME not in attention_registry.ATTENTION_BACKENDS:
            attention_registry.register_attention_backend(NAME)(_create)
            add_attention_backend_choices([NAME])
            register_resolution_hook("handle_model_specific_adjustments")(_adjust)
    except Exception as error:
        logger.warning(
            "The back end %s is not available: it is written for SGLang %s.x (%r)",
            NAME,
            RELEASE,
            error,
        )


def _require_release() -> None:
    """Check SGLang's version before importing anything that depends on it."""
    import sglang

    from .._engines import require_release

    require_release("SGLang", sglang.__version__, RELEASE)


def _adjust(arguments: Any, adjust: Callable[[Any], None]) -> None:
    flags = [flag for flag in _FLAGS if getattr(arguments, flag, None) == NAME]
    if not flags:
        adjust(arguments)
        return
    _require_release()
    from ._gpt_oss import adjust_for_model

    adjust_for_model(arguments, adjust, flags)


def _create(runner: Any) -> Any:
    _require_release()
    from ._backend import Backend

    return Backend(runner)
