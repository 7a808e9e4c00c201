"""Writes a GGUF file of SmolLM2-135M's shape, with random f16 weights and no tokenizer.

llama-bench feeds a model random tokens, so this stands in where the real one cannot be fetched.
"""

from __future__ import annotations

import argparse

import gguf
import numpy as np

LAYERS, WIDTH, HIDDEN, VOCABULARY, CONTEXT = 30, 576, 1536, 49152, 8192
HEADS, KV_HEADS, HEAD_DIM = 9, 3, 64
LAYER_MATRICES = {
    "attn_q": (HEADS * HEAD_DIM, WIDTH),
    "attn_k": (KV_HEADS * HEAD_DIM, WIDTH),
    "attn_v": (KV_HEADS * HEAD_DIM, WIDTH),
    "attn_output": (WIDTH, HEADS * HEAD_DIM),
    "ffn_gate": (HIDDEN, WIDTH),
    "ffn_up": (HIDDEN, WIDTH),
    "ffn_down": (WIDTH, HIDDEN),
}


def describe(writer: gguf.GGUFWriter) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(VOCABULARY)
    writer.add_context_length(CONTEXT)
    writer.add_block_count(LAYERS)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(1e5)


def add_weights(writer: gguf.GGUFWriter) -> None:
    random = np.random.default_rng(0)

    def add_matrix(name: str, shape: tuple[int, int]) -> None:
        values = random.standard_normal(shape, np.float32) * shape[1] ** -0.5
        writer.add_tensor(f"{name}.weight", values.astype(np.float16))

    def add_norm(name: str) -> None:
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))

    add_matrix("token_embd", (VOCABULARY, WIDTH))  # it is the output's matrix too
    add_norm("output_norm")
    for layer in range(LAYERS):
        add_norm(f"blk.{layer}.attn_norm")
        add_norm(f"blk.{layer}.ffn_norm")
        for name, shape in LAYER_MATRICES.items():
            add_matrix(f"blk.{layer}.{name}", shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", help="the file to write, of 270 MB")
    writer = gguf.GGUFWriter(parser.parse_args().output, "llama")
    describe(writer)
    add_weights(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
