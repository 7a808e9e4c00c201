"""The wheel's build: meson-python, with nvcc from NVIDIA's wheels if none is installed."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path
from typing import Any

import mesonpy
from mesonpy import build_sdist, get_requires_for_build_sdist

__all__ = [
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
]

PINS = Path("tools/dev/requirements/cuda.txt")  # hooks run in the project's root


def _setup_args(config_settings: dict[str, Any] | None) -> list[str]:
    given = (config_settings or {}).get("setup-args", [])
    return [given] if isinstance(given, str) else list(given)


def _lacks_nvcc(setup_args: list[str]) -> bool:
    if any(arg.startswith(("-Dcuda=disabled", "-Dnvcc=")) for arg in setup_args):
        return False
    return not (shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc"))


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    compiler = PINS.read_text().split() if _lacks_nvcc(_setup_args(config_settings)) else []
    return [*mesonpy.get_requires_for_build_wheel(config_settings), *compiler]


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    setup_args = _setup_args(config_settings)
    if _lacks_nvcc(setup_args):
        folders = os.pathsep.join(str(Path(site, "nvidia/cu13/bin")) for site in sys.path)
        nvcc = shutil.which("nvcc", path=folders)
        if not nvcc:
            raise SystemExit(f"No nvcc: install {PINS}, or pass -Csetup-args=-Dcuda=disabled")
        setup_args.append(f"-Dnvcc={nvcc}")
    settings = {**(config_settings or {}), "setup-args": setup_args}
    return str(mesonpy.build_wheel(wheel_directory, settings, metadata_directory))
