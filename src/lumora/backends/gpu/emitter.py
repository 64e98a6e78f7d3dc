"""The emitter for one thread of a GPU. It also picks the cheapest exact way to divide."""

from lumora.backends.gpu.exponentials import MAY_FLUSH, MAY_SQUARE, halved
from lumora.compiler.algebra.intervals import interval
from lumora.compiler.ir.expr import Expr
from lumora.compiler.ir.loops import Reg
from lumora.compiler.ir.tiles import lane_var, loads
from lumora.compiler.lowering.emitter import Emitter
from lumora.graph import dtypes

# A divisor within this factor of 1 has a normal reciprocal. If the dividend is also at most this
# large, the quotient cannot overflow.
_MODERATE = 2.0**60


class ThreadEmitter(Emitter):
    """`has_fma` says that the device's fused multiply-add rounds only once."""

    def __init__(self, has_fma: bool) -> None:
        super().__init__(has_horner=has_fma)
        self._has_fma = has_fma

    def _compute(self, x: Expr, lanes: int) -> Reg:
        """Avoids general division, whose branches stop it from overlapping other instructions."""
        if self._has_fma and x.op == "div" and x.dtype == dtypes.float32:
            dividend, divisor = map(interval, x.args)
            if divisor.low >= 1 / _MODERATE and divisor.high <= _MODERATE:
                is_bounded = dividend.magnitude.high <= _MODERATE
                args = (self.value(arg, lanes) for arg in x.args)
                return self.define("div_moderate", x.dtype, lanes, *args, attr=int(is_bounded))
            if lanes > 1 and _is_statistic(x.args[1], lanes):
                args = (self.value(arg, lanes) for arg in x.args)
                return self.define("div_shared", x.dtype, lanes, *args)
        if self._has_fma and x.op == "exp2" and x.attr == MAY_FLUSH:
            return self.define("exp2_flushed", x.dtype, lanes, self.value(x.args[0], lanes))
        if self._has_fma and x.op == "exp2" and x.attr == MAY_SQUARE:
            root = self.define("exp2_flushed", x.dtype, lanes, self.value(halved(x.args[0]), lanes))
            return self.define("mul", x.dtype, lanes, root, root)
        return super()._compute(x, lanes)


def _is_statistic(x: Expr, lanes: int) -> bool:
    """Whether the tile computed `x` and all lanes share it, like a norm or a softmax's sum."""
    is_computed = any(y.attr.buffer.scope in ("register", "shared") for y in loads(x))
    return is_computed and lane_var(lanes) not in x.free
