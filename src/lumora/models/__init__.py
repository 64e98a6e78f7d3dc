"""Models of text and images, loaded from their published checkpoints."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lumora.models.classifier import Classifier, Prediction, load_classifier
from lumora.models.cost import Cost
from lumora.models.diffusion import Diffusion, load_diffusion
from lumora.models.dispatch import load
from lumora.models.encoder import Encoder, load_encoder
from lumora.models.engine.scheduler import Engine
from lumora.models.engine.sequences import Sequence
from lumora.models.loading import load_language_model
from lumora.models.model import Model
from lumora.models.pictures.images import read_image
from lumora.models.sampling import Sampler
from lumora.models.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from lumora.models.finetuning.finetune import Finetuned, finetune

__all__ = [
    "Classifier",
    "Cost",
    "Diffusion",
    "Encoder",
    "Engine",
    "Finetuned",
    "Model",
    "Prediction",
    "Sampler",
    "Sequence",
    "Tokenizer",
    "finetune",
    "load",
    "load_classifier",
    "load_diffusion",
    "load_encoder",
    "load_language_model",
    "read_image",
]


def __getattr__(name: str) -> Any:
    # Generating text does not wait for the code that trains.
    if name in ("Finetuned", "finetune"):
        return getattr(import_module("lumora.models.finetuning.finetune"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
