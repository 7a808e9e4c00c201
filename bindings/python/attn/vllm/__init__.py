"""libattn as an attention back end of vLLM: `vllm serve MODEL --attention-backend LIBATTN`.

vLLM calls `register` through an entry point. The rest is imported only once it is selected.
"""

from __future__ import annotations

import importlib
import logging
from typing import Any

__all__ = ["register"]

NAME = "LIBATTN"
RELEASE = "0.36"
logger = logging.getLogger("vllm.libattn")  # so it has vLLM's handlers

# What vLLM's registries point at, and the module that holds each.
_CLASSES = {"Selector": "._backends", "Prefill": "._mla_prefill"}


def register() -> None:
    """Add the name LIBATTN to vLLM's back ends. It never raises, since every start calls it."""
    try:
        for name in _CLASSES:
            _member(name)
    except Exception as error:
        logger.warning(
            "The back end %s is not available: it is written for vLLM %s.x (%r)",
            NAME,
            RELEASE,
            error,
        )


def _member(name: str) -> Any:
    """The member of vLLM's enum that points at this class, added if it is not there yet."""
    from vllm.v1.attention.backends import registry
    from vllm.v1.attention.backends.mla.prefill import registry as prefill

    enum = prefill.MLAPrefillBackendEnum if name == "Prefill" else registry.AttentionBackendEnum
    if NAME not in enum.__members__:
        member = enum.register(NAME, f"{__name__}.{name}")
        # A process that vLLM spawns unpickles its config before it loads any plug-in.
        member.__reduce_ex__ = lambda _protocol: (_member, (name,))
    return enum[NAME]


def __getattr__(name: str) -> Any:
    """Check vLLM's version before importing anything that depends on it."""
    if name not in _CLASSES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import vllm

    from .._engines import require_release

    require_release("vLLM", vllm.__version__, RELEASE)
    return getattr(importlib.import_module(_CLASSES[name], __name__), name)
