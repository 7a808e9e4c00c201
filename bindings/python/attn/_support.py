"""Configs, and what devices and builds can do. Nothing here needs a context."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from . import constants
from ._library import call, call_for, lib, new_struct, text
from ._view import as_dtype
from .constants import Arch, Device, DType, Input, Rule, Tier
from .errors import InvalidArgumentError


def _dtype_of(name: str, value: Any) -> DType:
    try:
        return as_dtype(value)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{name}: {error}") from None


@dataclasses.dataclass(frozen=True)
class Config:
    """An attn_config: one kind of layer, and the capacities of its batches. 0 is the default.

    A type is a DType, its name, or a type of NumPy, torch, CuPy or JAX.
    """

    q_heads: int
    qk_dim: int
    q_dtype: Any
    max_requests: int
    max_tokens: int
    kv_heads: int = 0
    v_dim: int = 0
    k_dtype: Any = DType.DEFAULT
    v_dtype: Any = DType.DEFAULT
    out_dtype: Any = DType.DEFAULT
    page_size: int = 0
    max_q_len: int = 0
    min_tier: Tier = Tier.ANY
    window: int = 0
    window_right: int = 0
    chunk: int = 0
    keep_first: int = 0
    page_budget: int = 0
    inputs: int = 0  # of Input
    # The ATTN_PLAN_* flags.
    causal: bool = False
    mask_tail: bool = False
    alibi_symmetric: bool = False
    caller_scratch: bool = False
    batch_invariant: bool = False
    rope_interleaved: bool = False
    tree: bool | None = None  # None: if there are a tail mask and positions, which are then depths
    selected_slots: bool = False
    # For caches with scales by group, and for selections that are not of pages.
    tail_dtype: Any = DType.DEFAULT
    scale_group: int = 0
    selection_size: int = 0

    def _struct(self) -> Any:
        fields, given = {"flags": 0}, dict(vars(self))
        if self.tree is None:
            given["tree"] = self.mask_tail and self.inputs & Input.POSITIONS
        for name, value in given.items():
            flag = getattr(constants, f"PLAN_{name.upper()}", None)
            if flag:
                fields["flags"] |= flag if value else 0
                continue
            fields[name] = _dtype_of(name, value) if name.endswith("_dtype") else value
        return new_struct("attn_config", **fields)


class Target(NamedTuple):
    """All that the choice of kernels depends on. It need not describe a device that is present."""

    arch: int = Arch.CPU
    workers: int = 0

    def _struct(self) -> Any:
        return new_struct("attn_target", arch=self.arch, workers=self.workers)


class DeviceInfo(NamedTuple):
    """An attn_device_info."""

    name: str
    arch: Arch
    workers: int
    driver_version: int
    memory_bytes: int


class Support(NamedTuple):
    """An attn_support: the kernel that a config gets, and the memory that it needs."""

    tier: Tier
    kernel: str
    state_bytes: int
    scratch_bytes: int


class Variant(NamedTuple):
    """An attn_variant: one attention kernel of this build."""

    tier: Tier
    kernel: str
    q_dtype: DType
    kv_dtype: DType
    head_dim: int
    max_rows: int
    v_dim: int


def support_from(function: Any, *args: Any) -> Support:
    found = new_struct("attn_support")
    call(function, *args, found)
    return Support(Tier(found.tier), text(found.kernel), found.state_bytes, found.scratch_bytes)


def device_count(device: Device = Device.CUDA) -> int:
    """Count devices. Where CUDA cannot be used, NoDeviceError gives the reason."""
    return int(call_for("int32_t", lib.attn_device_count, device))


def device_info(device: Device = Device.CUDA, index: int = 0) -> DeviceInfo:
    """Describe a device without creating a context on it."""
    d = new_struct("attn_device_info")
    call(lib.attn_device_describe, device, index, d)
    return DeviceInfo(text(d.name), Arch(d.arch), d.workers, d.driver_version, d.memory_bytes)


def query(target: Target, config: Config) -> Support:
    """Say how a target would run a config. If it cannot, UnsupportedError gives the reason."""
    return support_from(lib.attn_query, target._struct(), config._struct())


def recur_query(
    target: Target,
    qk_dim: int,
    dtype: Any,
    *,
    v_dim: int = 0,
    rule: Rule = Rule.DELTA,
    state_dtype: Any = DType.DEFAULT,
    channel_a_dtype: Any = DType.DEFAULT,
) -> Support:
    """Say how a target would run a long request of `Context.recur`.

    For KDA, `channel_a_dtype` is the type of `a`.
    """
    types = {"dtype": dtype, "state_dtype": state_dtype, "channel_a_dtype": channel_a_dtype}
    dtypes = {name: _dtype_of(name, value) for name, value in types.items()}
    config = new_struct("attn_recur_config", rule=rule, qk_dim=qk_dim, v_dim=v_dim, **dtypes)
    return support_from(lib.attn_recur_query, target._struct(), config)


def index_query(
    target: Target,
    heads: int,
    dim: int,
    q_dtype: Any,
    *,
    max_tokens: int,
    max_kv_len: int,
    k_dtype: Any = DType.DEFAULT,
    block_size: int = 0,
) -> Support:
    """Say how a target would run `Context.index`, and how much scratch that takes.

    For calls that bring `scores`, `max_kv_len` is 0.
    """
    config = new_struct(
        "attn_index_config",
        heads=heads,
        dim=dim,
        q_dtype=_dtype_of("q_dtype", q_dtype),
        k_dtype=_dtype_of("k_dtype", k_dtype),
        block_size=block_size,
        max_tokens=max_tokens,
        max_kv_len=max_kv_len,
    )
    return support_from(lib.attn_index_query, target._struct(), config)


def variants(target: Target) -> list[Variant]:
    """The attention kernels that this build holds for a target."""
    struct, v, found = target._struct(), new_struct("attn_variant"), []
    for index in range(call_for("int32_t", lib.attn_variant_count, struct)):
        call(lib.attn_variant_describe, struct, index, v)
        types = DType(v.q_dtype), DType(v.kv_dtype)
        found.append(Variant(Tier(v.tier), text(v.kernel), *types, v.head_dim, v.max_rows, v.v_dim))
    return found
