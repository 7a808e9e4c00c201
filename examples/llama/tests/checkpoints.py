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


def random_model(family: str, dtype: torch.dtype, **settings: Any) -> Any:
    config = transformers.AutoConfig.for_model(family, eos_token_id=None, **settings)
    torch.manual_seed(0)
    models: Any = transformers.AutoModelForCausalLM
    model = models.from_config(config, dtype=dtype)
    # Norms start as ones and biases as zeros, which would hide a mistake in loading them.
    for vector in (weight for weight in model.parameters() if weight.ndim == 1):
        vector.data += 0.2 * torch.randn_like(vector)
    return model.eval()


def save(model: Any, folder: Path, shard_size: str) -> None:
    """Saves the model with a tokenizer whose words are the tokens' numbers."""
    model.save_pretrained(folder, max_shard_size=shard_size)
    vocabulary = {str(token): token for token in range(model.config.vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))


def random_prompts(model: Any, lengths: list[int]) -> list[list[int]]:
    return [torch.randint(model.config.vocab_size, (length,)).tolist() for length in lengths]


def spell(prompts: list[list[int]]) -> list[str]:
    return [" ".join(map(str, prompt)) for prompt in prompts]


def serve(program: Path, *arguments: object) -> Any:
    command = [str(word) for word in (program, "--json", *arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
