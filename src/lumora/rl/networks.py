"""PPO's actor and critic: MLPs with tanh between their layers."""

from itertools import pairwise
from typing import Any

import lumora as lm
from lumora import nn
from lumora.graph import trees

Layers = list[dict[str, lm.Tensor]]


def features(observation: Any) -> lm.Tensor:
    """One observation, which may be a tree, as a float32 vector."""
    leaves = map(lm.asarray, trees.flatten(observation)[0])
    return lm.concat([leaf.astype(lm.float32).reshape(-1) for leaf in leaves])


def init_mlp(key: lm.Tensor, widths: list[int], last_scale: float) -> Layers:
    """Layers as `nn.Linear` initialises them, with the last one scaled by `last_scale`."""
    keys = lm.random.split(key, len(widths) - 1)
    layers = [nn.Linear(*sizes).init(keys[i]) for i, sizes in enumerate(pairwise(widths))]
    return [*layers[:-1], {name: x * last_scale for name, x in layers[-1].items()}]


def mlp(layers: Layers, x: lm.Tensor) -> lm.Tensor:
    for depth, params in enumerate(layers):
        x = (lm.tanh(x) if depth else x) @ params["weight"].mT + params["bias"]
    return x
