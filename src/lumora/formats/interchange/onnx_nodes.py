"""ONNX's nodes, and the elementwise primitives in terms of them.

Runtimes have few operators for narrow types, so those are computed in wider ones.
"""

import math
from collections.abc import Collection, Sequence
from itertools import count
from typing import Any

import numpy as np
from onnx import helper

from lumora.graph import dtypes
from lumora.graph.dtypes import Array, DType

_SAME = {"add": "Add", "mul": "Mul", "sin": "Sin", "sqrt": "Sqrt", "less": "Less"}


def element(dtype: DType) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype)


def declared(name: str, dtype: DType, shape: Sequence[int | str | None]) -> Any:
    return helper.make_tensor_value_info(name, element(dtype), shape)


def carrier(dtype: DType) -> DType:
    """A type that holds all its values. Of a uint64 it keeps the bits, enough to add or move."""
    if dtype in dtypes.FLOATS or dtype in dtypes.HALVES:
        return dtypes.float64 if dtype == dtypes.float64 else dtypes.float32
    return dtypes.int32 if dtype.itemsize < 4 or dtype == dtypes.int32 else dtypes.int64


class Nodes:
    """Values are names, none of which is among those `taken`."""

    def __init__(self, taken: Collection[str]) -> None:
        self.made: list[Any] = []
        self.constants: dict[str, Array] = {}
        self.reads_bits = False
        self._names = (name for name in map("t{}".format, count()) if name not in taken)
        self._known: dict[Any, str] = {}

    def name(self) -> str:
        return next(self._names)

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        self.made.append(helper.make_node(kind, inputs, [name := self.name()], **attributes))
        return name

    def constant(self, array: Array, key: Any = None) -> str:
        key = key or (array.dtype, array.shape, array.tobytes())
        if key not in self._known:
            self._known[key] = name = self.name()
            self.constants[name] = array
        return self._known[key]

    def integers(self, values: Sequence[int]) -> str:
        return self.constant(np.array(values, np.int64))

    def scalar(self, value: Any, dtype: DType) -> str:
        return self.constant(np.array(value, dtype))

    def cast(self, x: str, old: DType, new: DType) -> str:
        return x if old == new else self.op("Cast", x, to=element(new))

    def carried(self, kind: str, dtype: DType, operands: Sequence[str], *first: str) -> str:
        wide = carrier(dtype)
        return self.cast(
            self.op(kind, *first, *(self.cast(x, dtype, wide) for x in operands)), wide, dtype
        )

    def elementwise(self, op: str, operands: Sequence[str], old: DType, new: DType) -> str:
        """`old` is the type of the last operand."""
        x = operands[0]
        match op:
            case "cast":
                narrows = old.kind == "f" and new.kind in "iu" and new.itemsize < 4
                through = dtypes.int32 if narrows else old
                return self.cast(self.cast(x, old, through), through, new)
            case "bitcast" if {old, new} <= {*dtypes.INTEGERS}:
                return self.cast(x, old, new)
            case "bitcast":
                self.reads_bits = True
                return self.op("BitCast", x, to=element(new))
            case "select":
                return self.carried("Where", new, operands[1:], x)
            case "bitand":
                return self.op("And" if new == dtypes.bool_ else "BitwiseAnd", *operands)
            case "exp2":
                return self.op("Pow", self.scalar(2, new), x)
            case "log2":  # In float64, so that a power of two rounds to a whole number.
                natural = self.op("Log", self.cast(x, new, dtypes.float64))
                return self.cast(
                    self.op("Div", natural, self.scalar(math.log(2), dtypes.float64)),
                    dtypes.float64,
                    new,
                )
            case "div" | "mod":
                return self._divided(op, x, operands[1], new)
        return self.op(_SAME[op], *operands)

    def _divided(self, op: str, x: str, by: str, dtype: DType) -> str:
        """ONNX rounds a quotient towards zero, and fails on a divisor of zero."""

        def where(test: str, *values: str) -> str:
            return self.carried("Where", dtype, values, test)

        zero = self.scalar(0, dtype)
        if dtype.kind == "f" and op == "div":
            return self.op("Div", x, by)
        if dtype.kind == "f":
            rest = self.op("Mod", x, by, fmod=1)
            is_across = self.op(
                "Less", self.op("Mul", self.op("Sign", rest), self.op("Sign", by)), zero
            )
            return where(is_across, self.op("Add", rest, by), rest)
        is_special = self.op("Equal", by, zero)
        if dtype.kind == "i":  # The lowest number over -1 would trap.
            is_special = self.op("Or", is_special, self.op("Equal", by, self.scalar(-1, dtype)))
        safe = where(is_special, self.scalar(1, dtype), by)
        rest = self.op("Mod", x, safe)
        if op == "mod":
            return rest
        quotient = self.op("Div", x, safe)
        is_above = self.op(
            "Not", self.op("Equal", self.op("Sub", x, self.op("Mul", quotient, safe)), rest)
        )
        quotient = self.op("Sub", quotient, self.cast(is_above, dtypes.bool_, dtype))
        return where(is_special, self.op("Mul", x, by), quotient)
