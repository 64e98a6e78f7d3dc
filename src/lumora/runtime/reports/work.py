"""Counts a kernel's FLOPs and bytes from its region: the work that it needs, whatever the tiles."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import cycle
from math import prod

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Buffer
from lumora.compiler.ir.dot_matching import addends
from lumora.compiler.ir.expr import Axis, Expr
from lumora.compiler.ir.region import Region
from lumora.compiler.ir.tiles import BlockLoop, Conditional, Step, TileProgram, loads, stages
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.index import Index, Sizes, Var

# A polynomial of about six multiply-adds, and the reduction of its argument's range.
TRANSCENDENTAL_FLOPS = 16
# Casts, selections, signs and arithmetic on indices count for nothing.
_FLOPS = dict.fromkeys(("add", "mul", "div", "mod", "sqrt", "less"), 1)
_FLOPS |= dict.fromkeys(ex.TRANSCENDENTALS, TRANSCENDENTAL_FLOPS)
_SAMPLED_BLOCKS = 128
# Multiples of these square roots, modulo 1, fill a grid far more evenly than random points do.
_SAMPLING_STEPS = [prime**0.5 for prime in (2, 3, 5, 7, 11, 13, 17, 19)]

_Terms = frozenset[tuple[Axis, int]]  # An index's axes, each with its step.


def flops(region: Region, sizes: Sizes) -> int:
    """Each operation counts once for each distinct value that it gives."""
    counter, total = _ValueCounter(sizes), 0
    # A running maximum is computed by its own reduction, so it is not looked into.
    exprs = ex.walk(region.values, into=lambda x: x.op not in ex.RUNNING)
    for x in exprs:
        if x.op in ex.REDUCTIONS:
            terms = counter.count(x) * prod(ix.concrete(x.indices, sizes))
            is_integer_sum = x.op == "sum" and x.dtype in dtypes.INTEGERS
            products = sum(y.op == "mul" for y in addends(x.args[0])) if is_integer_sum else 0
            total += terms * (2 * products or 1)
        elif x.op in _FLOPS and x.args[0].dtype in dtypes.FLOATS:
            total += _FLOPS[x.op] * counter.count(x)
    if region.mode == "add":
        total += sum(counter.points(region.axes) for _ in region.targets)
    return total


def bytes_touched(region: Region, sizes: Sizes) -> Counter[Buffer]:
    """Each element that is read or written counts once."""
    counter, parts = _ValueCounter(sizes), set()
    for x in (x for x in region.exprs if x.op == "load"):
        # Loads that differ only in the names of their axes read the same elements.
        parts.add((x.attr.buffer, counter.count(x), tuple(ix.parts(i)[1] for i in x.attr.at)))
    elements = Counter[Buffer]()
    for buffer, count, _ in parts:
        whole = prod(ix.concrete(buffer.shape, sizes))
        elements[buffer] = min(elements[buffer] + count, whole)
    return Counter({buffer: n * buffer.dtype.itemsize for buffer, n in elements.items()})


class _ValueCounter:
    """Counts distinct values. Windows overlap, so `x[i + k]` has fewer than there are `(i, k)`."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self._known: dict[Expr, frozenset[_Terms]] = {}

    def points(self, axes: Iterable[Axis]) -> int:
        return prod(self._extent(axis) for axis in axes)

    def count(self, x: Expr) -> int:
        """How many distinct values `x` takes, at most."""
        return min(self.points(ex.axes_of(x)), prod(map(self._span, self._indices(x))))

    def _extent(self, axis: Axis) -> int:
        """An extent that depends on another axis, as in a triangle, is taken at its largest."""
        return max(ix.evaluate(axis.extent, lambda var: self.sizes.get(var, var.high)), 0)

    def _span(self, terms: _Terms) -> int:
        reach = 1 + sum(step * (self._extent(axis) - 1) for axis, step in terms)
        return max(min(reach, self.points(axis for axis, _ in terms)), 0)

    def _indices(self, x: Expr) -> frozenset[_Terms]:
        """The indices through which `x` depends on its axes."""
        if x not in self._known:
            found = {terms for index in x.indices for terms in _axis_terms(index)}
            found = found.union(*map(self._indices, x.args))
            if x.op in ex.REDUCTIONS:
                found = {frozenset(t for t in terms if t[0] not in x.attr) for terms in found}
            self._known[x] = frozenset(found)
        return self._known[x]


def _axis_terms(index: Index) -> Iterator[_Terms]:
    terms = ix.parts(index)[0]
    yield frozenset((atom, abs(step)) for atom, step in terms if isinstance(atom, Axis))
    inside = (var for atom, _ in terms if not isinstance(atom, Axis) for var in atom.free)
    yield from (frozenset([(var, 1)]) for var in inside if isinstance(var, Axis))


def share_of_blocks_run(program: TileProgram, sizes: Sizes) -> float:
    """The fraction of blocks that a positional mask, such as a causal one, keeps. It is sampled."""
    shares = []
    for step in program.fast_path:
        loops = [(step.block, step.count)] if isinstance(step, BlockLoop) else []
        if not (loops or _has_sums(step)):
            continue
        guarded = step.body if isinstance(step, BlockLoop) else (step,)
        conditions = [x for x in _conditions(guarded) if not loads(x)]
        if not conditions:
            return 1.0
        tested = frozenset[Var]().union(*(x.free for x in conditions))
        counts = [pair for pair in (*program.grid, *loops) if pair[0] in tested]
        run = 0
        for sample in range(_SAMPLED_BLOCKS):
            values = defaultdict(int, sizes)
            for (var, count), stride in zip(counts, cycle(_SAMPLING_STEPS)):
                values[var] = int(sample * stride % 1 * ix.evaluate(count, values.__getitem__))
            run += all(_may_hold(x, values) for x in conditions)
        shares.append(max(run, 1) / _SAMPLED_BLOCKS)
    return max(shares, default=1.0)


def _has_sums(step: Step) -> bool:
    return isinstance(step, Conditional) and any(stage.kind for stage, _ in stages(step.body))


def _may_hold(condition: Expr, values: dict[Var, int]) -> bool:
    if condition.op == "holds":
        return ix.evaluate(condition.attr, values.__getitem__) >= 0
    return ex.substitute(condition, values) is not ex.FALSE


def skips_by_data(program: TileProgram) -> bool:
    """Whether the values of its operands decide which blocks it runs."""
    loops = (step for step in program.fast_path if isinstance(step, BlockLoop))
    return any(loads(x) for loop in loops for x in _conditions(loop.body))


def _conditions(steps: tuple[Step, ...]) -> Iterator[Expr]:
    for step in steps:
        if isinstance(step, Conditional):
            yield step.condition
            yield from _conditions(step.body)
