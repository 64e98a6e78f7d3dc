"""Transformers' image processors: a classifier's crop, SmolVLM's tiles, and normalisation."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lumora.errors import LumoraError
from lumora.models.checkpoints.settings import Settings
from lumora.models.source import Source
from lumora.models.vision.image_processors import read_image_processor
from lumora.models.vision.images import MAX_PIXELS, ImageInput, read_image

if TYPE_CHECKING:
    from PIL.Image import Image

_CONVNEXT_NO_CROP_SIZE = 384  # From this size on, the whole image is resized to the square.
_MAX_EDGE = 4096  # The processor scales no image beyond this.
_BOUNDARY, _GLOBAL, _TOKEN = "<fake_token_around_image>", "<global-img>", "<image>"
Size = tuple[int, int]  # Width, then height.


class PixelNormalization:
    """Turns pixel values from 0 to 255 into a model's inputs."""

    def __init__(self, settings: Settings) -> None:
        rescales = settings.flag("do_rescale", default=True)
        self.scale = settings.number("rescale_factor", 1 / 255) if rescales else 1.0
        normalizes = settings.flag("do_normalize", default=True)
        self.mean = _per_channel(settings, "image_mean") if normalizes else 0.0
        self.std = _per_channel(settings, "image_std") if normalizes else 1.0

    def __call__(self, pixels: Any) -> Any:
        """For an array or a tensor whose last axis has the channels."""
        return ((pixels * self.scale).astype(np.float32) - self.mean) / self.std


def _per_channel(settings: Settings, name: str) -> NDArray[np.float32]:
    given = settings.get(name, 0.5)
    values = given if isinstance(given, list) else [given] * 3
    fits = len(values) == 3 and all(type(x) in (int, float) and math.isfinite(x) for x in values)
    settings.expect(fits, name, "a number, or one for each of 3 channels")
    settings.expect(name != "image_std" or min(values) > 0, name, "positive")
    return np.array(values, np.float32)


class ImagePreprocessor:
    """Prepares an image for a classifier: resize, centre crop and normalisation."""

    def __init__(self, source: Source) -> None:
        name, settings = read_image_processor(source)
        settings.only("do_pad", False)
        settings.refuse("use_square_size")
        self._resample = settings.only("resample", 3, 0, 1, 2, 4, 5)  # Pillow's filters.
        self._normalize = PixelNormalization(settings)
        size = _size(settings, "size", settings.flag("default_to_square"))
        self._scaled = size if settings.flag("do_resize", default=True) else None
        crop = _size(settings, "crop_size", True) if settings.flag("do_center_crop") else size
        if name == "ConvNext":
            settings.only("do_resize", True)
            settings.only("do_center_crop", False)
            self._scaled, crop = _convnext_sizes(settings, size)
        if isinstance(crop, int) or not (self._scaled or settings.flag("do_center_crop")):
            raise LumoraError(
                f"{settings.path}: images of varying sizes are not implemented: choose a model "
                "with do_center_crop and a crop_size, or with do_resize to a height and a width"
            )
        self._crop = crop
        self.shape = 3, crop[1], crop[0]

    def __call__(self, given: ImageInput) -> NDArray[np.float32]:
        """`[3, height, width]`. A crop that is larger than the image is padded with black."""
        image, size = read_image(given), self._scaled
        if isinstance(size, int):
            width, height = (int(size * side / min(image.size)) for side in image.size)
        else:
            width, height = size or image.size
        if width * height > MAX_PIXELS:
            shape = f"{image.width} x {image.height}"
            raise LumoraError(f"an image of {shape} is too long and thin to scale: crop it first")
        left, top = (width - self._crop[0]) // 2, (height - self._crop[1]) // 2
        image = image.resize((width, height), self._resample)
        centre = np.asarray(image.crop((left, top, left + self._crop[0], top + self._crop[1])))
        return np.ascontiguousarray(self._normalize(centre).transpose(2, 0, 1))


def _size(settings: Settings, name: str, is_square: bool) -> Size | int:
    """A width and a height, or the length of the shorter side. A number may mean either."""
    given = settings.get(name)
    if isinstance(given, list) and len(given) == 2:
        given = {"height": given[0], "width": given[1]}
    elif not isinstance(given, dict):
        given = dict.fromkeys(("height", "width") if is_square else ("shortest_edge",), given)
    lengths = {key: x for key, x in given.items() if x is not None}
    is_valid = all(type(x) is int and 0 < x <= _MAX_EDGE for x in lengths.values())
    is_valid &= set(lengths) in ({"height", "width"}, {"shortest_edge"})
    settings.expect(is_valid, name, f"a height and a width, or a shortest_edge, up to {_MAX_EDGE}")
    return lengths.get("shortest_edge") or (lengths["width"], lengths["height"])


