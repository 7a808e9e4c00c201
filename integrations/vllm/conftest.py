"""./dev puts vLLM, an installed libattn and the folder above this one on PYTHONPATH."""

import in_process  # noqa: F401
from engine_device import DTYPES, ON_GPU

if not ON_GPU:
    import cpu_shim  # noqa: F401

import pytest
import transformers
from vllm import EngineArgs
from vllm.model_executor.models import registry

import attn

# A new process would take longer to import vLLM than a test takes.
registry._run_in_subprocess = lambda function: function()


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(params=DTYPES)
def dtype(request):
    return request.param


@pytest.fixture
def configure(tmp_path, dtype):
    """Makes vLLM's config from its engine's options."""
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 128}
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **sizes).save_pretrained(tmp_path)

    def configure(**options):
        fixed = {"skip_tokenizer_init": True, "dtype": dtype, "enforce_eager": True}
        limits = {"max_num_seqs": 4, "max_num_batched_tokens": 128}
        options = {"attention_backend": "LIBATTN", **fixed, **limits, **options}
        return EngineArgs(str(tmp_path), **options).create_engine_config()

    return configure


@pytest.fixture
def steps(monkeypatch):
    """The output of vLLM's scheduler for each step."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    seen, execute = [], GPUModelRunner.execute_model

    def spy(runner, step, *args, **keywords):
        seen.append(step)
        return execute(runner, step, *args, **keywords)

    monkeypatch.setattr(GPUModelRunner, "execute_model", spy)
    return seen


@pytest.fixture
def configs(monkeypatch):
    """The config of each plan that the host has run."""
    seen, run = set(), attn.Plan.run

    def spy(plan, *args, **keywords):
        seen.add(plan.config)
        run(plan, *args, **keywords)

    monkeypatch.setattr(attn.Plan, "run", spy)
    return seen
