"""Layers that find their parameters in a checkpoint by name, and check their shapes as they trace.

Features are on the last axis, of images too, so that vectors run along them.
"""

from collections.abc import Mapping
from typing import cast

import lumora as lm
from lumora.models.checkpoints.settings import Settings
from lumora.models.checkpoints.weights import Weights


class NamedLayers:
    def __init__(self, weights: Weights, older_names: Mapping[str, str] | None = None) -> None:
        """`older_names` gives, for a part of a name, what earlier checkpoints had in its place."""
        self.weights, self._older_names = weights, older_names or {}

    def weight(self, name: str, *shape: int) -> lm.Tensor:
        spellings = (name.replace(new, old) for new, old in self._older_names.items())
        stored = next((x for x in (name, *spellings) if x in self.weights), name)
        return lm.asarray(self.weights.view(stored, shape)).astype(lm.float32)

    def parameters(self, name: str, *shape: int) -> dict[str, lm.Tensor]:
        """A weight of this shape, and a bias along its first axis."""
        weight = self.weight(f"{name}.weight", *shape)
        return {"weight": weight, "bias": self.weight(f"{name}.bias", shape[0])}

    def linear(self, x: lm.Tensor, name: str, outputs: int) -> lm.Tensor:
        return lm.nn.Linear(width_of(x), outputs)(self.parameters(name, outputs, width_of(x)), x)

    def layer_norm(self, x: lm.Tensor, name: str, eps: float) -> lm.Tensor:
        return lm.nn.LayerNorm(width_of(x), eps=eps)(self.parameters(name, width_of(x)), x)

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
        """Over `[batch, height, width, channels]`. By default the window is centred."""
        # Padded here, since the padded copy keeps the order of the axes that it is given.
        edges = padding or (size // 2, size // 2)
        x = lm.pad(x, [(0, 0), edges, edges, (0, 0)]) if any(edges) else x
        weight = self.weight(f"{name}.weight", outputs, width_of(x), size, size)
        y = channels_last(lm.conv(channels_first(x), weight, stride=stride))
        return y + self.weight(f"{name}.bias", outputs) if bias else y


def width_of(x: lm.Tensor) -> int:
    """The number of features, which is never a dynamic size."""
    return cast(int, x.shape[-1])


def channels_first(x: lm.Tensor) -> lm.Tensor:
    return lm.moveaxis(x, -1, 1)


def channels_last(x: lm.Tensor) -> lm.Tensor:
    return lm.moveaxis(x, 1, -1)


def attend(
    q: lm.Tensor, k: lm.Tensor, v: lm.Tensor, heads: int, lengths: lm.Tensor | None = None
) -> lm.Tensor:
    """Attention by heads over `[batch, length, features]`, to the first `lengths` of each row."""
    (batch, length), features = q.shape[:2], width_of(q)
    size = features // heads
    q, k, v = (x.reshape(batch, length, heads, size).transpose(0, 2, 1, 3) for x in (q, k, v))
    scores = q @ k.mT * size**-0.5
    if lengths is not None:
        scores = lm.where(lm.arange(length) < lengths[:, None, None, None], scores, -lm.inf)
    return (lm.softmax(scores, axis=-1) @ v).transpose(0, 2, 1, 3).reshape(batch, length, features)


def read_sizes(settings: Settings, name: str, default: list[int]) -> list[int]:
    """A size for each stage of a network."""
    sizes = settings.get(name, default)
    fits = isinstance(sizes, list) and all(type(x) is int and x > 0 for x in sizes)
    settings.expect(fits and bool(sizes), name, "a list of positive whole numbers")
    return list(sizes)
