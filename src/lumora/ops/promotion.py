"""Type promotion, and the conversion of whatever a user passes into nodes.

Python numbers and symbolic sizes are weak: they have a kind (bool, integer or float), and take
their data type from the other operands. Here and throughout `ops`, a `name` parameter is the public
function that an error message names.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from lumora.errors import DTypeError
from lumora.graph import Node, dtypes, primitives, recording, trees
from lumora.graph.device_array import to_array
from lumora.graph.dtypes import Array, DType
from lumora.graph.index import Affine, DataAffine
from lumora.graph.interval import integer_limits
from lumora.graph.primitives import check
from lumora.graph.tensor import METHODS, Tensor
from lumora.ops.placement import device_of, on_device

# A tensor, a NumPy or DLPack array, nested lists, a Python number or a symbolic size.
Operand: TypeAlias = Any

KINDS = {dtype: dtype.kind for dtype in dtypes.ALL} | {dtypes.bfloat16: "f"}
DEFAULTS = {"b": dtypes.bool_, "i": dtypes.int64, "f": dtypes.float32}
_WEAK_KINDS: dict[type, str] = {bool: "b", int: "i", Affine: "i", DataAffine: "i", float: "f"}
_KIND_ORDER = {"b": 0, "i": 1, "u": 1, "f": 2}
_COMPUTE_TYPES = dict.fromkeys(dtypes.HALVES, dtypes.float32)


def compute_type(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is done."""
    return _COMPUTE_TYPES.get(dtype, dtype)


def float_type(dtype: DType) -> DType:
    """The type of a fractional result: `dtype` if it is a float, and otherwise float32."""
    return dtype if KINDS[dtype] == "f" else dtypes.float32


def as_dtype(name: str, dtype: Any) -> DType:
    try:
        found = None if dtype is None else np.dtype(dtype)
    except TypeError:
        found = None
    if found is None or found not in KINDS:
        check(False, f"{name}: {dtype!r} is not a supported data type", DTypeError)
    return np.dtype(dtype)


def operand(name: str, x: Operand) -> Any:
    """`x` as a tensor, unless it is a number or a size, which takes its type from the others."""
    if isinstance(x, Tensor) or type(x) in _WEAK_KINDS:
        return x
    if isinstance(x, np.generic):
        return Tensor(primitives.constant(x, as_dtype(name, x.dtype)))
    if isinstance(x, int | float):
        return int(x) if isinstance(x, int) else float(x)
    if isinstance(x, list | tuple | range):
        return _from_lists(name, x, None)
    check(hasattr(x, "__dlpack__"), f"{name}: cannot take a {type(x).__name__}", DTypeError)
    # A memory-mapped weight stays the same object, so that its file can be found from it.
    array = x if isinstance(x, np.memmap) or type(x) is np.ndarray else to_array(x)
    if not array.dtype.isnative:
        array = to_array(array)
    elif array.flags.writeable and recording.current.get() is None:
        array = np.array(array)
    return _from_array(name, array)


def _from_array(name: str, array: Array) -> Tensor:
    if array.dtype not in KINDS:
        check(False, f"{name}: cannot take an array of {array.dtype}", DTypeError)
    return Tensor(primitives.weight(array))


def _from_lists(name: str, rows: Any, dtype: DType | None) -> Tensor:
    """Tensors among the items give their type to the Python numbers, as in arithmetic."""
    is_symbolic = _holds_symbolic(rows)
    if is_symbolic and dtype is None:
        dtype = common_type([operand(name, x) for x in trees.flatten(rows)[0]])
    if not is_symbolic or recording.current.get() is None:
        return _from_array(name, _lists_to_array(name, rows, dtype))
    parts = [as_type(name, row, dtype) for row in rows]
    shapes = [part.shape for part in parts]
    check(len(set(shapes)) == 1, f"{name}: the items' shapes {shapes} differ", DTypeError)
    return METHODS["stack"](parts)  # `stack` is built on this module, and so cannot be imported.


def _holds_symbolic(rows: Any) -> bool:
    """Whether nested lists hold a tensor or a symbolic size, whose value may not be known yet."""
    kinds = set(map(type, rows))  # Long lists of numbers are common, and this is quick for them.
    if any(issubclass(kind, Tensor | Affine) for kind in kinds):
        return True
    is_nested = any(issubclass(kind, list | tuple) for kind in kinds)
    return is_nested and any(_holds_symbolic(x) for x in rows if isinstance(x, list | tuple))


def _lists_to_array(name: str, rows: Any, dtype: DType | None) -> Array:
    """Nested lists as an array. Python floats become float32, unless a float64 is among them."""
    try:
        array = np.array(rows, dtype)
    except (ValueError, OverflowError) as error:
        check(False, f"{name}: cannot make an array of these values: {error}", DTypeError)
    if dtype is not None or array.dtype != dtypes.float64:
        return array
    typed = any(hasattr(x, "dtype") and x.dtype == array.dtype for x in trees.flatten(rows)[0])
    return array if typed else array.astype(dtypes.float32)


def type_of(x: Any) -> DType | str:
    """The data type of an `operand`, or only its kind if it is weak."""
    if isinstance(x, Tensor):
        return KINDS[x.node.dtype] if x.weak else x.node.dtype
    return _WEAK_KINDS[type(x)]


