"""Makes `import flashinfer` and `import flash_attn` give libattn's layers.

It is for code that cannot be edited. Importing this changes nothing, and needs no torch.
"""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, Iterator

from .errors import InvalidArgumentError

__all__ = ["install"]

_V3 = "attn.flash_attn.v3"
# For each name that `install` takes, the modules that it replaces. None is an empty package.
_MODULES: dict[str, dict[str, str | None]] = {
    "flashinfer": {"flashinfer": "attn.flashinfer"},
    "flash_attn": {
        "flash_attn": "attn.flash_attn",
        "flash_attn_interface": _V3,
        "flash_attn_3": None,
        "flash_attn_3.flash_attn_interface": _V3,
    },
}
# The name and version of the distribution that each top-level module would come from.
_DISTRIBUTIONS = {
    "flashinfer": ("flashinfer_python", "0.7.8"),
    "flash_attn": ("flash_attn", "2.8.3"),
    "flash_attn_3": ("flash_attn_3", "3.0.0"),
}


class _Loader:
    """Puts libattn's own module under the other name, so that both names share its state."""

    def __init__(self, target: str) -> None:
        self._target = target

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self._target)


class _Distribution(importlib.metadata.Distribution):
    """Libraries that find one of these modules go on to ask for its distribution's version."""

    def __init__(self, module: str) -> None:
        name, version = _DISTRIBUTIONS[module]
        tops = [module, "flash_attn_interface"] if module == "flash_attn_3" else [module]
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
            "top_level.txt": "\n".join(tops),
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder:
    """The first entry of sys.meta_path, so it hides the real packages if they are installed."""

    def __init__(self) -> None:
        self.modules: dict[str, str | None] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        top, dot, rest = name.partition(".")
        if name in self.modules:
            ours = self.modules[name]
            if ours is None:
                return ModuleSpec(name, None, is_package=True)
        elif self.modules.get(top):
            ours = f"{self.modules[top]}{dot}{rest}"
            if importlib.util.find_spec(ours) is None:
                return None
        else:
            return None
        loader: Any = _Loader(ours)
        return ModuleSpec(name, loader)

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        wanted = (getattr(context, "name", None) or "").lower().replace("-", "_")
        for module, (name, _) in _DISTRIBUTIONS.items():
            if module in self.modules and wanted in ("", name):
                yield _Distribution(module)


_finder = _Finder()


def install(*names: str) -> None:
    """From now on, in this process, these packages and their submodules are libattn's layers.

    The names are "flashinfer" and "flash_attn", and both by default. "flash_attn" also covers
    FlashAttention-3's `flash_attn_interface` and `flash_attn_3`. It raises if a real one has been
    imported already, since its users would keep it.
    """
    modules: dict[str, str | None] = {}
    for name in names or _MODULES:
        if name not in _MODULES:
            raise InvalidArgumentError(f"{name!r} is neither 'flashinfer' nor 'flash_attn'")
        modules.update(_MODULES[name])
    for name, ours in modules.items():
        loaded = sys.modules.get(name)
        if loaded is not None and name not in _finder.modules and loaded.__name__ != ours:
            raise InvalidArgumentError(f"{name}: it is imported already; call install() earlier")
    _finder.modules.update(modules)
    finders: list[Any] = sys.meta_path
    if _finder not in finders:
        finders.insert(0, _finder)
