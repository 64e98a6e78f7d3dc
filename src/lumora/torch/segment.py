"""A run of ATen operations as one compiled function, with bounds for its symbolic sizes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_leaves
from torch.utils.dlpack import from_dlpack

import lumora as lm
from lumora.errors import ShapeError
from lumora.torch.aten import is_random
from lumora.torch.symbols import SYMBOLIC, Bindings, expression, is_computable
from lumora.torch.tensors import inverse, permutation
from lumora.torch.translation import Translation

collected_reports: ContextVar[list[Any] | None] = ContextVar("reports", default=None)
_LEAST_BOUND, _LARGEST_SIZE = 16, 1 << 30


class Segment:
    def __init__(
        self, nodes: Sequence[Node], constants: Mapping[Node, Any], settings: Mapping[str, Any]
    ) -> None:
        self.nodes, self.constants = nodes, constants
        inside = {*self.nodes}
        read = dict.fromkeys(x for node in self.nodes for x in node.all_input_nodes)
        outside = [x for x in read if x not in inside and x not in constants]
        self.inputs = {x: permutation(x.meta["val"]) for x in outside if not _is_size(x)}
        wanted = [x for x in nodes if not all(y in inside or is_computable(y) for y in x.users)]
        self.outputs = {node: permutation(node.meta["val"]) for node in wanted}
        examples = tree_leaves([node.meta.get("val") for node in (*outside, *self.nodes)])
        tensors = [x for x in examples if isinstance(x, torch.Tensor)]
        self.settings = {"device": "cuda" if any(x.is_cuda for x in tensors) else "cpu", **settings}
        has_strides = any("as_strided" in str(node.target) for node in nodes)
        sized = examples if has_strides else [getattr(x, "shape", x) for x in examples]
        self.symbols = sorted(free_symbols(sized), key=str)
        self.is_random = any(map(is_random, self.nodes))
        self._bounds: dict[str, int] = {}
        self._compiled: dict[Any, Any] = {}

    def __call__(self, look_up: Callable[[Node], Any], sizes: Bindings) -> dict[Node, Any]:
        given = [_row_major(look_up(node), order) for node, order in self.inputs.items()]
        seed = np.int64(torch.randint(1 << 62, ()).item()) if self.is_random else None
        known = {x: sizes[x] for x in self.symbols if isinstance(sizes.get(x), int)}
        results, checks = self._run(given, known, seed)
        for message, holds in (item for check in checks for item in check.items()):
            if not holds:
                raise RuntimeError(message)
        pairs = zip(self.outputs.items(), results, strict=True)
        return {node: _result(node.meta["val"], x, order) for (node, order), x in pairs}

    def _run(self, given: list[Any], sizes: Bindings, seed: Any) -> Any:
        """Sizes stay symbolic if they can. If not, each of their values has its own program."""
        exact = tuple(sizes.values())
        if exact not in self._compiled:
            if sizes and all(2 <= size <= _LARGEST_SIZE for size in exact):
                with suppress(ShapeError, TypeError):
                    return _call(self._symbolic(given, sizes), given, exact, seed)
            self._compiled[exact] = lm.compile(self._function([*sizes]), **self.settings)
        return _call(self._compiled[exact], given, exact, seed)

    def _symbolic(self, given: list[Any], sizes: Bindings) -> Any:
        """A size that outgrows its bound gets twice the room that it needs, or more."""
        named = {str(symbol): size for symbol, size in sizes.items()}
        for (node, order), x in zip(self.inputs.items(), given, strict=True):
            named |= {name: x.shape[axis] for axis, name in _symbolic_axes(node, order).items()}
        for name, size in named.items():
            if size > self._bounds.get(name, 0):
                self._bounds[name] = max(2 << (size - 1).bit_length(), _LEAST_BOUND)
        if (key := tuple(self._bounds.items())) not in self._compiled:
            dims = {name: lm.Dim(name, bound, buckets=(1,)) for name, bound in key}
            axes = [_symbolic_axes(node, order) for node, order in self.inputs.items()]
            marks = {
                "given": [{axis: dims[name] for axis, name in own.items()} for own in axes],
                "sizes": [dims[str(symbol)] for symbol in sizes],
            }
            function = self._function([*sizes])
            self._compiled[key] = lm.compile(function, dynamic=marks, **self.settings)
        return self._compiled[key]

    def _function(self, symbols: list[Any]) -> Callable[..., Any]:
        def function(given: list[Any], sizes: tuple[Any, ...], seed: Any) -> Any:
            translation = Translation(dict(zip(symbols, sizes, strict=True)), self.constants, seed)
            for (node, order), x in zip(self.inputs.items(), given, strict=True):
                x = lm.zeros(0) if x is None else x  # The token that orders effects.
                translation.define(node, lm.permute_dims(x, inverse(order)) if order else x)
            for node in self.nodes:
                translation.translate(node)
            results = [(translation.values[node], order) for node, order in self.outputs.items()]
            laid_out = [lm.permute_dims(x, order) if order else x for x, order in results]
            # Programs for other sizes may have other checks, so each returns its own messages.
            return laid_out, [{message: holds} for message, holds in translation.checks]

        return function


def _call(compiled: Any, *args: Any) -> Any:
    results = compiled(*args)
    if (reports := collected_reports.get()) is not None:
        reports.append(compiled.report(*args))
    return results


def _is_size(node: Node) -> bool:
    """A float that follows from the sizes is none: the host works it out, and passes it in."""
    return is_computable(node) and not isinstance(node.meta["val"], torch.SymFloat)


def _symbolic_axes(node: Node, order: tuple[int, ...]) -> dict[int, str]:
    shape = getattr(node.meta["val"], "shape", ())
    sizes = [expression(shape[axis]) for axis in order or range(len(shape))]
    return {axis: str(size) for axis, size in enumerate(sizes) if size.free_symbols}


def _row_major(x: Any, order: tuple[int, ...]) -> Any:
    if not isinstance(x, torch.Tensor):
        return x
    return x.detach().permute(order) if order else x.detach()


def _result(example: Any, x: lm.Tensor, order: tuple[int, ...]) -> Any:
    if isinstance(example, (*SYMBOLIC, int, float)):
        return x.item()
    tensor = from_dlpack(x).to(example.device)
    return tensor.permute(inverse(order)) if order else tensor
