"""The one foreign call that all of attn.jax makes. bindings/python/xla/call.h is its other end."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from .._library import ffi
from .._support import Config, Target, device_count, device_info, query
from ..constants import RUN_LITERAL_SCALE, Device, Input
from ..errors import NoDeviceError, UnsupportedError
from ._checks import FLOATS, Array, count, expect, flag, number
from ._handler import TARGET

_INPUTS = (
    *("q", "k", "v", "new_k", "new_v", "pages", "q_offsets", "kv_lens", "key_ranges"),
    *("mask", "mask_offsets", "sinks", "alibi_slopes", "q_scales"),
)
_OUTPUTS = "out", "lse", "scratch", "slots", "k_after", "v_after"
_ANNOUNCED = {
    "key_ranges": Input.KEY_RANGES,
    "sinks": Input.SINKS,
    "alibi_slopes": Input.ALIBI,
    "q_scales": Input.Q_SCALES,
}


class Settings(NamedTuple):
    """What is compiled into a call, named as in attn.h."""

    scale: float | None
    soft_cap: float
    return_lse: bool
    causal: bool = False
    window: int = 0
    window_right: int = 0
    max_q_len: int = 0
    k_scale: float = 1.0
    v_scale: float = 1.0
    run_flags: int = 0


def checked_settings(
    scale: float | None, soft_cap: float, return_lse: bool, causal: bool, window: int
) -> Settings:
    """From the keywords of the calls that follow `attn.attention`."""
    return Settings(
        scale,
        number("soft_cap", soft_cap, least=0),
        flag("return_lse", return_lse),
        causal=flag("causal", causal),
        window=count("window", window),
    )


@functools.lru_cache(maxsize=None)
def _targets() -> set[Target]:
    """The devices that a call may be compiled for, which a trace does not tell."""
    devices = [device_info(Device.CPU)]
    if jax.default_backend() == "gpu":
        with contextlib.suppress(NoDeviceError):  # a call on the GPU then gives the reason
            devices += [device_info(Device.CUDA, index) for index in range(device_count())]
    return {Target(device.arch, device.workers) for device in devices}


def _config(settings: Settings, given: dict[str, Array]) -> Config:
    q, k, v = given["q"], given["k"], given["v"]
    inputs: int = sum(bit for name, bit in _ANNOUNCED.items() if name in given)
    if settings.soft_cap:
        inputs |= Input.SOFT_CAP
    if "mask" in given:
        inputs |= Input.MASK if given["mask"].dtype == np.uint8 else Input.BIAS
    requests = given["pages" if "pages" in given else "k"].shape[0]
    return Config(
        q_heads=q.shape[1],
        kv_heads=k.shape[2],
        qk_dim=q.shape[2],
        v_dim=v.shape[3],
        q_dtype=q.dtype,
        k_dtype=k.dtype,
        v_dtype=v.dtype,
        page_size=k.shape[1] if "pages" in given else 0,
        max_requests=requests,
        max_tokens=q.shape[0],
        max_q_len=settings.max_q_len if "q_offsets" in given else q.shape[0] // requests,
        causal=settings.causal,
        window=settings.window,
        window_right=settings.window_right,
        inputs=inputs,
    )


def _attributes(settings: Settings, config: Config, given: dict[str, Array]) -> dict[str, Any]:
    literal = 0 if settings.scale is None else RUN_LITERAL_SCALE
    return {
        "config": np.frombuffer(bytes(ffi.buffer(config._struct())), np.int32),
        "q_len": np.int32(0 if "q_offsets" in given else config.max_q_len),
        "kv_len": np.int32(0 if "kv_lens" in given else given["k"].shape[1]),
        "run_flags": np.int32(settings.run_flags | literal),
        "scale": np.float32(settings.scale or 0),
        "soft_cap": np.float32(settings.soft_cap),
        "k_scale": np.float32(settings.k_scale),
        "v_scale": np.float32(settings.v_scale),
    }


def _results(settings: Settings, config: Config, given: dict[str, Array]) -> dict[str, Any]:
    """Scratch and slots are results that nobody reads, so XLA owns and reuses their memory."""
    q, k, v = given["q"], given["k"], given["v"]
    scratch = max(query(target, config).scratch_bytes for target in _targets())
    shapes = {
        "out": ((*q.shape[:2], v.shape[3]), q.dtype),
        "scratch": ((max(scratch, 1),), np.uint8),
    }
    if settings.return_lse:
        shapes["lse"] = q.shape[:2], np.float32
    if "new_k" in given:
        shapes["slots"] = q.shape[:1], np.int32
        shapes["k_after"], shapes["v_after"] = (k.shape, k.dtype), (v.shape, v.dtype)
    return {name: jax.ShapeDtypeStruct(*shapes[name]) for name in _OUTPUTS if name in shapes}


def _foreign_call(settings: Settings, given: dict[str, Array]) -> dict[str, Array]:
    config = _config(settings, given)
    results = _results(settings, config, given)
    inputs, outputs = [name for name in _INPUTS if name in given], list(results)
    roles = sum(1 << i for i, name in enumerate(_INPUTS + _OUTPUTS) if name in inputs + outputs)
    written = "kv" if "new_k" in given else ""
    call = jax.ffi.ffi_call(
        TARGET,
        list(results.values()),
        vmap_method="sequential",
        input_output_aliases={inputs.index(x): outputs.index(f"{x}_after") for x in written},
    )
    attributes = _attributes(settings, config, given)
    made = call(*(given[name] for name in inputs), roles=np.int32(roles), **attributes)
    wanted = {name: x for name, x in zip(outputs, made) if name not in ("scratch", "slots")}
    # Inside shard_map, ffi_call would declare its results the same on every device.
    axes = {axis for x in given.values() for axis in jax.typeof(x).manual_axis_type.varying}
    return dict(jax.lax.pcast(wanted, tuple(axes), to="varying")) if axes else wanted


def _refuse_gradients(*_: object) -> NoReturn:
    raise UnsupportedError(
        "libattn computes no gradients; put jax.lax.stop_gradient on the inputs of attn.jax, "
        "or train with jax.nn.dot_product_attention"
    )


_guarded_call = jax.custom_jvp(_foreign_call, nondiff_argnums=(0,))
_guarded_call.defjvp(_refuse_gradients)


def attend(settings: Settings, **operands: Array | None) -> dict[str, Array]:
    """Run attention on `_INPUTS`, and return `_OUTPUTS`. It checks those that go with each head.

    q is [tokens, heads, dim]. k and v are pools if there are `pages`, and else padded batches.
    """
    given = {name: array for name, array in operands.items() if array is not None}
    tokens, heads, _ = given["q"].shape
    for name, types in ("sinks", FLOATS), ("alibi_slopes", ["float32"]):
        if name in given:
            expect(name, given[name], [heads], types)
    if "q_scales" in given:
        given["q_scales"] = given["q_scales"].astype(np.float32).reshape(1)
    if tokens:
        return dict(_guarded_call(settings, given))
    return {
        "out": jnp.zeros((0, heads, given["v"].shape[3]), given["q"].dtype),
        "lse": jnp.zeros((0, heads), np.float32),
    }
