"""Writes StableHLO as text, in MLIR's generic form. Operators on a `Value` emit operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from lumora.graph import dtypes
from lumora.graph.dtypes import Array, DType, raw_bytes

_ELEMENT_TYPES = {dtypes.bool_: "i1", dtypes.bfloat16: "bf16"}


def integers(values: Sequence[int]) -> str:
    return f"array<i64: {', '.join(map(str, values))}>" if len(values) else "array<i64>"


def _tensor_type(dtype: DType, shape: Sequence[int]) -> str:
    element = _ELEMENT_TYPES.get(dtype, f"{dtype.kind.replace('u', 'ui')}{8 * dtype.itemsize}")
    return f"tensor<{''.join(f'{n}x' for n in shape)}{element}>"


def _binary(op: str) -> Callable[[Value, Value | float], Value]:
    return lambda x, y: x.apply(op, y)


def _comparison(direction: str) -> Callable[[Value, Value | float], Value]:
    attributes = {"comparison_direction": f"#stablehlo<comparison_direction {direction}>"}
    return lambda x, y: x.builder.op("compare", [x, x.like(y)], dtypes.bool_, x.shape, **attributes)


@dataclass(eq=False)
class Value:
    """An SSA value. An operator's right operand is broadcast if it is a number or has no axes."""

    builder: HloBuilder
    name: str
    dtype: DType
    shape: tuple[int, ...]

    __add__, __sub__, __mul__ = _binary("add"), _binary("subtract"), _binary("multiply")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shift_left"), _binary("shift_right_arithmetic")
    __lt__, __ge__ = _comparison("LT"), _comparison("GE")
    equals, differs = _comparison("EQ"), _comparison("NE")

    @property
    def type(self) -> str:
        return _tensor_type(self.dtype, self.shape)

    def like(self, x: Value | float) -> Value:
        """`x` with this value's shape and, if it is a number, this value's type."""
        x = x if isinstance(x, Value) else self.builder.constant(np.array(x, self.dtype))
        return x.broadcast(self.shape)

    def apply(self, op: str, *others: Value | float) -> Value:
        """An elementwise operation whose result has this value's type."""
        return self.builder.op(op, [self, *map(self.like, others)], self.dtype, self.shape)

    def select(self, x: Value, y: Value | float) -> Value:
        """`x` where this is true, and `y` elsewhere."""
        return self.builder.op("select", [self, x, x.like(y)], x.dtype, x.shape)

    def cast(self, dtype: DType) -> Value:
        if self.dtype == dtype:
            return self
        return self.builder.op("convert", [self], dtype, self.shape)

    def bitcast(self, dtype: DType) -> Value:
        return self.builder.op("bitcast_convert", [self], dtype, self.shape)

    def view(self, op: str, shape: Sequence[int], **attributes: Sequence[int]) -> Value:
        """An operation that only moves elements, and whose attributes are lists of integers."""
        texts = {name: integers(x) for name, x in attributes.items()}
        return self.builder.op(op, [self], self.dtype, shape, **texts)

    def reshape(self, shape: Sequence[int]) -> Value:
        return self if self.shape == tuple(shape) else self.view("reshape", shape)

    def broadcast(self, shape: Sequence[int], axes: Sequence[int] = ()) -> Value:
        """`axes` gives the place in `shape` of each of this value's axes."""
        if self.shape == tuple(shape):
            return self
        return self.view("broadcast_in_dim", shape, broadcast_dimensions=axes)

    def reduce(self, op: str, axes: Sequence[int], identity: float) -> Value:
        shape = [n for axis, n in enumerate(self.shape) if axis not in axes]
        operands = [self, self.builder.constant(np.array(identity, self.dtype))]
        attributes = {"regions": self._combiner(op), "dimensions": integers(axes)}
        return self.builder.op("reduce", operands, self.dtype, shape, **attributes)

    def gather(self, indices: Value, axes: Sequence[int]) -> Value:
        """The last axis of `indices` has a position for each of `axes`, which are adjacent."""
        start, batch = axes[0], indices.shape[:-1]
        shape = (*self.shape[:start], *batch, *self.shape[axes[-1] + 1 :])
        if 0 in self.shape:
            return self.builder.zeros(self.dtype, shape)
        offset_axes = [a for a in range(len(shape)) if not start <= a < start + len(batch)]
        numbers = f"offset_dims = {offset_axes}, collapsed_slice_dims = {list(axes)}, "
        numbers += f"start_index_map = {list(axes)}, index_vector_dim = {len(batch)}"
        sizes = integers([1 if axis in axes else n for axis, n in enumerate(self.shape)])
        attributes = {"dimension_numbers": f"#stablehlo.gather<{numbers}>", "slice_sizes": sizes}
        return self.builder.op("gather", [self, indices], self.dtype, shape, **attributes)

    def take(self, positions: Value, axis: int) -> Value:
        """A position out of range is clamped."""
        return self.gather(positions.reshape((*positions.shape, 1)), [axis])

    def scatter(self, op: str | None, indices: Value, values: Value) -> Value:
        """Along the leading axes. A value whose index is out of range is dropped."""
        axes, rank = list(range(indices.shape[-1])), len(indices.shape) - 1
        numbers = f"#stablehlo.scatter<update_window_dims = {list(range(rank, len(values.shape)))}"
        numbers += f", inserted_window_dims = {axes}, scatter_dims_to_operand_dims = {axes}"
        numbers += f", index_vector_dim = {rank}>"
        operands = [self, indices, values]
        attributes = {"regions": self._combiner(op), "scatter_dimension_numbers": numbers}
        return self.builder.op("scatter", operands, self.dtype, self.shape, **attributes)

    def _combiner(self, op: str | None) -> str:
        """A region that combines two scalars by `op`. With None, the second is the result."""
        scalar = Value(self.builder, "", self.dtype, ())
        return self.builder.region([scalar, scalar], lambda a, b: [a.apply(op, b) if op else b])


