"""Language models, loaded from their published checkpoints."""

from typing import TYPE_CHECKING, Any

from lumora.models.cost import Cost
from lumora.models.loading import load
from lumora.models.model import Model
from lumora.models.sampling import Sampler
from lumora.models.tokenizer import Tokenizer

if TYPE_CHECKING:
    from lumora.models.finetuning import Finetuned, finetune

__all__ = ["Cost", "Finetuned", "Model", "Sampler", "Tokenizer", "finetune", "load"]


def __getattr__(name: str) -> Any:
    # Generating text does not wait for the code that trains.
    if name in ("Finetuned", "finetune"):
        from lumora.models import finetuning

        return getattr(finetuning, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
