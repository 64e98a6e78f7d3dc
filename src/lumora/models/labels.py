"""A classifier's labels, and the step from its logits to the likeliest of them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora.errors import LumoraError
from lumora.models.checkpoints.settings import Settings

_SINGLE_LABEL, _MULTI_LABEL = "single_label_classification", "multi_label_classification"
_MAX_UNNAMED_LABELS = 1 << 20  # Each is given a name in memory.


class Prediction(NamedTuple):
    label: str
    probability: float
    label_id: int


def read_labels(config: Settings) -> list[str]:
    if not (names := config.section("id2label").values):
        count = config.size("num_labels", 2)
        config.expect(count <= _MAX_UNNAMED_LABELS, "num_labels", f"at most {_MAX_UNNAMED_LABELS}")
        return [f"LABEL_{i}" for i in range(count)]
    ids = [str(i) for i in range(len(names))]
    config.expect(set(names) == set(ids), "id2label", "numbered from 0, with no gap")
    return [str(names[i]) for i in ids]


def probabilities(config: Settings, logits: lm.Tensor) -> lm.Tensor:
    """As Transformers' pipelines give them. A regression's values are left as they are."""
    problem_type = config.only("problem_type", _SINGLE_LABEL, _MULTI_LABEL, "regression")
    if problem_type == "regression":
        return logits
    # Labels that do not exclude each other each have a probability of their own.
    are_exclusive = problem_type == _SINGLE_LABEL and logits.shape[-1] != 1
    return lm.softmax(logits, axis=-1) if are_exclusive else lm.sigmoid(logits)


def likeliest(labels: list[str], probabilities: NDArray[np.float32], top: int) -> list[Prediction]:
    best = np.argsort(-check_finite(probabilities), kind="stable")[:top].tolist()
    return [Prediction(labels[i], float(probabilities[i]), i) for i in best]


def check_finite(scores: NDArray[np.float32]) -> NDArray[np.float32]:
    if not np.isfinite(scores).all():
        raise LumoraError("the model gave logits that are not finite: check its weight files")
    return scores
