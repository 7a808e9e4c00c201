"""libattn as an attention back end of SGLang, which `--attention-backend libattn` selects.

SGLang calls `register` through an entry point. The rest is imported only once it is selected.
"""

from __future__ import annotations

import logging
from typing import Any

__all__ = ["register"]

NAME = "libattn"
RELEASE = "1.0"
logger = logging.getLogger("sglang.libattn")


def register() -> None:
    """Add the name libattn to SGLang's back ends. It never raises, since every start calls it."""
    try:
        from sglang.srt.arg_groups.choices import add_attention_backend_choices
        from sglang.srt.layers.attention import attention_registry

        if NAME not in attention_registry.ATTENTION_BACKENDS:
            attention_registry.register_attention_backend(NAME)(_create)
            add_attention_backend_choices([NAME])
    except Exception as error:
        logger.warning(
            "The back end %s is not available: it is written for SGLang %s.x (%r)",
            NAME,
            RELEASE,
            error,
        )


def _create(runner: Any) -> Any:
    """Check SGLang's version before importing anything that depends on it."""
    import sglang

    from .._engines import require_release

    require_release("SGLang", sglang.__version__, RELEASE)
    from ._backend import Backend

    return Backend(runner)
