"""What FlashInfer's callers ask about devices, and its small helpers."""

from __future__ import annotations

import enum
from typing import Any

import torch

from ..errors import InvalidArgumentError
from ._settings import DTypeLike, alibi_slopes


class PosEncodingMode(enum.Enum):
    NONE = 0
    ROPE_LLAMA = 1
    ALIBI = 2


class MaskMode(enum.Enum):
    NON_CAUSAL = 0
    CAUSAL = 1
    CUSTOM = 2
    MULTIITEMSCORING = 3


class TensorLayout(enum.Enum):
    NHD = 0
    HND = 1


def get_device_properties(device: torch.device) -> Any:
    """torch's description of a GPU."""
    if torch.device(device).type != "cuda":
        raise InvalidArgumentError(f"device: {device} is no CUDA device")
    return torch.cuda.get_device_properties(device)


def get_compute_capability(device: torch.device) -> tuple[int, int]:
    """A GPU's (major, minor)."""
    properties = get_device_properties(device)
    return properties.major, properties.minor


def get_device_sm_count(device: torch.device) -> int:
    return int(get_device_properties(device).multi_processor_count)


def get_device_name(device: torch.device) -> str:
    return str(get_device_properties(device).name)


def get_device_index(device: torch.device) -> int:
    """The device's index, or if it names none, that of the current GPU."""
    index: int | None = torch.device(device).index
    return torch.cuda.current_device() if index is None else index


def get_shared_bytes_per_block_optin(device: torch.device) -> int:
    """The most shared memory that a block may ask for."""
    return int(get_device_properties(device).shared_memory_per_block_optin)


def device_support_pdl(device: torch.device) -> bool:
    """Whether it has programmatic dependent launch."""
    return torch.device(device).type == "cuda" and get_compute_capability(device)[0] >= 9


def _is_gpu(device: torch.device, capability: tuple[int, ...], cuda: tuple[int, int]) -> bool:
    """Whether its compute capability begins so, and torch has that version of CUDA or later."""
    if torch.device(device).type != "cuda":
        return False
    version = tuple(int(part) for part in (torch.version.cuda or "0").split(".")[:2])
    return get_compute_capability(device)[: len(capability)] == capability and version >= cuda


def is_sm90a_supported(device: torch.device) -> bool:
    return _is_gpu(device, (9,), (12, 3))


def is_sm100a_supported(device: torch.device) -> bool:
    return _is_gpu(device, (10,), (12, 8))


def is_sm100f_supported(device: torch.device) -> bool:
    return _is_gpu(device, (10,), (12, 9))


def is_sm110a_supported(device: torch.device) -> bool:
    return _is_gpu(device, (11,), (13, 0))


def is_sm120a_supported(device: torch.device) -> bool:
    return _is_gpu(device, (12, 0), (12, 8))


def is_sm120f_supported(device: torch.device) -> bool:
    return _is_gpu(device, (12,), (12, 9))


def is_sm121a_supported(device: torch.device) -> bool:
    return _is_gpu(device, (12, 1), (12, 9))


def is_sm12x_supported(device: torch.device) -> bool:
    return is_sm120a_supported(device) or is_sm120f_supported(device)


def get_alibi_slopes(n_heads: int, device: torch.device | None = None) -> torch.Tensor:
    """The slopes that pos_encoding_mode="ALIBI" uses."""
    return alibi_slopes(n_heads, device or torch.get_default_device())


def canonicalize_torch_dtype(dtype: DTypeLike) -> torch.dtype:
    """A type, from itself or from its name."""
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype):
        raise TypeError(f"dtype: {dtype!r} is not a type of torch's")
    return found


def is_float8(x: torch.Tensor) -> bool:
    return x.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def round_up(x: int, y: int) -> int:
    return ceil_div(x, y) * y


def next_positive_power_of_2(x: int) -> int:
    """The least power of two that is x or more."""
    return 1 << max(x - 1, 0).bit_length()
