"""One of vLLM's attention layers with its builder and pool, and an fp64 reference for it."""

import numpy as np
import torch
from engine_device import DEVICE, exact_randn
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec

HEADS, KV_HEADS, DIM, SCALE = 4, 2, 16, 0.3
REQUESTS, LENGTH = 3, 48
# Each request's keys before and after a step: prefill, then a mixed batch, then decode.
STEPS = [(0, 20), (0, 7), (0, 1)], [(20, 41), (7, 8), (1, 4)], [(41, 42), (8, 9), (4, 5)]

_random = torch.Generator().manual_seed(0)
Q, K, V = (exact_randn(REQUESTS, LENGTH, n, DIM, generator=_random) for n in (HEADS, 2, 2))


def new_rows(tensor, step):
    return torch.cat([tensor[request, a:b] for request, (a, b) in enumerate(step)])


def causal(_request, p, j):
    return j <= p


def reference(step, sees=causal, adjust=None, sinks=None, k=K, v=V, kv_lens=None):
    """`sees` takes a request and the positions of queries and keys; `adjust` takes scores first."""
    rows = []
    for request, (a, b) in enumerate(step):
        length = kv_lens[request] if kv_lens else b
        p, j = torch.arange(a, b)[:, None], torch.arange(length)
        keys, values = (x[request, :length].double().repeat_interleave(2, 1) for x in (k, v))
        scores = torch.einsum("phd,jhd->hpj", Q[request, a:b].double(), keys) * SCALE
        scores = adjust(scores, p, j) if adjust else scores
        weights = scores.masked_fill(~sees(request, p, j), -torch.inf).exp()
        total = weights.sum(2, True) + (0 if sinks is None else sinks.exp()[:, None, None])
        rows.append(torch.einsum("hpj,jhd->phd", weights / total, values))
    return torch.cat(rows).flatten(1).float()


class Rig:
    def __init__(self, config, kind=Attention, block=16, **options):
        self.config, self.block = config, block
        self.name = f"layers.{len(config.compilation_config.static_forward_context)}.attn"
        options = {"num_kv_heads": KV_HEADS, "cache_config": config.cache_config, **options}
        if "sinks" in options:
            options["sinks"] = options["sinks"].to(DEVICE)
        self.dtype = config.model_config.dtype
        with set_current_vllm_config(config), set_default_torch_dtype(self.dtype), torch.device(
            DEVICE
        ):
            self.layer = kind(HEADS, DIM, SCALE, prefix=self.name, **options)
        self.layer.process_weights_after_loading()
        dtype, v_dim = self.layer.kv_cache_torch_dtype, self.layer.head_size_v
        self.spec = AttentionSpec(
            block_size=block, num_kv_heads=KV_HEADS, head_size=DIM, head_size_v=v_dim, dtype=dtype
        )
        columns = -(-LENGTH // block)
        pages = torch.randperm(REQUESTS * columns, generator=torch.Generator().manual_seed(0))
        self.table = pages.int().view(REQUESTS, columns)
        # As in a hybrid model, each page is padded. What is never written is NaN.
        shape = len(pages), block + 3, KV_HEADS, DIM + v_dim
        unwritten = torch.nan if dtype.is_floating_point else torch.iinfo(dtype).max
        pool = torch.full(shape, unwritten, dtype=dtype, device=DEVICE)
        self.layer.kv_cache = pool[:, :block].transpose(1, 2)
        self.make_builder()

    def make_builder(self):
        builder = self.layer.attn_backend.get_builder_cls()
        self.builder = builder(self.spec, [self.name], self.config, torch.device(DEVICE))

    def slot(self, request, position):
        return int(self.table[request, position // self.block]) * self.block + position % self.block

    def batch(self, step, padding=0, **fields):
        """Padding is as many empty requests as unused tokens."""
        slots = [self.slot(request, p) for request, span in enumerate(step) for p in range(*span)]
        step = [*step, *[(0, 0)] * padding]
        q_lens, kv_lens = [b - a for a, b in step], [b for _, b in step]
        offsets = torch.tensor([0, *np.cumsum(q_lens)], dtype=torch.int32)
        lengths = torch.tensor(kv_lens, dtype=torch.int32)
        table = torch.nn.functional.pad(self.table, (0, 0, 0, padding), value=-1)
        return CommonAttentionMetadata(
            query_start_loc=offsets.to(DEVICE, copy=True),
            query_start_loc_cpu=offsets,
            seq_lens=lengths.to(DEVICE, copy=True),
            seq_lens_cpu_upper_bound=lengths,
            num_reqs=len(step),
            num_actual_tokens=len(slots) + padding,
            max_query_len=max(q_lens),
            max_seq_len=max(kv_lens),
            block_table_tensor=table.to(DEVICE),
            slot_mapping=torch.tensor(slots + [-1] * padding, device=DEVICE),
            **fields,
        )

    def rows(self, step, padding=0, tensors=(Q, K, V)):
        """The step's part of each tensor, as the layer takes it."""
        padded = (
            torch.nn.functional.pad(new_rows(x, step), (0,) * 5 + (padding,)) for x in tensors
        )
        return [x.to(DEVICE, self.dtype) for x in padded]

    def forward(self, metadata, q, k, v, layer=None):
        slots = {self.name: metadata.slot_mapping}
        with torch.no_grad(), set_forward_context(metadata, self.config, slot_mapping=slots):
            return (self.layer if layer is None else layer)(q.flatten(1), k, v)

    def run(self, step, padding=0, layer=None, v=V, **fields):
        metadata = self.builder.build(0, self.batch(step, padding, **fields))
        return self.forward(metadata, *self.rows(step, padding, (Q, K, v)), layer)
