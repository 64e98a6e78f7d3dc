"""Logits against Transformers, for each form that a Llama checkpoint takes."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.tiny_llama import (
    edit_json,
    random_ids,
    reference_greedy,
    reference_logits,
    relative_error,
    save_llama,
)

from lumora.models import load

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def error_of(folder, like=None):
    ids = random_ids(40)
    logits = load(folder, device="reference").logits(ids)
    assert logits.dtype == np.float32
    return relative_error(logits, reference_logits(like or folder, ids))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dtype": torch.bfloat16},
        {"dtype": torch.float16},
        {"num_key_value_heads": 4},
        {"num_key_value_heads": 1},
        {"head_dim": 40},
        {"attention_bias": True},
        {"mlp_bias": True},
        {"rms_norm_eps": 0.01},
        {"tie_word_embeddings": True},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 50.0, "factor": 4.0}},
        {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}},
    ],
    ids=str,
)
def test_settings(tmp_path, settings):
    assert error_of(save_llama(tmp_path, **settings)) < 1e-5


@pytest.mark.parametrize("scaling", [None, LLAMA3, {"type": "linear", "factor": 2.0}], ids=str)
def test_rope_settings_at_the_top_level(folder, scaling):
    edit_json(folder / "config.json", rope_parameters=None, rope_theta=500, rope_scaling=scaling)
    assert error_of(folder) < 1e-5


def test_only_indexed_shards_are_read(tmp_path):
    good = save_llama(tmp_path / "good", shard_size="40KB")
    littered = save_llama(tmp_path / "littered", shard_size="40KB")
    index = json.loads((good / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2
    for stray in ("model.fp16.safetensors", "model-00009-of-00009.safetensors"):
        save_file({"model.norm.weight": torch.zeros(32)}, littered / stray)
    (littered / "consolidated.safetensors").write_bytes(b"cut")
    assert error_of(littered, like=good) < 1e-5


@pytest.mark.parametrize("keep_embedding", [True, False])
def test_tied_embeddings_stored_as_the_head(tmp_path, keep_embedding):
    plain = save_llama(tmp_path / "plain", tie_word_embeddings=True)
    other = save_llama(tmp_path / "other", tie_word_embeddings=True)
    tensors = load_file(plain / "model.safetensors")
    assert "lm_head.weight" not in tensors
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    if not keep_embedding:
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, other / "model.safetensors")
    assert error_of(other, like=plain) < 1e-5


@pytest.mark.slow
def test_smollm2_agrees_with_transformers():
    model = load(SMOLLM2, threads=2)
    messages = [{"role": "user", "content": "Explain why the sky is blue, in a few sentences."}]
    ids = model.tokenizer.encode_chat(messages)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    assert ids == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert relative_error(model.logits(ids), reference_logits(SMOLLM2, ids)) < 1e-4
    tokens = model.generate(ids, max_tokens=64, ignore_eos=True)
    assert list(tokens) == reference_greedy(SMOLLM2, ids, 64)
