"""Random caches whose pages hold codes and scales together, as other engines lay them out."""

from __future__ import annotations

import torch
from torch import Tensor

from case import LAYOUTS, Case
from pool import FLOATS, Pool, normal

E8M0_ONE = 127


def _bytes(*shape: int, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=torch.uint8, device=device)


def _fill_fp8(codes: Tensor, scales: Tensor) -> None:
    codes.copy_(normal(tuple(codes.shape), "e4m3", codes.device).view(torch.uint8))
    scales.uniform_(0.5, 1.5)


def _deepseek(case: Case, slots: tuple[int, ...], device: torch.device) -> tuple[Pool, Pool]:
    """A row is its codes, their f32 scales, and its rotary channels in bf16."""
    rows = _bytes(*slots, case.kv_heads, case.key_bytes, device=device)
    rotary = case.dim - case.v_dim
    codes, scales, tail = rows.tensor_split([case.v_dim, case.key_bytes - 2 * rotary], -1)
    _fill_fp8(codes, scales.view(torch.float32))
    tail.view(torch.bfloat16).normal_()
    v = Pool(codes.view(FLOATS["e4m3"]), scales=scales.view(torch.float32), rows=rows)
    return v._replace(tail=tail.view(torch.bfloat16)), v


def _by_token(case: Case, slots: tuple[int, ...], device: torch.device) -> tuple[Pool, Pool]:
    """A row is K's codes and f32 scale, and then V's."""
    rows = _bytes(*slots, case.kv_heads, case.key_bytes, device=device)

    def side(part: Tensor) -> Pool:
        codes, scales = part[..., :-4], part[..., -4:].view(torch.float32)[..., 0]
        _fill_fp8(codes, scales)
        return Pool(codes.view(FLOATS["e4m3"]), scales=scales)

    k, v = rows.tensor_split([case.dim + 4], -1)
    return side(k), side(v)


def _fp4(case: Case, slots: tuple[int, ...], device: torch.device) -> tuple[Pool, Pool]:
    """A page is K's codes, K's scales, V's codes and V's scales."""
    layout, (count, size), heads = LAYOUTS[case.kv_dtype], slots, case.kv_heads
    pages = _bytes(count, size * heads * case.key_bytes, device=device).random_()
    widths = [dim // each for dim in (case.dim, case.out_dim) for each in (2, layout.group)]
    parts = pages.split_with_sizes([size * heads * width for width in widths], -1)
    k, k_scales, v, v_scales = (part.view(count, size, heads, -1) for part in parts)

    def side(codes: Tensor, scales: Tensor) -> Pool:
        if layout.scale == "e8m0":
            scales.random_(E8M0_ONE - 2, E8M0_ONE)
        else:
            factors = torch.empty(scales.shape, device=device).uniform_(0.2, 0.5)
            scales.copy_(factors.to(FLOATS["e4m3"]).view(torch.uint8))
        return Pool(codes, scales=scales, packed="e2m1x2", scale_dtype=layout.scale)

    return side(k, k_scales), side(v, v_scales)


def random_layer(case: Case, slots: tuple[int, ...], device: torch.device) -> tuple[Pool, Pool]:
    """K and V, for a case whose kv_dtype is one of LAYOUTS."""
    make = {"deepseek": _deepseek, "fp8-by-token": _by_token, "nvfp4": _fp4, "mxfp4": _fp4}
    return make[case.kv_dtype](case, slots, device)
