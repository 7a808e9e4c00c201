"""The back end at its interface, on a real runner's layers and pools, beside an fp64 reference."""

import types

import pytest
import torch
from engine_models import save_tiny
from host_reads import NoHostReads
from serving import Engine, in_a_new_process
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_mode import ForwardMode
from torch.testing import assert_close

LENGTH = 32  # of each of two requests
ROWS = [3, 1]


def reference(layer, q, k, v, first):
    """One request's queries, from position `first` on."""
    group = layer.tp_q_head_num // layer.tp_k_head_num
    k, v = (x.double().repeat_interleave(group, 1) for x in (k, v))
    scores = torch.einsum("phd,jhd->hpj", q[first:].double(), k) * layer.scaling
    if layer.logit_cap:
        scores = layer.logit_cap * torch.tanh(scores / layer.logit_cap)
    distances = torch.arange(first, len(q))[:, None] - torch.arange(len(k))
    farthest = layer.sliding_window_size if layer.sliding_window_size > 0 else LENGTH
    weights = scores.masked_fill((distances < 0) | (distances > farthest), -torch.inf).softmax(2)
    return torch.einsum("hpj,jhd->phd", weights, v).flatten(1).float()


class Rig:
    def __init__(self, family, folder, **options):
        save_tiny(family, folder)
        self.runner = runner = Engine(folder, **options).runner
        self.backend = runner.attn_backend
        self.slots = runner.token_to_kv_pool_allocator.alloc(2 * LENGTH).view(LENGTH, 2).T
        runner.req_to_token_pool.req_to_token[ROWS, :LENGTH] = self.slots.int()
        self.data = {}
        for name, layer in runner.model.named_modules():
            if isinstance(layer, RadixAttention) and not name.endswith("attn_mha"):
                q = torch.randn(2, LENGTH, layer.tp_q_head_num, layer.qk_head_dim) / 4
                k, v = torch.randn(2, 2, LENGTH, layer.tp_k_head_num, layer.qk_head_dim)
                self.data[layer] = (
                    q,
                    k,
                    (k if runner.use_mla_backend else v)[..., : layer.v_head_dim],
                )

    def check(self, mode, step, padding=0, stored=lambda x, _scale: x):
        """`step` has each request's keys before and after. Returns the trace of a graph's part."""

        def new_rows(x):
            rows = [x[request, a:b] for request, (a, b) in enumerate(step)]
            return torch.cat([*rows, x.new_zeros(padding, *x.shape[2:])])

        fill = [self.backend.get_cuda_graph_seq_len_fill_value()] * padding
        tensors = {
            "req_pool_indices": torch.tensor(ROWS + [0] * padding),
            "seq_lens": torch.tensor([b for _, b in step] + fill),
            "extend_seq_lens": torch.tensor([b - a for a, b in step] + fill, dtype=torch.int32),
            "out_cache_loc": new_rows(self.slots),
        }
        batch = types.SimpleNamespace(forward_mode=mode, **tensors)
        inputs = {layer: [*map(new_rows, data)] for layer, data in self.data.items()}
        self.backend.init_forward_metadata_out_graph(batch)
        with NoHostReads(*tensors.values(), self.runner.req_to_token_pool.req_to_token) as graph:
            self.backend.init_forward_metadata_in_graph(batch)
            outs = [self.backend.forward(*inputs[layer], layer, batch) for layer in inputs]
        for out, (layer, (q, k, v)) in zip(outs, self.data.items()):
            k, v = stored(k, layer.k_scale_float), stored(v, layer.v_scale_float)
            rows = [
                reference(layer, q[i, :b], k[i, :b], v[i, :b], a) for i, (a, b) in enumerate(step)
            ]
            assert_close(out[: len(out) - padding], torch.cat(rows))
        return graph.trace


@in_a_new_process
def test_a_graph_does_the_same_work_for_any_lengths(tmp_path):
    rig = Rig("gemma2", tmp_path)
    rig.backend.init_cuda_graph_state(8, 8)
    rig.check(ForwardMode.EXTEND, [(0, 3), (0, 9)])
    short = rig.check(ForwardMode.DECODE, [(3, 4), (9, 10)], padding=6)
    mixed = rig.check(ForwardMode.MIXED, [(4, 20), (10, 11)])
    assert rig.check(ForwardMode.MIXED, [(20, 23), (11, 25)]) == mixed
    assert rig.check(ForwardMode.DECODE, [(23, 24), (25, 26)], padding=6) == short
    assert short


@pytest.mark.parametrize(
    ("family", "name", "dtype", "scales"),
    [
        ("gemma2", "fp8_e4m3", torch.float8_e4m3fn, (0.25, 0.03125)),
        ("gemma2", "fp8_e5m2", torch.float8_e5m2, (None, None)),
        ("deepseek_v3", "fp8_e4m3", torch.float8_e4m3fn, (None, None)),
    ],
)
@in_a_new_process
def test_fp8_cache(tmp_path, family, name, dtype, scales):
    def stored(x, scale):
        return (x / (scale or 1)).to(dtype).float() * (scale or 1)

    rig = Rig(family, tmp_path, kv_cache_dtype=name)
    for layer in rig.data:
        layer.k_scale_float, layer.v_scale_float = scales
    rig.check(ForwardMode.EXTEND, [(0, 20), (0, 3)], stored=stored)
    rig.check(ForwardMode.DECODE, [(20, 21), (3, 4)], stored=stored)
