"""The open sizes of an imported model's inputs: which `Dim` each becomes, and which is the batch.

A user refers to a size by its name, or by a place where it stands, as `INPUT:AXIS`.
"""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

from lumora.errors import LumoraError
from lumora.runtime.signature import Dim

DEFAULT_BATCH = 64
# For each input and axis, an integer or the label of an open size. A string is also a name.
Shapes: TypeAlias = Mapping[str, Sequence[Hashable]]


def size_place(text: str) -> tuple[str, int] | None:
    """The input and the axis in `INPUT:AXIS`."""
    name, _, axis = text.rpartition(":")
    return (name, int(axis)) if name and axis.isdecimal() and len(axis) < 3 else None


def batch_name(batch: str) -> str:
    return "batch" if size_place(batch) else batch


def checked_dims(dims: Any, batch: Any) -> Mapping[str, int | Dim]:
    if batch is not None and not (isinstance(batch, str) and batch):
        raise LumoraError(f'batch: give the name of a size, as batch="batch", not {batch!r}')
    dims = {} if dims is None else dims
    if not isinstance(dims, Mapping) or not all(isinstance(key, str) for key in dims):
        raise LumoraError(f'dims: give the most that each size can be, as {{"x:1": 8}}, not {dims}')
    return dims


class NamedSizes:
    """`dims` has a `Dim` for each label that has a bound. `known` gives the model's own bounds."""

    def __init__(
        self,
        shapes: Shapes,
        known: Mapping[Any, int | Dim],
        dims: Mapping[str, int | Dim] | None,
        batch: str | None,
    ) -> None:
        self._shapes, given = shapes, checked_dims(dims, batch)
        self._places: dict[Any, tuple[str, int]] = {}
        for name, shape in shapes.items():
            for axis, label in enumerate(shape):
                if not isinstance(label, int):
                    self._places.setdefault(label, (name, axis))
        self._names: dict[Any, str] = {}
        for label in self._places:
            self._names[label] = self._new_name(label)
        rows = [] if batch is None else self._labels(batch) or self._leading(batch)
        if batch is not None and rows != [batch]:
            self._names |= dict.fromkeys(rows, batch_name(batch))
        bounds = {label: known[label] for label in self._places if label in known}
        for key, bound in given.items():
            if not (labels := self._labels(key)):
                raise LumoraError(f"dims: there is no open size {key!r}: {self._described()}")
            labels = rows if labels[0] in rows else labels
            bounds |= dict.fromkeys(labels, bound)
            if isinstance(bound, Dim) and labels is not rows:
                self._names |= dict.fromkeys(labels, bound.name)
        if rows and not any(label in bounds for label in rows):
            bounds[rows[0]] = DEFAULT_BATCH
        self.batch = self._names[rows[0]] if rows else None
        self.dims = self._dims(bounds)
        self.unbounded = [label for label in self._places if label not in self.dims]

    def where(self, label: Any) -> str:
        return label if isinstance(label, str) else "{}:{}".format(*self._places[label])

    def refuse_unbounded(self) -> None:
        if not self.unbounded:
            return
        listed, first = ", ".join(map(self.where, self.unbounded)), self.unbounded[0]
        key = self.where(first)
        way = f'give each its most, as --dim {key}=128 or dims={{"{key}": 128}}'
        if self.batch is None and any(self._places[label][1] == 0 for label in self.unbounded):
            way += ', or make axis 0 the batch with --batch or batch="batch"'
        raise LumoraError(f"a file needs a bound for the open sizes {listed}: {way}")

    def _new_name(self, label: Any) -> str:
        """A file's dimensions have plain names."""
        name = re.sub(r"\W+|^(?=\d)", "_", self.where(label), flags=re.ASCII)[:48]
        while name in self._names.values() or (name != label and name in self._places):
            name += "_"
        return name

    def _labels(self, key: str) -> list[Any]:
        if named := [label for label, name in self._names.items() if key in (name, label)]:
            return named
        name, axis = size_place(key) or ("", 0)
        labels = self._shapes.get(name, ())[axis : axis + 1]
        return [label for label in labels if not isinstance(label, int)]

    def _leading(self, batch: str) -> list[Any]:
        """A name that the model does not have is given to axis 0 of its inputs."""
        firsts = [shape[0] for shape in self._shapes.values() if shape]
        if size_place(batch) or not firsts or any(isinstance(label, int) for label in firsts):
            problem = "is no open size, and not every input has an open axis 0"
            way = "export the model with a dynamic axis 0, as by dynamic_shapes=[{0: Dim.DYNAMIC}]"
            raise LumoraError(f"the batch {batch!r} {problem} ({self._described()}): {way}")
        return list(dict.fromkeys(firsts))

    def _described(self) -> str:
        def shown(label: Any) -> str:
            return str(label) if isinstance(label, int) else self.where(label)

        inputs = [f"{name}[{', '.join(map(shown, x))}]" for name, x in self._shapes.items()]
        return f"the inputs are {', '.join(inputs) or 'none'}"

    def _dims(self, bounds: Mapping[Any, int | Dim]) -> dict[Any, Dim]:
        """Every combination of buckets is a program, so only one size has several by default."""
        first = self.batch or next((self._names[x] for x in self._places if x in bounds), None)
        by_name: dict[str, Dim] = {}
        for label, bound in bounds.items():
            name = self._names[label]
            if isinstance(bound, Dim):
                dim = Dim(name, bound.max, bound.buckets)
            else:
                dim = Dim(name, bound) if name == first else Dim(name, bound, ())
            by_name[name] = min(by_name.get(name, dim), dim, key=lambda dim: dim.max)
        return {label: by_name[name] for label, name in self._names.items() if name in by_name}
