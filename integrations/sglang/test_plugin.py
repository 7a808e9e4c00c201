"""Registration, and what the back end refuses at start-up."""

import argparse
import subprocess
import sys

import pytest
import sglang
import torch
from engine_models import save_tiny
from serving import Engine, in_a_new_process
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

import attn


def test_importing_needs_no_engine_and_registering_never_raises():
    program = """if True:
        import sys, attn.sglang
        assert not {"torch", "sglang"} & set(sys.modules)
        sys.modules["sglang"] = None  # like a release without the registry
        attn.sglang.register()"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True)
    assert result.returncode == 0, result.stderr
    assert b"libattn is not available: it is written for SGLang 1.0.x" in result.stderr


@in_a_new_process
def test_the_flag():
    load_plugins()
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    flags = parser.parse_args(["--model-path", "MODEL", "--attention-backend", "libattn"])
    assert flags.attention_backend == "libattn"


@in_a_new_process
def test_an_engine_that_does_not_select_it_keeps_its_own(tmp_path):
    save_tiny("gemma2", tmp_path)
    engine = Engine(tmp_path, attention_backend="torch_native")
    assert "libattn" in ATTENTION_BACKENDS
    assert type(engine.runner.attn_backend).__name__ == "TorchNativeAttnBackend"
    assert not [name for name in sys.modules if name.startswith("attn.sglang.")]


@in_a_new_process
def test_gpt_oss_is_still_refused_to_other_back_ends(tmp_path):
    save_tiny("gpt_oss", tmp_path)
    with pytest.raises(AssertionError, match="Decode: torch_native"):
        Engine(tmp_path, decode_attention_backend="torch_native")


@in_a_new_process
def test_an_unknown_release_is_refused_once_selected(tmp_path):
    save_tiny("gemma2", tmp_path)
    sglang.__version__ = "1.1.0"
    with pytest.raises(attn.UnsupportedError, match=r"SGLang 1\.0\.x, but this is SGLang 1\.1\.0"):
        Engine(tmp_path)


@in_a_new_process
def test_refusals(tmp_path):
    save_tiny("gemma2", tmp_path)
    runner = Engine(tmp_path).runner
    attention = runner.model.model.layers[1].self_attn
    layer = attention.attn
    for owner, name, value, reason in [
        (runner, "spec_algorithm", SpeculativeAlgorithm.NGRAM, "speculative decoding"),
        (runner, "kv_cache_dtype", torch.int8, "a cache of torch.int8"),
        (runner.runner_ids, "is_translating", True, "unified memory"),
        (runner.model_config.hf_text_config, "index_topk", 2048, "sparse attention"),
        (attention, "attn_sink", torch.nn.Parameter(torch.zeros(4)), "form of attn_sink"),
        (layer, "is_cross_attention", True, "not causal"),
        (layer, "attn_type", AttentionType.ENCODER_ONLY, "not causal"),
        (layer, "use_irope", True, "chunked local attention"),
        (layer, "xai_temperature_len", 1024, "a temperature by position"),
        (layer, "pos_encoding_mode", "ALIBI", "the position encoding ALIBI"),
    ]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, value, raising=False)
            with pytest.raises(attn.UnsupportedError, match=reason):
                ATTENTION_BACKENDS["libattn"](runner)
