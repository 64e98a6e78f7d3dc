"""The policy for algorithms: a roofline estimate of each rewrite that a law offers.

Costs are in multiply-adds, into which the device's tuning converts memory traffic and the start of
a kernel. The first is the default. A search times others in the whole program.
"""

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Axes, Expr
from lumora.compiler.laws.apply import AS_WRITTEN
from lumora.compiler.laws.rewrite import Offer, Rewrite, elements_read, multiply_adds
from lumora.compiler.policy.estimates import OPERATIONS
from lumora.compiler.target import Target
from lumora.compiler.tuning import Tuning

MIN_GAIN = 0.1  # A smaller one is within the estimate's error, and not worth the extra kernels.
ELEMENTWISE_COST = 2  # An operation outside a register tile also loads and stores.
RESULT_COST = 12  # To start a sum, and to store its result and load that again.
CACHED_SHARE = 0.3  # What an element costs if its array fits in the workers' own caches.
OVERLAPPED_SHARE = 0.5  # Of the lesser of a kernel's arithmetic and its traffic.


def rank_algorithms(offer: Offer, axes: Axes, target: Target, tuning: Tuning) -> list[str]:
    """All options, the best first."""
    estimate = _Estimator(target, tuning)
    costs = {AS_WRITTEN: (1 - MIN_GAIN) * estimate.as_written(offer, axes)}
    costs |= {name: estimate.rewrite(x, axes) for name, x in offer.rewrites.items()}
    return sorted(costs, key=costs.__getitem__)


class _Estimator:
    def __init__(self, target: Target, tuning: Tuning) -> None:
        self.cached_elements, self.tuning = target.far_cache // 4, tuning  # Of float32.

    def rewrite(self, rewrite: Rewrite, axes: Axes) -> float:
        total = sum(self.kernel(table.value, table.axes) for table in rewrite.computed_tables)
        own_axes = rewrite.result_axes(axes)
        if rewrite.result.op == "load" and ex.axes_of(rewrite.result) >= {*own_axes}:
            return total
        if ex.volume(own_axes) > ex.volume(axes):  # It is stored whole, and then cut to size.
            total += 2 * self._traffic(ex.volume(axes))
        return total + self.kernel(rewrite.result, own_axes)

    def as_written(self, offer: Offer, axes: Axes) -> float:
        """Its inner sums are kernels of their own, unless they outgrow their operands."""
        value, ratio = offer.written, self.tuning.expansion_ratio
        inner = [(_results(x), sum(elements_read(x).values())) for x in _inner_sums(value)]
        traffic = sum(2 * self._traffic(n) for n, read in inner if n < ratio * read)
        terms = round(offer.share_run * multiply_adds(value, axes))
        for buffer, count in elements_read(value).items():
            traffic += self._traffic(min(count, terms), is_cold=buffer.scope == "weight")
        return self._roofline(offer.share_run * _arithmetic(value, axes), traffic, axes)

    def kernel(self, value: Expr, axes: Axes) -> float:
        """Inner results must fit in a tile's cache, and each tile reads large weights again."""
        tiles, traffic = max(sum(map(_results, _inner_sums(value))) / self.cached_elements, 1), 0.0
        for buffer, count in elements_read(value).items():
            is_weight = buffer.scope == "weight"
            reads = tiles if is_weight and 2 * count > self.cached_elements else 1
            traffic += reads * self._traffic(count, is_cold=is_weight)
        return self._roofline(_arithmetic(value, axes), traffic, axes)

    def _roofline(self, arithmetic: float, reading: float, axes: Axes) -> float:
        traffic = reading + self._traffic(ex.volume(axes))
        overlap = OVERLAPPED_SHARE * min(arithmetic, traffic)
        return arithmetic + traffic - overlap + self.tuning.products_per_kernel

    def _traffic(self, elements: int, is_cold: bool = False) -> float:
        share = CACHED_SHARE if elements <= self.cached_elements and not is_cold else 1
        return share * elements * self.tuning.products_per_element


def _arithmetic(value: Expr, axes: Axes) -> float:
    sums = ex.reductions([value])
    products = {x.args[0] for x in sums if x.args[0].op == "mul"}
    steps = (x for x in ex.walk([value]) if x.args and x not in {*sums, *products})
    elementwise = sum(_results(x) * OPERATIONS.get(x.op, 1) for x in steps)
    overhead = RESULT_COST * sum(map(_results, sums))
    return multiply_adds(value, axes) + overhead + ELEMENTWISE_COST * elementwise


def _inner_sums(value: Expr) -> list[Expr]:
    return ex.reductions(x.args[0] for x in ex.reductions([value]))


def _results(x: Expr) -> int:
    return ex.volume(ex.axes_of(x))