class HloBuilder:
    """Collects the lines of one function's body."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._numbers = count()

    def value(self, dtype: DType, shape: Sequence[int]) -> Value:
        return Value(self, f"%{next(self._numbers)}", dtype, tuple(shape))

    def emit(
        self, op: str, operands: Sequence[Value], results: Sequence[Value], **attributes: str
    ) -> None:
        """Adds an operation. The attribute `regions` holds the text of its regions, if any."""
        line = f'"{op}"({", ".join(x.name for x in operands)})'
        if results:
            line = f"{', '.join(x.name for x in results)} = {line}"
        if "regions" in attributes:
            line += f" ({attributes.pop('regions')})"
        line += " {" + ", ".join(f"{name} = {x}" for name, x in attributes.items()) + "}"
        self.lines.append(f"{line} : ({types_of(operands)}) -> ({types_of(results)})")

    def op(
        self, op: str, operands: Sequence[Value], dtype: DType, shape: Sequence[int], **more: str
    ) -> Value:
        result = self.value(dtype, shape)
        self.emit(f"stablehlo.{op}", operands, [result], **more)
        return result

    def region(self, like: Sequence[Value], body: Callable[..., Sequence[Value]]) -> str:
        """The text of a region that takes arguments `like` these, and returns what `body` does."""
        outer, self.lines = self.lines, []
        arguments = [self.value(x.dtype, x.shape) for x in like]
        self.emit("stablehlo.return", body(*arguments), [])
        inner, self.lines = self.lines, outer
        signature = ", ".join(f"{x.name}: {x.type}" for x in arguments)
        return "\n".join([f"{{ ^entry({signature}):", *inner, "}"])

    def constant(self, array: Array) -> Value:
        if array.dtype == dtypes.bool_:  # MLIR's releases differ in how they pack booleans.
            return self.constant(array.astype(np.uint8)).cast(dtypes.bool_)
        content = f'"0x{raw_bytes(array).hex()}"' if array.size else ""
        value = f"dense<{content}> : {_tensor_type(array.dtype, array.shape)}"
        return self.op("constant", [], array.dtype, array.shape, value=value)

    def zeros(self, dtype: DType, shape: Sequence[int]) -> Value:
        return self.constant(np.zeros((), dtype)).broadcast(shape)

    def iota(self, shape: Sequence[int], axis: int = 0) -> Value:
        return self.op("iota", [], dtypes.int64, shape, iota_dimension=f"{axis} : i64")


def types_of(values: Sequence[Value]) -> str:
    return ", ".join(x.type for x in values)
