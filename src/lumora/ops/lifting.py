"""What turns a formula on tensors of one type into a public function of any operands."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from lumora.errors import DTypeError
from lumora.graph import dtypes, primitives
from lumora.graph.dtypes import DType
from lumora.graph.tensor import Tensor
from lumora.ops.axes import broadcast_shapes
from lumora.ops.promotion import KINDS, Operand, carry, common_type, floated, operand

Function: TypeAlias = Callable[..., Tensor]


def primitive(op: str, *operands: Tensor) -> Tensor:
    """An elementwise primitive on operands that broadcast."""
    nodes = [x.node for x in operands]
    shape = broadcast_shapes(op, [node.shape for node in nodes])
    return Tensor(primitives.elementwise(op, *[primitives.broadcast(x, shape) for x in nodes]))


def scalar(value: float, dtype: DType) -> Tensor:
    """A constant. An integer wraps, so -1 has all bits set in any type."""
    if KINDS[dtype] in "iu":
        span = 1 << 8 * dtype.itemsize
        offset = span // 2 if dtype.kind == "i" else 0
        value = (value + offset) % span - offset
    return Tensor(primitives.constant(value, dtype))


def known(x: Tensor) -> Any:
    """The Python number that `x` is, or `None` if it is no constant."""
    return np.frombuffer(x.node.attr, x.dtype).item() if x.node.op == "const" else None


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.node.dtype == dtype else Tensor(primitives.cast(x.node, dtype))


def elementwise(kinds: str = "biuf", *, fractional: bool = False) -> Callable[[Function], Function]:
    """Give the formula its operands in one promoted type, of one of NumPy's `kinds`.

    Halves arrive as float32, and so do integers if the result is `fractional`. Operands that
    are all weak are computed as Python would, in 64 bits, and their result is weak too.
    """

    def lift(formula: Function) -> Function:
        name = formula.__name__

        @functools.wraps(formula)
        def function(*given: Operand) -> Tensor:
            operands = [operand(name, x) for x in given]
            dtype, weak = common_type(operands)
            if KINDS[dtype] not in kinds:
                primitives.check(False, f"{name}: cannot take {dtype}", DTypeError)
            dtype = floated(dtype) if fractional else dtype
            dtype = dtypes.float64 if weak and KINDS[dtype] == "f" else dtype
            nodes = [carry(name, x, dtype) for x in operands]
            broadcast_shapes(name, [node.shape for node in nodes])
            result = formula(*map(Tensor, nodes))
            if result.node.dtype == dtypes.bool_:
                return result
            return Tensor(result.node, weak=True) if weak else cast(result, dtype)

        return function

    return lift


def floating(formula: Function) -> Function:
    """Give the formula its first operand in float32 or float64, and round its result just once."""
    name = formula.__name__

    @functools.wraps(formula)
    def function(x: Operand, /, *args: Any, **settings: Any) -> Tensor:
        x = operand(name, x)
        dtype = floated(common_type([x])[0])
        return cast(formula(Tensor(carry(name, x, dtype)), *args, **settings), dtype)

    return function
