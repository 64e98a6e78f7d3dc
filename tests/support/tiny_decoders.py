"""Tiny random checkpoints of each family of language models, saved by Transformers."""

import torch
import transformers
from support.tiny_llama import CONFIG, save_tokenizer

# Whole blocks of 32, so that every matrix can be quantised.
_SHARED = CONFIG | {"intermediate_size": 64, "head_dim": 8}
_GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 600}
TINY_CONFIGS = {
    "mistral": _SHARED | {"sliding_window": 7},
    "qwen2": _SHARED,
    "qwen3": _SHARED,
    # Twelve, because a file then holds expert 10 before expert 2.
    "mixtral": _SHARED | {"num_local_experts": 12, "num_experts_per_tok": 2},
    "qwen3_moe": _SHARED
    | {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
    "gemma3_text": _SHARED
    | {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
    | {"query_pre_attn_scalar": 12},
    "gpt2": _GPT2 | {k: x for k, x in CONFIG.items() if k.endswith(("vocab_size", "_id", "range"))},
}


def randomised(model):
    """Norms start as ones and biases as zeros, which would hide their being left out."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def save_family(folder, kind, *, dtype=torch.float32, saving=None, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TINY_CONFIGS[kind] | settings)
    model = randomised(transformers.AutoModelForCausalLM.from_config(config))
    model.to(dtype).save_pretrained(folder, **saving or {})
    return save_tokenizer(folder)
