"""Loads libattn_jax.so, which is built from bindings/python/xla, and registers it with XLA."""

from __future__ import annotations

import ctypes

import jax

from .._library import failure, ffi, locate, new_error

TARGET = "libattn_attention"


def _load() -> ctypes.CDLL:
    path = locate("libattn_jax.so", "ATTN_JAX_LIBRARY")
    try:
        loaded = ctypes.CDLL(path)
    except OSError as error:
        raise ImportError(
            f"attn.jax cannot load {path}; install libattn with pip, or set ATTN_JAX_LIBRARY"
        ) from error
    for platform, handler in ("cpu", loaded.attn_jax_on_cpu), ("CUDA", loaded.attn_jax_on_cuda):
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler), platform=platform)
    return loaded


library = _load()


def check() -> None:
    """Raise DeviceFaultError if `paged_attention` met a bad batch on a GPU, and has not said so.

    It knows only of finished work, so call `jax.block_until_ready` first.
    """
    error = new_error()
    if library.attn_jax_status(ctypes.c_void_p(int(ffi.cast("uintptr_t", error)))):
        raise failure(error)
