"""A loaded image classifier: from an image to its likeliest labels."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import lumora as lm
from lumora.models.architecture_choice import family_of
from lumora.models.checks import whole_number
from lumora.models.kinds import CLASSIFIER, MAX_CALL_ROWS, SingleProgramModel
from lumora.models.labels import Prediction, likeliest, probabilities, read_labels
from lumora.models.source import Source
from lumora.models.vision.images import ImageInput, image_batch
from lumora.models.vision.preprocessing import ImagePreprocessor


class Classifier(SingleProgramModel):
    """An image classifier, as `load` returns it."""

    kind = CLASSIFIER

    def __init__(self, source: Source, **options: Any) -> None:
        family = family_of(source, self.kind)
        config = family.config(source.config)
        self.labels: list[str] = read_labels(source.config)
        self._preprocess = ImagePreprocessor(source)
        self._shape = self._preprocess.shape
        weights = source.weights()
        network = family.network(config, weights)

        def score(pixels: lm.Tensor) -> tuple[lm.Tensor, lm.Tensor]:
            logits = network(pixels)
            return logits, probabilities(source.config, logits)

        self._score = lm.compile(score, **options)
        # The bucket of one image has the kernels that `classify` runs, and so their tuning records.
        batch = lm.Dim("batch", max=MAX_CALL_ROWS, buckets=(1,))
        exported = lm.compile(score, dynamic={"pixels": {0: batch}}, device="reference")
        scores, example = ("batch", len(self.labels)), np.zeros((1, *self._shape), np.float32)
        signature = {"pixels": ("batch", *self._shape), "logits": scores, "probabilities": scores}
        super().__init__(source, weights, self._score, (example,), signature, exported=exported)

    def classify(self, image: ImageInput, *, top: int = 5) -> list[Prediction]:
        """The `top` likeliest labels for a file or a Pillow image, the likeliest first."""
        top = whole_number("top", top, 1)
        return likeliest(self.labels, self.scores(image)[1], top)

    def scores(self, image: ImageInput) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The logit and the probability of each of `labels`."""
        logits, probabilities = self._score(self.pixels(image))
        return np.asarray(logits)[0], np.asarray(probabilities)[0]

    def pixels(self, image: ImageInput) -> NDArray[np.float32]:
        """An image after the checkpoint's preprocessing: `[1, 3, height, width]`."""
        return self._preprocess(image)[None]

    def logits(self, pixels: ArrayLike) -> NDArray[np.float32]:
        """`[batch, len(labels)]` for such pixels. A new batch size compiles again."""
        return np.asarray(self._score(image_batch("pixels", pixels, self._shape))[0])
