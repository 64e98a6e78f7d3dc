"""An exported program's symbolic sizes as `Dim`s, and what the program assumes of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy

from lumora.errors import LumoraError
from lumora.formats import NamedSizes
from lumora.graph import require, trees
from lumora.torch.captured import Captured, examples, leaf_names
from lumora.torch.guards import margin
from lumora.torch.symbols import Bindings, as_size, expression
from lumora.torch.tensors import hint

_LARGEST_BOUND = 1 << 30  # A larger one only stands for none.
_TYPICAL_BATCH = 16


class OpenSizes:
    """`shapes` has, for each tensor's flat position, integers and SymPy's expressions."""

    def __init__(self, captured: Captured, dims: Any, batch: str | None) -> None:
        given, positions = examples(captured.program), trees.flatten(captured.inputs)[0]
        pairs = zip(positions, leaf_names(captured.inputs), strict=True)
        names = {i: name for i, name in pairs if isinstance(i, int)}
        self._same = _equal_symbols(captured.conditions)
        self.shapes = {i: [*map(self._label, given[i].shape)] for i in names}
        self._hints = {self._label(n): hint(n) for i in names for n in given[i].shape}
        ranges: dict[Any, Any] = {}
        for size, ends in captured.program.range_constraints.items():
            if (label := self._label(size)) in self._hints:
                ranges[label] = ranges.get(label, ends) & ends
        most = {x: int(ends.upper) for x, ends in ranges.items() if ends.upper <= _LARGEST_BOUND}
        named = NamedSizes({names[i]: x for i, x in self.shapes.items()}, most, dims, batch)
        named.refuse_unbounded()
        for label, dim in named.dims.items():
            if dim.max > most.get(label, dim.max):
                problem = f"the program allows {named.where(label)} up to {most[label]}"
                raise LumoraError(f"{problem}, not {dim.max}: export it with a larger bound")
        self.dims, self.batch = named.dims, named.batch
        # PyTorch traces as if every size were 2 or more, and then accepts 1 as well.
        self._least = {x: int(ends.lower) for x, ends in ranges.items() if ends.lower > 2}
        conditions = (x.xreplace(self._same) for x in captured.conditions)
        self._conditions = [x for x in conditions if x is not sympy.true]

    def example(self, position: int) -> list[int]:
        """A shape to trace and tune at. PyTorch's example of a batch tends to be tiny."""
        is_free = not self._conditions and all(x.is_Symbol for x in self.dims)
        sizes: dict[str, int] = {}
        for label, dim in self.dims.items():
            least = _TYPICAL_BATCH if is_free and dim.name == self.batch else 1
            sizes.setdefault(dim.name, min(max(self._hints[label], least), dim.max))
        return [sizes[self.dims[n].name] if n in self.dims else n for n in self.shapes[position]]

    def bind(self, shapes: Mapping[int, Any]) -> Bindings:
        """Each symbol's value, from the traced inputs' shapes, which must meet the conditions."""
        pairs = (zip(self.shapes[i], shape, strict=True) for i, shape in shapes.items())
        found = {label: size for own in pairs for label, size in own if label in self.dims}
        sizes: Bindings = {label: size for label, size in found.items() if label.is_Symbol}
        for label, size in found.items():
            if unknown := label.free_symbols - sizes.keys():  # As in `2 * n`, with no axis of `n`.
                scale, offset = map(int, sympy.Poly(label, *unknown).all_coeffs())
                sizes[unknown.pop()] = (size - offset) // scale
            for excess in (size - as_size(label, sizes), as_size(label, sizes) - size):
                require(excess, f"the program needs {self.dims[label].name} to be {label}")
            least = self._least.get(label, 1)
            require(size - least, f"the program needs {self.dims[label].name} >= {least}")
        sizes |= {symbol: sizes[other] for symbol, other in self._same.items() if other in sizes}
        for condition in self._conditions:
            self.demand(condition, sizes)
        return sizes

    def demand(self, condition: Any, sizes: Bindings) -> None:
        names = {x: sympy.Symbol(dim.name) for x, dim in self.dims.items() if x.is_Symbol}
        with sympy.evaluate(False):
            shown = condition.xreplace(names)
        require(margin(condition, sizes), f"the program needs {shown}")

    def _label(self, size: Any) -> Any:
        found = expression(size).xreplace(self._same)
        return found if found.free_symbols else int(found)


def _equal_symbols(conditions: Sequence[Any]) -> dict[Any, Any]:
    """Sizes that must be equal are one size, which needs one bound."""
    same: dict[Any, Any] = {}
    for condition in conditions:
        if isinstance(condition, sympy.Eq) and all(x.is_Symbol for x in condition.args):
            old, new = (same.get(x, x) for x in condition.args)
            same = {x: new if y == old else y for x, y in same.items()} | {old: new}
    return same
