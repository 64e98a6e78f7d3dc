"""Random weights for a Llama, at each width, and the Lumora model that has them."""

import json
import tempfile
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from filelock import FileLock

from lumora.models.architectures.llama import Llama, LlamaConfig
from lumora.models.checkpoints.settings import Settings
from lumora.models.engine.steps import StepPrograms
from lumora.models.layers.config import EMBEDDING, HEAD
from lumora.models.layers.quantized import BLOCK, Quantized
from lumora.models.model import Model
from lumora.models.source import Source
from lumora.storage import digest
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
    shapes: Shapes,
    weights: Weights,
    activations: str | None = "float32",
    programs: Collection[str] | None = None,
    **options: Any,
) -> Model:
    """Its `programs`, by default all, are compiled side by side: NVRTC uses one core for each."""

    def uncompiled() -> Model:
        with tempfile.TemporaryDirectory() as name, patch.object(StepPrograms, "prepare"):
            path = Path(name) / "config.json"
            path.write_text(json.dumps(shapes | COMMON))
            config = LlamaConfig(Settings.read(path))
            network = Llama(config, weights, CONTEXT, "float16", activations)
            return Model(network, Source(path.parent), CONTEXT, **options)

    def prepare(model: Model, name: str) -> None:
        function, example = model.engine.programs()[name]
        key = digest(shapes, model.bytes_per_weight, activations, name, options)
        # Another process that wants the same program waits, and then finds it in the cache.
        with FileLock(Path(tempfile.gettempdir()) / f"lumora-benchmark-{key}.lock"):
            function.prepare(*example)

    model = uncompiled()
    names = list(model.engine.programs() if programs is None else programs)
    if len(names) > 1 and options.get("search") == 0:  # Searches would disturb each other.
        # One model compiles one program at a time, so copies of it fill the cache.
        copies = [uncompiled() for _ in names]
        with ThreadPoolExecutor(len(names)) as pool:
            list(pool.map(prepare, copies, names))
    for name in names:
        prepare(model, name)
    return model


def random_ids(shapes: Shapes, count: int) -> list[int]:
    return np.random.default_rng(0).integers(shapes["vocab_size"], size=count).tolist()
