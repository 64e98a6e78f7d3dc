"""A loaded image classifier: from a picture to its likeliest labels."""

import os
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

import lumora as lm
from lumora.errors import LumoraError
from lumora.models import kinds
from lumora.models.architectures.resnet import ResNet, ResNetConfig
from lumora.models.checkpoints.opening import open_source
from lumora.models.checkpoints.settings import Settings
from lumora.models.checkpoints.source import Source
from lumora.models.checks import whole_number
from lumora.models.one_program import OneProgram
from lumora.models.pictures.cropping import CentreCrop
from lumora.models.pictures.images import Picture, image_batch

_MOST_ROWS = 64  # In one call of the exported graph.
_PROBLEMS = ("single_label_classification", "multi_label_classification")


class Prediction(NamedTuple):
    label: str
    probability: float
    label_id: int


def load_classifier(
    name_or_path: str | os.PathLike[str],
    *,
    device: str = "cpu",
    threads: int | None = None,
    search: float | None = None,
) -> "Classifier":
    """Load and compile a ResNet."""
    return Classifier(open_source(name_or_path), device=device, threads=threads, search=search)


class Classifier(OneProgram):
    """An image classifier, as `load` gives it."""

    _kind, _batch = kinds.CLASSIFIER, "batch"

    def __init__(self, source: Source, **options: Any) -> None:
        kinds.require(source, self._kind)
        config = ResNetConfig(source.config)
        self._source, self.labels = source, _labels(source.config)
        # Labels that do not exclude each other each have a probability of their own.
        are_rivals = source.config.only("problem_type", *_PROBLEMS) == _PROBLEMS[0]
        are_rivals = are_rivals and len(self.labels) > 1
        source.fetch("preprocessor_config.json")
        self._crop = CentreCrop(Settings.read(source.folder / "preprocessor_config.json"))
        self._weights = source.weights()
        network = ResNet(config, self._weights, len(self.labels))

        def score(pixels: lm.Tensor) -> tuple[lm.Tensor, lm.Tensor]:
            logits = network(pixels)
            return logits, lm.softmax(logits, axis=-1) if are_rivals else lm.sigmoid(logits)

        self._shape = (3, self._crop.size, self._crop.size)
        self._score, scores = score, ("batch", len(self.labels))
        self._ports = {"pixels": ("batch", *self._shape), "logits": scores, "probabilities": scores}
        self._prepare(lm.compile(score, **options), np.zeros((1, *self._shape), np.float32))

    def classify(self, image: Picture, *, top: int = 5) -> list[Prediction]:
        """The `top` likeliest labels for a file or a Pillow image, the likeliest first."""
        top = whole_number("top", top, 1)
        chances = np.asarray(self._program(self.pixels(image))[1])[0]
        if not np.isfinite(chances).all():
            raise LumoraError("the model gave logits that are not finite: check its weight files")
        best = np.argsort(-chances, kind="stable")[:top].tolist()
        return [Prediction(self.labels[i], float(chances[i]), i) for i in best]

    def pixels(self, image: Picture) -> NDArray[np.float32]:
        """A picture after the checkpoint's preprocessing: `[1, 3, size, size]`."""
        return self._crop(image)[None]

    def logits(self, pixels: ArrayLike) -> NDArray[np.float32]:
        """`[batch, len(labels)]` for `[batch, 3, size, size]`. A new batch size compiles again."""
        return np.asarray(self._program(image_batch("pixels", pixels, self._shape))[0])

    def _exported(self) -> Any:
        # The bucket of one row has the regions that `classify` runs, and so their tuning records.
        batch = lm.Dim("batch", max=_MOST_ROWS, buckets=(1,))
        return lm.compile(self._score, dynamic={"pixels": {0: batch}}, device="reference")


def _labels(settings: Settings) -> list[str]:
    names = settings.section("id2label").values
    if not names:
        return [f"LABEL_{i}" for i in range(settings.size("num_labels", 2))]
    ids = [str(i) for i in range(len(names))]
    settings.expect(set(names) == set(ids), "id2label", "numbered from 0, with no gap")
    return [str(names[i]) for i in ids]
