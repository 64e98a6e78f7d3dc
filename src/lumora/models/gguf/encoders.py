"""Presents a GGUF file of the architecture `bert` as a sentence-transformers checkpoint.

llama.cpp's converter writes all of BERT's relatives under that name. It drops the unused first
positions of RoBERTa and XLM-R, which leaves a BERT. Only DistilBERT differs: it has no token types.
"""

import json
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora.errors import LumoraError
from lumora.models.checkpoints.memory_folder import memory_folder
from lumora.models.checkpoints.settings import damaged
from lumora.models.checkpoints.weights import Weights
from lumora.models.gguf.encoder_vocabulary import read_encoder_vocabulary
from lumora.models.gguf.header import EMBEDDING, GgufHeader
from lumora.models.gguf.tensors import FLOATS
from lumora.models.layers.quantized import Planes
from lumora.models.quantization.cache import cached_planes
from lumora.models.source import Source

_TOKEN_TYPES, _POOLER, _CLASSIFIER = "token_types.weight", "cls.weight", "cls.output.weight"
# llama.cpp's pooling types. 0 is none, for which sentence-transformers defaults to the mean.
_POOLINGS = {0: "mean", 1: "mean", 2: "cls", 3: "lasttoken"}
# For each of the file's names, those of BERT and of DistilBERT.
_NAMES = {
    "token_embd": ("embeddings.word_embeddings",) * 2,
    "position_embd": ("embeddings.position_embeddings",) * 2,
    "token_types": ("embeddings.token_type_embeddings",) * 2,
    "token_embd_norm": ("embeddings.LayerNorm",) * 2,
    "blk": ("encoder.layer", "transformer.layer"),
    "attn_q": ("attention.self.query", "attention.q_lin"),
    "attn_k": ("attention.self.key", "attention.k_lin"),
    "attn_v": ("attention.self.value", "attention.v_lin"),
    "attn_output": ("attention.output.dense", "attention.out_lin"),
    "attn_output_norm": ("attention.output.LayerNorm", "sa_layer_norm"),
    "ffn_up": ("intermediate.dense", "ffn.lin1"),
    "ffn_down": ("output.dense", "ffn.lin2"),
    "layer_output_norm": ("output.LayerNorm", "output_layer_norm"),
    "cls": ("pooler.dense", "pre_classifier"),  # RoBERTa's head computes what BERT's pooler does.
    "cls_output": ("classifier",) * 2,
}
_SIZES = {
    "context_length": ("max_position_embeddings",) * 2,
    "embedding_length": ("hidden_size", "dim"),
    "feed_forward_length": ("intermediate_size", "hidden_dim"),
    "block_count": ("num_hidden_layers", "n_layers"),
    "attention.head_count": ("num_attention_heads", "n_heads"),
}
_FORMAT_VERSION = 1  # Raise it whenever the cached matrices change.
_ROWS_AT_ONCE = 1024  # Dequantised together, which bounds the temporaries.


def is_encoder(shards: list[Path]) -> bool:
    return GgufHeader(shards).metadata.get("general.architecture") == "bert"


class GgufEncoderSource(Source):
    has_adapter_files = False  # Other files in its folder have nothing to do with it.

    def __init__(self, name_or_path: str | os.PathLike[str], shards: list[Path]) -> None:
        self.name, self.is_remote = os.fspath(name_or_path), False
        self._header = header = GgufHeader(shards)
        files = _settings_files(header)
        texts = {name: json.dumps(values) for name, values in files.items()}
        texts |= header.cached_from_files(
            "encoder vocabulary", lambda: read_encoder_vocabulary(header.with_vocabulary())
        )
        self._files = {name: text.encode() for name, text in texts.items()}
        self.folder = memory_folder(shards[0], self._files)

    def side_files(self) -> dict[str, bytes]:
        return self._files

    def fetch(self, *files: str) -> None:
        """There is nothing to download."""

    def weights(self, name: str = "") -> Weights:
        return _EncoderWeights(self._header)


