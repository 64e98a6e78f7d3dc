"""StableHLO as text: values, and the operations on them, in MLIR's generic form."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from lumora.graph import dtypes
from lumora.graph.dtypes import Array, DType, raw_bytes

Shape = tuple[int, ...]
_TYPES = {dtypes.bool_: "i1", dtypes.bfloat16: "bf16"}


class Value(NamedTuple):
    name: str
    dtype: DType
    shape: Shape

    @property
    def type(self) -> str:
        kind = self.dtype.kind.replace("u", "ui")
        element = _TYPES.get(self.dtype, f"{kind}{8 * self.dtype.itemsize}")
        return f"tensor<{''.join(f'{n}x' for n in self.shape)}{element}>"


def integers(values: Sequence[int]) -> str:
    return f"array<i64: {', '.join(map(str, values))}>" if len(values) else "array<i64>"


def signature(values: Sequence[Value]) -> str:
    return ", ".join(f"{x.name}: {x.type}" for x in values)


class Module:
    """An operand that is a number, or has no axes, is broadcast."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._numbers = count()

    def value(self, dtype: DType, shape: Sequence[int]) -> Value:
        return Value(f"%{next(self._numbers)}", dtype, tuple(shape))

    def emit(
        self,
        op: str,
        operands: Sequence[Value],
        results: Sequence[Value],
        regions: str = "",
        **attributes: Any,
    ) -> None:
        names, types = (
            ", ".join(getattr(x, field) for x in operands) for field in ("name", "type")
        )
        given = ", ".join(f"{name} = {x}" for name, x in attributes.items())
        start = f"{', '.join(x.name for x in results)} = " * bool(results)
        kinds = f"({types}) -> ({', '.join(x.type for x in results)})"
        op = op if "." in op else f"stablehlo.{op}"
        self.lines.append(
            f'{start}"{op}"({names}){regions and f" ({regions})"} {{{given}}} : {kinds}'
        )

    def op(
        self, op: str, operands: Sequence[Value], shape: Any = None, dtype: Any = None, **more: Any
    ) -> Value:
        like = operands[-1] if operands else Value("", dtype, shape)
        result = self.value(
            like.dtype if dtype is None else dtype, like.shape if shape is None else shape
        )
        self.emit(op, operands, [result], **more)
        return result

    def region(self, like: Sequence[Value], body: Callable[..., Sequence[Value]]) -> str:
        outer, self.lines = self.lines, []
        arguments = [self.value(x.dtype, x.shape) for x in like]
        self.emit("return", body(*arguments), [])
        inner, self.lines = self.lines, outer
        return "\n".join([f"{{ ^entry({signature(arguments)}):", *inner, "}"])

    def combining(self, op: str | None, dtype: DType) -> str:
        """With None, the later value takes the place of the earlier."""
        scalar = Value("", dtype, ())
        return self.region([scalar] * 2, lambda a, b: [self.op(op, [a, b]) if op else b])

    def constant(self, array: Array) -> Value:
        if array.dtype == dtypes.bool_:  # MLIR has packed their bytes in more than one way.
            return self.cast(self.constant(array.astype(np.uint8)), dtypes.bool_)
        content = f'"0x{raw_bytes(array).hex()}"' if array.size else ""
        kind = Value("", array.dtype, array.shape).type
        return self.op("constant", [], array.shape, array.dtype, value=f"dense<{content}> : {kind}")

    def spread(self, x: Value, shape: Sequence[int], axes: Sequence[int] = ()) -> Value:
        if x.shape == tuple(shape):
            return x
        return self.op("broadcast_in_dim", [x], shape, broadcast_dimensions=integers(axes))

    def like(self, x: Value | float, other: Value) -> Value:
        x = x if isinstance(x, Value) else self.constant(np.array(x, other.dtype))
        return self.spread(x, other.shape)

    def apply(self, op: str, x: Value, *others: Value | float) -> Value:
        return self.op(op, [x, *(self.like(y, x) for y in others)])

    def compare(self, how: str, x: Value, y: Value | float) -> Value:
        direction = f"#stablehlo<comparison_direction {how}>"
        return self.op(
            "compare", [x, self.like(y, x)], dtype=dtypes.bool_, comparison_direction=direction
        )

    def select(self, holds: Value, x: Value, y: Value | float) -> Value:
        return self.op("select", [holds, x, self.like(y, x)])

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self.op("convert", [x], dtype=dtype)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return x if x.shape == tuple(shape) else self.op("reshape", [x], shape)

    def iota(self, shape: Sequence[int], axis: int = 0) -> Value:
        return self.op("iota", [], shape, dtypes.int64, iota_dimension=f"{axis} : i64")

    def reduce(self, op: str, x: Value, axes: Sequence[int], start: float) -> Value:
        shape = [n for axis, n in enumerate(x.shape) if axis not in axes]
        operands, region = [x, self.constant(np.array(start, x.dtype))], self.combining(op, x.dtype)
        return self.op("reduce", operands, shape, regions=region, dimensions=integers(axes))

    def gather(self, x: Value, indices: Value, axes: Sequence[int]) -> Value:
        """The last axis of `indices` has a position for each of `axes`, which are neighbours."""
        start, picked = axes[0], indices.shape[:-1]
        shape = (*x.shape[:start], *picked, *x.shape[axes[-1] + 1 :])
        if 0 in x.shape:
            return self.spread(self.constant(np.zeros((), x.dtype)), shape)
        kept = [a for a in range(len(shape)) if not start <= a < start + len(picked)]
        numbers = f"offset_dims = {kept}, collapsed_slice_dims = {[*axes]}, "
        numbers += f"start_index_map = {[*axes]}, index_vector_dim = {len(picked)}"
        sizes = integers([1 if axis in axes else n for axis, n in enumerate(x.shape)])
        settings = {"dimension_numbers": f"#stablehlo.gather<{numbers}>", "slice_sizes": sizes}
        return self.op("gather", [x, indices], shape, x.dtype, **settings)

    def take(self, x: Value, positions: Value, axis: int) -> Value:
        """A position outside the axis is moved to its nearer end."""
        return self.gather(x, self.reshape(positions, (*positions.shape, 1)), [axis])

    def scatter(self, op: str | None, x: Value, indices: Value, values: Value) -> Value:
        """Along the leading axes. A value whose index is outside them is dropped."""
        axes, rank = list(range(indices.shape[-1])), len(indices.shape) - 1
        numbers = (
            f"update_window_dims = {[*range(rank, len(values.shape))]}, inserted_window_dims = "
        )
        numbers += f"{axes}, scatter_dims_to_operand_dims = {axes}, index_vector_dim = {rank}"
        settings = {"scatter_dimension_numbers": f"#stablehlo.scatter<{numbers}>"}
        region = self.combining(op, x.dtype)
        return self.op("scatter", [x, indices, values], x.shape, regions=region, **settings)
