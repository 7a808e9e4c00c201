"""Block-sparse attention.

Positions are those of the dense matrix, whose M queries are the last of its N tokens.
"""

from __future__ import annotations

from typing import Any, Mapping

import torch
from torch import Tensor

from ..errors import InvalidArgumentError
from ._buffers import to_device
from ._scales import Scale, run_scales
from ._settings import DTypeLike, positive, refuse
from ._sparse import Matrices, SparseWrapper
from ._tensors import number_segments, offsets_of


def convert_bsr_mask_layout(mask: Tensor, indptr: Tensor) -> Tensor:
    """Flatten the masks of blocks, [blocks, R, C], into a row-major one for each row of blocks."""
    blocks, height, _ = mask.shape
    indptr = to_device(indptr, mask.device)
    block_rows, _ = number_segments(indptr, indptr[:-1], blocks)
    rows = block_rows[:, None].long() * height + torch.arange(height, device=mask.device)
    return mask.flatten(0, 1)[rows.flatten().argsort(stable=True)].flatten()


class BlockSparseAttentionWrapper(SparseWrapper):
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
        kv_block_lens: Tensor | None = None,
        q2k_indices: Tensor | None = None,
        q2k_num: Tensor | None = None,
        kv_splits: int | str | None = None,
        use_clc: bool | None = None,
        q_scale: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
    ) -> None:
        """Schedule a pattern. A mask replaces causality."""
        refuse(block_mask=block_mask, kv_block_lens=kv_block_lens, q2k_indices=q2k_indices)
        refuse(q2k_num=q2k_num, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)
        rows = len(indptr) - 1
        if rows != -(-M // positive("R", R)):
            raise InvalidArgumentError(f"indptr: it has {rows} rows of {R}, but M is {M}")
        if N % positive("C", C):
            raise InvalidArgumentError(f"N: {N} is not a multiple of C")
        if mask is not None and mask.shape[1:] != (R, C):
            raise InvalidArgumentError(f"mask: it is not [blocks, {R}, {C}]")
        masks = {
            "custom_mask": None if mask is None else convert_bsr_mask_layout(mask, indptr),
            "packed_custom_mask": packed_mask,
        }
        qo_indptr = (R * torch.arange(rows + 1, dtype=torch.int32, device="cpu")).clamp(max=M)
        self._plan_pattern(
            {**locals(), **masks},
            (qo_indptr, indptr, indices),
            Matrices(1, M, N, R),
            head_dim_qk=head_dim,
            page_size=C,
        )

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
        scales = run_scales((), scale_q, scale_k, scale_v)
        return self._attend(q, k, v, scales, out, lse, return_lse)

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
        return self._attend(q, k, v, (scale_q, scale_k, scale_v), None, None, False, locals())

    begin_forward = plan


def _regroup(x: Tensor, kv_heads: int) -> Tensor:
    """[kv_heads * a, b, ...] as [kv_heads * b, a, ...]."""
    return torch.unflatten(x, 0, (kv_heads, -1)).transpose(1, 2).flatten(0, 1).contiguous()


def _total(name: str, sizes: Tensor) -> int:
    """What each head's sizes add up to. Otherwise a head's blocks would lie in another's tokens."""
    sizes = sizes.cpu()
    totals = sizes.sum(1)
    if (sizes < 0).any() or (totals != totals[0]).any():
        raise InvalidArgumentError(f"{name}: each head needs sizes of 0 or more, with the same sum")
    return int(totals[0])


class VariableBlockSparseAttentionWrapper(SparseWrapper):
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
        q_scale: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
    ) -> None:
        """Schedule a pattern [kv_heads, rows, columns]. It reads the count of keys back."""
        refuse(q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)
        heads, _, columns = shape = num_kv_heads, block_row_sz.shape[-1], block_col_sz.shape[-1]
        if block_mask_map.shape != shape or not len(block_row_sz) == len(block_col_sz) == heads:
            raise InvalidArgumentError(f"block_mask_map: it and the sizes do not make {shape}")
        if num_qo_heads % num_kv_heads:
            raise InvalidArgumentError("num_qo_heads: it is not a multiple of num_kv_heads")
        totals = _total("block_row_sz", block_row_sz), _total("block_col_sz", block_col_sz)
        column_starts = offsets_of(block_col_sz.flatten())
        firsts = column_starts[:-1].view(heads, 1, columns).expand(shape).flatten()
        starts = offsets_of((block_mask_map.bool() * block_col_sz[:, None]).flatten())
        _, keys = number_segments(starts, firsts, int(starts[-1]))
        qo_indptr = offsets_of(block_row_sz.flatten(), torch.int32).cpu()
        self._plan_pattern(
            locals(),
            (qo_indptr, starts[::columns].int(), keys),
            Matrices(heads, *totals),
            num_qo_heads=num_qo_heads // heads,
            num_kv_heads=1,
            head_dim_qk=head_dim,
            page_size=1,
        )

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
        return self._attend_by_head(q, k, v, out, lse, return_lse)

    def _attend_by_head(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor | None,
        lse: Tensor | None,
        return_lse: bool,
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        self._current_settings()
        heads = self._matrices.number
        if not len(k) == len(v) == heads:
            raise InvalidArgumentError(f"k, v: they must have the planned {heads} heads first")
        k, v = (x.flatten(0, 1)[:, None] for x in (k, v))
        state = self._attend(_regroup(q, heads), k, v, (), out, lse, True, options)
        if return_lse:
            return tuple(_regroup(x, heads) for x in state)
        return _regroup(state[0], heads)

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
        return self._attend_by_head(q, k, v, None, None, False, locals())
