"""Traces ATen operations one by one. PyTorch has worked out each result's type and shape."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

import lumora as lm
from lumora.errors import ShapeError
from lumora.torch.aten import DRAW, TABLE, Site, name_of
from lumora.torch.symbols import Bindings, as_size, expression, is_computable
from lumora.torch.tensors import DTYPES

# These only describe the result, whose example shows them.
_DESCRIPTIVE = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")


class Translation:
    def __init__(self, sizes: Bindings, constants: Mapping[Node, Any], seed: Any) -> None:
        self.sizes, self.constants, self.seed = sizes, constants, seed
        self.values: dict[Node, Any] = {}
        self.checks: list[tuple[str, lm.Tensor]] = []

    def size(self, size: Any) -> Any:
        return size if isinstance(size, int) else as_size(expression(size), self.sizes)

    def look_up(self, node: Node) -> Any:
        if node in self.values:
            return self.values[node]
        if is_computable(node):
            example = node.meta["val"]
            return example if isinstance(example, float) else self.size(example)
        tensor = self.constants[node].detach()
        if tensor.numel() == 1:
            return lm.full(tensor.shape, tensor.item(), dtype=DTYPES[tensor.dtype])
        return lm.asarray(tensor)

    def translate(self, node: Node) -> None:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self.look_up)
        if node.target is operator.getitem:
            self.define(node, operator.getitem(*args))
            return
        settings = {name: x for name, x in kwargs.items() if name not in (*_DESCRIPTIVE, DRAW)}
        self.define(node, TABLE[name_of(node)].translate(Site(node, self), *args, **settings))

    def define(self, node: Node, value: Any) -> None:
        example = node.meta.get("val")
        if isinstance(example, torch.Tensor):
            value = lm.astype(value, DTYPES[example.dtype])
            value = self._shaped(node, value, tuple(map(self.size, example.shape)))
        self.values[node] = value

    @staticmethod
    def _shaped(node: Node, x: lm.Tensor, shape: tuple[Any, ...]) -> lm.Tensor:
        """Equal symbolic sizes may be written in two ways. A slice rewrites one as the other."""
        if x.shape == shape:
            return x
        pairs = zip(x.shape, shape, strict=False)
        if x.ndim != len(shape) or any(a != b and type(a) is type(b) is int for a, b in pairs):
            raise ShapeError(f"{name_of(node)} gave the shape {x.shape}, and not {shape}")
        return x[tuple(slice(size) for size in shape)]
