"""Maps ONNX's element types to NumPy dtypes, and groups them by how Lumora handles them."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

import lumora as lm

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

_NAMES = {code: name.lower() for name, code in TensorProto.DataType.items()}
_REFUSED = ("undefined", "string", "complex64", "complex128")
_DTYPES = {
    code: np.dtype(helper.tensor_dtype_to_np_dtype(code))
    for code, name in _NAMES.items()
    if name not in _REFUSED
}
# Operator schemas name a type like "tensor(float)".
SCHEMA_TYPE_NAMES = {dtype: f"tensor({_NAMES[code]})" for code, dtype in _DTYPES.items()}
HALF_DTYPES = (lm.float16, lm.bfloat16)
INT8_DTYPES = (lm.int8, lm.uint8)
# Types that Lumora's tensors lack, such as int4 and float8. Each element is stored in a uint8.
NARROW_DTYPES = {x for x in _DTYPES.values() if x.itemsize == 1} - {lm.bool, *INT8_DTYPES}


class UnsupportedError(lm.LumoraError):
    """A valid ONNX model uses something that Lumora does not implement."""


def dtype_from_code(code: int) -> DType:
    if code not in _DTYPES:
        raise UnsupportedError(f"the data type {_NAMES.get(code, code)} is not supported")
    return _DTYPES[code]


def limits(dtype: DType) -> Any:
    """NumPy's `finfo` or `iinfo`, for narrow types too."""
    describe: Any = ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo
    return describe(dtype)


def is_float(dtype: DType) -> bool:
    return "float" in dtype.name
