"""Tiny random models for the engines' tests, and transformers' judgement of what they generate."""

import torch
import transformers
from safetensors.torch import load_file, save_file

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = "What is the capital of France?", "Repeat this: one two three, one two three."

# A small vocabulary makes n-gram drafts common. Large weights make each token depend on attention.
_COMMON = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.3,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_WINDOWED = {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 12}
_FAMILIES = {
    "gemma2": {
        **_WINDOWED,
        "attn_logit_softcapping": 2.0,
        "hidden_act": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 24,
        "tie_word_embeddings": True,
    },
    "gpt_oss": {**_WINDOWED, "num_local_experts": 2, "num_experts_per_tok": 1},
    "qwen3": {
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 2304,
        "initializer_range": 0.15,
    },
    "lfm2": {
        "num_key_value_heads": 2,
        "layer_types": ["conv", "full_attention"],
        "conv_dim": 64,
        "block_dim": 64,
        "tie_word_embeddings": True,
    },
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 256,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 64,
        "v_head_dim": 16,
        "first_k_dense_replace": 2,
        "moe_layer_freq": 1,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 4.0,
            "original_max_position_embeddings": 64,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
}


class NoExperts(torch.nn.Module):
    """Stands in for an engine's block of experts."""

    def __init__(self, *_, **__):
        super().__init__()

    def forward(self, x, *_):
        return torch.zeros_like(x)


def save_tiny(family, folder, **changes):
    """Returns the model. Experts need an engine's compiled code, so they are absent or give 0."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, **{**_COMMON, **_FAMILIES[family], **changes}
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.data.copy_(
                torch.empty_like(parameter).uniform_(4, 12).bfloat16()
            )  # SGLang's type
        elif "experts.down_proj" in name:
            parameter.data.zero_()
    model.save_pretrained(folder)
    if family == "gpt_oss":
        path = folder / "model.safetensors"
        save_file({k: v.clone() for k, v in load_file(path).items() if ".mlp." not in k}, path)
    return model.eval()


def load_smol():
    """The model, and the tokens of chats that share a system prompt."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), prompts


def random_prompts():
    """Three that share their first 35 tokens, and a short one."""
    tokens = torch.randint(3, 64, (4, 70), generator=torch.Generator().manual_seed(1)).tolist()
    shared = tokens[0][:35]
    return [shared + tokens[0][35:41], shared + tokens[1][:35], shared + tokens[2][:2], [5, 9, 5]]


@torch.no_grad()
def greedy(model, prompt, answer):
    """The token that transformers would choose at each place of the answer."""
    logits = model(torch.tensor([[*prompt, *answer]])).logits
    return logits[0, len(prompt) - 1 : -1].argmax(-1).tolist()