def _settings_files(header: GgufHeader) -> dict[str, Any]:
    metadata, tensors = header.metadata, header.tensors
    metadata.only("general.type", "model")
    metadata.only("bert.attention.causal", False)
    if EMBEDDING not in tensors or not tensors[EMBEDDING].shape:
        raise damaged(metadata.path, f"it lacks {EMBEDDING}")
    is_distilled = _TOKEN_TYPES not in tensors
    config: dict[str, Any] = {"model_type": "distilbert" if is_distilled else "bert"}
    config |= {names[is_distilled]: metadata.size(f"bert.{key}") for key, names in _SIZES.items()}
    config["vocab_size"] = tensors[EMBEDDING].shape[0]
    config["layer_norm_eps"] = metadata.number("bert.attention.layer_norm_epsilon")
    if not is_distilled:
        config["type_vocab_size"] = _rows(tensors[_TOKEN_TYPES].shape)
    if _POOLER in tensors or _CLASSIFIER in tensors:
        name = f"{'DistilBert' if is_distilled else 'Bert'}ForSequenceClassification"
        return {"config.json": config | {"architectures": [name], **_labels(header)}}
    # llama.cpp normalises every vector, and so the file does not say whether the model did.
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "path": path}
        for kind, path in (("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", ""))
    ]
    pooling = {"pooling_mode": _POOLINGS[metadata.only("bert.pooling_type", *_POOLINGS)]}
    return {"config.json": config, "modules.json": modules, "1_Pooling/config.json": pooling}


def _labels(header: GgufHeader) -> dict[str, Any]:
    metadata, key = header.metadata, "bert.classifier.output_labels"
    if _POOLER not in header.tensors or _CLASSIFIER not in header.tensors:
        raise LumoraError(
            f"{metadata.path} has only one of its classifier's two layers, since llama.cpp's "
            "converter drops BERT's pooler, so its scores would be wrong: use the original model"
        )
    count, labels = _rows(header.tensors[_CLASSIFIER].shape), metadata.get(key, [])
    fits = isinstance(labels, list) and len(labels) in (0, count)
    metadata.expect(fits, key, f"a list of {count} names")
    return {"num_labels": count, "id2label": dict(enumerate(labels))}


def _rows(shape: list[int]) -> int:
    """A matrix of one row may be stored as a vector."""
    return shape[0] if len(shape) > 1 else 1


class _EncoderWeights(Weights):
    """Floats are mapped from the file. Quantised matrices are expanded once, into the cache."""

    def __init__(self, header: GgufHeader) -> None:
        self._header, self._path, self.viewed = header, header.paths[0], {}
        column, self._stored_names = _TOKEN_TYPES not in header.tensors, {}
        for stored in header.tensors:
            parts = stored.replace("cls.output.", "cls_output.").split(".")
            name = ".".join(_NAMES[x][column] if x in _NAMES else x for x in parts)
            self._stored_names[name] = stored

    def __contains__(self, name: str) -> bool:
        return name in self._stored_names

    def view(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        if name not in self:
            raise damaged(self._path, f"it lacks the tensor that Transformers calls {name}")
        stored = self._stored_names[name]
        kind, found, *_ = self._header.tensors[stored]
        if shape not in (tuple(found), (1, *found)):
            cause = f"{stored} has the shape {tuple(found)}, but the metadata implies {shape}"
            raise damaged(self._path, cause)
        is_float = kind in FLOATS
        x = self._header.raw(stored).view(FLOATS[kind]) if is_float else self._expanded[stored][""]
        self.viewed[name] = x.reshape(shape)
        return self.viewed[name]

    def refuse_unread(self) -> None:
        if unread := [x for name, x in self._stored_names.items() if name not in self.viewed]:
            problem = f"the tensor {min(unread)} is not implemented for bert"
            raise LumoraError(f"{self._path}: {problem}: choose a file without it")

    @cached_property
    def _expanded(self) -> dict[str, Planes]:
        tensors = {name: x for name, x in self._header.tensors.items() if x.kind not in FLOATS}
        layouts = {name: {"": (tuple(x.shape), lm.float32)} for name, x in tensors.items()}
        key = "dequantised", _FORMAT_VERSION, list(tensors.items())
        return cached_planes(key, [self._header.raw(x) for x in tensors], layouts, self._chunks)

    def _chunks(self, name: str) -> Iterator[Planes]:
        import gguf  # Imported late, as a warm start does not need it.

        kind, shape, *_ = self._header.tensors[name]
        rows = np.asarray(self._header.raw(name)).reshape(_rows(shape), -1)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = rows[start : start + _ROWS_AT_ONCE]
            try:
                yield {"": gguf.quants.dequantize(some, gguf.GGMLQuantizationType[kind])}
            except NotImplementedError:
                problem = f"{name} is stored as {kind}, which is not implemented"
                raise LumoraError(f"{self._path}: {problem}: choose its Q8_0 or F16") from None
