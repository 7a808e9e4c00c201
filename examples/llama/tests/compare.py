"""On a GPU, compares the example with transformers on a randomly initialised bf16 checkpoint:
first their logits, then their speed. The checkpoint is written under TMPDIR."""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from checkpoints import (
    QWEN3_5_HEADS,
    TINY,
    TINY_HYBRID,
    random_model,
    random_prompts,
    save,
    serve,
    spell,
)

SHAPES: dict[str, dict[str, Any]] = {
    "tiny": {"family": "llama", **TINY, "head_dim": 128},
    "tiny-qwen3": {"family": "qwen3", **TINY},
    "tiny-qwen3.5": {"family": "qwen3_5_text", **TINY_HYBRID, **QWEN3_5_HEADS},
    "small-qwen3.5": {
        "family": "qwen3_5_text",
        "vocab_size": 32768,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        **QWEN3_5_HEADS,
    },
    "qwen3.5-9b": {"family": "qwen3_5_text"},  # transformers' defaults
    "llama-3-8b": {
        "family": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
    },
}
PROMPT_TOKENS = 128
NEW_TOKENS = 32
ERROR_ALLOWED = 2  # times the worst error of transformers in bf16, both against it in fp32


def time_generate(model: Any, prompts: list[list[int]]) -> float:
    tokens = torch.tensor(prompts, device=model.device)
    options = {"attention_mask": torch.ones_like(tokens), "do_sample": False, "pad_token_id": 0}
    for _ in ("warm-up", "timed"):
        start = time.perf_counter()
        model.generate(tokens, max_new_tokens=NEW_TOKENS, **options).cpu()
    return time.perf_counter() - start


def compare_speed(program: Path, folder: Path, model: Any, batch: int) -> None:
    prompts = random_prompts(model, [PROMPT_TOKENS] * batch)
    ours = serve(program, "--model", folder, "--max-tokens", NEW_TOKENS, *spell(prompts))
    tokens = batch * NEW_TOKENS
    print(
        f"batch {batch}: libattn {tokens / ours['seconds']:.0f} tokens/s, "
        f"transformers {tokens / time_generate(model, prompts):.0f} tokens/s"
    )


def logits_match(program: Path, folder: Path, model: Any) -> bool:
    """The last logits rest on all before them: chunks, mixed steps and replayed decode steps."""
    prompts = spell(random_prompts(model, [1, 17, 300, 700]))
    options = ["--chunk", 256, "--max-tokens", 20, "--ignore-eos", "--logits"]
    requests = serve(program, "--model", folder, *options, *prompts)["requests"]
    inputs = [torch.tensor([each["prompt_tokens"] + each["tokens"][:-1]]) for each in requests]

    def last_logits() -> torch.Tensor:
        outputs = [model(tokens.to(model.device), logits_to_keep=1) for tokens in inputs]
        return torch.stack([output.logits[0, -1] for output in outputs]).cpu()

    theirs = last_logits().float()
    model.float()
    exact = last_logits()
    ours = torch.tensor([each["logits"] for each in requests])
    our_error, their_error = ((each - exact).square().mean(1).sqrt() for each in (ours, theirs))
    print(f"logits have a deviation of {exact.std():.3f}; RMS error of each request's:")
    for name, errors in (("libattn", our_error), ("transformers", their_error)):
        print(f"  {name:12}", *(f"{error:.4f}" for error in errors))
    return bool(our_error.max() <= ERROR_ALLOWED * their_error.max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the example's executable")
    parser.add_argument("--shape", choices=SHAPES, default="tiny")
    options = parser.parse_args()
    program = options.program.resolve()
    with torch.no_grad(), tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with torch.device("cuda"):
            model = random_model(dtype=torch.bfloat16, **SHAPES[options.shape])
        save(model, folder, "4GB")
        print(f"{options.shape}, {PROMPT_TOKENS} tokens in and {NEW_TOKENS} out for each request")
        for batch in (1, 64):
            compare_speed(program, folder, model, batch)
        if not logits_match(program, folder, model):
            sys.exit(f"the error is over {ERROR_ALLOWED} times that of transformers")


if __name__ == "__main__":
    main()
