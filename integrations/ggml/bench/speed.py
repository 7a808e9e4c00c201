"""Times llama-bench with and without the back end, in turns, and prints a Markdown table."""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from statistics import median
from typing import Any

DECODED_TOKENS = 48


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", help="the program, built for this CPU")
    parser.add_argument("back_end", help="the path of libggml-attn.so")
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("--threads", type=count, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--tokens", type=count, default=4096, help="of the prompt")
    parser.add_argument("--rounds", type=count, default=3, help="the turns that each side gets")
    return parser.parse_args()


def title_of(result: dict[str, Any]) -> str:
    if result["n_prompt"]:
        return f"Prefill of {result['n_prompt']:,} tokens"
    return f"Decode after {result['n_depth']:,} tokens"


def measure(
    arguments: argparse.Namespace, options: list[str], *, with_libattn: bool
) -> list[dict[str, Any]]:
    """Runs llama-bench once, and returns its results."""
    environment = {name: value for name, value in os.environ.items() if name != "GGML_BACKEND_PATH"}
    if with_libattn:
        environment["GGML_BACKEND_PATH"] = arguments.back_end
    command = [arguments.llama_bench, "-m", arguments.model, "-t", str(arguments.threads)]
    # Without mmap the weights are in memory before the first sample.
    command += ["-fa", "1", "--mmap", "0", "--no-warmup", "--verbose", "-o", "json", *options]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    if run.returncode != 0:
        sys.exit(f"{run.stderr[-2000:]}\nllama-bench ended with status {run.returncode}")
    if with_libattn and not re.search(r"libattn: [1-9]\d* runs", run.stderr):
        said = [line for line in run.stderr.splitlines() if re.search("libattn|load_backend", line)]
        sys.exit("\n".join([*said[:5], f"{arguments.back_end} computed no attention"]))
    return list(json.loads(run.stdout))


def summary(samples: list[float]) -> str:
    return f"{median(samples):,.0f} ({min(samples):,.0f} to {max(samples):,.0f})"


def main() -> None:
    arguments = parse_arguments()
    prefill = ["-p", str(arguments.tokens), "-n", "0", "-r", "2"]
    decode = ["-p", "0", "-n", str(DECODED_TOKENS), "-d", f"0,{arguments.tokens}", "-r", "3"]
    speeds: dict[str, dict[bool, list[float]]] = defaultdict(lambda: {False: [], True: []})
    for turn in range(arguments.rounds):
        for options in (prefill, decode):
            for with_libattn in (False, True) if turn % 2 == 0 else (True, False):
                for result in measure(arguments, options, with_libattn=with_libattn):
                    title, samples = title_of(result), result["samples_ts"]
                    speeds[title][with_libattn] += samples
                    print(title, "libattn" if with_libattn else "stock", samples, file=sys.stderr)

    processor = result["cpu_info"].split(",")[0]  # the back end's description may follow
    print(f"{arguments.model} on {arguments.threads} threads of {processor}\n")
    print("| Tokens a second: median (range) | Stock | libattn | Ratio |\n|---|--:|--:|--:|")
    for title, sides in speeds.items():
        stock, ours = sides[False], sides[True]
        ratio = median(ours) / median(stock)
        print(f"| {title} | {summary(stock)} | {summary(ours)} | {ratio:.2f} |")


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(str(error))
