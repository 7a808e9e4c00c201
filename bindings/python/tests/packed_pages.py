"""DeepSeek's packed pages, as views of a torch pool of bytes, [pages, bytes of a page]."""

import attn
from tensors import torch

PAGE = 64
E4M3 = torch.float8_e4m3fn


def new_pool(pages, page_bytes, device):
    """Bytes of 255 are NaN in every type that these pages hold."""
    return torch.full((pages, page_bytes), 255, dtype=torch.uint8, device=device)


def _rows(pool, first, row_bytes):
    return pool[:, first : first + PAGE * row_bytes].unflatten(1, (PAGE, 1, row_bytes))


def index_keys(pool):
    """8,448 bytes: the 128 codes of every token, and then every token's scale."""
    scales = _rows(pool, PAGE * 128, 4).view(torch.float32)[..., 0]
    return {"k": _rows(pool, 0, 128).view(E4M3), "k_scales": scales}


def v32_rows(pool):
    """Rows of 656 bytes: 512 codes, a scale for each 128, and 64 rotary channels."""
    rows = _rows(pool, 0, 656)
    codes, scales = rows[..., :512].view(E4M3), rows[..., 512:528].view(torch.float32)
    tail = rows[..., 528:].view(torch.bfloat16)
    return {"k": codes, "k_scales": scales, "k_tail": tail, "v": codes, "v_scales": scales}


def v4_rows(pool):
    """Rows of 448 codes and 64 rotary channels, and then 8 bytes a token with its 7 scales."""
    rows = _rows(pool, 0, 576)
    scales = _rows(pool, PAGE * 576, 8)[..., :7].view(torch.float8_e8m0fnu)
    k = {"": rows[..., :448].view(E4M3), "_scales": scales}
    k["_tail"] = rows[..., 448:].view(torch.bfloat16)
    return {side + part: view for side in "kv" for part, view in k.items()}


def cache_of(views, table):
    return attn.Cache(**{"v": None, **views}, pages=table)


def stored_keys(views):
    """float64 [slots, dim], on the CPU."""
    codes, scales = (views[name].cpu().float().flatten(0, 2) for name in ("k", "k_scales"))
    scales = scales.view(len(codes), -1, 1).double()
    keys = (codes.view(*scales.shape[:2], -1) * scales).flatten(1)
    if "k_tail" not in views:
        return keys
    return torch.cat((keys, views["k_tail"].cpu().double().flatten(0, 2)), 1)
