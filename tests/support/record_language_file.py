"""How `fixtures/language-v1.*` were made. They stand for users' files: never make them again.

For a new layout, run `python -m support.record_language_file STEM` in `tests`, with a new stem.
"""

import json
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from support.tiny_gguf import _metadata, logits_of, write
from support.tiny_llama import TEMPLATE
from tokenizers import pre_tokenizers

import lumora as lm
from lumora import models

TYPES = {"token_embd": "Q8_0", "attn_q": "Q4_0", "attn_k": "Q5_1", "attn_v": "Q5_0"}
TYPES |= {"attn_output": "Q4_K", "ffn_gate": "Q8_0", "ffn_up": "Q8_0", "ffn_down": "Q6_K"}
# gguf cannot round to these, so they are random bits with small numbers in their float16 fields.
HALVES = {"Q4_K": {0: 2e-4, 2: 1.5e-3}, "Q6_K": {208: 5e-5}}


def _stored(x, kind):
    if kind.name not in HALVES:
        return gguf.quants.quantize(x, kind)
    shape = gguf.quants.quant_shape_to_byte_shape(x.shape, kind)
    raw = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    for at, value in HALVES[kind.name].items():
        raw[:, at : at + 2] = np.array([value], np.float16).view(np.uint8)
    return raw


def main(stem):
    torch.manual_seed(0)
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<s>", "<|end|>", "Hi"]
    sizes = dict(hidden_size=32, intermediate_size=256, num_hidden_layers=1, head_dim=32)
    sizes |= dict(num_attention_heads=8, num_key_value_heads=2, max_position_embeddings=64)
    config = transformers.Qwen3Config(
        vocab_size=len(tokens), tie_word_embeddings=True, initializer_range=0.1, **sizes
    )
    peer = transformers.Qwen3ForCausalLM(config).eval()
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 1), []
    for key, parameter in peer.named_parameters():
        name, x = names.get_name(key, try_suffixes=(".weight",)), parameter.detach().numpy()
        kind = gguf.GGMLQuantizationType[TYPES.get(name.split(".")[-2], "F32")]
        stored = _stored(x + 0.2 * torch.randn(x.shape).numpy() if x.ndim == 1 else x, kind)
        x[...] = gguf.quants.dequantize(stored, kind)
        tensors.append((name, stored, kind))
    vocabulary = dict(model="gpt2", tokens=tokens, token_type=[1] * 256 + [3, 3, 1], merges=["H i"])
    vocabulary |= dict(bos_token_id=256, eos_token_id=257)
    metadata = {f"qwen3.{key}": x for key, x in _metadata(config).items() if x is not None}
    metadata |= {f"tokenizer.ggml.{key}": x for key, x in vocabulary.items()}
    metadata["tokenizer.chat_template"] = TEMPLATE
    with tempfile.TemporaryDirectory() as folder:
        path = write(Path(folder, "model.gguf"), "qwen3", metadata, tensors)
        lm.export(models.load(path, device="reference", context=32), f"{stem}.lumora")
    spelled = ["<s>", *"user:\u0120", "Hi", "<|end|>", *"assistant:"]
    ids = [tokens.index(x) for x in spelled]
    logits = logits_of(peer, ids)[-1].astype(float).round(5).tolist()
    Path(f"{stem}.json").write_text(json.dumps({"ids": ids, "last_logits": logits}) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
