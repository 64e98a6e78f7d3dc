"""Random weights for a Llama, at each width, and the Lumora model that has them."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from lumora.models.architectures.llama import Llama, LlamaConfig
from lumora.models.checkpoints.settings import Settings
from lumora.models.layers.config import EMBEDDING, HEAD
from lumora.models.layers.quantized import BLOCK, Quantized
from lumora.models.model import Model
from lumora.models.source import Source
from random_checkpoints import COMMON, POOL, random_tensors

CONTEXT = 4096
Weights = dict[str, Any]
Shapes = dict[str, int]  # The sizes in a Llama's config.json.


def random_weights(shapes: Shapes, width: str) -> Weights:
    """Codes are drawn as they are: rounding a billion weights would take most of a minute."""
    weights: Weights = random_tensors(shapes)
    random = np.random.default_rng(0)
    pool = random.integers(256, size=POOL, dtype=np.uint8)
    for name, x in weights.items():
        if width != "bf16" and x.ndim == 2:
            # As `--quantize` does, the head keeps 8 bits.
            is_narrow = width == "q4" and name != EMBEDDING
            blocks = len(x), x.shape[1] // BLOCK
            codes = np.resize(np.roll(pool, random.integers(POOL)), (*blocks, BLOCK >> is_narrow))
            sizes = (
                np.resize(random.choice([-1.0, 1.0], 1009), blocks)
                * 0.02
                / (4.6 if is_narrow else 74)
            )
            weights[name] = Quantized(
                codes if is_narrow else codes.view(np.int8), sizes.astype(np.float16)
            )
    return weights | {HEAD: weights[EMBEDDING]}


def lumora_model(
    shapes: Shapes, weights: Weights, activations: str = "float32", **options: Any
) -> Model:
    with tempfile.TemporaryDirectory() as name:
        path = Path(name) / "config.json"
        path.write_text(json.dumps(shapes | COMMON))
        network = Llama(LlamaConfig(Settings.read(path)), weights, CONTEXT, "float16", activations)
        return Model(network, Source(path.parent), CONTEXT, **options)


def random_ids(shapes: Shapes, count: int) -> list[int]:
    return np.random.default_rng(0).integers(shapes["vocab_size"], size=count).tolist()
