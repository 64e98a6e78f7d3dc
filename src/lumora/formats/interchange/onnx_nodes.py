"""Building ONNX nodes and constants, and expressing the elementwise primitives in them.

Runtimes implement few operators for narrow types, so those are computed in wider ones.
"""

import math
from collections.abc import Collection, Sequence
from itertools import count
from typing import Any

import numpy as np
from onnx import helper

from lumora.graph import dtypes
from lumora.graph.dtypes import Array, DType

_DIRECT_OPS = {"add": "Add", "mul": "Mul", "sin": "Sin", "sqrt": "Sqrt", "less": "Less"}
element_type = helper.np_dtype_to_tensor_dtype


def value_info(name: str, dtype: DType, shape: Sequence[int | str | None]) -> Any:
    return helper.make_tensor_value_info(name, element_type(dtype), shape)


def compute_type(dtype: DType) -> DType:
    """A widely supported type that holds every value of `dtype`.

    For uint64 that is int64, which keeps only the bits. That is enough to add or move them.
    """
    if dtype in dtypes.FLOATS or dtype in dtypes.HALVES:
        return dtypes.float64 if dtype == dtypes.float64 else dtypes.float32
    return dtypes.int32 if dtype.itemsize < 4 or dtype == dtypes.int32 else dtypes.int64


class OnnxBuilder:
    """Collects `nodes` and `constants`. A value is its name, which is never a `reserved` one."""

    def __init__(self, reserved: Collection[str]) -> None:
        self.nodes: list[Any] = []
        self.constants: dict[str, Array] = {}
        self.uses_bitcast = False
        self._names = (name for name in map("t{}".format, count()) if name not in reserved)
        self._constant_names: dict[Any, str] = {}

    def new_name(self) -> str:
        return next(self._names)

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Add a node with one output."""
        name = self.new_name()
        self.nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def constant(self, array: Array, key: Any = None) -> str:
        """Equal constants are stored once. A `key` avoids comparing the bytes of a large one."""
        key = key or (array.dtype, array.shape, array.tobytes())
        if key not in self._constant_names:
            self._constant_names[key] = name = self.new_name()
            self.constants[name] = array
        return self._constant_names[key]

    def integers(self, values: Sequence[int]) -> str:
        return self.constant(np.array(values, np.int64))

    def scalar(self, value: Any, dtype: DType = dtypes.int64) -> str:
        return self.constant(np.array(value, dtype))

    def cast(self, x: str, old: DType, new: DType = dtypes.int64) -> str:
        return x if old == new else self.op("Cast", x, to=element_type(new))

    def widened(self, op_type: str, dtype: DType, operands: Sequence[str], *first: str) -> str:
        """An operator computed in `compute_type(dtype)`. The inputs in `first` are not cast."""
        wide = compute_type(dtype)
        result = self.op(op_type, *first, *(self.cast(x, dtype, wide) for x in operands))
        return self.cast(result, wide, dtype)

    def elementwise(self, op: str, operands: Sequence[str], old: DType, new: DType) -> str:
        """`old` is the type of the last operand, and `new` that of the result."""
        x = operands[0]
        match op:
            case "cast":
                narrows = old.kind == "f" and new.kind in "iu" and new.itemsize < 4
                through = dtypes.int32 if narrows else old
                return self.cast(self.cast(x, old, through), through, new)
            case "bitcast" if {old, new} <= {*dtypes.INTEGERS}:
                return self.cast(x, old, new)
            case "bitcast":
                self.uses_bitcast = True
                return self.op("BitCast", x, to=element_type(new))
            case "select":
                return self._where(new, *operands)
            case "bitand":
                return self.op("And" if new == dtypes.bool_ else "BitwiseAnd", *operands)
            case "exp2":
                return self.op("Pow", self.scalar(2, new), x)
            case "log2":  # In float64, so that a power of two rounds to a whole number.
                natural = self.op("Log", self.cast(x, new, dtypes.float64))
                binary = self.op("Div", natural, self.scalar(math.log(2), dtypes.float64))
                return self.cast(binary, dtypes.float64, new)
            case "div" | "mod":
                return self._divide(op, x, operands[1], new)
        return self.op(_DIRECT_OPS[op], *operands)

    def _where(self, dtype: DType, condition: str, *values: str) -> str:
        return self.widened("Where", dtype, values, condition)

    def _divide(self, op: str, x: str, divisor: str, dtype: DType) -> str:
        """Lumora's integer division floors, and gives 0 for a divisor of 0.

        ONNX's rounds towards zero, and fails on such a divisor.
        """
        zero = self.scalar(0, dtype)
        if dtype.kind == "f" and op == "div":
            return self.op("Div", x, divisor)
        if dtype.kind == "f":  # The remainder must have the divisor's sign.
            remainder = self.op("Mod", x, divisor, fmod=1)
            signs = self.op("Mul", self.op("Sign", remainder), self.op("Sign", divisor))
            differ = self.op("Less", signs, zero)
            return self._where(dtype, differ, self.op("Add", remainder, divisor), remainder)
        # For a divisor of 0 or -1, the quotient is `x * divisor`. The minimum over -1 would trap.
        is_special = self.op("Equal", divisor, zero)
        if dtype.kind == "i":
            is_minus_one = self.op("Equal", divisor, self.scalar(-1, dtype))
            is_special = self.op("Or", is_special, is_minus_one)
        safe = self._where(dtype, is_special, self.scalar(1, dtype), divisor)
        remainder = self.op("Mod", x, safe)
        if op == "mod":
            return remainder
        truncated = self.op("Div", x, safe)
        truncated_remainder = self.op("Sub", x, self.op("Mul", truncated, safe))
        rounded_up = self.op("Not", self.op("Equal", truncated_remainder, remainder))
        floored = self.op("Sub", truncated, self.cast(rounded_up, dtypes.bool_, dtype))
        return self._where(dtype, is_special, self.op("Mul", x, divisor), floored)
