"""One layer of causal attention over several devices, split by heads and split by keys.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py

Each process takes a GPU and uses NCCL. With too few GPUs, they take the CPU and use gloo.
"""

from __future__ import annotations

import os

import torch
import torch.distributed as dist
from torch import Tensor

import attn
import attn.torch

QUERIES, KEYS, HEADS, KV_HEADS, DIM, WIDTH = 192, 256, 32, 8, 128, 64


def share(whole: Tensor, axis: int) -> Tensor:
    """This rank's part, which is all that a real program would hold."""
    return whole.chunk(dist.get_world_size(), axis)[dist.get_rank()]


def gather(part: Tensor) -> Tensor:
    """Every rank's part, stacked."""
    parts = part.new_empty((dist.get_world_size(), *part.shape))
    dist.all_gather(list(parts), part)
    return parts


def tensor_parallel(q: Tensor, k: Tensor, v: Tensor, projection: Tensor) -> Tensor:
    """A rank has some KV heads, their query heads, and their rows of the output projection."""
    out: Tensor = attn.torch.attention(q, k, v, causal=True).flatten(1) @ projection
    dist.all_reduce(out)
    return out


def context_parallel(q: Tensor, k: Tensor, v: Tensor, first_key: int) -> Tensor:
    """A rank has all queries, and the keys from `first_key` on. The ranks merge their states."""
    config = attn.Config(
        q_heads=HEADS,
        kv_heads=KV_HEADS,
        qk_dim=DIM,
        q_dtype=q.dtype,
        out_dtype=torch.float32,  # so that the result is rounded once
        max_requests=1,
        max_tokens=QUERIES,
        causal=True,
        inputs=attn.Input.POSITIONS,
    )
    context = attn.Context(attn.Device.CUDA, q.get_device()) if q.is_cuda else attn.Context()
    plan = attn.Plan(context, config)

    # Counted from this rank's first key. A query before that sees nothing, which merges as neutral.
    positions = torch.arange(KEYS - QUERIES, KEYS, device=q.device) - first_key
    out = torch.empty_like(q, dtype=torch.float32)
    lse = out.new_empty(QUERIES, HEADS)
    plan.schedule(requests=1, q_len=QUERIES, kv_len=len(k), positions=positions)
    plan.run(attn.Cache(k, v, layout=attn.Layout.RAGGED), q, out, lse=lse)
    return attn.torch.merge(gather(out), gather(lse))[0].to(q.dtype)


def compare(name: str, got: Tensor, want: Tensor) -> None:
    error = float((got.double() - want).norm() / want.double().norm())
    if not error < 10 * torch.finfo(want.dtype).eps:
        raise SystemExit(f"{name} differs from one process by {error:.1e}")
    if dist.get_rank() == 0:
        where = f"{dist.get_world_size()} x {got.device.type}, {dist.get_backend()}"
        print(f"{name} ({where}) matches one process to {error:.1e}")


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
    if KV_HEADS % dist.get_world_size():
        raise SystemExit(f"the number of processes must divide {KV_HEADS}")

    torch.manual_seed(0)  # so that all ranks make the same inputs
    shapes = (
        (QUERIES, HEADS, DIM),
        (KEYS, KV_HEADS, DIM),
        (KEYS, KV_HEADS, DIM),
        (HEADS * DIM, WIDTH),
    )
    dtype = torch.float16 if on_gpus else torch.float32
    q, k, v, projection = (torch.randn(shape).to(device, dtype) for shape in shapes)
    whole = attn.torch.attention(q, k, v, causal=True)

    by_heads = tensor_parallel(share(q, 1), share(k, 1), share(v, 1), share(projection, 0))
    compare("Tensor parallelism", by_heads, whole.flatten(1) @ projection)
    first_key = dist.get_rank() * KEYS // dist.get_world_size()
    compare("Context parallelism", context_parallel(q, share(k, 0), share(v, 0), first_key), whole)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
