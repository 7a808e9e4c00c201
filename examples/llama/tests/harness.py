"""Runs the example in fp32, and transformers beside it. LLAMA is the path of its executable."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

import torch
import transformers
from checkpoints import random_prompts, serve, spell

LLAMA = Path(os.environ["LLAMA"])
DEVICE = ["--dtype", "f32"] if os.environ.get("ATTN_TEST_TARGET") == "cuda" else ["--cpu"]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 16
ABSENT = object()
# The cache holds only some of the requests, so later ones wait, and reuse pages and states.
CROWDED = ("--chunk", 24, "--cache-tokens", 128)


def run(*arguments: object) -> subprocess.CompletedProcess[str]:
    command = [str(word) for word in (LLAMA, *DEVICE, *arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def results(*arguments: object) -> Any:
    return serve(LLAMA, *DEVICE, "--max-tokens", NEW_TOKENS, *arguments)["requests"]


def tokens_of(*arguments: object) -> list[list[int]]:
    return [request["tokens"] for request in results(*arguments)]


def generate(model: Any, prompt: list[int]) -> Any:
    tokens = torch.tensor([prompt])
    options = {"attention_mask": torch.ones_like(tokens), "do_sample": False}
    return model.generate(tokens, max_new_tokens=NEW_TOKENS, **options)[0, len(prompt) :].tolist()


def edit_config(folder: Path, **changes: object) -> None:
    path = folder / "config.json"
    config = {**json.loads(path.read_text()), **changes}
    path.write_text(json.dumps({key: config[key] for key in config if config[key] is not ABSENT}))


def assert_as_transformers(folder: Path, batching: tuple[object, ...] = CROWDED) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompts = random_prompts(model, [40, 1, 70, 16, 33])
    requests = results("--model", folder, *batching, "--ignore-eos", "--logits", *spell(prompts))
    for prompt, request in zip(prompts, requests, strict=True):
        assert request["tokens"] == generate(model, prompt)
        logits = model(torch.tensor([prompt + request["tokens"][:-1]])).logits[0, -1]
        torch.testing.assert_close(torch.tensor(request["logits"]), logits, atol=1e-3, rtol=0)


def assert_refused(message: str, *arguments: object) -> None:
    done = run(*arguments)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr
