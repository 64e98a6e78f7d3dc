"""The examples' GPT and CNN, each with its twin in PyTorch and a batch.

`trainer(case, search=0).report(*case.batch)` shows what Lumora builds for `case = CASES[name]()`.
"""

import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import lumora as lm
import training_peers as peers
from lumora import nn, train

EXAMPLES = Path(__file__).parent.parent / "examples"


class Case(NamedTuple):
    model: nn.Layer
    loss: Callable[..., Any]
    batch: tuple[np.ndarray, ...]
    twin: Callable[[], Any]
    """Makes a PyTorch module with the same names, whose `forward` gives the loss of a batch."""


def gpt(
    vocabulary: int = 256,
    context: int = 256,
    width: int = 256,
    heads: int = 4,
    layers: int = 4,
    batch: int = 8,
) -> Case:
    example, sizes = (
        runpy.run_path(str(EXAMPLES / "gpt.py")),
        (vocabulary, context, width, heads, layers),
    )
    model = example["gpt"](*sizes)
    ids = np.random.default_rng(0).integers(vocabulary, size=(batch, context + 1))
    return Case(model, example["loss_of"](model), (ids,), partial(peers.GPT, *sizes))


def cnn(batch: int = 64) -> Case:
    example, random = runpy.run_path(str(EXAMPLES / "digits.py")), np.random.default_rng(0)
    images, labels = random.random((batch, 1, 8, 8), np.float32), random.integers(10, size=batch)
    return Case(example["MODEL"], example["loss"], (images, labels), peers.CNN)


CASES = {"gpt": gpt, "cnn": cnn}


def start(case: Case) -> Any:
    return case.model.init(lm.random.key(0))


def trainer(case: Case, params: Any = None, **options: Any) -> train.Trainer:
    statistics = case.model.init_statistics() or None
    params = start(case) if params is None else params
    return train.Trainer(
        case.loss, params, train.AdamW(peers.RATE), statistics=statistics, **options
    )


def twin(case: Case, params: Any) -> torch.nn.Module:
    """The case's PyTorch module, with Lumora's parameters."""
    module, leaves = case.twin(), train.named_leaves(params)
    leaves |= train.named_leaves(case.model.init_statistics())
    module.load_state_dict({name: torch.from_numpy(np.array(x)) for name, x in leaves.items()})
    return module
