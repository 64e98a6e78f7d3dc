"""Tiling for a thread block: which operands go through shared memory, or to tensor cores."""

from itertools import count
from math import prod

from lumora.backends.gpu import tensor_cores
from lumora.backends.gpu.hardware import VECTOR_BYTES
from lumora.backends.gpu.layouts import by_stride
from lumora.backends.gpu.policy import GpuPolicy
from lumora.backends.gpu.program import Transfer
from lumora.backends.gpu.tensor_cores import SWIZZLE_WIDTH, TensorCoreMatmul, is_computed_in_tile
from lumora.compiler.choices import Chooser
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Access, Buffer, Panel
from lumora.compiler.ir.expr import Axis, Expr
from lumora.compiler.ir.tiles import RegisterTile, Stage, accessed_axes, loads
from lumora.compiler.policy.interface import LoopNest
from lumora.compiler.tiling.builder import TileBuilder
from lumora.graph import index as ix

# A GPU's blocks are short and its float64 is slow. So a sum of many blocks is accumulated in
# float64 only if it also has more than this many terms.
MAX_FLOAT32_TERMS = 1 << 16


def merge_reduced_axes(root: Expr) -> Expr:
    """Gives each reduction one axis, so that any part of it can be a block, or span threads."""

    def merge(x: Expr) -> Expr | None:
        inner = x.attr[1:] if x.op in ex.REDUCTIONS else ()
        if not inner or not all(isinstance(axis.extent, int) and axis.extent for axis in inner):
            return None
        merged = Axis("_".join(a.name for a in x.attr), ix.count(a.extent for a in x.attr))
        positions: dict[ix.Var, ix.Index] = {x.attr[0]: merged.index}
        for axis in reversed(inner):
            positions[x.attr[0]], positions[axis] = ix.divide(positions[x.attr[0]], axis.extent)
        args = tuple(ex.substitute(merge_reduced_axes(arg), positions) for arg in x.args)
        return ex.make(x.op, args, x.dtype, (merged,))

    return ex.replace_outermost(root, merge)


def widens_integer(x: Expr) -> bool:
    source = x.args[0].dtype if x.op == "cast" else x.dtype
    return {x.dtype.kind, source.kind} <= {"i", "u"} and source.itemsize < x.dtype.itemsize


def bytes_accessed(access: Access) -> int:
    return ex.volume(accessed_axes(access)) * access.buffer.dtype.itemsize


