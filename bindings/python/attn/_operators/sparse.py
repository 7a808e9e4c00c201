"""The operators of learned sparse attention."""

from __future__ import annotations

from .._arrays import Array
from .._cache import Cache
from .._library import lib
from .._streams import StreamLike
from .base import Operators


class SparseOperators(Operators):
    def top_k(
        self,
        scores: Array,
        indices: Array,
        *,
        values: Array | None = None,
        starts: Array | None = None,
        ends: Array | None = None,
        lengths: Array | None = None,
        offsets: Array | None = None,
        pages: Array | None = None,
        page_rows: Array | None = None,
        page_size: int = 0,
        stream: StreamLike | None = None,
    ) -> None:
        """List the k highest of each row of `scores` in `indices` [rows, k], by ascending column.

        Ties go to the earlier column, and a row with too few candidates ends in -1. Candidates run
        from `starts` up to `ends` or for `lengths`. An index is column - start + offset, or with
        `pages`, that key's slot in row `page_rows[row]` of the table.
        """
        ranking = self._fill(
            "attn_top_k_args",
            ("indices", "values"),
            scores=scores,
            indices=indices,
            values=values,
            starts=starts,
            ends=ends,
            lengths=lengths,
            offsets=offsets,
            pages=pages,
            page_rows=page_rows,
            page_size=page_size,
        )
        self._operate(lib.attn_top_k, stream, ranking)

    def index(
        self,
        cache: Cache,
        q: Array,
        selected: Array | None = None,
        *,
        kv_lens: Array,
        scratch: Array,
        q_offsets: Array | None = None,
        weights: Array | None = None,
        key_counts: Array | None = None,
        key_ranges: Array | None = None,
        scores: Array | None = None,
        block_size: int = 0,
        max_kv_len: int = 0,
        slots: bool = False,
        same_batch: bool = False,
        stream: StreamLike | None = None,
    ) -> None:
        """Score each query's keys as a learned indexer does, and list the best in `selected`.

        `q` is [tokens, heads, dim], and `cache` has one head. A key scores the sum over heads of
        weight * max(0, q . k). With `block_size`, each head lists blocks, by their largest q . k.

        `selected` is int32 [tokens, lists, k], and is then a run's `selected_pages`. With `slots`,
        it lists slots of the pool. `scratch` is uint8, and `index_query` gives its size.
        `same_batch` says that scratch is as a call with this batch and page table left it.
        """
        indexing = self._fill(
            "attn_index_args",
            ("selected", "scores", "scratch"),
            slots=slots,
            same_batch=same_batch,
            q=q,
            selected=selected,
            kv_lens=kv_lens,
            scratch=scratch,
            q_offsets=q_offsets,
            weights=weights,
            key_counts=key_counts,
            key_ranges=key_ranges,
            scores=scores,
            block_size=block_size,
            max_kv_len=max_kv_len,
        )
        self._operate(lib.attn_index, stream, indexing, caches=[cache])

    def compress(
        self,
        x: Array,
        gate: Array,
        state: Array,
        out: Array,
        *,
        ratio: int,
        kv_lens: Array,
        slots: Array,
        q_offsets: Array | None = None,
        bias: Array | None = None,
        entries: Array | None = None,
        positions: Array | None = None,
        overlap: bool = False,
        stream: StreamLike | None = None,
    ) -> None:
        """Pool each `ratio` tokens of `x` [tokens, width] by softmax(gate + bias), by channel.

        `state` is the pool of unfinished groups, [slots, rows, 2, width], and is updated. A token
        that completes a group gets its entry in `out`, and the entry's number and position in
        `entries` and `positions`. Other tokens get zeros and -1.
        """
        compression = self._fill(
            "attn_compress_args",
            ("state", "out", "entries", "positions"),
            overlap=overlap,
            x=x,
            gate=gate,
            state=state,
            out=out,
            ratio=ratio,
            kv_lens=kv_lens,
            slots=slots,
            q_offsets=q_offsets,
            bias=bias,
            entries=entries,
            positions=positions,
        )
        self._operate(lib.attn_compress, stream, compression)
