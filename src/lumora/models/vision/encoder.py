"""The images of a prompt: their positions among its tokens, and the program that encodes them."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora.errors import LumoraError
from lumora.models.architectures.smolvlm import SmolVLM
from lumora.models.source import Source
from lumora.models.vision.preprocessing import ImageTiling

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(unsafe_hash=True)
class _ImageTile:
    """Tiles are equal if their pixels are, so a cached prefix tells images apart."""

    digest: bytes
    pixels: NDArray[np.uint8] = field(compare=False)
    embeddings: NDArray[np.float32] | None = field(default=None, compare=False)


class ImageToken(NamedTuple):
    """A position of a prompt that holds one row of a tile's embeddings, in place of a token."""

    tile: _ImageTile
    row: int


Prompt = list[int | ImageToken]


class VisionEncoder:
    """Turns the images of a prompt into embeddings, tile by tile, when a step first needs them.

    Nothing is read or compiled before the first image, so text alone pays nothing.
    """

    def __init__(self, network: SmolVLM, source: Source, **options: Any) -> None:
        self._network, self._source, self._config = network, source, network.config
        self.token_id = network.config.image_token_id
        self._encode = lm.compile(self._encode_tile, **options)

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        """The compiled encoder, and example arguments for it."""
        size = self._config.vision.image_size
        return self._encode, (np.zeros((size, size, 3), np.uint8),)

    def expand(self, ids: list[int], images: Sequence[Image]) -> list[int]:
        """`ids`, with each image's one token replaced by those of all its tiles."""
        if (count := ids.count(self.token_id)) != len(images):
            raise LumoraError(
                f"the prompt marks {count} place(s) with <image>, but has {len(images)} image(s): "
                "give one image for each. A chat template writes <image> itself"
            )
        placeholders = map(self._placeholder_ids, images)
        return [
            x for token in ids for x in (next(placeholders) if token == self.token_id else [token])
        ]

    def fill(self, expanded: list[int], images: Sequence[Image]) -> Prompt:
        """Replaces each placeholder of `expand` with an `ImageToken`. No tile is encoded yet."""
        encode, arguments = self.program()
        encode.prepare(*arguments)
        tiles = [
            _ImageTile(hashlib.sha256(pixels.data).digest(), pixels)
            for image in images
            for pixels in self.tiling.tiles(image)
        ]
        rows = range(self._config.tokens_per_tile)
        image_tokens = (ImageToken(tile, row) for tile in tiles for row in rows)
        return [next(image_tokens) if token == self.token_id else token for token in expanded]

    def prepare_step(self, chunk: Prompt) -> list[int]:
        """Gives the network the image embeddings of a step. Returns its ids, with -1 for those."""
        image_tokens = {i: x for i, x in enumerate(chunk) if isinstance(x, ImageToken)}
        if image_tokens:
            embeddings = np.zeros_like(self._network.image_embeddings.array)
            for index, (tile, row) in image_tokens.items():
                if tile.embeddings is None:
                    tile.embeddings = np.asarray(self._encode(tile.pixels))
                embeddings[index] = tile.embeddings[row]
            self._network.image_embeddings.value = lm.asarray(embeddings)
        return [-1 if isinstance(x, ImageToken) else x for x in chunk]

    @cached_property
    def tiling(self) -> ImageTiling:
        """Reading this downloads the image processor's settings."""
        config = self._config
        return ImageTiling(self._source, config.vision.image_size, config.tokens_per_tile)

    def _encode_tile(self, pixels: lm.Tensor) -> lm.Tensor:
        return self._network.encode_tile(self.tiling.normalization(pixels.astype(lm.float32)))

    def _placeholder_ids(self, image: Image) -> list[int]:
        encode, text = self._source.tokenizer.encode, self.tiling.text(image)
        ids = encode(text)[len(encode("")) :]  # Without a BOS token.
        if ids.count(self.token_id) != text.count("<image>"):
            raise LumoraError(
                f"the tokenizer of {self._source.name} does not give <image> the id "
                f"{self.token_id}: take the tokenizer and config.json from the same model"
            )
        return ids
