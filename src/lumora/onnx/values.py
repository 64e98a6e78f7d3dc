"""The values that flow between ONNX nodes while a model is traced, and conversions among them.

A value is one of these:

- a traced `lm.Tensor`;
- a NumPy array, if it is a constant;
- a list for a sequence, or `None` for an empty optional;
- a `DeferredTensor`, which holds something that a plain tensor would lose.
"""

from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

import numpy as np

import lumora as lm
from lumora.errors import DTypeError, ShapeError
from lumora.graph import MAX_DATA_SIZE, high
from lumora.onnx import folding, trace_state
from lumora.onnx.dtypes import HALF_DTYPES, NARROW_DTYPES, Array, DType, UnsupportedError

Value: TypeAlias = Any
Size: TypeAlias = Annotated[Any, "an integer or a symbolic size"]
Sizes: TypeAlias = list[Size]
Ints: TypeAlias = list[int]

# Results of constants are folded eagerly up to this size, which covers shapes but not weights.
MAX_FOLDED_ELEMENTS = 64
MAX_SIZES = 1024  # Elements of a data-dependent list of sizes, such as a `Split`'s lengths.


@dataclass(frozen=True, eq=False)
class DeferredTensor:
    """Stands for a tensor of `dtype`, whose elements are held in `data` in another form."""

    data: Any
    dtype: DType

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.data.shape


class SymbolicInts(DeferredTensor):
    """Constant integers, some of which are symbolic sizes. `data` is a NumPy object array."""


class NarrowTensor(DeferredTensor):
    """Numbers of a type that Lumora lacks, such as int4. `data` has each one's bits in a uint8."""


class UnroundedTensor(DeferredTensor):
    """A result that is still in the type it was computed in, which is float32 for halves."""


@dataclass(frozen=True, eq=False)
class SumResult(UnroundedTensor):
    """A sum that remembers its terms, from which a following `Log` is more accurate."""

    terms: lm.Tensor
    axes: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class DequantizedTensor(DeferredTensor):
    """`(data - zero) * scale`, kept apart so that a matmul can use the 8-bit `data` directly.

    All three have the same rank.
    """

    zero: lm.Tensor
    scale: lm.Tensor


def is_constant(value: Value) -> bool:
    return value is None or isinstance(value, np.ndarray | SymbolicInts)


def from_sizes(items: Any) -> Value:
    """A size, or a sequence of sizes, as an int64 constant."""
    array = folding.numeric_if_possible(np.asarray(items, object), lm.int64)
    return SymbolicInts(array, lm.int64) if array.dtype == object else array


def try_fold(value: Value) -> Value:
    """Evaluates a small result of constant operands. Any other is returned as a traced value."""
    x = as_tensor(value) if isinstance(value, UnroundedTensor) else value
    if not isinstance(x, lm.Tensor) or high(x.size) > MAX_FOLDED_ELEMENTS:
        return x
    is_random = trace_state.current().draws and folding.inputs_of(x)
    array = folding.fold(x) if folding.is_static(x.shape) and not is_random else None
    if array is None:
        return x
    return SymbolicInts(array, x.dtype) if array.dtype == object else array


def precompute(x: lm.Tensor) -> lm.Tensor:
    """Evaluates `x` into a new weight, unless it depends on an input or a symbolic size."""
    array = None if folding.inputs_of(x) else folding.fold(x)
    return x if array is None or array.dtype == object else as_tensor(array)


def tensors_in(value: Value) -> list[lm.Tensor]:
    """The traced tensors that a value is made of."""
    if isinstance(value, DeferredTensor):
        return tensors_in(list(vars(value).values()))
    if isinstance(value, list):
        return [x for item in value for x in tensors_in(item)]
    return [value] if isinstance(value, lm.Tensor) else []


def as_tensor(value: Value) -> lm.Tensor:
    """A plain tensor of the value's own type."""
    if isinstance(value, lm.Tensor):
        return value
    if value is None or isinstance(value, list):
        raise DTypeError(f"needs a tensor, not {'nothing' if value is None else 'a sequence'}")
    if value.dtype in NARROW_DTYPES:
        problem = f"the data type {value.dtype} is not supported here"
        raise UnsupportedError(f"{problem}: put a Cast or a DequantizeLinear before this node")
    if isinstance(value, UnroundedTensor):
        return value.data.astype(value.dtype)
    if isinstance(value, DequantizedTensor):
        centred = value.data.astype(lm.float32) - value.zero.astype(lm.float32)
        return (centred * value.scale).astype(value.dtype)
    if isinstance(value, SymbolicInts):
        items = [lm.asarray(item, dtype=value.dtype) for item in value.data.flat]
        return lm.reshape(lm.stack(items), value.shape)
    # One repeated number becomes a constant, which the compiler can use, as with a mask's -inf.
    is_small = 0 < value.size <= MAX_FOLDED_ELEMENTS
    if is_small and value.tobytes() == value.flat[0].tobytes() * value.size:
        return lm.broadcast_to(value.flat[0], value.shape)
    return lm.asarray(value)


