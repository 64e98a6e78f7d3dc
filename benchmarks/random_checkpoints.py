"""Checkpoints of random weights at a published model's shapes, written once under `.peers/`."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

import harness
from checkpoint import PEERS

SHAPES = {
    "llama-3.2-1b": {
        "vocab_size": 128_256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 64,
    }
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
    folder = PEERS / name
    if not folder.exists():
        harness.progress(f"writing random weights at the shapes of {name}")
        partial = PEERS / f"{name}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        (partial / "config.json").write_text(json.dumps(SHAPES[name] | COMMON))
        save_file(random_tensors(SHAPES[name]), partial / "model.safetensors")
        partial.rename(folder)
    return folder


def random_tensors(config: dict[str, int]) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    # Drawing every weight afresh would take far longer than writing it.
    pool = (0.02 * random.standard_normal(POOL, np.float32)).astype(ml_dtypes.bfloat16)

    def matrix(*shape: int) -> np.ndarray:
        return np.resize(np.roll(pool, random.integers(POOL)), shape)

    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    ones = np.ones(hidden, pool.dtype)
    tensors = {"model.embed_tokens": matrix(config["vocab_size"], hidden), "model.norm": ones}
    for index in range(config["num_hidden_layers"]):
        layer = {
            "input_layernorm": ones,
            "self_attn.q_proj": matrix(queries, hidden),
            "self_attn.k_proj": matrix(keys, hidden),
            "self_attn.v_proj": matrix(keys, hidden),
            "self_attn.o_proj": matrix(hidden, queries),
            "post_attention_layernorm": ones,
            "mlp.gate_proj": matrix(inner, hidden),
            "mlp.up_proj": matrix(inner, hidden),
            "mlp.down_proj": matrix(hidden, inner),
        }
        tensors |= {f"model.layers.{index}.{name}": x for name, x in layer.items()}
    return {f"{name}.weight": x for name, x in tensors.items()}
