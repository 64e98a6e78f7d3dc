"""Presents a GGUF file through the same interface as a checkpoint's folder."""

import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from lumora.errors import LumoraError
from lumora.models.checkpoints.settings import Settings
from lumora.models.gguf.header import GgufHeader
from lumora.models.gguf.tensors import FLOATS, GgufWeights
from lumora.models.gguf.translation import translate
from lumora.models.gguf.vocabulary import GgufVocabulary, read_vocabulary
from lumora.models.layers.config import DecoderConfig
from lumora.models.source import Source
from lumora.models.text.tokenizer import Tokenizer
from lumora.models.text.tokenizer_files import TemplateSource, TokenizerFiles

_TEMPLATE = "tokenizer.chat_template"
_TEMPLATE_KEYS = {"default": _TEMPLATE, "tool_use": f"{_TEMPLATE}.tool_use"}


class GgufSource(Source):
    has_adapter_files = False  # Other files in its folder have nothing to do with it.

    def __init__(self, name_or_path: str | os.PathLike[str], shards: list[Path]) -> None:
        self.name, self.folder, self.is_remote = os.fspath(name_or_path), shards[0].parent, False
        self._header = GgufHeader(shards)
        self.is_quantized = any(x.kind not in FLOATS for x in self._header.tensors.values())

    @cached_property
    def config(self) -> Settings:
        return translate(self._header)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        vocabulary = self._vocabulary
        if not vocabulary["tokenizer"]:
            raise LumoraError(f"{self.name} has no vocabulary: choose another file, or give it ids")
        path, steps = self._header.paths[0], tokenizers.Tokenizer.from_str(vocabulary["tokenizer"])
        templates = {name: TemplateSource(x, path) for name, x in self._templates().items() if x}
        return Tokenizer(path, files=TokenizerFiles(steps, vocabulary["special"], templates))

    @cached_property
    def generation_config(self) -> Settings:
        """The sampling metadata, under the names that llama.cpp's converter took it from."""
        metadata, prefix = self._header.metadata, "general.sampling."
        keys = [key for key in metadata.values if key.startswith(prefix)]
        values = {key.removeprefix(prefix): metadata.values[key] for key in keys}
        if "temp" in values:
            values["temperature"] = values.pop("temp")
        return Settings(metadata.path, values)

    def eos_ids(self) -> frozenset[int]:
        return frozenset(self._vocabulary["end_ids"])

    def tensors(self, config: DecoderConfig) -> dict[str, Any]:
        weights = GgufWeights(self._header, config.head_dim)
        self.eos_ids()  # So that a bad vocabulary is refused before the slow work on matrices.
        selected = config.select(weights)
        weights.refuse_unread()
        return selected

    def side_files(self) -> dict[str, bytes]:
        """The settings and tokenizer files that a checkpoint's folder would hold."""
        vocabulary = self._vocabulary
        generation = self.generation_config.values | {"eos_token_id": vocabulary["end_ids"]}
        texts = {
            "config.json": json.dumps(self.config.values),
            "generation_config.json": json.dumps(generation),
        }
        if vocabulary["tokenizer"]:
            named = [{"name": name, "template": x} for name, x in self._templates().items()]
            settings = {**vocabulary["special"], "chat_template": named}
            texts["tokenizer.json"] = vocabulary["tokenizer"]
            texts["tokenizer_config.json"] = json.dumps(settings)
        return {name: text.encode() for name, text in texts.items()}

    def _templates(self) -> dict[str, str]:
        metadata = self._header.metadata
        for key in _TEMPLATE_KEYS.values():
            metadata.expect(isinstance(metadata.get(key, ""), str), key, "text")
        return {name: metadata.get(key, "") for name, key in _TEMPLATE_KEYS.items()}

    @cached_property
    def _vocabulary(self) -> GgufVocabulary:
        header = self._header
        return header.cached_from_files(
            "vocabulary", lambda: read_vocabulary(header.with_vocabulary())
        )
