"""A loaded image classifier: from an image to its likeliest labels."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

import lumora as lm
from lumora.errors import LumoraError
from lumora.models.architectures import families
from lumora.models.checks import whole_number
from lumora.models.kinds import CLASSIFIER, SingleProgramModel
from lumora.models.source import Source
from lumora.models.vision.images import ImageInput, image_batch
from lumora.models.vision.preprocessing import CentreCrop

_MAX_BATCH = 64  # Images in one call of the exported graph.
_SINGLE_LABEL, _MULTI_LABEL = "single_label_classification", "multi_label_classification"


class Prediction(NamedTuple):
    label: str
    probability: float
    label_id: int


class Classifier(SingleProgramModel):
    """An image classifier, as `load` returns it."""

    kind = CLASSIFIER

    def __init__(self, source: Source, **options: Any) -> None:
        family = families.of(source, self.kind)
        config = family.config(source.config)
        self.labels: list[str] = config.labels
        # Labels that do not exclude each other each have a probability of their own.
        problem_type = source.config.only("problem_type", _SINGLE_LABEL, _MULTI_LABEL)
        are_exclusive = problem_type == _SINGLE_LABEL and len(self.labels) > 1
        self._crop = CentreCrop(source.settings("preprocessor_config.json"))
        self._shape = (3, self._crop.size, self._crop.size)
        weights = source.weights()
        network = family.network(config, weights)

        def score(pixels: lm.Tensor) -> tuple[lm.Tensor, lm.Tensor]:
            logits = network(pixels)
            return logits, lm.softmax(logits, axis=-1) if are_exclusive else lm.sigmoid(logits)

        self._score = lm.compile(score, **options)
        # The bucket of one image has the kernels that `classify` runs, and so their tuning records.
        batch = lm.Dim("batch", max=_MAX_BATCH, buckets=(1,))
        exported = lm.compile(score, dynamic={"pixels": {0: batch}}, device="reference")
        scores, example = ("batch", len(self.labels)), np.zeros((1, *self._shape), np.float32)
        signature = {"pixels": ("batch", *self._shape), "logits": scores, "probabilities": scores}
        super().__init__(source, weights, self._score, (example,), signature, exported=exported)

    def classify(self, image: ImageInput, *, top: int = 5) -> list[Prediction]:
        """The `top` likeliest labels for a file or a Pillow image, the likeliest first."""
        top = whole_number("top", top, 1)
        probabilities = np.asarray(self._score(self.pixels(image))[1])[0]
        if not np.isfinite(probabilities).all():
            raise LumoraError("the model gave logits that are not finite: check its weight files")
        best = np.argsort(-probabilities, kind="stable")[:top].tolist()
        return [Prediction(self.labels[i], float(probabilities[i]), i) for i in best]

    def pixels(self, image: ImageInput) -> NDArray[np.float32]:
        """An image after the checkpoint's preprocessing: `[1, 3, size, size]`."""
        return self._crop(image)[None]

    def logits(self, pixels: ArrayLike) -> NDArray[np.float32]:
        """`[batch, len(labels)]` for `[batch, 3, size, size]`. A new batch size compiles again."""
        return np.asarray(self._score(image_batch("pixels", pixels, self._shape))[0])
