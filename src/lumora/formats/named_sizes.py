"""Choosing a `Dim` for each dynamic size of an imported ONNX or PyTorch model's inputs.

The importer identifies each dynamic size by a label: its name in the model if it has one, or else
any hashable value. A user refers to a size by its name, or by a position as `INPUT:AXIS`.
"""

import re
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

from lumora.errors import LumoraError
from lumora.runtime.signature import Dim

DEFAULT_MAX_BATCH = 64
_MAX_NAME_LENGTH = 48  # A file allows 64, which leaves room to make names distinct.


def parse_input_axis(text: str) -> tuple[str, int] | None:
    """The input and the axis in `INPUT:AXIS`, or None if the text has another form."""
    name, _, axis = text.rpartition(":")
    return (name, int(axis)) if name and axis.isdecimal() and len(axis) < 3 else None


def batch_name(batch: str) -> str:
    """The name of the batch's `Dim`, given the user's `batch` argument."""
    return "batch" if parse_input_axis(batch) else batch


def checked_dims(dims: Any, batch: Any) -> Mapping[str, int | Dim]:
    """Check the types of the user's `dims` and `batch` arguments, and return `dims`."""
    if batch is not None and not (isinstance(batch, str) and batch):
        raise LumoraError(f'batch: give the name of a size, as batch="batch", not {batch!r}')
    dims = {} if dims is None else dims
    if not isinstance(dims, Mapping) or not all(isinstance(key, str) for key in dims):
        raise LumoraError(f'dims: give the maximum of each size, as {{"x:1": 8}}, not {dims}')
    return dims


class NamedSizes:
    """Combines a model's own bounds with the user's `dims` and `batch` arguments.

    Afterwards `dims` has a `Dim` for each label that has a bound, `unbounded` lists the other
    labels, and `batch` is the name of the batch's `Dim`.
    """

    def __init__(
        self,
        shapes: Mapping[str, Sequence[Hashable]],
        known: Mapping[Any, int | Dim],
        dims: Mapping[str, int | Dim] | None,
        batch: str | None,
        equal: Iterable[Collection[Hashable]] = (),
    ) -> None:
        """`shapes` has an integer or a label for each axis, and `known` the model's own bounds.

        `equal` has groups of labels that the model needs to be equal. Each shares one `Dim`.
        """
        self._shapes, user_bounds = shapes, checked_dims(dims, batch)
        self._first_axis: dict[Any, str] = {}  # Where each label first occurs, as `INPUT:AXIS`.
        self._names: dict[Any, str] = {}  # The name of each label's `Dim`.
        for name, shape in shapes.items():
            for axis, label in enumerate(shape):
                if not isinstance(label, int):
                    self._first_axis.setdefault(label, f"{name}:{axis}")
        for label in self._first_axis:
            self._names[label] = self._new_name(label)

        batch_labels = [] if batch is None else self._labels(batch) or self._leading_labels(batch)
        if batch is not None and batch_labels != [batch]:
            self._names |= dict.fromkeys(batch_labels, batch_name(batch))

        bounds = {label: known[label] for label in self._names if label in known}
        for key, bound in user_bounds.items():
            if not (labels := self._labels(key)):
                raise LumoraError(f"dims: there is no dynamic size {key!r}: {self._list_inputs()}")
            if labels[0] in batch_labels:
                labels = batch_labels
            elif isinstance(bound, Dim):
                self._names |= dict.fromkeys(labels, bound.name)
            bounds |= dict.fromkeys(labels, bound)
        if batch_labels and bounds.keys().isdisjoint(batch_labels):
            bounds[batch_labels[0]] = DEFAULT_MAX_BATCH

        for group in equal:
            # It takes the name of the batch, or else of a size that has a bound.
            first = next(x for x in (*batch_labels, *bounds, *self._names) if x in group)
            self._names |= dict.fromkeys(group, self._names[first])

        self.batch = self._names[batch_labels[0]] if batch_labels else None
        self.dims = self._make_dims(bounds)
        self.unbounded = [label for label in self._names if label not in self.dims]

    def where(self, label: Any) -> str:
        """How the user can refer to a label."""
        return label if isinstance(label, str) else self._first_axis[label]

    def refuse_unbounded(self) -> None:
        """Raise an error that says how to bound each size that has no bound."""
        if not self.unbounded:
            return
        one_of_each = {self._names[label]: label for label in reversed(self.unbounded)}
        keys = [self.where(label) for label in self.unbounded if label in one_of_each.values()]
        remedy = f'give each a maximum, as --dim {keys[0]}=128 or dims={{"{keys[0]}": 128}}'
        if self.batch is None and any(self._first_axis[x].endswith(":0") for x in self.unbounded):
            remedy += ', or make axis 0 the batch with --batch or batch="batch"'
        raise LumoraError(f"a file needs a bound for the dynamic sizes {', '.join(keys)}: {remedy}")

    def _new_name(self, label: Any) -> str:
        """An ASCII identifier, as a file requires, that no other size has."""
        name = re.sub(r"\W+|^(?=\d)", "_", self.where(label), flags=re.ASCII)[:_MAX_NAME_LENGTH]
        while name in self._names.values() or (name != label and name in self._first_axis):
            name += "_"
        return name

    def _labels(self, key: str) -> list[Any]:
        """The labels that the user's name or position refers to."""
        if named := [label for label, name in self._names.items() if key in (name, label)]:
            return named
        name, axis = parse_input_axis(key) or ("", 0)
        labels = self._shapes.get(name, ())[axis : axis + 1]
        return [label for label in labels if not isinstance(label, int)]

    def _leading_labels(self, batch: str) -> list[Any]:
        """If the model has no size of that name, axis 0 of every input becomes the batch."""
        firsts = [shape[0] for shape in self._shapes.values() if shape]
        if parse_input_axis(batch) or not firsts or any(isinstance(label, int) for label in firsts):
            raise LumoraError(
                f"the batch {batch!r} is not a dynamic size, and not every input has an open "
                f"axis 0 ({self._list_inputs()}): export the model with a dynamic axis 0, as with "
                "dynamic_shapes=[{0: Dim.DYNAMIC}]"
            )
        return list(dict.fromkeys(firsts))

    def _list_inputs(self) -> str:
        inputs = [
            f"{name}[{', '.join(str(x) if isinstance(x, int) else self.where(x) for x in shape)}]"
            for name, shape in self._shapes.items()
        ]
        return f"the inputs are {', '.join(inputs) or 'none'}"

    def _make_dims(self, bounds: Mapping[Any, int | Dim]) -> dict[Any, Dim]:
        """Labels that share a name share a `Dim`, with the smallest of their bounds."""
        # Every combination of buckets is a program, so by default only one size has several.
        bucketed = self.batch or next((self._names[x] for x in self._names if x in bounds), None)
        by_name: dict[str, Dim] = {}
        for label, bound in bounds.items():
            name = self._names[label]
            if isinstance(bound, Dim):
                dim = Dim(name, bound.max, bound.buckets)
            else:
                dim = Dim(name, bound) if name == bucketed else Dim(name, bound, ())
            by_name[name] = min(by_name.get(name, dim), dim, key=lambda dim: dim.max)
        return {label: by_name[name] for label, name in self._names.items() if name in by_name}
