"""Randomly initialised checkpoints, and running the example on them."""

import json
import subprocess
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

TINY = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
}
TINY_HYBRID = {
    **TINY,
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
# As published, and as transformers assumes.
QWEN3_5_HEADS = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
TINY_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}


def random_model(family: str, dtype: torch.dtype, **settings: Any) -> Any:
    """A qwen3_5 gets a vision model too, as the published ones have."""
    settings = {"eos_token_id": None, **settings}
    models: Any = transformers.AutoModelForCausalLM
    if family == "qwen3_5":
        models = transformers.AutoModelForImageTextToText
        settings = {
            "text_config": settings,
            "vision_config": TINY_VISION,
            "tie_word_embeddings": settings.get("tie_word_embeddings", False),
        }
    config = transformers.AutoConfig.for_model(family, **settings)
    torch.manual_seed(0)
    model = models.from_config(config, dtype=dtype)
    # Norms start as ones and biases as zeros, which would hide a mistake in loading them.
    for vector in (weight for weight in model.parameters() if weight.ndim == 1):
        vector.data += 0.2 * torch.randn_like(vector)
    # Most heads of the delta rule start out forgetting at once, which would hide a wrong state.
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.uniform_(-6, 0)
    return model.eval()


def vocab_size(model: Any) -> int:
    return int(model.config.get_text_config().vocab_size)


def save(model: Any, folder: Path, shard_size: str) -> None:
    """Saves the model with a tokenizer whose words are the tokens' numbers."""
    model.save_pretrained(folder, max_shard_size=shard_size)
    vocabulary = {str(token): token for token in range(vocab_size(model))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))


def random_prompts(model: Any, lengths: list[int]) -> list[list[int]]:
    return [torch.randint(vocab_size(model), (length,)).tolist() for length in lengths]


def spell(prompts: list[list[int]]) -> list[str]:
    return [" ".join(map(str, prompt)) for prompt in prompts]


def serve(program: Path, *arguments: object) -> Any:
    command = [str(word) for word in (program, "--json", *arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
