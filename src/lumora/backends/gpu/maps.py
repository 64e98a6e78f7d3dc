"""Two choices for an elementwise stage (a map). Each trades registers against speed."""

from lumora.backends.gpu.layouts import Layouts, is_rolled
from lumora.backends.gpu.tiler import GpuTileBuilder
from lumora.compiler.choices import Kind
from lumora.compiler.ir.tiles import Stage
from lumora.compiler.tiling.skipping import without_masks


def stored_by_row(layouts: Layouts, builder: GpuTileBuilder) -> frozenset[Stage]:
    """The epilogues that store each row before they load the next.

    Otherwise all of their loads are hoisted, and may not fit in registers beside the accumulators.
    """
    found = []
    for stage in _unrolled_maps(layouts):
        layout, buffer = layouts[stage], stage.target.buffer
        has_rows = len(stage.axes) > 1 and layout.vector_axis == stage.axes[-1]
        if buffer.scope != "local" and has_rows:
            options = builder.policy.store_by_row_options(layout.per_thread(stage.axes))
            if builder.choose(f"{buffer.name} stored by row", options, Kind.UNPRICED):
                found.append(stage)
    return frozenset(found)


def unmasked(layouts: Layouts, builder: GpuTileBuilder) -> frozenset[Stage]:
    """The stages that get a second copy of their code, for blocks that no mask touches.

    When tensor cores do the products, masking is much of the work that is left.
    """
    found = []
    for stage in _unrolled_maps(layouts) if builder.matmuls else ():
        if without_masks(stage.value):
            options = builder.policy.unmask_options(stage.value)
            if builder.choose(f"{stage.target.buffer.name} unmasked", options, Kind.UNPRICED):
                found.append(stage)
    return frozenset(found)


def _unrolled_maps(layouts: Layouts) -> list[Stage]:
    return [x for x, layout in layouts.items() if not (x.kind or is_rolled(x, layout))]
