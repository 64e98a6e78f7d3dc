"""The policy for algorithms: a roofline estimate of each rewrite that a law offers.

It counts in multiply-adds, at the device's rates of exchange for memory and for starting a kernel.
A search times the near ones in the whole program.
"""

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Axes, Expr
from lumora.compiler.laws.apply import AS_WRITTEN
from lumora.compiler.laws.rewrite import Offer, Rewrite, elements_read, multiply_adds
from lumora.compiler.policy.estimates import OPERATIONS
from lumora.compiler.target import Target
from lumora.compiler.tuning import Tuning

MIN_GAIN = 0.1  # A smaller one is within the estimate's error, and not worth the extra kernels.
MAX_ERROR = 1.5  # Within this factor of the best, an option may be the fastest.
ELEMENTWISE_COST = 2  # An operation outside a register tile also loads and stores.
RESULT_COST = 12  # To start a sum, and to store its result and load that again.
CACHED_SHARE = 0.3  # What an element costs if its array fits in the workers' own caches.
OVERLAPPED_SHARE = 0.5  # Of the lesser of a kernel's arithmetic and its traffic.


def rank_algorithms(offer: Offer, axes: Axes, target: Target, tuning: Tuning) -> list[str]:
    """The options worth having, the best first."""
    estimate = _Estimator(target, tuning)
    written = estimate.kernel(offer.written, axes, offer.share_run, is_one=False)
    costs = {AS_WRITTEN: (1 - MIN_GAIN) * written}
    costs |= {name: estimate.rewrite(x, axes) for name, x in offer.rewrites.items()}
    limit = MAX_ERROR * min(costs.values())
    return [x for x in sorted(costs, key=costs.__getitem__) if costs[x] < limit or x == AS_WRITTEN]


class _Estimator:
    def __init__(self, target: Target, tuning: Tuning) -> None:
        self.cached_elements, self.tuning = target.far_cache // 4, tuning

    def rewrite(self, rewrite: Rewrite, axes: Axes) -> float:
        total = sum(self.kernel(table.value, table.axes) for table in rewrite.computed_tables)
        own_axes = rewrite.result_axes(axes)
        if rewrite.result.op == "load" and ex.axes_of(rewrite.result) >= {*own_axes}:
            return total
        if ex.volume(own_axes) > ex.volume(axes):  # It is stored whole, and then cut to size.
            total += 2 * self._traffic(ex.volume(axes))
        return total + self.kernel(rewrite.result, own_axes)

    def kernel(self, value: Expr, axes: Axes, share_run: float = 1.0, is_one: bool = True) -> float:
        """Unless it `is_one` kernel, its inner sums are stored, if they outgrow no operands."""
        products = {x.args[0] for x in ex.reductions([value]) if x.args[0].op == "mul"}
        steps = (x for x in ex.walk([value]) if x.args and x.op not in ex.REDUCTIONS)
        elementwise = sum(
            ex.volume(ex.axes_of(x)) * OPERATIONS.get(x.op, 1) for x in steps if x not in products
        )
        sums = multiply_adds(value, axes) + RESULT_COST * sum(map(_results, ex.reductions([value])))
        arithmetic = share_run * (sums + ELEMENTWISE_COST * elementwise)
        traffic = self._traffic(ex.volume(axes))
        # Inner results have to fit in a tile's cache, and each tile reads large weights again.
        tiles = (
            max(sum(map(_results, _inner_sums(value))) / self.cached_elements, 1) if is_one else 1
        )
        for buffer, count in elements_read(value).items():
            count = min(count, round(share_run * multiply_adds(value, axes)))
            is_weight = buffer.scope == "weight"
            is_reread = is_weight and 2 * count > self.cached_elements
            traffic += self._traffic(count, is_weight) * (tiles if is_reread else 1)
        for x in () if is_one else _inner_sums(value):
            if _results(x) < self.tuning.expansion_ratio * sum(elements_read(x).values()):
                traffic += 2 * self._traffic(_results(x))
        overlap = OVERLAPPED_SHARE * min(arithmetic, traffic)
        return arithmetic + traffic - overlap + self.tuning.products_per_kernel

    def _traffic(self, elements: int, is_cold: bool = False) -> float:
        share = CACHED_SHARE if elements <= self.cached_elements and not is_cold else 1
        return share * elements * self.tuning.products_per_element


def _inner_sums(value: Expr) -> list[Expr]:
    return ex.reductions(x.args[0] for x in ex.reductions([value]))


def _results(x: Expr) -> int:
    return ex.volume(ex.axes_of(x))
