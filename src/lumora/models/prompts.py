"""From the ids and images that a caller gives to a checked prompt."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from lumora.errors import LumoraError
from lumora.models.architectures import families
from lumora.models.engine.encoder_step import EncoderInput
from lumora.models.layers.config import DecoderConfig
from lumora.models.vision.encoder import Prompt, VisionEncoder
from lumora.models.vision.images import read_image


@dataclass(frozen=True)
class PromptBuilder:
    config: DecoderConfig
    model_name: str
    context: int
    vision: VisionEncoder | None
    decoder_start: list[int]  # What an encoder-decoder's answer begins with.

    def request(
        self, ids: Any, images: Any = (), decoder_ids: Any = None
    ) -> tuple[Prompt, EncoderInput | None]:
        """What the decoder starts from, and the source if there is an encoder: it takes `ids`."""
        if self.config.encoder is None:
            if decoder_ids is not None:
                raise LumoraError(f"{self.model_name} has no encoder: leave decoder_ids out")
            return self.build(ids, images), None
        source, limit = self._expanded(ids, self._read(images)), self.config.encoder.positions
        if len(source) > limit:
            raise LumoraError(
                f"the prompt has {len(source)} tokens, but the encoder takes {limit}: shorten it"
            )
        start = self.build(self.decoder_start if decoder_ids is None else decoder_ids, ())
        return start, EncoderInput(np.array(source, np.int32), len(source))

    def from_text(self, ids: Any) -> list[int]:
        tokens = self._checked(ids)
        self._check_fit(len(tokens))
        return tokens

    def build(self, ids: Any, images: Any) -> Prompt:
        images = self._read(images)
        tokens = self._expanded(ids, images)
        self._check_fit(len(tokens), ", give fewer images" if images else "")
        return self.vision.fill(tokens, images) if self.vision and images else [*tokens]

    def positions(self, ids: Any, images: Any) -> int:
        return len(self._expanded(ids, self._read(images)))

    def _expanded(self, ids: Any, images: list[Any]) -> list[int]:
        tokens = self._checked(ids)
        return self.vision.expand(tokens, images) if self.vision else tokens

    def _read(self, images: Any) -> list[Any]:
        """`images` may be None, one image, or many."""
        if images is None:
            return []
        is_many = isinstance(images, Iterable) and not isinstance(images, str | bytes | os.PathLike)
        listed = list(images) if is_many else [images]
        if listed:
            families.require_images(self.config, self.model_name)
        return [read_image(image) for image in listed]

    def _check_fit(self, count: int, remedy: str = "") -> None:
        if count > self.context:
            limit = self.config.max_position_embeddings
            remedy += f", or set a larger context (up to {limit})" if count <= limit else ""
            raise LumoraError(
                f"the prompt has {count} tokens, but the context holds {self.context}: "
                f"shorten the prompt{remedy}"
            )

    def _checked(self, ids: Any) -> list[int]:
        vocabulary = self.config.vocab_size
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
            raise LumoraError(
                f"ids must be a list of token ids, not {type(ids).__name__}: "
                "model.tokenizer.encode(text) makes one"
            )
        tokens = list(ids)
        if not tokens:
            raise LumoraError("the prompt is empty: give it at least one token")
        for token in tokens:
            if not isinstance(token, Integral):
                kind = type(token).__name__
                raise LumoraError(f"ids holds a {kind}: give one flat list of whole numbers")
            if not 0 <= int(token) < vocabulary:
                raise LumoraError(
                    f"the token id {token} is outside the vocabulary (0 to {vocabulary - 1}): "
                    "use the tokenizer that belongs to this model"
                )
        return [int(token) for token in tokens]
