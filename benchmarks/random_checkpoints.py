"""Checkpoints of random weights at a published model's shapes, written once and kept."""

import json
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from checkpoint import kept

LLAMA_1B = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
}
# With an eighth of the layers and of the vocabulary, a token's work has the same proportions.
EIGHTH = {"num_hidden_layers": 2, "vocab_size": 16_032, "max_position_embeddings": 16_384}
SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.2-1b": LLAMA_1B,
    "llama-3.2-1b-eighth": LLAMA_1B | EIGHTH,
    # Qwen3-30B-A3B's attention, with OLMoE's experts.
    "qwen3-moe-2-layers": LLAMA_1B
    | EIGHTH
    | {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "tie_word_embeddings": False,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1024,
        "norm_topk_prob": True,
    },
}
# Rope scaling is left out: it changes a table's values, and none of the work.
COMMON = {
    "model_type": "llama",
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
}
POOL = 10_000_019  # A prime, so that no two rows of a matrix are equal.


def random_checkpoint(name: str) -> Path:
    def write(folder: Path) -> None:
        folder.mkdir()
        config = COMMON | {"architectures": ["LlamaForCausalLM"]} | SHAPES[name]
        (folder / "config.json").write_text(json.dumps(config))
        save_file(random_tensors(config), folder / "model.safetensors", {"format": "pt"})

    return kept(name, write)


def random_tensors(config: dict[str, Any]) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    # Drawing every weight afresh would take far longer than writing it.
    pool = (0.02 * random.standard_normal(POOL, np.float32)).astype(ml_dtypes.bfloat16)

    def matrix(*shape: int) -> np.ndarray:
        start, size = random.integers(POOL), shape[0] * shape[1]
        if start + size <= POOL:
            return pool[start : start + size].reshape(shape)
        return np.resize(np.roll(pool, -start), shape)

    def mlp(name: str, inner: int) -> dict[str, np.ndarray]:
        shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
        return {f"{name}.{part}_proj": matrix(*shape) for part, shape in shapes.items()}

    hidden, experts = config["hidden_size"], config.get("num_experts")
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    ones = np.ones(hidden, pool.dtype)
    tensors = {"model.embed_tokens": matrix(config["vocab_size"], hidden), "model.norm": ones}
    if experts:
        # Random attention gives all tokens nearly the same average, and with it the same experts.
        # Embeddings that outweigh it spread the tokens evenly, as training for balance does.
        tensors["model.embed_tokens"] = (64 * tensors["model.embed_tokens"]).astype(pool.dtype)
        tensors["lm_head"] = matrix(config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = {
            "input_layernorm": ones,
            "self_attn.q_proj": matrix(queries, hidden),
            "self_attn.k_proj": matrix(keys, hidden),
            "self_attn.v_proj": matrix(keys, hidden),
            "self_attn.o_proj": matrix(hidden, queries),
            "post_attention_layernorm": ones,
        }
        if experts:
            layer |= {f"self_attn.{x}_norm": ones[: config["head_dim"]] for x in "qk"}
            layer["mlp.gate"] = matrix(experts, hidden)
            for expert in range(experts):
                layer |= mlp(f"mlp.experts.{expert}", config["moe_intermediate_size"])
        else:
            layer |= mlp("mlp", config["intermediate_size"])
        tensors |= {f"model.layers.{index}.{name}": x for name, x in layer.items()}
    return {f"{name}.weight": x for name, x in tensors.items()}
