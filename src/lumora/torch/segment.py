"""Compiles consecutive ATen operations into one Lumora function, and calls it on torch tensors.

Tensors pass in both directions without a copy. A transposed or channels-last tensor is passed as
its row-major view, and the permutation becomes part of the program. An ordinary call goes through
DLPack. On the CPU, a call that repeats an earlier one's sizes becomes a `DirectCall`.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import numpy as np
import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves
from torch.utils.dlpack import from_dlpack

import lumora as lm
from lumora.errors import ShapeError
from lumora.graph import to_memory
from lumora.torch.aten.table import SEED_LIMIT, VALUE_ERROR, is_random
from lumora.torch.direct_call import DirectCall, is_addressable
from lumora.torch.symbols import SymbolValues, is_int_expr, is_size_expr, symbols_in, sympy_expr
from lumora.torch.tensors import MAX_SIZE, inverse_permutation, to_row_major
from lumora.torch.translation import FxTranslator

collected_reports: ContextVar[list[Any] | None] = ContextVar("reports", default=None)
_MIN_BOUND = 16  # So that a size that starts tiny does not recompile at every doubling.
_MAX_DIRECT_CALLS = 256  # Each set of dynamic sizes adds an entry, so the cache is capped.


class CompiledSegment:
    """`inputs` and `outputs` map each node to the permutation that makes its tensor row-major."""

    def __init__(
        self, nodes: Sequence[Node], constants: Mapping[Node, Any], options: Mapping[str, Any]
    ) -> None:
        self.nodes, self.constants = nodes, constants
        inside = set(nodes)
        operands = dict.fromkeys(x for node in nodes for x in node.all_input_nodes)
        outside = [x for x in operands if x not in inside and x not in constants]
        self.inputs = {x: to_row_major(x.meta["val"]) for x in outside if not is_int_expr(x)}
        used = [x for x in nodes if not all(y in inside or is_size_expr(y) for y in x.users)]
        self.outputs = {node: to_row_major(node.meta["val"]) for node in used}
        examples = tree_leaves([node.meta.get("val") for node in (*outside, *nodes)])
        is_cuda = any(isinstance(x, torch.Tensor) and x.is_cuda for x in examples)
        self.options = {"device": "cuda" if is_cuda else "cpu", **options}
        self._is_on_cpu = self.options["device"] == "cpu"
        # The symbols in strides matter only to `as_strided`.
        needs_strides = any("as_strided" in str(node.target) for node in nodes)
        sized = examples if needs_strides else [getattr(x, "shape", x) for x in examples]
        self.symbols = sorted(symbols_in(sized), key=str)
        self.has_data_sizes = bool(free_unbacked_symbols(sympy.Tuple(*self.symbols)))
        self.is_random = any(map(is_random, nodes))
        self._bounds: dict[str, int] = {}
        self._compiled: dict[Any, Any] = {}  # By the sizes' exact values, or by their bounds.
        self._direct: dict[tuple[int, ...], DirectCall | None] = {}  # By the sizes' exact values.

    def __call__(self, operands: Sequence[Any], sizes: SymbolValues) -> list[Any]:
        """The value of each of `outputs`, given that of each of `inputs`."""
        own_sizes = {x: sizes[x] for x in self.symbols if isinstance(sizes.get(x), int)}
        exact = tuple(own_sizes.values())
        seed = torch.randint(SEED_LIMIT, ()).cpu() if self.is_random else None
        tensors = operands if seed is None else [*operands, seed]
        direct = self._direct.get(exact) if collected_reports.get() is None else None
        if direct is not None and (found := direct.run(tensors)):
            return found

        given = [*map(_to_argument, operands, self.inputs.values())]
        args = given, exact, None if seed is None else np.int64(seed.item())
        compiled, (results, checks) = self._run(args, own_sizes)
        for check in checks:
            ((message, passed),) = check.items()
            if not passed:
                error = ValueError if message.startswith(VALUE_ERROR) else RuntimeError
                raise error(message.removeprefix(VALUE_ERROR))
        pairs = zip(self.outputs.items(), results, strict=True)
        outputs = [_from_result(node.meta["val"], x, order) for (node, order), x in pairs]

        if exact and exact not in self._direct:
            # Many sizes never recur, such as a growing KV cache's, so wait for a second call.
            if len(self._direct) >= _MAX_DIRECT_CALLS:
                self._direct.clear()
            self._direct[exact] = None
            return outputs
        orders = [*self.inputs.values(), *self.outputs.values()]
        is_direct = self._is_on_cpu and all(map(is_addressable, [*operands, *outputs], orders))
        if is_direct and (raw := compiled.raw_call(*args)) is not None:
            self._direct[exact] = DirectCall(raw, tensors, outputs, len(checks))
        return outputs

    @property
    def static_call(self) -> DirectCall | None:
        """The direct call, once there is one, of a segment that has no dynamic size and no seed."""
        return None if self.symbols or self.is_random else self._direct.get(())

    def _run(self, args: tuple[Any, ...], sizes: SymbolValues) -> tuple[Any, Any]:
        """The compiled function for these sizes, and its results.

        It keeps the sizes symbolic if it can. If not, each of their values has its own program.
        """
        given, exact, _ = args
        if exact not in self._compiled:
            # PyTorch traces a dynamic size as if it were at least 2.
            if sizes and all(2 <= size <= MAX_SIZE for size in exact):
                with suppress(ShapeError, TypeError):
                    compiled = self._dynamic_function(given, sizes)
                    return compiled, _launch(compiled, *args)
            self._compiled[exact] = self._compile([*sizes])
        return self._compiled[exact], _launch(self._compiled[exact], *args)

    def _dynamic_function(self, given: list[Any], sizes: SymbolValues) -> Any:
        """The compiled function for these sizes. A bound that is too small is raised first."""
        axes = [_dynamic_axes(node, order) for node, order in self.inputs.items()]
        named = {str(symbol): size for symbol, size in sizes.items()}
        for names, x in zip(axes, given, strict=True):
            named |= {name: x.shape[axis] for axis, name in names.items()}
        for name, size in named.items():
            if size > self._bounds.get(name, 0):  # Take a power of two with room to double.
                self._bounds[name] = max(2 << (size - 1).bit_length(), _MIN_BOUND)
        key = tuple(self._bounds.items())
        if key not in self._compiled:
            dims = {name: lm.Dim(name, bound, buckets=(1,)) for name, bound in key}
            dynamic = {
                "given": [{axis: dims[name] for axis, name in names.items()} for names in axes],
                "sizes": [dims[str(symbol)] for symbol in sizes],
            }
            self._compiled[key] = self._compile([*sizes], dynamic=dynamic)
        return self._compiled[key]

    def _compile(self, symbols: list[Any], **options: Any) -> Any:
        def function(given: list[Any], sizes: tuple[Any, ...], seed: Any) -> Any:
            translator = FxTranslator(dict(zip(symbols, sizes, strict=True)), self.constants, seed)
            for (node, order), x in zip(self.inputs.items(), given, strict=True):
                x = lm.zeros(0) if x is None else x  # None is the token that orders side effects.
                translator.define(node, x.transpose(inverse_permutation(order)) if order else x)
            for node in self.nodes:
                translator.translate(node)
            results = [(translator.values[node], order) for node, order in self.outputs.items()]
            row_major = [x.transpose(order) if order else x for x, order in results]
            # Checks vary with the sizes, so each returns its message too, as a dictionary's key.
            return row_major, [{message: passed} for message, passed in translator.checks]

        return lm.compile(function, **options, **self.options)


def _launch(compiled: Any, *args: Any) -> Any:
    results = compiled(*args)
    if (reports := collected_reports.get()) is not None:
        reports.append(compiled.report(*args))
    return results


def _dynamic_axes(node: Node, order: tuple[int, ...]) -> dict[int, str]:
    """The symbolic axes of an input's row-major view, each named by its expression."""
    shape = getattr(node.meta["val"], "shape", ())
    sizes = [sympy_expr(shape[axis]) for axis in order or range(len(shape))]
    return {axis: str(size) for axis, size in enumerate(sizes) if size.free_symbols}


def _to_argument(x: Any, order: tuple[int, ...]) -> Any:
    if not isinstance(x, torch.Tensor):
        return x
    row_major = x.detach().permute(order) if order else x.detach()
    return to_memory(row_major) if x.is_cpu else row_major


def _from_result(example: Any, x: lm.Tensor, order: tuple[int, ...]) -> Any:
    if not isinstance(example, torch.Tensor):
        return x.item()
    tensor = from_dlpack(x).to(example.device)
    return tensor.permute(inverse_permutation(order)) if order else tensor
