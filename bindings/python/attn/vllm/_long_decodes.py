"""Finds the mixed batches that are faster as two runs: one of decodes, and one of the rest.

If prefill is most of a batch's work, a schedule starts only a few SMs on the decodes, and cuts them
into items for those few. A long decode then ends well after the other SMs have run out of work.
"""

from __future__ import annotations

from typing import Any

import numpy as np

# Both come from replaying traces' schedules at the cost model's rates for sm90.
LONG_KEYS = 2048
SCORES_PER_KEY = 256  # of prefill, for each key of a KV head that the decodes read


def count_apart(batch: Any, group: int) -> int:
    """How many of the first requests, which have one query each, should run apart."""
    if batch.seq_lens_cpu_upper_bound is None:
        return 0
    q_lens = np.diff(batch.query_start_loc_cpu.numpy()[: batch.num_reqs + 1])
    kv_lens = batch.seq_lens_cpu_upper_bound.numpy()[: batch.num_reqs]
    count = int(np.argmax(q_lens != 1))  # vLLM puts decodes first
    if not count or kv_lens[:count].max() < LONG_KEYS:
        return 0
    scores = group * q_lens[count:] @ (kv_lens[count:] - q_lens[count:] / 2)
    return count if scores >= SCORES_PER_KEY * kv_lens[:count].sum() else 0
