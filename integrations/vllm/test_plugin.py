"""Registration, and what the back end refuses at start-up."""

import pickle
import subprocess
import sys

import pytest
import torch
import vllm
from rig import STEPS, Rig
from vllm.config import set_current_vllm_config
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.selector import _cached_get_attn_backend, get_attn_backend

import attn
import attn.vllm


@pytest.fixture
def dtype():
    """Nothing here depends on it."""
    return "float32"


def test_importing_needs_no_engine_and_registering_loads_no_back_end():
    program = """if True:
        import sys, attn.vllm
        assert not {"torch", "vllm"} & set(sys.modules)
        sys.modules["vllm"] = None  # like a release without the registry
        attn.vllm.register()
        assert not [name for name in sys.modules if name.startswith("attn.vllm.")]"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True)
    assert result.returncode == 0, result.stderr
    assert b"LIBATTN is not available: it is written for vLLM 0.36.x" in result.stderr


def test_an_engine_that_does_not_select_it_keeps_its_own(configure):
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    choices = configure(attention_backend=None).attention_config
    assert (choices.backend, choices.mla_prefill_backend) == (None, None)
    assert [x.name for x in AttentionBackendEnum if x.value and "attn.vllm" in x.value] == [
        "LIBATTN"
    ]
    assert not any(x.is_overridden() for x in AttentionBackendEnum)


def test_the_flag_reaches_a_process_that_has_loaded_no_plugin(configure, tmp_path):
    parser = vllm.AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    flags = parser.parse_args(["--model", str(tmp_path), "--attention-backend", "LIBATTN"])
    choices = configure(attention_backend=flags.attention_backend).attention_config
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).backend.get_path())"
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, input=pickle.dumps(choices), capture_output=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.endswith(b"attn.vllm.Selector\n")


def test_an_unknown_release_is_refused_once_selected(configure, monkeypatch):
    config = configure()
    monkeypatch.setattr(vllm, "__version__", "0.37.0")
    _cached_get_attn_backend.cache_clear()
    attn.vllm.register()
    with pytest.raises(
        attn.UnsupportedError, match=r"for vLLM 0\.36\.x, but this is vLLM 0\.37\.0"
    ):
        Rig(config)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        ({"head_size": 640}, "head_size not supported"),
        ({"kv_cache_dtype": "int4_per_token_head"}, "kv_cache_dtype not supported"),
        ({"use_mla": True, "kv_cache_dtype": "fp8_ds_mla"}, "kv_cache_dtype not supported"),
        ({"use_sparse": True}, "sparse not supported"),
        ({"use_mla": True, "use_sparse": True, "kv_cache_dtype": "nvfp4_ds_mla"}, "kv_cache_dtype"),
        ({"use_mla": True, "has_sliding_window": True}, "sliding window not supported"),
    ],
)
def test_refused_kinds_of_layer(configure, layer, reason):
    layer = {"head_size": 576, "dtype": torch.bfloat16, "kv_cache_dtype": "auto", **layer}
    with set_current_vllm_config(configure()), pytest.raises(ValueError, match=reason):
        get_attn_backend(**layer)


@pytest.mark.parametrize("option", ["use_alibi_sqrt", "dual_chunk_attention_config"])
def test_refused_options(configure, option):
    with pytest.raises((ValueError, attn.UnsupportedError), match=option):
        Rig(configure(), **{option: True})


def test_causality_by_request_is_refused(configure):
    with pytest.raises(attn.UnsupportedError, match="causality by request"):
        Rig(configure()).run(STEPS[0], causal=torch.ones(3, dtype=torch.int32))


def test_batch_invariance_is_refused_where_other_requests_cut_a_prompt(configure, monkeypatch):
    config = configure()
    monkeypatch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", True)
    with pytest.raises(
        attn.UnsupportedError, match="chunked-prefill and --no-enable-prefix-caching"
    ):
        Rig(config)
