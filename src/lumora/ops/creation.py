"""Functions that create tensors. They allocate nothing: each is a broadcast constant or a range."""

import math
import numbers
from typing import Any

from lumora.errors import DTypeError
from lumora.graph import depends_on_data, dtypes, greatest, primitives, require
from lumora.graph.index import Affine, Index, ceil_div, high
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.ops.arithmetic import floor
from lumora.ops.axes import as_shape, as_size
from lumora.ops.logic import where
from lumora.ops.placement import check_device
from lumora.ops.promotion import Operand, as_dtype, as_type, cast, tensor


def _full(name: str, shape: Any, value: Operand, dtype: Any, device: Any) -> Tensor:
    check_device(name, device)
    fill = tensor(name, value) if dtype is None else as_type(name, value, dtype)
    return Tensor(primitives.broadcast(fill.node, as_shape(name, shape)))


def _full_like(name: str, x: Operand, value: Operand, dtype: Any, device: Any) -> Tensor:
    x = tensor(name, x)
    return _full(name, x.shape, value, x.dtype if dtype is None else dtype, device)


def full(shape: Any, fill_value: Operand, dtype: Any = None, *, device: Any = None) -> Tensor:
    return _full("full", shape, fill_value, dtype, device)


def zeros(shape: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    return _full("zeros", shape, 0.0, dtype, device)


def ones(shape: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    return _full("ones", shape, 1.0, dtype, device)


def empty(shape: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    """Zeros, which cost nothing."""
    return _full("empty", shape, 0.0, dtype, device)


def full_like(
    x: Operand, /, fill_value: Operand, dtype: Any = None, *, device: Any = None
) -> Tensor:
    return _full_like("full_like", x, fill_value, dtype, device)


def zeros_like(x: Operand, /, dtype: Any = None, *, device: Any = None) -> Tensor:
    return _full_like("zeros_like", x, 0, dtype, device)


def ones_like(x: Operand, /, dtype: Any = None, *, device: Any = None) -> Tensor:
    return _full_like("ones_like", x, 1, dtype, device)


def empty_like(x: Operand, /, dtype: Any = None, *, device: Any = None) -> Tensor:
    return _full_like("empty_like", x, 0, dtype, device)


def range_length(name: str, start: Index, stop: Index, step: int) -> Index:
    """`len(range(start, stop, step))`. Symbolic ends must not cross, unless they depend on data."""
    span = stop - start if step > 0 else start - stop
    if high(span) <= 0:
        return 0
    if depends_on_data(span):
        span = greatest(span, 0)
    elif isinstance(span, Affine):
        require(span, f"{name}: the range from {start} to {stop} runs backwards")
    return span if abs(step) == 1 else ceil_div(span, abs(step))


def strided_range(start: Index, length: Index, step: int) -> Tensor:
    """`start + step * i`, for each `i` below `length`."""
    if step == 1:
        return Tensor(primitives.arange(length, start))
    steps = Tensor(primitives.arange(length)) * step
    return steps if start == 0 else steps + start


def arange(
    start: Any, /, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: Any = None
) -> Tensor:
    """Values from `start` up to `stop`. Integer ends may be symbolic sizes."""
    check_device("arange", device)
    start, stop = (0, start) if stop is None else (start, stop)
    message = f"arange: cannot go from {start} to {stop} in steps of {step}"
    ends = (start, stop)
    check(isinstance(step, numbers.Real) and step != 0, message, DTypeError)
    if all(isinstance(x, numbers.Integral | Affine) for x in (*ends, step)):
        start, stop, step = as_size("arange", start), as_size("arange", stop), int(step)
        values = strided_range(start, range_length("arange", start, stop, step), step)
        return values if dtype is None else cast(values, as_dtype("arange", dtype))
    check(all(isinstance(x, numbers.Real) and math.isfinite(x) for x in ends), message, DTypeError)
    counts = Tensor(primitives.arange(max(math.ceil((stop - start) / step), 0)))
    values = cast(counts, dtypes.float64) * float(step) + float(start)
    return cast(values, dtypes.float32 if dtype is None else as_dtype("arange", dtype))


def linspace(
    start: Operand,
    stop: Operand,
    /,
    num: Index,
    *,
    dtype: Any = None,
    device: Any = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced values, worked out in float64. Integer types round down."""
    check_device("linspace", device)
    (num,) = as_shape("linspace", [num])
    dtype = dtypes.float32 if dtype is None else as_dtype("linspace", dtype)
    first, last = (as_type("linspace", end, dtypes.float64) for end in (start, stop))
    check(first.shape == last.shape == (), "linspace: needs one number for each end")
    position, steps = Tensor(primitives.arange(num)), num - 1 if endpoint else num
    values = cast(position, dtypes.float64) * ((last - first) / steps) + first
    values = where(position < 1, first, where(position < steps, values, last))
    return cast(floor(values) if dtype in dtypes.INTEGERS else values, dtype)


def eye(
    n_rows: Index,
    n_cols: Index | None = None,
    /,
    *,
    k: Index = 0,
    dtype: Any = None,
    device: Any = None,
) -> Tensor:
    """Ones on diagonal `k`, which is above the main one if positive."""
    blank = _full("eye", (n_rows, n_rows if n_cols is None else n_cols), 0.0, dtype, device)
    _, diagonal, column = _diagonals("eye", blank, k)
    return cast(diagonal == column, blank.dtype)


def _diagonals(name: str, x: Operand, k: Index) -> tuple[Tensor, Tensor, Tensor]:
    """`x`, the column of each row's element on diagonal `k`, and the number of each column."""
    x = tensor(name, x)
    check(x.ndim >= 2, f"{name}: needs a matrix, not the shape {x.shape}")
    rows, columns = x.shape[-2:]
    diagonal = primitives.reshape(primitives.arange(rows, as_size(name, k)), (rows, 1))
    return x, Tensor(diagonal), Tensor(primitives.arange(columns))


def tril(x: Operand, /, k: Index = 0) -> Tensor:
    x, diagonal, column = _diagonals("tril", x, k)
    return where(diagonal < column, False, x)


def triu(x: Operand, /, k: Index = 0) -> Tensor:
    x, diagonal, column = _diagonals("triu", x, k)
    return where(column < diagonal, False, x)
