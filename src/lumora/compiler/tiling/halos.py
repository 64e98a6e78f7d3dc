"""Computes a producer by tile, with the halo that its reader's windows need: Halide's `compute_at`.

The producer may be a padded load, some elementwise work, or a whole convolution. Its footprint goes
into a local buffer, which the windows then read with no masks.
"""

from collections.abc import Callable

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Access, Buffer
from lumora.compiler.ir.expr import Axis, Expr
from lumora.compiler.ir.tiles import Stage
from lumora.compiler.ir.windows import Footprint, footprint
from lumora.compiler.policy.interface import LoopNest
from lumora.compiler.tiling.builder import TileBuilder
from lumora.compiler.tiling.partition import Piece, can_partition, partition

# Emits the reductions in some expressions, and gives those with loads in their place.
EmitReductions = Callable[[TileBuilder, list[Expr]], list[Expr]]


def store_windowed_reductions(
    builder: TileBuilder, body: Expr, reduced: tuple[Axis, ...], emit_reductions: EmitReductions
) -> Expr:
    """`body`, with a load for each operand that has both windows and a reduction of its own."""

    def store(x: Expr) -> Expr | None:
        if x in builder.materialised or x.free.isdisjoint(reduced) or not ex.reductions([x]):
            return builder.materialised.get(x, x)
        parallel = tuple(axis for axis in builder.local_axes(x) if axis not in reduced)
        found = footprint(x, parallel, reduced)
        is_online = any(part.op in ex.RUNNING for part in ex.walk([x]))
        if not found.positions or is_online or not ex.axes_of(x) <= {*builder.axes}:
            return None
        builder.materialised[x] = store_footprint(builder, found, None, emit_reductions)
        return builder.materialised[x]

    return ex.replace_outermost(body, store)


def store_footprint(
    builder: TileBuilder,
    found: Footprint,
    reader_axis: Axis | None,
    emit_reductions: EmitReductions | None = None,
) -> Expr:
    """Gives the load that replaces the operand. Vectors may read it along `reader_axis`."""
    for axis, origin in found.origins.items():
        builder.add_axis(axis, origin)
        reader_axis = axis if reader_axis == origin else reader_axis
    name, axes = builder.new_name("halo"), builder.local_axes(found.value)
    depth = len(builder.scopes) - 1 if emit_reductions else builder.depth(found.value)
    # The buffer's layout follows from how its largest piece is computed, so it is allocated late.
    unplaced = Access(Buffer("", found.value.dtype, ()), tuple(axis.index for axis in axes))
    pieces = [Piece(unplaced, found.value, axes)]
    if can_partition(found.value, axes):
        pieces = partition(pieces[0], name) or pieces
    to = None
    for i, piece in enumerate(sorted(pieces, key=lambda x: -len(ex.walk([x.value])))):
        for axis, origin in zip(piece.axes, axes, strict=True):
            builder.add_axis(axis, origin)
        steps_before = len(builder.scopes[depth])
        value = emit_reductions(builder, [piece.value])[0] if emit_reductions else piece.value
        has_reduced = len(builder.scopes[depth]) > steps_before
        if to is None:
            along = builder.register_tile("", LoopNest(value, piece.axes)).vector_axis
            natural = axes[piece.axes.index(along)] if along else axes[-1]
            to = builder.allocate(
                axes, value.dtype, reader_axis if reader_axis in axes else natural
            )
        position = dict(zip(unplaced.at, piece.target.at, strict=True))
        target = to._replace(at=tuple(position[at] for at in to.at))
        if not (has_reduced and builder.fuse_epilogue(target, value, piece.axes, name)):
            nest = LoopNest(value, piece.axes, writes=target)
            registers = builder.register_tile(name if i == 0 else "", nest)
            stage = Stage(target, value, piece.axes, registers, is_piece=len(pieces) > 1)
            builder.scopes[depth].append(stage)
    assert to
    builder.depths[to.buffer] = depth
    return ex.substitute(ex.load(to), found.positions)
