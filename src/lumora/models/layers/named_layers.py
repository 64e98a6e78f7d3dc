"""The base of encoders, classifiers and U-Nets: layers that read their weights by name.

Each weight's shape is checked as the network is traced. Linear layers have their features on the
last axis, and convolutions their channels on axis 1, as in PyTorch.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, cast

import lumora as lm
from lumora import nn
from lumora.models.checkpoints.weights import Weights


class NamedLayers:
    # For a part of a tensor's name, its spelling in older checkpoints.
    older_names: ClassVar[Mapping[str, str]] = {}

    def __init__(self, config: Any, weights: Weights) -> None:
        self.config, self.weights = config, weights

    def weight(self, name: str, *shape: int) -> lm.Tensor:
        spellings = (name.replace(new, old) for new, old in self.older_names.items())
        stored = next((x for x in (name, *spellings) if x in self.weights), name)
        return lm.asarray(self.weights.view(stored, shape)).astype(lm.float32)

    def parameters(self, name: str, *shape: int) -> dict[str, lm.Tensor]:
        """A weight of this shape, and a bias along its first axis."""
        weight = self.weight(f"{name}.weight", *shape)
        return {"weight": weight, "bias": self.weight(f"{name}.bias", shape[0])}

    def linear(self, x: lm.Tensor, name: str, outputs: int) -> lm.Tensor:
        return nn.linear(x, **self.parameters(name, outputs, num_features(x)))

    def layer_norm(self, x: lm.Tensor, name: str, eps: float) -> lm.Tensor:
        params = self.parameters(name, num_features(x))
        return lm.layer_norm(x, params["weight"], params["bias"], eps=eps)

    def conv(
        self,
        x: lm.Tensor,
        name: str,
        outputs: int,
        size: int,
        *,
        stride: int = 1,
        padding: tuple[int, int] | None = None,
        bias: bool = True,
    ) -> lm.Tensor:
        """Over `[batch, channels, height, width]`. By default the window is centred."""
        edges = padding or (size // 2, size // 2)
        weight = self.weight(f"{name}.weight", outputs, num_channels(x), size, size)
        offsets = self.weight(f"{name}.bias", outputs) if bias else None
        return lm.conv(x, weight, offsets, stride=stride, padding=[edges, edges])


def num_features(x: lm.Tensor) -> int:
    """The number of features, which is never a dynamic size."""
    return cast(int, x.shape[-1])


def num_channels(x: lm.Tensor) -> int:
    return cast(int, x.shape[1])
