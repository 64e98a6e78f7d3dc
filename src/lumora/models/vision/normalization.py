"""An image processor's settings for turning pixel values from 0 to 255 into a model's inputs."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lumora.models.checkpoints.settings import Settings


class PixelNormalization:
    def __init__(self, settings: Settings) -> None:
        rescales = settings.flag("do_rescale", default=True)
        self.scale = settings.number("rescale_factor", 1 / 255) if rescales else 1.0
        normalizes = settings.flag("do_normalize", default=True)
        self.mean = _by_channel(settings, "image_mean") if normalizes else 0.0
        self.std = _by_channel(settings, "image_std") if normalizes else 1.0

    def __call__(self, pixels: Any) -> Any:
        """For an array or a tensor whose last axis has the channels."""
        return ((pixels * self.scale).astype(np.float32) - self.mean) / self.std


def _by_channel(settings: Settings, name: str) -> NDArray[np.float32]:
    given = settings.get(name, 0.5)
    values = given if isinstance(given, list) else [given] * 3
    fits = len(values) == 3 and all(type(x) in (int, float) and math.isfinite(x) for x in values)
    settings.expect(fits, name, "a number, or one for each of 3 channels")
    settings.expect(name != "image_std" or min(values) > 0, name, "positive")
    return np.array(values, np.float32)
