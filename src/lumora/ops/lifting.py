"""Decorators that turn a formula on tensors of one type into a public function of any operands.

The helpers from which such formulas are written are here too.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from lumora.errors import DTypeError
from lumora.graph import dtypes, primitives, recording
from lumora.graph.dtypes import DType
from lumora.graph.tensor import Tensor
from lumora.ops import promotion
from lumora.ops.axes import broadcast_shapes
from lumora.ops.promotion import KINDS, Operand, cast

Function: TypeAlias = Callable[..., Tensor]


def primitive(op: str, *operands: Tensor) -> Tensor:
    """An elementwise primitive on operands that broadcast."""
    nodes = [x.node for x in operands]
    # There are at most three operands, so this compares them all without a loop.
    if not nodes[0].shape == nodes[len(nodes) // 2].shape == nodes[-1].shape:
        shape = broadcast_shapes(op, [node.shape for node in nodes])
        nodes = [primitives.broadcast(node, shape) for node in nodes]
    return Tensor(primitives.elementwise(op, *nodes))


def scalar(value: float, dtype: DType) -> Tensor:
    """A constant. An integer wraps, so -1 has all bits set in any type."""
    if KINDS[dtype] in "iu":
        span = 1 << 8 * dtype.itemsize
        offset = span // 2 if dtype.kind == "i" else 0
        value = (value + offset) % span - offset
    return Tensor(primitives.constant(value, dtype))


def const_value(x: Tensor) -> Any:
    """The Python number that `x` is, or `None` if it is no constant."""
    return dtypes.from_bytes(x.node.attr, x.dtype).item() if x.node.op == "const" else None


def as_call(label: tuple[Any, ...], result: Tensor, *operands: Tensor) -> Tensor:
    """`result` wrapped in a `call` node, so that autodiff can use its own rule for `label`."""
    if result.dtype not in dtypes.FLOATS or recording.current.get() is None:
        return result
    return Tensor(primitives.call(label, result.node, [x.node for x in operands]))


def has_own_gradient(formula: Function) -> Function:
    """Marks the result as a `call` of the formula's name, by which autodiff finds its rule.

    This is for formulas that cannot be differentiated step by step, such as bit tricks or
    polynomial fits.
    """

    @functools.wraps(formula)
    def function(*operands: Tensor) -> Tensor:
        result = formula(*operands)
        spread = (Tensor(primitives.broadcast(x.node, result.shape)) for x in operands)
        return as_call((formula.__name__.lstrip("_"),), result, *spread)

    return function


def _are_ready(a: Operand, b: Operand) -> bool:
    """The fast path: whether two operands need no conversion or check, as is usual in a trace."""
    if type(a) is not Tensor or type(b) is not Tensor or a.weak or b.weak:
        return False
    return a.node.dtype == b.node.dtype and (a.node.shape == b.node.shape or not b.node.shape)


def elementwise(kinds: str = "biuf", *, fractional: bool = False) -> Callable[[Function], Function]:
    """Give the formula its operands in one promoted type, of one of NumPy's `kinds`.

    Halves arrive as float32, and so do integers if the result is `fractional`. Operands that
    are all weak are computed as Python would, in 64 bits, and their result is weak too.
    """

    def lift(formula: Function) -> Function:
        name = formula.__name__
        as_given = dtypes.FLOATS if fractional else (dtypes.bool_, *dtypes.NUMBERS)
        ready = {dtype for dtype in as_given if KINDS[dtype] in kinds}

        @functools.wraps(formula)
        def function(*given: Operand) -> Tensor:
            if given and _are_ready(given[0], given[-1]) and given[0].node.dtype in ready:
                return formula(*given)
            operands = [promotion.operand(name, x) for x in given]
            dtype, weak = promotion.common_type(operands), all(map(promotion.is_weak, operands))
            if KINDS[dtype] not in kinds:
                primitives.check(False, f"{name}: cannot take {dtype}", DTypeError)
            dtype = promotion.float_type(dtype) if fractional else dtype
            dtype = dtypes.float64 if weak and KINDS[dtype] == "f" else dtype
            nodes = [promotion.for_compute(name, x, dtype) for x in operands]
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
        if type(x) is Tensor and not x.weak and x.node.dtype in dtypes.FLOATS:
            return formula(x, *args, **settings)
        x = promotion.operand(name, x)
        dtype = promotion.float_type(promotion.common_type([x]))
        wide = Tensor(promotion.for_compute(name, x, dtype))
        return cast(formula(wide, *args, **settings), dtype)

    return function
