"""What the array API lets a program ask about data types and about the library."""

import sys
from types import ModuleType
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from lumora.errors import DTypeError
from lumora.graph import dtypes
from lumora.graph.dtypes import DType
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.ops.placement import check_device
from lumora.ops.promotion import DEFAULTS, KINDS, as_dtype, operand, promoted, type_of

__array_api_version__ = "2024.12"
_VERSIONS = ("2021.12", "2022.12", "2023.12", __array_api_version__)
_NAMED_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "",
    "numeric": "iuf",
}


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(name: str, x: Any, kinds: str = "biuf") -> DType:
    dtype = as_dtype(name, x.dtype if isinstance(x, Tensor | np.ndarray | np.generic) else x)
    check(KINDS[dtype] in kinds, f"{name}: cannot take {dtype}", DTypeError)
    return dtype


def finfo(type: Any, /) -> FloatInfo:
    dtype = _dtype_of("finfo", type, "f")
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    eps, highest, lowest, smallest = map(float, (info.eps, info.max, info.min, info.tiny))
    return FloatInfo(info.bits, eps, highest, lowest, smallest, dtype)


def iinfo(type: Any, /) -> IntegerInfo:
    dtype = _dtype_of("iinfo", type, "iu")
    info = np.iinfo(dtype)
    return IntegerInfo(info.bits, info.max, info.min, dtype)


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The type that arithmetic on these tensors, data types and Python numbers gives."""
    check(bool(arrays_and_dtypes), "result_type: needs an array or a data type", DTypeError)
    types = [
        as_dtype("result_type", x)
        if isinstance(x, np.dtype | type | str)
        else type_of(operand("result_type", x))
        for x in arrays_and_dtypes
    ]
    return promoted(types)


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether promotion takes the one type to the other."""
    goal = as_dtype("can_cast", to)
    return promoted([_dtype_of("can_cast", from_), goal]) == goal


def isdtype(dtype: Any, kind: Any) -> bool:
    """`kind` is a data type, a name such as "integral" or "real floating", or a tuple of them."""
    dtype = as_dtype("isdtype", dtype)
    if isinstance(kind, tuple):
        return any([isdtype(dtype, one) for one in kind])
    if not isinstance(kind, str):
        return dtype == as_dtype("isdtype", kind)
    check(kind in _NAMED_KINDS, f"isdtype: {kind!r} is none of {list(_NAMED_KINDS)}", DTypeError)
    return KINDS[dtype] in _NAMED_KINDS[kind]


class NamespaceInfo:
    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": False, "data-dependent shapes": False, "max dimensions": 64}

    def default_device(self) -> str:
        return "cpu"

    def devices(self) -> list[str]:
        """Where tensors can be made. `lm.devices` lists where programs can run."""
        return ["cpu"]

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        check_device("default_dtypes", device)
        return {"real floating": DEFAULTS["f"], "integral": DEFAULTS["i"], "indexing": dtypes.int64}

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        """The standard's own types, which leave out the halves."""
        check_device("dtypes", device)
        standard = (dtypes.bool_, *dtypes.NUMBERS)
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}


def __array_namespace_info__() -> NamespaceInfo:  # noqa: N807
    return NamespaceInfo()


def namespace(x: Tensor, /, *, api_version: str | None = None) -> ModuleType:
    known = api_version is None or api_version in _VERSIONS
    check(known, f"__array_namespace__: the version {api_version!r} is none of {_VERSIONS}")
    return sys.modules["lumora"]