def is_weak(x: Any) -> bool:
    return not isinstance(x, Tensor) or x.weak


def common_type(operands: Sequence[Any]) -> DType:
    """The promoted type of some `operand`s."""
    return promoted([type_of(x) for x in operands])


def promoted(types: Sequence[DType | str]) -> DType:
    """The promoted type of some data types and weak kinds."""
    # Kinds and types are cached apart, because `np.dtype("int8") == "b"` is true.
    kinds = "".join([t for t in types if isinstance(t, str)])
    return _promote(kinds, *[t for t in types if not isinstance(t, str)])


@cache
def _promote(kinds: str, *types: DType) -> DType:
    kind = max(kinds, key=_KIND_ORDER.__getitem__, default="b")
    if not types:
        return DEFAULTS[kind]
    # bfloat16 promotes with integers as float16 does, and the two together give float32.
    dtype = np.result_type(*(dtypes.float16 if t == dtypes.bfloat16 else t for t in types))
    if dtype == dtypes.float16 and dtypes.bfloat16 in types:
        dtype = dtypes.float32 if dtypes.float16 in types else dtypes.bfloat16
    return DEFAULTS[kind] if _KIND_ORDER[kind] > _KIND_ORDER[KINDS[dtype]] else dtype


def convert(name: str, x: Any, dtype: DType) -> Node:
    """An `operand` as a node of type `dtype`."""
    if isinstance(x, Tensor):
        return x.node if x.node.dtype == dtype else primitives.cast(x.node, dtype)
    if isinstance(x, Affine):
        return primitives.cast(primitives.reshape(primitives.arange(1, x), ()), dtype)
    if dtype.kind in "iu":
        low, high = integer_limits(dtype)
        if not low - 1 < x < high + 1:
            check(False, f"{name}: {x} does not fit in {dtype}", DTypeError)
        return primitives.constant(int(x), dtype)
    return primitives.constant(float(x), dtype)


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.node.dtype == dtype else Tensor(primitives.cast(x.node, dtype))


def for_compute(name: str, x: Any, dtype: DType) -> Node:
    """An `operand` rounded to `dtype`, then widened to the type in which its arithmetic is done."""
    node = convert(name, x, dtype)
    if dtype not in _COMPUTE_TYPES:
        return node
    if node.op == "const":
        return primitives.constant(dtypes.from_bytes(node.attr, dtype), dtypes.float32)
    return primitives.cast(node, dtypes.float32)


def tensor(name: str, x: Operand) -> Tensor:
    """`x` as a tensor that is not weak."""
    if not is_weak(x):
        return x
    x = operand(name, x)
    return Tensor(convert(name, x, common_type([x])))


def as_type(name: str, x: Operand, dtype: Any) -> Tensor:
    """`x` as a tensor of `dtype`. Lists and numbers are converted straight to it."""
    dtype = as_dtype(name, dtype)
    if isinstance(x, list | tuple | range):
        return _from_lists(name, x, dtype)
    return Tensor(convert(name, operand(name, x), dtype))


def asarray(
    obj: Operand, /, *, dtype: Any = None, device: Any = None, copy: bool | None = None
) -> Tensor:
    """A tensor. In a trace an array becomes a weight; outside, one that can change is copied.

    With `copy=False` it shares the array's memory, and with `copy=True` it never does.
    """
    if copy is False and not isinstance(obj, Tensor):
        problem = f"asarray: copy=False needs an array, not a {type(obj).__name__}"
        check(hasattr(obj, "__dlpack__"), problem)
        obj = _from_array("asarray", obj if isinstance(obj, np.ndarray) else to_array(obj))
    x = tensor("asarray", obj) if dtype is None else as_type("asarray", obj, dtype)
    x = on_device("asarray", x, device)
    if copy is False:
        check(x.node is obj.node, f"asarray: cannot make {x.dtype} on that device without a copy")
    return copied(x) if copy else x


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """Another library's array. Its memory is shared if it is the host's, unless `copy` is set."""
    check(hasattr(x, "__dlpack__"), f"from_dlpack: cannot take a {type(x).__name__}", DTypeError)
    shared = x if isinstance(x, Tensor) else _from_array("from_dlpack", to_array(x))
    return asarray(shared, device=device, copy=copy)


def copied(x: Tensor) -> Tensor:
    """`x` in memory of its own. In a trace, or on a GPU, nothing can write to a tensor anyway."""
    if recording.current.get() is not None or device_of(x) != "cpu":
        return x
    return Tensor(primitives.weight(np.array(x)))


def astype(x: Operand, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
    result = on_device("astype", as_type("astype", x, dtype), device)
    if is_weak(x) or result.node is not x.node:
        return result
    return copied(x) if copy else x


def bitcast(x: Operand, dtype: Any, /) -> Tensor:
    """The same bits, read as another type of the same width."""
    return Tensor(primitives.bitcast(tensor("bitcast", x).node, as_dtype("bitcast", dtype)))


def assigned(value: Operand, dtype: DType) -> Tensor:
    """`value` for assignment to a state of `dtype`. A weak value takes that type if it can."""
    value = operand("State", value)
    if isinstance(kind := type_of(value), str):
        return Tensor(convert("State", value, _promote(kind, dtype)))
    return value
