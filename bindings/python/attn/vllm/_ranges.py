"""The keys that each query sees, where causality and a window are not enough to say.

That is with image spans, whose tokens all see each other, and with context parallelism, where a
rank holds only some of the keys. Lengths are read on the device, since the host's may be too large.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges, get_dcp_local_seq_lens


class Shard(NamedTuple):
    """The keys of one rank: `ranks` take turns to hold runs of `interleave` keys."""

    ranks: int = 1
    rank: int = 0
    interleave: int = 1

    def held(self, positions: torch.Tensor) -> torch.Tensor:
        """How many of the keys before each position this rank holds."""
        if self.ranks == 1:
            return positions
        counts: torch.Tensor = get_dcp_local_seq_lens(positions, *self)
        return counts


def image_spans(batch: Any) -> torch.Tensor | None:
    """[tokens, 2]: the first and last position of each query's image, or -1. None if all are."""
    if not batch.mm_req_doc_ranges or not any(batch.mm_req_doc_ranges.values()):
        return None
    spans = np.full((batch.num_actual_tokens, 2), -1, np.int32)
    lengths = batch.query_start_loc_cpu, batch.seq_lens_cpu_upper_bound
    if not fill_mm_prefix_query_ranges(spans, batch.mm_req_doc_ranges, *lengths):
        return None
    device, on_host = batch.seq_lens.device, torch.from_numpy(spans)
    return on_host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else on_host


def key_ranges(
    batch: Any, window: int, spans: torch.Tensor | None, window_clips_spans: bool
) -> torch.Tensor:
    """[tokens, 2]: the positions [lo, hi) of each query's keys."""
    ends, kv_lens = batch.query_start_loc[1 : batch.num_reqs + 1], batch.seq_lens
    tokens = torch.arange(batch.num_actual_tokens, dtype=ends.dtype, device=ends.device)
    rows = torch.searchsorted(ends, tokens, right=True).clamp_(max=batch.num_reqs - 1)
    lengths = kv_lens[rows]
    after = lengths - ends[rows] + tokens + 1  # each query's position, plus 1
    lo = (after - window).clamp_(min=0) if window else torch.zeros_like(after)
    hi = after
    if not batch.causal:
        hi = after + (window - 1) if window else lengths
    if spans is not None:
        first, last = spans.unbind(1)
        hi = torch.maximum(hi, last + 1)
        if not window_clips_spans:
            lo = torch.where(first >= 0, torch.minimum(lo, first), lo)
    return torch.stack((lo, hi), 1)
