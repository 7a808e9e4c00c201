"""The back end at its interface, beside an fp64 reference."""

import pytest
import torch
from engine_device import DTYPES, ON_GPU, capture, needs_gpu
from host_reads import NoHostReads
from rig import Rig
from serving import in_a_new_process
from sglang.srt.model_executor.forward_mode import ForwardMode

pytestmark = pytest.mark.parametrize("dtype", DTYPES)


@in_a_new_process
def test_a_graph_does_the_same_work_for_any_lengths(tmp_path, dtype):
    def trace(mode, step, padding=0):
        batch = rig.batch(mode, step, padding)
        rig.backend.init_forward_metadata_out_graph(batch)
        with NoHostReads(
            *batch.tables.values(), rig.runner.req_to_token_pool.req_to_token
        ) as graph:
            outs = rig.in_graph(batch)
        rig.compare(outs, step)
        return graph.trace

    rig = Rig("gemma2", tmp_path, dtype=dtype)
    rig.backend.init_cuda_graph_state(8, 8)
    trace(ForwardMode.EXTEND, [(0, 3), (0, 9)])
    short = trace(ForwardMode.DECODE, [(3, 4), (9, 10)], padding=6)
    mixed = trace(ForwardMode.MIXED, [(4, 20), (10, 11)])
    assert trace(ForwardMode.MIXED, [(20, 23), (11, 25)]) == mixed
    assert trace(ForwardMode.DECODE, [(23, 24), (25, 26)], padding=6) == short
    assert short


def captured(rig, mode, dummy, padding=0):
    """Captures a step as SGLang's runners do. Returns what replays another, and checks it."""
    fixed = rig.batch(mode, dummy, padding)
    rig.backend.init_forward_metadata_out_graph(fixed, in_capture=True)
    replay = capture(lambda: rig.in_graph(fixed))

    def check(step):
        batch = rig.batch(mode, step, padding)
        for name, buffer in fixed.tables.items():
            buffer.copy_(batch.tables[name])
        for buffers, inputs in zip(fixed.inputs, batch.inputs):
            for buffer, new in zip(buffers, inputs):
                buffer.copy_(new)
        rig.backend.init_forward_metadata_out_graph(fixed)
        rig.compare(replay(), step)

    return check


@needs_gpu
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "deepseek_v3"])
@in_a_new_process
def test_captured_graphs_take_turns_with_eager_steps(tmp_path, family, dtype):
    rig = Rig(family, tmp_path, dtype=dtype)
    rig.backend.init_cuda_graph_state(8, 8)
    of_eight = captured(rig, ForwardMode.DECODE, [(0, 1), (0, 1)], padding=6)
    of_two = captured(rig, ForwardMode.DECODE, [(0, 1), (0, 1)])
    extend = captured(rig, ForwardMode.EXTEND, [(0, 6), (0, 6)])
    extend([(0, 3), (0, 9)])
    of_eight([(3, 4), (9, 10)])
    rig.check(ForwardMode.MIXED, [(4, 20), (10, 11)])
    of_two([(20, 21), (11, 12)])
    extend([(21, 22), (12, 23)])
    of_eight([(22, 23), (23, 24)])


@in_a_new_process
def test_torch_compile(tmp_path, monkeypatch, dtype):
    """As --enable-torch-compile does: the model is compiled, and on a GPU then captured."""
    rig = Rig("gemma2", tmp_path, dtype=dtype)
    rig.check(ForwardMode.EXTEND, [(0, 20), (0, 3)])
    monkeypatch.delenv("TORCHDYNAMO_DISABLE")
    graphs, layers = [], rig.layers

    def keep(graph, _inputs):
        graphs.append(graph)
        return graph

    rig.layers = torch.compile(lambda batch: [x.clone() for x in layers(batch)], backend=keep)
    rig.check(ForwardMode.DECODE, [(20, 21), (3, 4)])
    calls = {x.target for graph in graphs for x in graph.graph.nodes if x.op.startswith("call")}
    assert calls == {"clone"}, "the compiler traced into the back end"
    if ON_GPU:
        captured(rig, ForwardMode.DECODE, [(0, 1), (0, 1)])([(21, 22), (4, 5)])


@pytest.mark.parametrize(
    ("family", "name", "fp8", "scales"),
    [
        ("gemma2", "fp8_e4m3", torch.float8_e4m3fn, (0.25, 0.03125)),
        ("gemma2", "fp8_e5m2", torch.float8_e5m2, (None, None)),
        ("deepseek_v3", "fp8_e4m3", torch.float8_e4m3fn, (None, None)),
    ],
)
@in_a_new_process
def test_fp8_cache(tmp_path, family, name, fp8, scales, dtype):
    def stored(x, scale):
        return (x / (scale or 1)).to(fp8).float() * (scale or 1)

    rig = Rig(family, tmp_path, kv_cache_dtype=name, dtype=dtype)
    for layer in rig.data:
        layer.k_scale_float, layer.v_scale_float = scales
    rig.check(ForwardMode.EXTEND, [(0, 20), (0, 3)], stored=stored)
    rig.check(ForwardMode.DECODE, [(20, 21), (3, 4)], stored=stored)
