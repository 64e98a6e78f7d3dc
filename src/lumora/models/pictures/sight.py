"""Images in a prompt: their places among the tokens, and the program that encodes their tiles."""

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
from lumora.models.checkpoints.source import Source
from lumora.models.pictures.tiling import Tiling

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(unsafe_hash=True)
class _Tile:
    """Tiles are equal if their pixels are, so a cached prefix tells images apart."""

    digest: bytes
    pixels: NDArray[np.uint8] = field(compare=False)
    embeddings: NDArray[np.float32] | None = field(default=None, compare=False)


class Patch(NamedTuple):
    """A position of a prompt that holds a part of a tile, in place of a token."""

    tile: _Tile
    row: int


class Sight:
    """Nothing is read or compiled before the first image, so text alone pays nothing."""

    def __init__(self, network: SmolVLM, source: Source, **options: Any) -> None:
        self._network, self._source, self._config = network, source, network.config
        self.token_id = network.config.image_token_id
        self._encode = lm.compile(self._look, **options)

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        """The compiled encoder, and arguments for it."""
        size = self._config.vision.image_size
        return self._encode, (np.zeros((size, size, 3), np.uint8),)

    def read_settings(self) -> None:
        """Have the source fetch what images will need."""
        self._tiling  # noqa: B018

    def expand(self, ids: list[int], images: Sequence[Image]) -> list[int]:
        """`ids`, with each image's one token replaced by those of all its tiles."""
        if (count := ids.count(self.token_id)) != len(images):
            raise LumoraError(
                f"the prompt marks {count} place(s) with <image>, but has {len(images)} image(s): "
                "give one for each. A chat template writes the marks itself"
            )
        spelled = map(self._spell, images)
        return [x for token in ids for x in (next(spelled) if token == self.token_id else [token])]

    def fill(self, expanded: list[int], images: Sequence[Image]) -> list[int | Patch]:
        """What `expand` gave, with the images in their places. No tile is encoded yet."""
        encode, arguments = self.program()
        encode.prepare(*arguments)
        tiles = [
            _Tile(hashlib.sha256(pixels.data).digest(), pixels)
            for image in images
            for pixels in self._tiling.tiles(image)
        ]
        rows = range(self._config.tokens_per_tile)
        patches = (Patch(tile, row) for tile in tiles for row in rows)
        return [next(patches) if token == self.token_id else token for token in expanded]

    def show(self, chunk: Sequence[int | Patch]) -> list[int]:
        """Hand the network the patches of its next step, and give that step's tokens."""
        if patches := {i: x for i, x in enumerate(chunk) if isinstance(x, Patch)}:
            seen = np.zeros_like(self._network.seen.array)
            for place, (tile, row) in patches.items():
                if tile.embeddings is None:
                    tile.embeddings = np.asarray(self._encode(tile.pixels))
                seen[place] = tile.embeddings[row]
            self._network.seen.value = lm.asarray(seen)
        return [-1 if isinstance(x, Patch) else x for x in chunk]

    @cached_property
    def _tiling(self) -> Tiling:
        return Tiling(self._source, self._config.vision.image_size, self._config.tokens_per_tile)

    def _look(self, pixels: lm.Tensor) -> lm.Tensor:
        return self._network.look(self._tiling.normalised(pixels))

    def _spell(self, image: Image) -> list[int]:
        encode, text = self._source.tokenizer.encode, self._tiling.text(image)
        ids = encode(text)[len(encode("")) :]  # Without a BOS token.
        if ids.count(self.token_id) != text.count("<image>"):
            raise LumoraError(
                f"the tokenizer of {self._source.name} does not give <image> the id "
                f"{self.token_id}: take the tokenizer and config.json from the same model"
            )
        return ids
