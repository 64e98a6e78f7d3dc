"""Law: a sum up to a position is a running sum, also under a factor that splits by position.

    sum_{j <= i}(q[i] * f(i, j) * k[j])  =  q[i] * sum_{j <= i}(f(i, j) * k[j])

Positions are cut into chunks. Pairs within a chunk keep the form as written, and all earlier chunks
are summed into a state. So both parts are matrix products, and the time is linear in the length.
The states are themselves a sum up to a position, which is cut into groups in the same way.

The gradient of a decay's rate has the distance as a factor too. That splits as a sum,
`i - j = (i - m) + (m - j)`, so its state has two parts: of degree 0 and 1 in the distance.
"""

from dataclasses import dataclass
from functools import partial

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.axes import replace_axes
from lumora.compiler.ir.expr import Axes, Axis, Expr
from lumora.compiler.laws import notation
from lumora.compiler.laws.contraction import contract
from lumora.compiler.laws.decays import Decay, as_decay
from lumora.compiler.laws.masks import MaskedSum, depends_on_distance, place, read_masked_sum
from lumora.compiler.laws.rewrite import Chunked, Offer, Rewrite
from lumora.compiler.laws.site import Site
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.index import Index

CHUNK_SIZES = (32, 64, 128)
GROUP_SIZE = 16  # The work on a group's states is quadratic, and each level of groups is a kernel.
MAX_GROWTH = 2.0**20  # A "decay" that grows more could magnify what another has let underflow.


@dataclass
class _SplitTerm:
    """The term away from the diagonal, by what its factors depend on."""

    direction: int  # The sign of `i - j`. A gradient's sums run from the end.
    of_i: list[Expr]
    of_j: list[Expr]
    of_both: list[Expr]
    decays: list[Decay]  # One for each of those.
    summed: list[Axis]  # All but `j`.
    distance: Expr | None  # A factor that is linear in `i - j`.
    reads_positions: bool  # If not, its decays depend on the distance alone.


def offer(site: Site) -> Offer | None:
    masked = read_masked_sum(site)
    if masked is None or (term := _split_term(site, masked)) is None:
        return None
    sizes = (size for size in CHUNK_SIZES if 2 * size <= masked.i.high + 1)
    rewrites = {
        f"chunks of {size}": masked.finish(_RunningSum(masked, term, size).rewrite(), site)
        for size in sizes
    }
    return Offer(site.value, rewrites, masked.share_run)


def _split_term(site: Site, masked: MaskedSum) -> _SplitTerm | None:
    i, j = masked.i, masked.j
    direction = int(masked.last == i.high) - int(masked.first == -j.high)
    if not direction or masked.first < 0 < masked.last or i.extent != j.extent:
        return None
    far = masked.term_on(*sorted((direction, direction * i.high)))
    far = ex.replace_outermost(ex.replace_outermost(far, _widened), partial(_as_factor, {i, j}))
    factors, inner = notation.factorise(far)
    of_both = [x for x in factors if x.free >= {i, j}]
    distance = next((x for x in of_both if _is_distance(x, i, j)), None)
    if distance:
        of_both.remove(distance)
    decays = [decay for x in of_both if (decay := as_decay(site, x, i, j, direction))]
    if len(decays) < len(of_both):
        return None
    of_i = [x for x in factors if j not in x.free]
    of_j = [x for x in factors if j in x.free and i not in x.free]
    reads_positions = not all(depends_on_distance(x, i, j) for x in of_both)
    summed = [*masked.others, *inner]
    return _SplitTerm(direction, of_i, of_j, of_both, decays, summed, distance, reads_positions)


def _widened(x: Expr) -> Expr | None:
    """A sum of products that is cast to float64, as one of factors that are."""
    if x.op != "cast" or (x.args[0].dtype, x.dtype) != (dtypes.float32, dtypes.float64):
        return None
    factors, summed = notation.factorise(x.args[0])
    wide = (ex.compute("cast", factor, dtype=x.dtype) for factor in factors)
    return notation.reduction("sum", notation.product(wide), summed)


def _is_distance(x: Expr, i: Axis, j: Axis) -> bool:
    position = notation.as_position(x)
    is_linear = position is not None and {atom for atom, _ in ix.parts(position)[0]} == {i, j}
    return is_linear and depends_on_distance(x, i, j)


def _as_factor(pair: set[Axis], x: Expr) -> Expr | None:
    """A mask on one of the positions alone, such as one for padding, is a factor of 0 or 1."""
    if x.op in ("mul", "sum"):
        return None
    if x.op != "select" or x.args[0].free >= pair or not x.free >= pair:
        return x
    condition, *branches = x.args
    if all(branch.value != 0 for branch in branches):
        return x
    (kept,) = (branch for branch in branches if branch.value != 0)
    weights = (ex.const(branch is kept, x.dtype) for branch in branches)
    kept = ex.replace_outermost(kept, partial(_as_factor, pair))
    return ex.compute("mul", ex.compute("select", condition, *weights), kept)


