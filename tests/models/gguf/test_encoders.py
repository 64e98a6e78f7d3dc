"""Encoders and classifiers in GGUF files, against the checkpoints that they were made from."""

import json

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from support.tiny_families import assert_agrees, edit, list_modules, save_relative
from support.tiny_gguf import write
from transformers import AutoConfig

import lumora as lm
from lumora import LumoraError, models

TEXTS = ["a cat", " The dogs  ran under a bridge. ", "the cat sat on the mat and then " * 4]


def vocabulary(folder):
    steps = json.loads((folder / "tokenizer.json").read_text())
    model, control = steps["model"], {x["content"] for x in steps["added_tokens"]}
    if model["type"] == "Unigram":
        tokens, scores = map(list, zip(*model["vocab"], strict=True))
        values = {"model": "t5", "tokens": tokens, "scores": scores}
    elif model["type"] == "BPE":
        values = {"model": "gpt2", "pre": "roberta-bpe", "tokens": list(model["vocab"])}
        values["merges"] = [" ".join(pair) for pair in model["merges"]]
    else:
        marked = [x if x in control else f"▁{x}".removeprefix("▁##") for x in model["vocab"]]
        values = {"model": "bert", "tokens": marked}
    values["token_type"] = [3 if x in control else 1 for x in values["tokens"]]
    return {f"tokenizer.ggml.{key}": x for key, x in values.items()}


def convert(folder, kind=Type.F32, metadata=()):
    """As llama.cpp's converter does. The checkpoint is given the file's rounded weights."""
    config, weights = AutoConfig.from_pretrained(folder), load_file(folder / "model.safetensors")
    unused = 2 if "roberta" in config.model_type else 0
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config.num_hidden_layers), []
    for key, x in weights.items():
        name = key.removeprefix(f"{config.model_type.removeprefix('xlm-')}.")
        if name.startswith("pooler."):
            continue
        if name in ("classifier.weight", "classifier.bias"):
            name = name.replace(".", ".out_proj.")
        name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        own = kind if x.ndim == 2 and name.startswith(("blk.", "token_embd.")) else Type.F32
        stored = gguf.quants.quantize(x, own)
        weights[key] = gguf.quants.dequantize(stored, own)
        stored = stored[unused:] if name.startswith("position") else stored
        tensors.append((name, stored[0] if stored.shape[:-1] == (1,) else stored, own))
    save_file(weights, folder / "model.safetensors")
    sizes = {
        "context_length": config.max_position_embeddings - unused,
        "embedding_length": config.hidden_size,
        "feed_forward_length": getattr(config, "intermediate_size", None) or config.hidden_dim,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.layer_norm_epsilon": getattr(config, "layer_norm_eps", 1e-12),
        "attention.causal": False,
    }
    stated = {f"bert.{key}": x for key, x in (sizes | dict(metadata)).items()}
    return write(folder / "model.gguf", "bert", stated | vocabulary(folder), tensors)


@pytest.mark.parametrize(
    ("model_type", "kind", "pooling_type", "mode"),
    [
        ("bert", Type.Q8_0, 2, "cls"),
        ("xlm-roberta", Type.F16, 1, "mean"),
        ("distilbert", Type.Q4_0, 3, "lasttoken"),
    ],
)
def test_an_embedder_and_its_exported_file(tmp_path, model_type, kind, pooling_type, mode):
    wide = {"hidden_dim" if model_type == "distilbert" else "intermediate_size": 64}
    save_relative(tmp_path, model_type, hidden_size=32, **wide)
    path = convert(tmp_path, kind, {"pooling_type": pooling_type})
    lm.export(models.load(path, device="reference"), tmp_path / "model.lumora")
    list_modules(tmp_path, "Pooling", "Normalize")
    (tmp_path / "1_Pooling").mkdir()
    edit(tmp_path / "1_Pooling/config.json", embedding_dimension=32, pooling_mode=mode)
    expected = SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS)
    for file in (path, tmp_path / "model.lumora"):
        assert_agrees(models.load(file, device="reference").embed(TEXTS, truncate=True), expected)


@pytest.mark.parametrize("model_type", ["xlm-roberta", "roberta", "distilbert"])
def test_a_reranker(tmp_path, model_type):
    save_relative(tmp_path, model_type, ["fit"], type_vocab_size=1, layer_norm_eps=0.01)
    model = models.load(
        convert(tmp_path, metadata={"classifier.output_labels": ["fit"]}), device="reference"
    )
    expected = CrossEncoder(str(tmp_path), device="cpu").predict([("a dog", x) for x in TEXTS])
    found = sorted(model.rerank("a dog", TEXTS, truncate=True))
    assert_agrees(np.array([x.score for x in found]), expected)
    assert model.labels == ["fit"]


@pytest.mark.parametrize(
    ("labels", "metadata", "message"),
    [
        ("a", {}, "drops BERT's pooler"),
        (None, {"attention.causal": True}, "bert.attention.causal"),
        (None, {"pooling_type": 4}, "bert.pooling_type"),
        (None, {"feed_forward_length": 8}, "blk.0.ffn_up.weight has the shape"),
        (None, {"block_count": 1}, "the tensor blk.1.attn_k.bias is not implemented"),
    ],
)
def test_a_file_that_would_give_wrong_results_is_refused(tmp_path, labels, metadata, message):
    path = convert(save_relative(tmp_path, "bert", labels), metadata=metadata)
    with pytest.raises(LumoraError, match=message):
        models.load(path, device="reference")
