"""Tiny random checkpoints of each family of language models, saved by Transformers."""

import copy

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
# No two sizes are equal, and each key head has several value heads.
LINEAR_SIZES = {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
LINEAR_SIZES |= {"linear_key_head_dim": 8, "linear_value_head_dim": 16}
_HYBRID = _SHARED | LINEAR_SIZES | {"head_dim": 16, "num_hidden_layers": 3}
_HYBRID |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_SHARED_EXPERT = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED_EXPERT |= {"shared_expert_intermediate_size": 64}
# These have a recurrent state, and so do not decode in a loop on the device.
HYBRID_CONFIGS = {
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _SHARED_EXPERT,
    "qwen3_next": _HYBRID | _SHARED_EXPERT,
}


def randomised(model):
    """Norms start as ones and biases as zeros, which would hide their being left out."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # A state starts by forgetting within a token or two.
            parameter.data = torch.linspace(-6, 1, len(parameter))
        elif parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def save_family(folder, kind, *, dtype=torch.float32, saving=None, **settings):
    torch.manual_seed(0)
    settings = copy.deepcopy((TINY_CONFIGS | HYBRID_CONFIGS)[kind] | settings)
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = randomised(transformers.AutoModelForCausalLM.from_config(config))
    model.to(dtype).save_pretrained(folder, **saving or {})
    return save_tokenizer(folder)
