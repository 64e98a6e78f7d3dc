"""Describes a model's declared inputs, and checks a call's arguments against them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

import lumora as lm
from lumora.errors import DTypeError, LumoraError, ShapeError
from lumora.onnx.dtypes import NARROW_DTYPES, DType, UnsupportedError, dtype_from_code, is_float

CallKey = tuple[Any, ...]  # A call's keywords, and then each argument's dtype and shape.


@dataclass(frozen=True)
class ModelInput:
    """One declared input.

    `shape` has an integer, a name or None for each axis. It is itself None if the rank is unknown.
    """

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None
    is_sequence: bool = False
    is_optional: bool = False
    has_default: bool = False

    @property
    def is_required(self) -> bool:
        return not (self.is_optional or self.has_default)

    @classmethod
    def from_proto(cls, name: str, kind: onnx.TypeProto) -> ModelInput:
        match kind.WhichOneof("value"):
            case "tensor_type":
                tensor, dtype = kind.tensor_type, dtype_from_code(kind.tensor_type.elem_type)
                shape = tuple(map(_parse_size, tensor.shape.dim))
                return cls(name, dtype, shape if tensor.HasField("shape") else None)
            case "optional_type":
                return replace(cls.from_proto(name, kind.optional_type.elem_type), is_optional=True)
            case "sequence_type" if kind.sequence_type.elem_type.HasField("tensor_type"):
                item = cls.from_proto(name, kind.sequence_type.elem_type)
                return replace(item, shape=None, is_sequence=True)
            case other:
                raise UnsupportedError(f"the input {name!r}: {other or 'no type'} is not supported")

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if n is None else n for n in self.shape]
        tensor = f"{self.dtype}[{', '.join(map(str, sizes))}]"
        return f"a list of {tensor}" if self.is_sequence else tensor

    def convert(self, value: Any) -> Any:
        """Checks an argument, and converts it to what a compiled function takes."""
        if value is None and self.is_optional:
            return None
        if not self.is_sequence:
            return self._convert_array(value)
        if not isinstance(value, list | tuple):
            raise DTypeError(f"the input {self.name!r} must be {self}")
        return [self._convert_array(item) for item in value]

    def _convert_array(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            value = np.asarray(value, value.dtype.newbyteorder("="))
        elif not hasattr(value, "__dlpack__"):
            value = self._from_python(value)
        # Comparing names needs no copy of a GPU array: "torch.int64" matches "int64".
        dtype = str(value.dtype).rpartition(".")[2]
        shape = tuple(value.shape)
        problem = f"the input {self.name!r} must be {self}, not {dtype}{list(shape)}"
        if dtype != self.dtype.name:
            raise DTypeError(problem)
        if self.shape is not None:
            pairs = zip(self.shape, shape, strict=False)
            differs = any(isinstance(wanted, int) and wanted != size for wanted, size in pairs)
            if differs or len(shape) != len(self.shape):
                raise ShapeError(problem)
        return np.asarray(value).view(np.uint8) if self.dtype in NARROW_DTYPES else value

    def _from_python(self, value: Any) -> Any:
        """Converts a number or a list to the declared type, unless that would drop a fraction."""
        exact_kinds = "b" if self.dtype == lm.bool else "biu"
        with suppress(ValueError, OverflowError):
            array = np.array(value)
            is_both_float = array.dtype.kind == "f" and is_float(self.dtype)
            if array.dtype.kind in exact_kinds or is_both_float or not array.size:
                return np.array(value, self.dtype)
        raise DTypeError(f"the input {self.name!r} must be {self}, not this {type(value).__name__}")


def bind_arguments(
    inputs: Mapping[str, ModelInput], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """A call's checked arguments by name. It may give them by position, keyword or dictionary."""

    def error(problem: str) -> LumoraError:
        needed = [f"{name} ({x})" for name, x in inputs.items() if not x.has_default]
        return LumoraError(f"{problem}: the model takes {', '.join(needed) or 'no inputs'}")

    if len(args) == 1 and isinstance(args[0], Mapping):
        args, kwargs = [], {**args[0], **kwargs}
    if len(args) > len(inputs):
        raise error(f"{len(args)} inputs are too many")
    given = dict(zip(inputs, args, strict=False))
    for name, value in kwargs.items():
        if name in given:
            raise LumoraError(f"the input {name!r} is given twice")
        if name not in inputs:
            raise error(f"there is no input {name!r}")
        given[name] = value
    for name, declared in inputs.items():
        if declared.is_required and name not in given:
            raise error(f"the input {name!r} is missing")
    return {name: x.convert(given[name]) for name, x in inputs.items() if name in given}


def call_key(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[CallKey | None, Sequence[Any]]:
    """A key made of everything that `bind_arguments` checks, and the call's values in order.

    There is no key unless every value is a NumPy array or a Lumora tensor.
    """
    if len(args) == 1 and type(args[0]) is dict:
        args, kwargs = [], {**args[0], **kwargs}
    values = (*args, *kwargs.values())
    key: list[Any] = [tuple(kwargs)]
    for value in values:
        if type(value) is not np.ndarray and type(value) is not lm.Tensor:
            return None, values
        key += value.dtype, value.shape
    return tuple(key), values


def _parse_size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    # Some exporters write -1 for a dynamic size.
    is_fixed = dim.HasField("dim_value") and dim.dim_value >= 0
    return dim.dim_value if is_fixed else dim.dim_param or None
