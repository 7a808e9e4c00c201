"""Block-sparse attention. Each row of blocks is a request, and its blocks are pages."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..errors import InvalidArgumentError, UnsupportedError
from ._settings import DTypeLike, Scale, positive, refuse, run_scales
from ._tensors import number_segments, offsets_of
from ._wrapper import Wrapper


def convert_bsr_mask_layout(mask: Tensor, indptr: Tensor) -> Tensor:
    """Flatten the masks of blocks, [blocks, R, C], into a row-major one for each row of blocks."""
    blocks, height, _ = mask.shape
    indptr = indptr.to(mask.device, non_blocking=True)
    block_rows, _ = number_segments(indptr, indptr[:-1], blocks)
    rows = block_rows[:, None].long() * height + torch.arange(height, device=mask.device)
    return mask.flatten(0, 1)[rows.flatten().argsort(stable=True)].flatten()


class _SparseWrapper(Wrapper):
    def __init__(self, float_workspace_buffer: Tensor, backend: str = "auto") -> None:
        names = "qo_indptr", "kv_indptr", "indices", "last_page_len"
        super().__init__(float_workspace_buffer, "NHD", dict.fromkeys(names))
        self._keys = 0  # as planned

    def _pages(self, k: Tensor, v: Tensor, *page: int) -> tuple[Tensor, Tensor]:
        if not len(k) == len(v) == self._keys:
            raise InvalidArgumentError(f"k, v: they must have the planned {self._keys} keys")
        return torch.unflatten(k, 0, (-1, *page)), torch.unflatten(v, 0, (-1, *page))


class BlockSparseAttentionWrapper(_SparseWrapper):
    """M queries on N keys, through a sparse matrix of R x C blocks in BSR form."""

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        M: int,
        N: int,
        R: int,
        C: int,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        mask: Tensor | None = None,
        packed_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DTypeLike = "float16",
        kv_data_type: DTypeLike | None = None,
        o_data_type: DTypeLike = "float16",
        non_blocking: bool = True,
        block_mask: Tensor | None = None,
    ) -> None:
        """Schedule a pattern. Positions count the keys of each row's own blocks."""
        refuse(block_mask=block_mask)
        rows = len(indptr) - 1
        if rows != -(-M // positive("R", R)):
            raise InvalidArgumentError(f"indptr: it has {rows} rows of {R}, but M is {M}")
        if N % positive("C", C):
            raise InvalidArgumentError(f"N: {N} is not a multiple of C")
        masks = {
            "custom_mask": None if mask is None else convert_bsr_mask_layout(mask, indptr),
            "packed_custom_mask": packed_mask,
        }
        qo_indptr = (R * torch.arange(rows + 1, dtype=torch.int32, device="cpu")).clamp(max=M)
        batch = qo_indptr, indptr, indices, indptr.new_full((rows,), C)
        self._plan({**locals(), **masks}, batch, head_dim_qk=head_dim, page_size=C)
        self._keys = N

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale_q: Scale = None,
        scale_k: Scale = None,
        scale_v: Scale = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
    ) -> Any:
        """Compute one layer. q is [M, heads, dim], and k and v are [N, kv_heads, dim]."""
        kv = self._pages(k, v, self._current_layer().settings.page_size)
        return self._run(q, kv, run_scales((), scale_q, scale_k, scale_v), out, lse, return_lse)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale_q: Scale = None,
        scale_k: Scale = None,
        scale_v: Scale = None,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        """The older form of `run`, whose options replace the planned ones."""
        self._override(locals())
        return self.run(q, k, v, scale_q, scale_k, scale_v)

    begin_forward = plan


def _regroup(x: Tensor, kv_heads: int) -> Tensor:
    """[kv_heads * a, b, ...] as [kv_heads * b, a, ...]."""
    return torch.unflatten(x, 0, (kv_heads, -1)).transpose(1, 2).flatten(0, 1).contiguous()


class VariableBlockSparseAttentionWrapper(_SparseWrapper):
    """Blocks of any sizes, and a pattern for each KV head. The heads lie end to end as tokens."""

    def plan(
        self,
        block_mask_map: Tensor,
        block_row_sz: Tensor,
        block_col_sz: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        q_data_type: DTypeLike = "float16",
        kv_data_type: DTypeLike | None = None,
    ) -> None:
        """Schedule a pattern [kv_heads, rows, columns]. It reads the count of keys back."""
        heads, rows, columns = shape = num_kv_heads, block_row_sz.shape[-1], block_col_sz.shape[-1]
        if block_mask_map.shape != shape or not len(block_row_sz) == len(block_col_sz) == heads:
            raise InvalidArgumentError(f"block_mask_map: it and the sizes do not make {shape}")
        if num_qo_heads % num_kv_heads:
            raise InvalidArgumentError("num_qo_heads: it is not a multiple of num_kv_heads")
        column_starts = offsets_of(block_col_sz.flatten())
        firsts = column_starts[:-1].view(heads, 1, columns).expand(shape).flatten()
        starts = offsets_of((block_mask_map.bool() * block_col_sz[:, None]).flatten())
        _, keys = number_segments(starts, firsts, int(starts[-1]))
        qo_indptr = offsets_of(block_row_sz.flatten(), torch.int32).cpu()
        batch = qo_indptr, starts[::columns].int(), keys, keys.new_ones(heads * rows)
        self._plan(
            locals(),
            batch,
            num_qo_heads=num_qo_heads // heads,
            num_kv_heads=1,
            head_dim_qk=head_dim,
            page_size=1,
        )
        self._keys = int(column_starts[-1])

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
    ) -> Any:
        """Compute one layer. q, k, v and the results have their heads first.

        `out` and `lse` receive the results as [kv_heads * tokens, group, ...].
        """
        if self._current_layer().settings.pos_encoding_mode == "ALIBI":
            raise UnsupportedError("pos_encoding_mode: this wrapper has no ALiBi")
        kv = self._pages(k.flatten(0, 1), v.flatten(0, 1), 1, 1)
        state = self._run(_regroup(q, len(k)), kv, (), out, lse, True)
        if return_lse:
            return tuple(_regroup(x, len(k)) for x in state)
        return _regroup(state[0], len(k))

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        """The older form of `run`, whose options replace the planned ones."""
        self._override(locals())
        return self.run(q, k, v)
