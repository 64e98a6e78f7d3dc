"""Language models, loaded from their published checkpoints."""

from lumora.models.cost import Cost
from lumora.models.loading import load
from lumora.models.model import Model
from lumora.models.sampling import Sampler
from lumora.models.tokenizer import Tokenizer

__all__ = ["Cost", "Model", "Sampler", "Tokenizer", "load"]
