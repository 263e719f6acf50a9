"""Small transformers models with random weights."""

import torch
import transformers

_SIZES = {"vocab_size": 320, "hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
_LLAMA = _SIZES | {"intermediate_size": 128, "num_key_value_heads": 1, "pad_token_id": 0}
_EXPERTS = _LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2}
CONFIGS = {
    "llama": _LLAMA | {"tie_word_embeddings": True},
    "gpt2": _SIZES,
    "opt": _SIZES | {"ffn_dim": 96, "word_embed_proj_dim": 32},
    "mixtral": _EXPERTS,
    "qwen2_moe": _LLAMA
    | {"num_experts": 5, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
    "gpt_oss": _EXPERTS | {"head_dim": 32, "sliding_window": 4},
    "llama4_text": _EXPERTS | {"intermediate_size_mlp": 64, "head_dim": 32},
}


def make(kind, dtype=torch.bfloat16, **more):
    config = transformers.AutoConfig.for_model(kind, **CONFIGS.get(kind, _LLAMA) | more)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
