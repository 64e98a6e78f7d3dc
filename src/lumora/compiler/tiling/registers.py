"""A stage's place in the registers: its vector axis, its register tile, its unrolling."""

from functools import lru_cache
from math import prod

from lumora.compiler.choices import Chooser
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Access, Axes, Axis, Expr, volume
from lumora.compiler.ir.tiles import RegisterTile, stride
from lumora.compiler.target import Target
from lumora.graph import index as ix

COSTLY = ("exp2", "log2", "sin", "holds")
LIGHT = 12  # Operations of a map that can be unrolled over a square of lanes.
WORTH_PACKING = 12  # Uses of an operand that repay a copy in a better layout.


def reuse(x: Expr, axes: Axes) -> int:
    """How many points of `axes` share each value of `x`."""
    return volume([axis for axis in axes if axis not in x.free])


def transposed(value: Expr, along: Axis | None, rows: Axis, lanes: int) -> list[Expr]:
    """The loads whose neighbours lie along `rows`, though vectors run `along` another axis."""
    loads = (x for x in ex.walk([value]) if x.op == "load" and along in x.free and x.dtype != bool)
    return [x for x in loads if stride(x.attr, rows, lanes) == 1 != stride(x.attr, along, lanes)]


@lru_cache(maxsize=1 << 12)
def _survey(
    value: Expr, axes: Axes, reduced: Axes, writes: Access | None, vector_bytes: int
) -> tuple[list[Expr], list[Expr], dict[Axis, int]]:
    """A stage's parts, its loads, and the lanes along each axis, the most suitable first."""
    exprs = ex.walk([value], lambda x: x.op != "load")
    lanes, everything = vector_bytes // 4, [*axes, *reduced]
    # A 64-bit value halves the lanes, unless it is the same in all of them.
    longs = [x for x in exprs if x.dtype.itemsize > 4 and (x.op != "index" or x is value)]
    most = {a: lanes // (1 + any(a in x.free or x is value for x in longs)) for a in everything}
    loads = [x for x in exprs if x.op == "load"] + ([ex.load(writes)] if writes else [])

    def awkwardness(axis: Axis) -> float:
        """Roughly the instructions for each element, with vectors along `axis`."""
        filled = wide[axis]
        cost = (1 + 6 * filled / volume(reduced) * (axis in reduced)) * lanes / filled
        for x in loads:
            if axis in x.free and stride(x.attr, axis, filled) != 1:
                # An operand that is copied anyway is best copied once, outside the sweeps.
                is_swept = any(var.name.startswith("block") for var in x.free)
                cost += lanes / reuse(x, everything) * (1 if is_swept else 0.1) + (x.attr == writes)
        return cost + 0.3 * (axis in reduced)

    fitting = {a: min(1 << (a.high + 1).bit_length() - 1, most[a]) for a in reversed(everything)}
    wide = {axis: n for axis, n in fitting.items() if n >= min(most[axis], 4)}
    return exprs, loads, {axis: wide[axis] for axis in sorted(wide, key=awkwardness)}


def choose_registers(
    choose: Chooser,
    name: str,
    target: Target,
    value: Expr,
    axes: Axes,
    reduced: Axes = (),
    writes: Access | None = None,
) -> RegisterTile:
    """`axes` are parallel, and may be reordered. `writes` is the target, if it has a layout."""
    exprs, loads, wide = _survey(value, (*axes,), (*reduced,), writes, target.vector_bytes)
    by_name, everything = {axis.name: axis for axis in list(wide)[:3]}, [*axes, *reduced]
    vector_axis = by_name.get(choose(f"{name} vector", [*by_name] or [""]))
    lanes = wide[vector_axis] if vector_axis else 1
    room = (vector_axis.high + 1) // lanes if vector_axis else 1
    turned = [a for a, n in wide.items() if n >= lanes and transposed(value, vector_axis, a, lanes)]
    if turned and not reduced and len(exprs) <= LIGHT:
        is_far = any(x.attr.buffer.scope != "local" for x in loads if x.attr != writes)
        return RegisterTile(vector_axis, lanes, 1, turned[0], lanes, rows_inside=is_far)
    if not reduced:
        # Long chains overlap better when they are interleaved, and positions share their base.
        widths = [n for n in (4, 3, 2) if n <= room and any(x.op in COSTLY for x in exprs)]
        return RegisterTile(vector_axis, lanes, choose(f"{name} vectors", [*widths, 1]))

    def sharing(axis: Axis) -> tuple[int, int]:
        shared = [x for x in loads if axis not in x.free and vector_axis in x.free]
        return len(shared), min(axis.high, 8)

    others = [axis for axis in reversed(axes) if axis != vector_axis and axis.high]
    row_axis = max(others, key=sharing, default=None)
    most_rows = row_axis.high + 1 if row_axis else 1
    has_dots = any(x.op == "sum" for x in exprs)
    own = ex.walk([value], lambda x: reuse(x, everything) == 1)  # The rest can be copied out.
    heavy = len(own) > 12 and not has_dots
    shapes = _shapes(most_rows, room, target.registers // (4 if heavy else 1) - 3 * has_dots)
    if row_axis and isinstance(row_axis.extent, int) and vector_axis:
        height, width = row_axis.extent, vector_axis.extent
        shapes.sort(key=lambda s: _waste(height, s[0]) + _waste(width, s[1] * lanes))
    if vector_axis in reduced and most_rows >= lanes and not heavy:  # A square folds fastest.
        shapes.insert(0, (lanes, min(room, 4)))
    labelled = {f"{rows}x{vectors}": (rows, vectors) for rows, vectors in shapes}
    rows, vectors = labelled[choose(f"{name} registers", [*labelled])]
    is_product = rows * vectors > 1 and vector_axis not in reduced and not (heavy or has_dots)
    last = reduced[-1]  # A short one, such as a window's, is unrolled whole.
    turns = [4, 2] if last.high >= 7 else [last.high + 1] * isinstance(last.extent, int)
    unroll = choose(f"{name} unroll", [*turns, 1] if is_product else [1])
    has_order = most_rows > rows and room > vectors and vector_axis not in reduced
    # What the inner loop leaves alone should stay in the nearest cache.
    stays = has_dots or volume(reduced) * vectors * target.vector_bytes <= 0.6 * target.near_cache
    rows_inside = choose(f"{name} rows inside", [stays, not stays] if has_order else [False])
    # Weights that are used only once are read fastest in a few long streams, side by side.
    run, once = target.panel // lanes, [x.attr.buffer for x in loads if reuse(x, everything) <= 8]
    can_spread = vector_axis in axes and any(x.panel for x in once) and room // 2 >= vectors > run
    spread = choose(f"{name} spread", [run, 0] if can_spread and vectors % run == 0 else [0])
    held = RegisterTile(vector_axis, lanes, vectors, row_axis, rows, unroll, rows_inside, spread)
    # A state is one stream, read in bursts between other stages: too few for the hardware.
    aheads = [8192, 0, 2048] if any(x.scope == "state" for x in once) else [0]
    return held._replace(prefetch=choose(f"{name} prefetch", aheads))


def _shapes(most_rows: int, most_vectors: int, registers: int) -> list[tuple[int, int]]:
    """Rows by vectors that fit beside their operands, those with the most work for a load first."""
    fitting = [
        (rows, vectors)
        for rows in {1, 2, 3, 4, 6, 8, 12, *(n for n in (5, 7) if most_rows % n == 0)}
        for vectors in (1, 2, 3, 4, 6, 8)
        if rows <= most_rows and vectors <= most_vectors
        if rows * vectors + (vectors + 1 if rows > 1 else 2) <= max(registers, 3)
    ]
    return sorted(fitting, key=lambda s: (1 / s[0] + 1 / s[1] + 1 / min(prod(s), 8), -s[0]))[:6]


def _waste(extent: ix.Index, width: int) -> float:
    """In steps of a tenth, the share of an axis that whole tiles of `width` leave over."""
    return round(ix.high(extent) % width / ix.high(extent), 1)
