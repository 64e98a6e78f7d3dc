"""Models of text and images, loaded from their published checkpoints."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lumora.models.classifier import Classifier
from lumora.models.cost import Cost
from lumora.models.diffusion import Diffusion
from lumora.models.encoder import Encoder
from lumora.models.engine.sequence import Sequence
from lumora.models.labels import Prediction
from lumora.models.loading import (
    check_language_model,
    kind_of,
    load,
    load_classifier,
    load_diffusion,
    load_encoder,
    load_language_model,
    load_text_classifier,
    load_transcriber,
)
from lumora.models.model import Model
from lumora.models.penalties import Penalties
from lumora.models.sampling import Sampler
from lumora.models.sampling_settings import SamplingSettings
from lumora.models.speech.audio import read_audio
from lumora.models.speech.transcriber import Transcriber
from lumora.models.speech.transcription import Segment, Transcription
from lumora.models.text.encoder_tokenizer import too_long
from lumora.models.text.marks import marked
from lumora.models.text.streaming import IncrementalDetokenizer, StopStringMatcher
from lumora.models.text.tokenizer import Tokenizer
from lumora.models.text_classifier import Ranked, TextClassifier, TextScores
from lumora.models.vision.images import read_image

if TYPE_CHECKING:
    from lumora.models.finetuning.finetune import Finetuned, finetune

__all__ = [
    "Classifier",
    "Cost",
    "Diffusion",
    "Encoder",
    "Finetuned",
    "IncrementalDetokenizer",
    "Model",
    "Penalties",
    "Prediction",
    "Ranked",
    "Sampler",
    "SamplingSettings",
    "Segment",
    "Sequence",
    "StopStringMatcher",
    "TextClassifier",
    "TextScores",
    "Tokenizer",
    "Transcriber",
    "Transcription",
    "check_language_model",
    "finetune",
    "kind_of",
    "load",
    "load_classifier",
    "load_diffusion",
    "load_encoder",
    "load_language_model",
    "load_text_classifier",
    "load_transcriber",
    "marked",
    "read_audio",
    "read_image",
    "too_long",
]


def __getattr__(name: str) -> Any:
    # Imported lazily, so that inference does not pay for importing the training code.
    if name in ("Finetuned", "finetune"):
        return getattr(import_module("lumora.models.finetuning.finetune"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
