"""The tile program under construction, to which the tiling passes add stages and local buffers."""

from collections import Counter

from lumora.compiler.choices import Chooser
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Access, Buffer, Panel
from lumora.compiler.ir.expr import Axes, Axis, Expr
from lumora.compiler.ir.tiles import RegisterTile, Stage, Step, loads
from lumora.compiler.policy.interface import LoopNest, Policy
from lumora.compiler.target import Target
from lumora.graph import index as ix
from lumora.graph.dtypes import DType, int32
from lumora.graph.index import Index, Var

MAX_FLOAT32_BLOCKS = 64  # A sum of more blocks adds them in float64, to bound its rounding error.


class TileBuilder:
    """Builds scalar stages. The CPU's and the GPU's subclasses override the methods at the end."""

    stores_halos = False  # Whether it computes windowed operands by tile, and partitions loops.
    max_block_terms: int | None = None  # If set, it bounds the rounding error within one block.

    def __init__(self, choose: Chooser, target: Target, policy: Policy) -> None:
        self.choose, self.target, self.policy = choose, target, policy
        self.scopes: list[list[Step]] = [[]]  # The tile's steps, then each open block loop's.
        # The scope in which a variable, or a local buffer's content, gets its value.
        self.depths: dict[Var | Buffer, int] = {}
        self.axes: list[Axis] = []  # The axes within a tile or a block, outermost first.
        self.materialised: dict[Expr, Expr] = {}  # Each stored value, and the load that reads it.
        # For each crossed sum: its totals, their axis that blocks run along, and the summed axis.
        self.crossed: dict[Expr, tuple[Access, Axis, Axis]] = {}
        self.counts = Counter[str]()
        self.in_fallback = False  # A fallback rarely runs, so it should be short rather than fast.

    def new_name(self, stem: str) -> str:
        self.counts[stem] += 1
        return f"{stem}{self.counts[stem]}"

    def split(self, axis: Axis, size: int, name: str, depth: int = 0) -> tuple[Var, Index, Axis]:
        """Splits `axis` into pieces of `size`: the piece's number, their count, the inner axis.

        `depth` is that of the loop over the pieces. It is 0 for the grid.
        """
        count = 1 if size > axis.high else ix.ceil_div(axis.extent, size)
        piece = Var(name, 0, max(ix.high(count) - 1, 0))
        remaining = axis.extent - piece.index * size
        self.depths[piece] = depth
        if count == 1:
            inner = Axis(f"{axis}'", remaining)
            self.depths[inner] = max((self.depths.get(v, 0) for v in ix.free(remaining)), default=0)
        else:
            suffix = name.removeprefix("block") if depth else ""
            inner = Axis(f"{axis}'{suffix}", 1 if size == 1 else ix.least(size, remaining))
            self.depths[inner] = depth
        if inner not in self.axes:
            self.axes.append(inner)
        return piece, count, inner

    def add_axis(self, axis: Axis, beside: Axis) -> None:
        """Adds an axis that stands for a part of another, or for its footprint."""
        if axis not in self.axes:
            self.axes.insert(self.axes.index(beside), axis)
            self.depths[axis] = max(self.depths.get(x, 0) for x in (beside, *ix.free(axis.extent)))

    def local_axes(self, *exprs: Expr) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if any(axis in x.free for x in exprs))

    def depth(self, x: Expr) -> int:
        """The outermost scope in which `x` can be computed: it is invariant in deeper loops."""
        inputs = [*x.free, *(load.attr.buffer for load in loads(x))]
        return max((self.depths.get(item, 0) for item in inputs), default=0)

    def local_buffer(
        self, axes: Axes, dtype: DType, padded: dict[Axis, int], panel: Panel | None = None
    ) -> Access:
        """A new buffer, indexed by `axes`. `padded` has the lengths of those that need more."""
        shape = tuple(padded.get(axis, axis.high + 1) for axis in axes)
        buffer = Buffer(self.new_name("local"), dtype, shape, "local", panel)
        return Access(buffer, tuple(axis.index for axis in axes))

    def emit_map(self, to: Access, value: Expr, axes: tuple[Axis, ...], depth: int = -1) -> None:
        """Adds a map that is too small to be worth any decision."""
        registers = self.register_tile("", LoopNest(value, axes, writes=to))
        self.scopes[depth].append(Stage(to, value, axes, registers))

    def emit_any(self, condition: Expr) -> Expr:
        """Adds a stage that tests whether `condition` is true anywhere. Gives a scalar 1 or 0."""
        value, axes = ex.compute("cast", condition, dtype=int32), self.local_axes(condition)
        registers = self.register_tile("", LoopNest(value, (), axes))
        to = self.allocate((), value.dtype, None)
        self.scopes[-1].append(Stage(to, value, (), registers, "max" if axes else "", axes))
        return ex.load(to)

    def materialise(self, x: Expr, name: str = "", to: Access | None = None) -> Expr:
        """Stores `x` in a local buffer, hoisted out of as many loops as can be. Gives its load."""
        if x not in self.materialised:
            nest, depth = LoopNest(x, self.local_axes(x), writes=to), self.depth(x)
            registers = self.register_tile(name or self.new_name("shared"), nest)
            to = to or self.allocate(nest.axes, x.dtype, registers.vector_axis)
            self.scopes[depth].append(Stage(to, x, nest.axes, registers))
            self.depths[to.buffer], self.materialised[x] = depth, ex.load(to)
        return self.materialised[x]

    # What a device's subclass may override.

    def allocate(self, axes: Axes, dtype: DType, vector_axis: Axis | None) -> Access:
        """A local buffer for a stage's results."""
        return self.local_buffer(axes, dtype, {})

    def register_tile(self, name: str, nest: LoopNest) -> RegisterTile:
        """How a stage is vectorised. One without a `name` takes the defaults."""
        return RegisterTile()

    def copy_operands(self, name: str, kind: str, nest: LoopNest, registers: RegisterTile) -> Expr:
        """The value of a stage of this `kind`, reading some of its operands from local copies."""
        return nest.value

    def prefetched_operands(self, name: str, nest: LoopNest, value: Expr) -> tuple[Expr, ...]:
        """`Stage.prefetched_operands` for a reduction. `value` is what `copy_operands` gave."""
        return ()

    def reuse_inner_sums(self, body: Expr, axis: Axis) -> Expr:
        """`body`, with loads for the inner sums that are already stored for all of `axis`."""
        return body

    def fuse_epilogue(self, to: Access, value: Expr, axes: Axes, name: str = "") -> bool:
        """Adds the last stage's only reader as its epilogue, or returns False."""
        return False

    def needs_float64(self, nest: LoopNest, blocks: int) -> bool:
        """Whether the blocks of a float32 sum must be added in float64."""
        return blocks > MAX_FLOAT32_BLOCKS
