"""One layer's random keys or values, in any format."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

FLOATS = {
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


class Pool(NamedTuple):
    """A value is scale * (code * scales - zeros). Scales are by token and head, or by group too."""

    codes: Tensor
    scale: float = 1
    scales: Tensor | None = None
    zeros: Tensor | None = None
    packed: str = ""  # the type of 4-bit codes, which are held as bytes
    scale_dtype: str = ""  # likewise of one-byte scales
    tail: Tensor | None = None
    rows: Tensor | None = None  # the bytes that all of these are views of

    def _codes_in(self, pages: Tensor) -> Tensor:
        codes = self.codes.view(torch.uint8)[pages].view(self.codes.dtype)
        if not self.packed:
            return codes.float()
        nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
        if self.packed == "u4x2":
            return nibbles.float()
        return torch.tensor(E2M1, device=codes.device)[nibbles.int()]

    def _decoded(self, scales: Tensor) -> Tensor:
        if self.scale_dtype == "e8m0":
            return (scales - 127.0).exp2()
        return (scales.view(FLOATS[self.scale_dtype]) if self.scale_dtype else scales).float()

    def read(self, pages: Tensor) -> Tensor:
        """Those pages' values, as float32 [tokens, heads, dim]."""
        values = self._codes_in(pages) * self.scale
        if self.scales is not None:
            scales = self._decoded(self.scales[pages]).view(*values.shape[:-1], -1)
            values *= scales.repeat_interleave(values.shape[-1] // scales.shape[-1], -1)
        if self.zeros is not None:
            values -= self.zeros[pages][..., None]
        if self.tail is not None:
            values = torch.cat([values, self.tail[pages].float()], -1)
        return values.flatten(0, -3)


def normal(shape: tuple[int, ...], dtype: str, device: torch.device) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device).to(FLOATS[dtype])


def random_pool(rows: tuple[int, ...], dim: int, dtype: str, device: torch.device) -> Pool:
    """Values of about unit variance."""
    if dtype in FLOATS:
        return Pool(normal((*rows, dim), dtype, device))
    if dtype == "i8":
        return Pool(torch.randint(-127, 128, (*rows, dim), dtype=torch.int8, device=device), 1 / 64)
    codes = torch.randint(256, (*rows, dim // 2), dtype=torch.uint8, device=device)
    scales = torch.empty(rows, dtype=torch.float16, device=device).uniform_(0.15, 0.25)
    return Pool(codes, scales=scales, zeros=7.5 * scales, packed="u4x2")
