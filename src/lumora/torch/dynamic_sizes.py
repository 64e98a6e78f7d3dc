"""Turns an exported program's symbolic sizes into `Dim`s, and its guards into Lumora's."""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy

from lumora.errors import LumoraError
from lumora.formats import NamedSizes
from lumora.graph import require
from lumora.torch.capture import CapturedProgram, input_examples
from lumora.torch.guards import slack
from lumora.torch.symbols import SymbolValues, as_size, sympy_expr
from lumora.torch.tensors import MAX_SIZE, size_hint
from lumora.train import named_leaves

_TYPICAL_BATCH = 16  # An exported example's batch is usually too small to tune kernels for.


class DynamicSizes:
    """The sizes of a captured program's inputs.

    `shapes` has, for each tensor's flat position, a label for each axis: an integer or a SymPy
    expression. `dims` has a `Dim` for each symbolic label, and `batch` names the batch's.
    """

    def __init__(self, captured: CapturedProgram, dims: Any, batch: str | None) -> None:
        given = input_examples(captured.program)
        names = {i: name for name, i in named_leaves(captured.inputs).items() if isinstance(i, int)}
        self._aliases = symbol_aliases(captured.size_guards)
        self.shapes = {i: [*map(self._label, given[i].shape)] for i in names}
        self._hints = {self._label(n): size_hint(n) for i in names for n in given[i].shape}
        ranges: dict[Any, Any] = {}
        for size, span in captured.program.range_constraints.items():
            if (label := self._label(size)) in self._hints:
                ranges[label] = ranges.get(label, span) & span
        max_sizes = {x: int(span.upper) for x, span in ranges.items() if span.upper <= MAX_SIZE}
        named = NamedSizes({names[i]: x for i, x in self.shapes.items()}, max_sizes, dims, batch)
        named.refuse_unbounded()
        for label, dim in named.dims.items():
            if dim.max > max_sizes.get(label, dim.max):
                problem = f"the program allows {named.where(label)} up to {max_sizes[label]}"
                raise LumoraError(f"{problem}, not {dim.max}: give a bound within that")
        self.dims, self.batch = named.dims, named.batch
        # PyTorch traces as if every size were 2 or more, and then accepts 1 as well.
        self._min_sizes = {x: int(span.lower) for x, span in ranges.items() if span.lower > 2}
        conditions = (x.xreplace(self._aliases) for x in captured.size_guards)
        self._guards = [x for x in conditions if x is not sympy.true]

    def example_shape(self, position: int) -> list[int]:
        """A concrete shape for an input, at which to trace and tune."""
        is_unconstrained = not self._guards and all(x.is_Symbol for x in self.dims)
        sizes: dict[str, int] = {}
        for label, dim in self.dims.items():
            min_size = _TYPICAL_BATCH if is_unconstrained and dim.name == self.batch else 1
            sizes.setdefault(dim.name, min(max(self._hints[label], min_size), dim.max))
        return [sizes[self.dims[n].name] if n in self.dims else n for n in self.shapes[position]]

    def bind(self, shapes: Mapping[int, Any]) -> SymbolValues:
        """Reads each symbol's value from the traced inputs' shapes, and adds the guards."""
        found: dict[Any, Any] = {}
        for position, shape in shapes.items():
            pairs = zip(self.shapes[position], shape, strict=True)
            found |= {label: size for label, size in pairs if label in self.dims}
        sizes: SymbolValues = {label: size for label, size in found.items() if label.is_Symbol}
        for label, size in found.items():
            name, min_size = self.dims[label].name, self._min_sizes.get(label, 1)
            if unknown := label.free_symbols - sizes.keys():  # As in `2 * n`, with no axis of `n`.
                scale, offset = map(int, sympy.Poly(label, *unknown).all_coeffs())
                sizes[unknown.pop()] = (size - offset) // scale
            for excess in (size - as_size(label, sizes), as_size(label, sizes) - size):
                require(excess, f"the program needs {name} to be {label}")
            require(size - min_size, f"the program needs {name} >= {min_size}")
        sizes |= {alias: sizes[other] for alias, other in self._aliases.items() if other in sizes}
        for condition in self._guards:
            self.add_guard(condition, sizes)
        return sizes

    def add_guard(self, condition: Any, sizes: SymbolValues) -> None:
        """Makes each call check a SymPy condition. Its message uses the names of the `Dim`s."""
        names = {x: sympy.Symbol(dim.name) for x, dim in self.dims.items() if x.is_Symbol}
        with sympy.evaluate(False):
            shown = condition.xreplace(names)
        require(slack(condition, sizes), f"the program needs {shown}")

    def _label(self, size: Any) -> Any:
        found = sympy_expr(size).xreplace(self._aliases)
        return found if found.free_symbols else int(found)


def symbol_aliases(conditions: Sequence[Any]) -> dict[Any, Any]:
    """Maps symbols that guards make equal to one of them, so that they need only one bound."""
    aliases: dict[Any, Any] = {}
    for condition in conditions:
        if isinstance(condition, sympy.Eq) and all(x.is_Symbol for x in condition.args):
            old, new = (aliases.get(x, x) for x in condition.args)
            aliases = {x: new if y == old else y for x, y in aliases.items()} | {old: new}
    return aliases
