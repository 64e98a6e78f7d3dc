"""Data types. They are NumPy's, with bfloat16 from ml_dtypes."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

bool_ = np.dtype(np.bool_)
int8, int16, int32, int64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
float16, float32, float64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
bfloat16 = np.dtype(ml_dtypes.bfloat16)

INTEGERS = (int8, int16, int32, int64, uint8, uint16, uint32, uint64)
# Half-width floats are only stored and cast: their arithmetic is done in float32.
HALVES = (float16, bfloat16)
FLOATS = (float32, float64)
NUMBERS = INTEGERS + FLOATS
ALL = (bool_, *NUMBERS, *HALVES)


def identity(kind: str, dtype: DType) -> int | float:
    """The value that a reduction of this kind starts from."""
    if kind == "max":
        return -np.inf if dtype in FLOATS else int(np.iinfo(dtype).min)
    return int(kind == "prod")


def from_bytes(data: bytes, dtype: DType) -> Any:
    """The NumPy scalar that a constant's bytes encode."""
    return np.frombuffer(data, dtype)[0]


def raw_bytes(array: Array) -> memoryview:
    """The bytes of `array` in row-major order. A contiguous array is not copied."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
