"""What vLLM's batches can be: their largest size, the graphs that replay them, and their faults."""

from __future__ import annotations

from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import max_decode_query_len

from .._engines import Watch, callers_variables
from . import logger


def capacities(config: Any, chunk: int = 0) -> dict[str, Any]:
    """A plan's max_requests and max_tokens. Drafts and graphs' padding exceed the scheduler's.

    So does chunked local attention, in which each `chunk` that has a query is a request.
    """
    requests = config.scheduler_config.max_num_seqs
    padded = config.compilation_config.max_cudagraph_capture_size or 0
    drafts = requests * max_decode_query_len(config) if config.speculative_config else 0
    tokens = max(config.scheduler_config.max_num_batched_tokens + drafts, padded)
    if chunk:
        requests = 2 * requests + tokens // chunk
    return {"max_requests": max(requests, padded), "max_tokens": tokens}


def widest_replay(config: Any) -> int:
    """The most queries of one request in a batch that a graph with attention in it may replay."""
    mode = config.compilation_config.cudagraph_mode
    if mode.mixed_mode() == CUDAGraphMode.FULL:
        return int(capacities(config)["max_tokens"])
    return int(max_decode_query_len(config)) if mode.decode_mode() == CUDAGraphMode.FULL else 0


def watch_layers(config: Any, names: list[str], device: torch.device) -> tuple[Watch, list[Any]]:
    """A builder's layers, and a new Watch that they share with it."""
    watch = Watch(device, logger)
    layers = [config.compilation_config.static_forward_context[name] for name in names]
    for layer in layers:
        layer.impl.watch = watch
    return watch, layers


def note_requests(watch: Watch, batch: Any) -> None:
    """Begin a step. One whose rows are not the runner's, such as a drafter's, has no `req_idx`."""
    inputs = None if batch.req_idx is None else next(callers_variables("input_batch"), None)
    if inputs is None:
        watch.begin_step((), ())
    else:
        watch.begin_step(tuple(inputs.req_ids), batch.query_start_loc_cpu.tolist())