class _RunningSum:
    def __init__(self, masked: MaskedSum, term: _SplitTerm, size: int) -> None:
        self.masked, self.term, self.size, self.length = masked, term, size, masked.i.extent
        self.chunk, self.row = Axis("chunk", ix.ceil_div(self.length, size)), Axis("row", size)
        self.draft = Rewrite(chunked={masked.i: Chunked((self.chunk, self.row))})
        self.axes, self.dtype = self.draft.result_axes(masked.axes), masked.term.dtype
        degrees = 2 if term.distance else 1
        self.degree, self.old_degree = Axis("degree", degrees), Axis("old degree", degrees)

    def rewrite(self) -> Rewrite:
        draft, masked, term, chunk = self.draft, self.masked, self.term, self.chunk
        column = Axis("column", self.size)
        i, j = (chunk.index * self.size + axis.index for axis in (self.row, column))

        # Axes that only the factors of `j` have are summed here already.
        needed = ex.axes_of(*term.of_i, *term.of_both)
        early = [axis for axis in term.summed if axis not in needed]
        late = [self.degree] * bool(term.distance) + [a for a in term.summed if a in needed]
        place_of_row = self.axes.index(self.row)
        self.order = (*self.axes[:place_of_row], *late, *self.axes[place_of_row + 1 :])
        keys = [place(x, {masked.j: j}) for x in term.of_j]
        if term.decays or term.distance or not keys:
            shift = self._shift(j, self._exit(chunk.index, self.size), [column])
            keys.append(ex.substitute(shift, {self.old_degree: 0}))
        state = contract(draft, keys, [column, *early], self.order)
        earlier = self._sum_of_earlier(draft.store(state, self.order), chunk, self.size)

        queries = [place(x, {masked.i: i}) for x in term.of_i]
        entry = self._entry(chunk.index, self.size)
        if term.distance:
            to_entry = ex.substitute(term.distance, {masked.i: i, masked.j: entry})
            is_first = ex.is_nonnegative(-self.degree.index)
            weight = ex.compute("select", is_first, to_entry, ex.const(1, self.dtype))
            queries.append(draft.store(weight, [self.degree, self.row]))
        if term.of_both:
            decay = place(notation.product(term.of_both), {masked.i: i, masked.j: entry})
            queries.append(self._decay_table(decay, [i, entry], ex.TRUE, [self.row]))
        from_earlier = contract(draft, [*queries, earlier], late, self.axes)
        draft.result = ex.compute("add", masked.partial_sum(i, j, column), from_earlier)

        draft.require_no_magnified_underflow(term.of_i, draft.require_finite_result(self.axes))
        for deviation in filter(None, (decay.deviation for decay in term.decays)):
            draft.require_at_most(draft.store(deviation), 0)
        return draft

    def _exit(self, chunk: Index, size: int) -> Index:
        """The last position that a chunk's state takes in."""
        return chunk * size + (size - 1 if self.term.direction > 0 else 0)

    def _entry(self, chunk: Index, size: int) -> Index:
        return self._exit(chunk - self.term.direction, size)

    def _shift(self, source: Index, edge: Index, inner: Axes, wanted: Expr = ex.TRUE) -> Expr:
        """What carries a term from `source` to `edge`."""
        factors = [decay.shift(source, edge) for decay in self.term.decays]
        value = notation.product([ex.const(1, self.dtype), *factors])
        shift = self._decay_table(value, [source, edge], wanted, inner)
        if not self.term.distance:
            return shift
        # Each part keeps what it has, and that of degree 1 gains the other times the way covered.
        position, j = notation.as_position(self.term.distance), self.masked.j
        assert position is not None
        way = ix.substitute(position, {j: source}) - ix.substitute(position, {j: edge})
        rise = self.degree.index - self.old_degree.index
        covered = ex.compute("cast", ex.integer(way), dtype=self.dtype)
        gain = ex.compute("select", ex.is_nonnegative(rise - 1), covered, ex.const(1, self.dtype))
        mixed = notation.zero_unless(ex.is_nonnegative(rise), gain)
        return self.draft.store(ex.compute("mul", shift, mixed), inner)

    def _carried(self, shift: Expr, state: Expr, summed: Axes = ()) -> Expr:
        state = ex.substitute(state, {self.degree: self.old_degree.index})
        axes = [*summed, self.old_degree] if self.term.distance else summed
        return notation.reduction("sum", ex.compute("mul", shift, state), axes)

    def _decay_table(self, value: Expr, ends: list[Index], wanted: Expr, inner: Axes) -> Expr:
        """A decay that reads its two ends is zero where one of them does not exist."""
        if self.term.reads_positions or not self.term.of_j:
            wanted = ex.all_of([wanted, *(notation.is_within(end, self.length) for end in ends)])
        table = self.draft.store(notation.zero_unless(wanted, value), inner)
        if self.term.decays:
            self.draft.require_at_most(self.draft.largest(table), MAX_GROWTH)
        return table

    def _sum_of_earlier(self, states: Expr, chunk: Axis, size: int) -> Expr:
        """For each chunk, the states of all earlier ones, carried to its entry."""
        draft, direction, count = self.draft, self.term.direction, chunk.high + 1
        members = count if count <= 2 * GROUP_SIZE else GROUP_SIZE
        group = Axis(f"group{size}", ix.ceil_div(chunk.extent, members) if members < count else 1)
        own, other = Axis(f"member{size}", members), Axis(f"other{size}", members)
        reader, source = (group.index * members + axis.index for axis in (own, other))
        order = replace_axes(self.order, {self.chunk: (group, own)})
        entry, leaving = self._entry(reader, size), self._exit(source, size)
        state = ex.substitute(notation.guarded(states), {chunk: source})

        is_earlier = ex.is_nonnegative(direction * (own.index - other.index) - 1)
        carry = self._shift(leaving, entry, [own, other], is_earlier)
        total = self._carried(carry, state, [other])
        if group.high:
            span = size * members
            carry = self._shift(leaving, self._exit(group.index, span), [other])
            of_group = self._carried(carry, state, [other])
            before = self._sum_of_earlier(draft.store(of_group, order), group, span)
            carry = self._shift(self._entry(group.index, span), entry, [own])
            total = ex.compute("add", total, self._carried(carry, before))
        return draft.store_flattened(total, order, (group, own), chunk)
