"""The back end on a real runner's layers and pools, and an fp64 reference for it."""

import types

import torch
from cpu_shim import no_gpu
from engine_device import DEVICE, ON_GPU, assert_matches, exact_randn
from engine_models import save_tiny
from serving import Engine
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.radix_attention import RadixAttention

LENGTH = 32  # of each of two requests
ROWS = [3, 1]


def reference(layer, q, k, v, sinks, first):
    """One request's queries, from position `first` on."""
    group = layer.tp_q_head_num // layer.tp_k_head_num
    k, v = (x.double().repeat_interleave(group, 1) for x in (k, v))
    scores = torch.einsum("phd,jhd->hpj", q[first:].double(), k) * layer.scaling
    if layer.logit_cap:
        scores = layer.logit_cap * torch.tanh(scores / layer.logit_cap)
    distances = torch.arange(first, len(q))[:, None] - torch.arange(len(k))
    farthest = layer.sliding_window_size if layer.sliding_window_size > 0 else LENGTH
    weights = scores.masked_fill((distances < 0) | (distances > farthest), -torch.inf).exp()
    total = weights.sum(2, True) + (
        0 if sinks is None else sinks.cpu().double().exp()[:, None, None]
    )
    return torch.einsum("hpj,jhd->phd", weights / total, v).flatten(1).float()


def _tensors_of(pool):
    """Those of one of SGLang's pools, and of the pools inside it."""
    for name, value in vars(pool).items():
        if name.endswith("_kv_pool"):
            yield from _tensors_of(value)
        values = value if isinstance(value, list) else [value]
        yield from (x for x in values if isinstance(x, torch.Tensor))


class Rig:
    """SGLang makes everything on the CPU. For a GPU, the pools then move there."""

    def __init__(self, family, folder, **options):
        save_tiny(family, folder)
        self.runner = runner = Engine(folder, **options).runner
        self.slots = runner.token_to_kv_pool_allocator.alloc(2 * LENGTH).view(LENGTH, 2).T
        runner.req_to_token_pool.req_to_token[ROWS, :LENGTH] = self.slots.int()
        if ON_GPU:
            no_gpu.undo()
        for pool in runner.req_to_token_pool, runner.token_to_kv_pool:
            for tensor in _tensors_of(pool):
                tensor.data = tensor.to(DEVICE)
        self.backend = ATTENTION_BACKENDS["libattn"](runner)

        self.data, self.sinks = {}, {}
        for parent in runner.model.modules():
            for name, layer in parent.named_children():
                if isinstance(layer, RadixAttention) and name != "attn_mha":
                    self._add(layer, hasattr(parent, "sinks"))

    def _add(self, layer, has_sinks):
        q = exact_randn(2, LENGTH, layer.tp_q_head_num, layer.qk_head_dim) / 4
        k, v = exact_randn(2, 2, LENGTH, layer.tp_k_head_num, layer.qk_head_dim)
        self.data[layer] = q, k, (k if self.runner.use_mla_backend else v)[..., : layer.v_head_dim]
        if has_sinks:
            self.sinks[layer] = exact_randn(layer.tp_q_head_num).to(DEVICE, torch.bfloat16)

    def batch(self, mode, step, padding=0):
        """`step` has each request's keys before and after. Padding is requests of one token."""

        def new_rows(x):
            rows = [x[request, a:b] for request, (a, b) in enumerate(step)]
            return torch.cat([*rows, x.new_zeros(padding, *x.shape[2:])]).to(DEVICE)

        fill = [self.backend.get_cuda_graph_seq_len_fill_value()] * padding
        lengths = {
            "req_pool_indices": torch.tensor(ROWS + [0] * padding),
            "seq_lens": torch.tensor([b for _, b in step] + fill),
            "extend_seq_lens": torch.tensor([b - a for a, b in step] + fill, dtype=torch.int32),
        }
        tables = {name: x.to(DEVICE) for name, x in lengths.items()}
        tables["out_cache_loc"] = new_rows(self.slots)
        inputs = [[new_rows(x).to(self.runner.dtype) for x in data] for data in self.data.values()]
        return types.SimpleNamespace(forward_mode=mode, **tables, tables=tables, inputs=inputs)

    def layers(self, batch):
        return [
            self.backend.forward(*inputs, layer, batch, sinks=self.sinks.get(layer))
            for layer, inputs in zip(self.data, batch.inputs)
        ]

    def in_graph(self, batch):
        """The part of a step that a graph holds."""
        self.backend.init_forward_metadata_in_graph(batch)
        return self.layers(batch)

    def compare(self, outs, step, stored=lambda x, _scale: x):
        assert len(outs) == len(self.data) > 0
        for out, (layer, (q, k, v)) in zip(outs, self.data.items()):
            k, v = stored(k, layer.k_scale_float), stored(v, layer.v_scale_float)
            rows = [
                reference(layer, q[i, :b], k[i, :b], v[i, :b], self.sinks.get(layer), a)
                for i, (a, b) in enumerate(step)
            ]
            assert_matches(out[: sum(map(len, rows))], torch.cat(rows))

    def check(self, mode, step, **meaning):
        batch = self.batch(mode, step)
        self.backend.init_forward_metadata(batch)
        self.compare(self.layers(batch), step, **meaning)