class GpuTileBuilder(TileBuilder):
    policy: GpuPolicy

    def __init__(
        self, choose: Chooser, policy: GpuPolicy, has_producer: bool, threads: int
    ) -> None:
        super().__init__(choose, policy.target, policy)
        self.gpu, self.has_producer, self.threads = policy.gpu, has_producer, threads
        self.matmuls: dict[str, TensorCoreMatmul] = {}  # By the name of their stages.
        self.copies: dict[Buffer, Expr] = {}  # What each operand's copy holds.
        # For the copies that tensor cores read: how far each axis is filled, with zeros at its end.
        self.padded: dict[Buffer, dict[Axis, int]] = {}
        self.tile_loop: ix.Var | None = None  # The variable of the loop over tiles, if any.
        self.kept: dict[Expr, Access] = {}  # The operands that stay in registers throughout it.
        self.transfers: dict[Buffer, Transfer] = {}
        self.ring_bytes = 0

    def needs_float64(self, nest: LoopNest, blocks: int) -> bool:
        is_long = blocks * ex.volume(nest.reduced) > MAX_FLOAT32_TERMS
        can_widen = self.gpu.has_doubles and not tensor_cores.half_factors(nest.value)
        return is_long and can_widen and super().needs_float64(nest, blocks)

    def materialise(self, x: Expr, name: str = "", to: Access | None = None) -> Expr:
        """An integer is stored narrow, as dot instructions take it."""
        if to is None and widens_integer(x):
            return ex.with_args(x, (super().materialise(x.args[0], name),))
        return super().materialise(x, name, to)

    def copy_operands(self, name: str, kind: str, nest: LoopNest, registers: RegisterTile) -> Expr:
        """Stages a reduction's operands in shared memory."""
        if self.in_fallback or not kind:
            return nest.value
        if kind == "sum" and (matmul := self._on_tensor_cores(name, nest)):
            self.matmuls[name] = matmul
            widened = (ex.compute("cast", x, dtype=nest.value.dtype) for x in matmul.operands[:2])
            return ex.compute("mul", *widened)
        numbers = count(1)

        def stage(x: Expr) -> Expr | None:
            options = self.policy.copy_options(x, nest, registers)
            if not options or x.dtype == bool or self._needs_earlier_stage(x):
                return None
            if not self.choose(f"{name} operand{next(numbers)} shared", options):
                return x
            if widens_integer(x):
                return ex.with_args(x, (self._copy(x.args[0], {}),))
            return self._copy(x, {})

        return ex.replace_outermost(nest.value, stage)

    def _needs_earlier_stage(self, x: Expr) -> bool:
        """Whether it reads a local buffer point by point, which may be in registers."""
        local = (y for y in loads(x) if y.attr.buffer.scope == "local")
        return any(ex.axes_of(y) == ex.axes_of(x) for y in local)

    def _on_tensor_cores(self, name: str, nest: LoopNest) -> TensorCoreMatmul | None:
        """Chooses an instruction for the stage, and copies its operands to where it reads them."""
        legal = [
            *tensor_cores.legal_matmuls(nest.value, nest.axes, nest.reduced, self.gpu, self.threads)
        ]
        offered = self.policy.tensor_core_options(legal)
        labelled = {f"{x.mma.name} {x.warps[0]}x{x.warps[1]}": x for x in offered}
        matmul = labelled.get(self.choose(f"{name} instruction", [*labelled, "none"]))
        if matmul is None:
            return None
        mma, (left, right, *_), layout, _ = matmul
        lengths = {x: {a: layout.span(a) for a in self._memory_order(x)} for x in (left, right)}
        # Rows are padded by a vector, and the last panel of a swizzled buffer may be nearly empty.
        slack = VECTOR_BYTES // 2 if mma.row_digits else SWIZZLE_WIDTH
        needed = sum(2 * prod(n + slack for n in own.values()) for own in lengths.values())
        if needed + sum(buffer.nbytes for buffer in self.padded) > self.gpu.shared_bytes:
            return None
        panel = Panel(1, SWIZZLE_WIDTH) if mma.warps > 1 else None
        if mma.row_digits or not is_computed_in_tile(left):  # Otherwise it stays in registers.
            left = self._copy(left, lengths[left], panel)
        right = self._copy(right, lengths[right], panel)
        return matmul._replace(operands=matmul.operands._replace(left=left, right=right))

    def _memory_order(self, x: Expr) -> tuple[Axis, ...]:
        """The axes of `x`, outermost first, as the largest of its operands lies in memory."""
        largest = max((load.attr for load in loads(x)), key=bytes_accessed, default=None)
        return by_stride(largest, self.local_axes(x))[::-1] if largest else self.local_axes(x)

    def _copy(self, x: Expr, padded: dict[Axis, int], panel: Panel | None = None) -> Expr:
        """Copies `x` to a local buffer, in the outermost loop that can, and returns its load.

        Stages that need the same copy share it.
        """
        axes, loop_depth = self._memory_order(x), self.depth(x)
        for buffer, value in self.copies.items():
            if value is x and buffer.panel == panel and self.padded.get(buffer, {}) == padded:
                return ex.load(Access(buffer, tuple(axis.index for axis in axes)))
        to = self.local_buffer(axes, x.dtype, padded, panel)
        self.copies[to.buffer], self.depths[to.buffer] = x, loop_depth
        if padded:
            self.padded[to.buffer] = padded
        self.scopes[loop_depth].append(Stage(to, x, axes))
        return ex.load(to)