def upcast(value: Value) -> lm.Tensor:
    """A tensor to compute with: float16 and bfloat16 become float32."""
    if isinstance(value, UnroundedTensor):
        return value.data
    x = as_tensor(value)
    return x.astype(lm.float32) if x.dtype in HALF_DTYPES else x


def raw_bits(value: Value) -> lm.Tensor:
    """A tensor for operators that only move elements: a narrow type becomes its bits, in uint8."""
    if isinstance(value, NarrowTensor):
        return value.data
    is_narrow = isinstance(value, np.ndarray) and value.dtype in NARROW_DTYPES
    return as_tensor(value.view(np.uint8) if is_narrow else value)


def with_dtype(x: lm.Tensor, dtype: DType) -> Value:
    """A translator's result as a value of `dtype`. This undoes `upcast` or `raw_bits`."""
    if dtype in HALF_DTYPES and x.dtype == lm.float32:
        return UnroundedTensor(x, dtype)
    return NarrowTensor(x, dtype) if dtype in NARROW_DTYPES else x.astype(dtype)


def _evaluate(value: Value) -> Array:
    """The elements, some perhaps symbolic. Inputs that they depend on will be specialised."""
    if isinstance(value, np.ndarray):
        return value
    array = value.data if isinstance(value, SymbolicInts) else folding.fold(as_tensor(value))
    if array is None:
        raise ShapeError("needs a value that depends on a symbolic size")
    return array


def as_array(value: Value) -> Array:
    """The elements as numbers. A symbolic size raises `ShapeError`, which makes it static."""
    array = _evaluate(value)
    if array.dtype == object:
        raise ShapeError(f"needs fixed values, not {array.tolist()}")
    return array


def known_items(value: Value, is_setting: bool = True) -> list[Any]:
    """Each element as a number or a size, or as a scalar tensor if it depends on the data.

    With `is_setting`, a value that is directly an input of the model is specialised.
    """
    if is_constant(value):
        return _evaluate(value).ravel().tolist()
    x = as_tensor(value)
    is_specialised = is_setting and trace_state.current().may_specialise and _is_plain_input(x)
    if is_specialised or not (folding.inputs_of(x) or folding.has_data_sizes(x)):
        return _evaluate(value).ravel().tolist()
    if not folding.is_static(x.shape) or high(x.size) > MAX_SIZES:
        raise ShapeError(f"needs a fixed list of up to {MAX_SIZES} sizes, not the shape {x.shape}")
    flat, items = x.reshape(x.size), folding.fold_partly(x).ravel().tolist()
    return [flat[i] if item is None else item for i, item in enumerate(items)]


def known_item(value: Value) -> Any:
    return _only(known_items(value, is_setting=False))


def _is_plain_input(x: lm.Tensor) -> bool:
    node = x.node
    while node.op in (*folding.VIEW_OPS, "cast"):
        node = node.inputs[0]
    return node.op == "input" and high(lm.Tensor(node).size) <= MAX_SIZES


def read_size(x: lm.Tensor, limit: int = MAX_DATA_SIZE) -> Size:
    return lm.read_size(x.astype(lm.int64), max=limit)


def as_sizes(value: Value) -> Sizes:
    return [read_size(x) if isinstance(x, lm.Tensor) else x for x in known_items(value)]


def as_ints(value: Value) -> Ints:
    return [int(item) for item in as_array(value).flat]


def as_size(value: Value) -> Size:
    return _only(as_sizes(value))


def _only(items: list[Any]) -> Any:
    if len(items) != 1:
        raise ShapeError(f"needs one number, not {len(items)}")
    return items[0]


def as_number(value: Value) -> Any:
    return as_size(as_array(value))


def static_size(size: Size) -> int:
    """A size as an integer. As in `as_array`, a symbolic size is made static."""
    return as_number(from_sizes(size))
