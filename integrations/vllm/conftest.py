"""./dev puts vLLM, an installed libattn and the folder above this one on PYTHONPATH."""

import cpu_shim  # noqa: F401
import pytest
import transformers
from vllm import EngineArgs


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def configure(tmp_path):
    """Makes vLLM's config from its engine's options."""
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 128}
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **sizes).save_pretrained(tmp_path)

    def configure(**options):
        fixed = {"skip_tokenizer_init": True, "dtype": "float32", "enforce_eager": True}
        limits = {"max_num_seqs": 4, "max_num_batched_tokens": 128}
        options = {"attention_backend": "LIBATTN", **fixed, **limits, **options}
        return EngineArgs(str(tmp_path), **options).create_engine_config()

    return configure
