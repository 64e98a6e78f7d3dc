"""A ResNet checkpoint's preprocessing: scale the shorter side, crop the centre and standardise."""

import numpy as np
from numpy.typing import NDArray

from lumora.errors import LumoraError
from lumora.models.checkpoints.settings import Settings
from lumora.models.vision.images import MAX_PIXELS, ImageInput, read_image
from lumora.models.vision.normalization import PixelNormalization

_NO_CROP_SIZE = 384  # From this size on, the whole image is squeezed into the square.


class CentreCrop:
    """Names and defaults are those of Transformers' `ConvNextImageProcessor`."""

    def __init__(self, settings: Settings) -> None:
        processors = (f"ConvNextImageProcessor{suffix}" for suffix in ("", "Fast", "Pil"))
        settings.only("image_processor_type", *processors)
        settings.only("feature_extractor_type", "ConvNextFeatureExtractor")
        settings.only("do_resize", True)
        settings.only("do_center_crop", False)
        settings.only("do_pad", False)
        if isinstance(settings.get("size"), dict):
            self.size = settings.section("size").size("shortest_edge")
        else:
            self.size = settings.size("size", _NO_CROP_SIZE)
        self._crop_pct = settings.number("crop_pct", 0.875)
        settings.expect(self._crop_pct <= 1, "crop_pct", "at most 1")
        self._resample = settings.only("resample", 3, 0, 1, 2, 4, 5)  # Pillow's filters.
        self._normalize = PixelNormalization(settings)

    def __call__(self, given: ImageInput) -> NDArray[np.float32]:
        """`[3, size, size]`."""
        image, size = read_image(given), self.size
        width = height = size
        if size < _NO_CROP_SIZE:
            shorter = int(size / self._crop_pct)
            width, height = (int(shorter * side / min(image.size)) for side in image.size)
        if width * height > MAX_PIXELS:
            shape = f"{image.width} x {image.height}"
            raise LumoraError(f"an image of {shape} is too long and thin to scale: crop it first")
        left, top = (width - size) // 2, (height - size) // 2
        image = image.resize((width, height), self._resample)
        centre = np.asarray(image.crop((left, top, left + size, top + size)))
        return np.ascontiguousarray(self._normalize(centre).transpose(2, 0, 1))
