"""Custom masks and ALiBi slopes, made on the device without reading anything back."""

from __future__ import annotations

import torch
from torch import Tensor

from ..errors import InvalidArgumentError

_PAST_ANY_MASK = 2**40


def _offsets(sizes: Tensor) -> Tensor:
    return torch.nn.functional.pad(sizes.cumsum(0), (1, 0))


def _pack(mask: Tensor, bit_offsets: Tensor, byte_offsets: Tensor) -> Tensor:
    """Pack flags into bits so that each request begins on a byte."""
    device, requests = mask.device, len(bit_offsets) - 1
    flags = torch.nn.functional.pad(mask.to(torch.bool), (0, -len(mask) % 8 + 16)).view(-1, 8)
    dense = (flags.to(torch.uint8) << torch.arange(8, dtype=torch.uint8, device=device)).sum(1)

    # A byte of the result is eight bits of `dense`, which may straddle two of its bytes.
    byte = torch.arange(len(mask) // 8 + requests, device=device)
    request = torch.searchsorted(byte_offsets, byte, right=True) - 1
    bit = (bit_offsets[request] + 8 * (byte - byte_offsets[request])).clamp(0, len(mask))
    pair = dense[bit >> 3] | dense[(bit >> 3) + 1] << 8
    return (pair >> (bit & 7) & 255).to(torch.uint8)


def packed_mask(
    mask: Tensor, q_lens: Tensor, kv_lens: Tensor, *, packed: bool
) -> tuple[Tensor, Tensor]:
    """A mask's bytes and each request's offset in them, from flags or from bytes.

    A request that the mask is too short for gets an offset that the kernels report as a fault.
    """
    if packed and mask.dtype != torch.uint8:
        raise InvalidArgumentError(f"packed_custom_mask: it is {mask.dtype}, not uint8")
    mask = mask.reshape(-1).to(q_lens.device, non_blocking=True)
    bits = (q_lens * kv_lens).clamp(min=0)
    bit_offsets, byte_offsets = _offsets(bits), _offsets((bits + 7) >> 3)
    short = (byte_offsets if packed else bit_offsets)[1:] > len(mask)
    offsets = byte_offsets[:-1].masked_fill(short, _PAST_ANY_MASK)
    return mask if packed else _pack(mask, bit_offsets, byte_offsets), offsets


def alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """ALiBi's slopes: 2^(-8 i / n) for a power of two of heads, then values between those."""
    whole = 1 << (heads.bit_length() - 1)
    steps = torch.arange(1, heads + 1, dtype=torch.float32, device=device)
    return torch.exp2(torch.where(steps <= whole, steps, steps - whole - 0.5) * (-8 / whole))
