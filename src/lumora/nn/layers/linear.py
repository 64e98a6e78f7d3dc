"""Linear layers and embedding tables."""

from dataclasses import dataclass
from typing import Any

import lumora as lm
from lumora.nn.layers.base import Layer, Params, check_sizes, get_param, init_uniform


def linear(x: Any, weight: Any, bias: Any = None) -> lm.Tensor:
    """`x @ weight.T + bias`, as `torch.nn.functional.linear`."""
    y = lm.matmul(x, lm.matrix_transpose(weight))
    return y if bias is None else y + bias


@dataclass(frozen=True)
class Linear(Layer):
    """`x @ weight.T + bias`, over the last axis."""

    in_features: int
    out_features: int
    bias: bool = True

    def __post_init__(self) -> None:
        check_sizes(self, "in_features", "out_features")

    def init(self, key: Any) -> Params:
        bias = {"bias": (self.out_features,)} if self.bias else {}
        shapes = {"weight": (self.out_features, self.in_features), **bias}
        return init_uniform(key, shapes, self.in_features)

    def __call__(self, params: Params, x: Any, *, statistics: Any = None) -> lm.Tensor:
        weight = get_param(self, params, "weight")
        return linear(x, weight, get_param(self, params, "bias", self.bias))


@dataclass(frozen=True)
class Embedding(Layer):
    """A row of `weight` for each id. As in PyTorch, a negative id is out of range."""

    num_embeddings: int
    embedding_dim: int

    def __post_init__(self) -> None:
        check_sizes(self, "num_embeddings", "embedding_dim")

    def init(self, key: Any) -> Params:
        return {"weight": lm.random.normal(key, (self.num_embeddings, self.embedding_dim))}

    def __call__(self, params: Params, x: Any, *, statistics: Any = None) -> lm.Tensor:
        weight, ids = get_param(self, params, "weight"), lm.asarray(x)
        if lm.isdtype(ids.dtype, "signed integer"):
            ids = ids.astype(lm.int64)
            ids = lm.where(ids < 0, ids - weight.shape[0], ids)  # `take` would count from the end.
        return lm.take(weight, ids, axis=0)
