"""What a model declares of its inputs, and the checks of what a call gives."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

import lumora as lm
from lumora.errors import DTypeError, ShapeError
from lumora.onnx.dtypes import NARROW, DType, UnsupportedError, from_code, is_float


@dataclass(frozen=True)
class Input:
    """`shape` has an integer, a name or None for each axis, and is None if the rank is open."""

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
    def declared(cls, name: str, kind: onnx.TypeProto) -> Input:
        match kind.WhichOneof("value"):
            case "tensor_type":
                tensor = kind.tensor_type
                shape = tuple(map(_size, tensor.shape.dim)) if tensor.HasField("shape") else None
                return cls(name, from_code(tensor.elem_type), shape)
            case "optional_type":
                return replace(cls.declared(name, kind.optional_type.elem_type), is_optional=True)
            case "sequence_type" if kind.sequence_type.elem_type.HasField("tensor_type"):
                item = cls.declared(name, kind.sequence_type.elem_type)
                return replace(item, shape=None, is_sequence=True)
            case other:
                raise UnsupportedError(f"the input {name!r}: {other or 'no type'} is not supported")

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if n is None else n for n in self.shape]
        return f"{'a list of ' * self.is_sequence}{self.dtype}[{', '.join(map(str, sizes))}]"

    def take(self, value: Any) -> Any:
        """The value as `lm.compile` takes it."""
        if value is None and self.is_optional:
            return None
        if not self.is_sequence:
            return self._array(value)
        if not isinstance(value, list | tuple):
            raise DTypeError(f"the input {self.name!r} must be {self}")
        return [self._array(item) for item in value]

    def _array(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            value = np.asarray(value, value.dtype.newbyteorder("="))
        elif not hasattr(value, "__dlpack__"):
            value = self._from_python(value)
        # By name, so that an array on a GPU is checked where it lies: "torch.int64" is int64.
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
        return np.asarray(value).view(np.uint8) if self.dtype in NARROW else value

    def _from_python(self, value: Any) -> Any:
        """Numbers and lists take the declared type, unless that would cut off a fraction."""
        kinds = "biuf" if is_float(self.dtype) else "b" if self.dtype == lm.bool else "biu"
        try:
            array = np.array(value)
            if array.dtype.kind in kinds or not array.size:
                return np.array(value, self.dtype)
        except (ValueError, OverflowError):
            pass
        raise DTypeError(f"the input {self.name!r} must be {self}, not this {type(value).__name__}")


def _size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    # Some exporters write -1 for an open size.
    is_fixed = dim.HasField("dim_value") and dim.dim_value >= 0
    return dim.dim_value if is_fixed else dim.dim_param or None