def _convnext_sizes(settings: Settings, size: Size | int) -> tuple[Size | int, Size]:
    """What to scale to, and what to crop: the crop is `crop_pct` of the shorter side."""
    if not isinstance(size, int):
        raise LumoraError(f"{settings.path}: size must have a shortest_edge for ConvNext: add one")
    crop_pct = settings.number("crop_pct", 0.875)
    settings.expect(crop_pct <= 1, "crop_pct", "at most 1")
    scaled = int(size / crop_pct) if size < _CONVNEXT_NO_CROP_SIZE else (size, size)
    return scaled, (size, size)


class ImageTiling:
    """Cuts an image into square tiles and marks them in a prompt, as `Idefics3ImageProcessor`."""

    def __init__(self, source: Source, tile: int, tokens_per_tile: int) -> None:
        self._tile, self._tokens_per_tile = tile, tokens_per_tile
        outer = source.settings("processor_config.json", optional=True)
        fits = outer.size("image_seq_len", tokens_per_tile) == tokens_per_tile
        outer.expect(fits, "image_seq_len", f"{tokens_per_tile}, as config.json implies")
        # Transformers 5 nests these settings, which used to have a file of their own.
        settings = outer.section("image_processor")
        if not settings.values:
            settings = source.settings("preprocessor_config.json")
        fits = settings.section("max_image_size").size("longest_edge", 364) == tile
        settings.expect(fits, "max_image_size", f"the vision model's image_size, {tile}")
        self._splits, self._longest = settings.flag("do_image_splitting", default=True), None
        if settings.flag("do_resize", default=True):
            size = settings.section("size")
            size.only("height", None)
            self._longest = size.size("longest_edge", 4 * 364)
            size.expect(self._longest <= _MAX_EDGE, "longest_edge", f"at most {_MAX_EDGE}")
        self._resample = settings.only("resample", 1, 0, 2, 3, 4, 5)  # Pillow's filters.
        self.normalization = PixelNormalization(settings)

    def text(self, image: Image) -> str:
        """What takes the place of the image's one token in the prompt."""
        columns, rows = (length // self._tile for length in self._sizes(image.size)[-1])
        tokens = _TOKEN * self._tokens_per_tile
        whole = f"{_BOUNDARY}{_GLOBAL}{tokens}{_BOUNDARY}"
        if rows * columns == 1:
            return whole
        lines = (
            "".join(f"{_BOUNDARY}<row_{row}_col_{col}>{tokens}" for col in range(1, columns + 1))
            for row in range(1, rows + 1)
        )
        return "\n".join(lines) + "\n\n" + whole

    def tiles(self, image: Image) -> list[NDArray[np.uint8]]:
        """Each `[tile, tile, 3]`, row by row. If there are several, the whole image follows."""
        for size in self._sizes(image.size):
            image = image.resize(size, self._resample)
        pixels, tile = np.asarray(image), self._tile
        tiles = [
            np.ascontiguousarray(pixels[top : top + tile, left : left + tile])
            for top in range(0, image.height, tile)
            for left in range(0, image.width, tile)
        ]
        if len(tiles) > 1:
            tiles.append(np.asarray(image.resize((tile, tile), self._resample)))
        return tiles

    def _sizes(self, size: Size) -> list[Size]:
        """Each size that an image is scaled to, in turn. The last is a whole number of tiles."""
        sizes, tile = [], self._tile
        if self._longest:
            size = _with_longest(size, self._longest, multiple=2, minimum=1)
            sizes.append(size)
        if not self._splits:
            return [*sizes, (tile, tile)]
        longest = math.ceil(max(size) / tile) * tile
        return [*sizes, _with_longest(size, longest, multiple=tile, minimum=tile)]


def _with_longest(size: Size, longest: int, multiple: int, minimum: int) -> Size:
    """The other edge is rounded down as the processor rounds it, and then up to a `multiple`."""
    width, height = size
    other = int(longest / (width / height) if width >= height else longest * (width / height))
    other = max(math.ceil(other / multiple) * multiple, minimum)
    return (longest, other) if width >= height else (other, longest)
