"""A region and a schedule become a tile program.

Each reduction becomes a stage that fills a local buffer, over the axes that it depends on.
Reductions over the same axes that do not wait for one another share one sweep over its blocks,
and with it whatever they have in common.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

from lumora.compiler.algebra.online import at_least, rescaled
from lumora.compiler.choices import Chooser
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Access, Axes, Axis, Buffer, Expr, RangeGuard, Region, volume
from lumora.compiler.ir.tiles import BlockLoop, Conditional, RegisterTile, Stage, Step, TileProgram
from lumora.compiler.target import Target
from lumora.compiler.tiling import skipping
from lumora.compiler.tiling.instructions import in_registers, shorten
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.index import Index, Var

LARGEST_COPY = 1 << 18  # Elements.


@dataclass
class Tiler(ABC):
    """Each kind of device says how large its tiles are, and how it holds a stage."""

    choose: Chooser
    target: Target
    scopes: list[list[Step]] = field(default_factory=lambda: [[]])
    # The depth of the scope in which a variable, or a local buffer's content, is settled.
    depths: dict[Var | Buffer, int] = field(default_factory=dict)
    axes: list[Axis] = field(default_factory=list)  # Local axes, outermost first.
    kept: dict[Expr, Expr] = field(default_factory=dict)
    names: Counter[str] = field(default_factory=Counter)
    in_fallback: bool = False  # There short code matters, and speed does not.

    @abstractmethod
    def tile_sizes(self, region: Region) -> dict[Axis, int]: ...

    @abstractmethod
    def block_sizes(self, group: list[Expr]) -> list[int]: ...

    def choose_size(self, region: Region, axis: Axis, options: list[int]) -> int:
        """A serial axis cannot be cut, and one that moves the end of a reduction must be."""
        if axis in region.serial:
            return axis.high + 1
        ends = (x.attr[0].extent for x in region.exprs if x.op in ex.REDUCTIONS)
        return 1 if any(axis in ix.free(e) for e in ends) else self.choose(f"tile {axis}", options)

    def registers(
        self, name: str, value: Expr, axes: Axes, reduced: Axes = (), writes: Access | None = None
    ) -> RegisterTile:
        """A stage without a `name` is not worth a decision."""
        return RegisterTile()

    def pack_operands(self, name: str, value: Expr, axes: list[Axis], held: RegisterTile) -> Expr:
        return value

    def recall(self, body: Expr, axis: Axis) -> Expr:
        """`body`, with loads for the inner sums that an earlier sweep kept for all of `axis`."""
        return body

    def join(self, to: Access, value: Expr, axes: Axes) -> bool:
        """Emit the only result as a part of the last reduction, if that suits."""
        return False

    def is_long(self, body: Expr, reduced: Axes, count: Index) -> bool:
        """Many blocks add up in float64, so that the error does not grow with their number."""
        return ix.high(count) > 64

    def tile(self, region: Region) -> TileProgram:
        grid: list[tuple[Var, Index]] = []
        places: dict[Var, Index] = {}
        local: dict[Axis, Axis] = {}
        for axis, size in self.tile_sizes(replace(region, guard=None)).items():
            axis_now = Axis(axis.name, ix.substitute(axis.extent, places))
            var, count, local[axis] = self.cut(axis_now, size, f"tile_{axis}")
            places[axis] = var.index * size + local[axis].index
            grid += [(var, count)] * (count != 1)
        if len(grid) > 1 and self.choose("last axis slowest", [False, True]):
            grid.insert(0, grid.pop())
        dots = self.target.dots
        placed = region.map_values(lambda x: ex.substitute(shorten(x, dots), places))
        targets = [ex.substitute(ex.load(target), places) for target in region.targets]
        store = partial(self.store, region, local, targets)
        if placed.guard:
            self.guarded(placed.values, placed.guard, store)
        else:
            store(self.resolve([*placed.values]))
        return TileProgram(region.buffers, region.sizes, tuple(grid), tuple(self.scopes[0]), dots)

    def store(
        self, region: Region, local: dict[Axis, Axis], targets: list[Expr], values: list[Expr]
    ) -> None:
        """Emit the stages that write a tile's results. `local` has its part of each axis."""
        for i, (old, value) in enumerate(zip(targets, values, strict=True)):
            value = ex.compute("add", old, value) if region.mode == "add" else value
            serial = [local[axis] for axis in region.axes if axis in region.serial]
            free = [axis for axis in local.values() if axis in old.free and axis not in serial]
            single = [a for a in local.values() if not a.high and a.extent != 1 and a not in serial]
            if len(values) > 1 or single or serial or not self.join(old.attr, value, free):
                self.assign(f"out{i}", old.attr, value, free, [*single, *serial])

    def guarded(
        self, values: tuple[Expr, ...], guard: RangeGuard, store: Callable[[list[Expr]], None]
    ) -> None:
        """Only one of the two forms is stored, since a result may overwrite what both read."""
        test, *results = self.resolve([guard.test, *values])
        failures, steps = self.largest(test), self.scopes[0]
        zero, one = (ex.const(n, failures.dtype) for n in (0, 1))
        self.scopes[0] = []
        store(results)
        steps.append(Conditional(ex.compute("less", failures, one), tuple(self.scopes[0])))
        # The fallback shares no values with the usual steps, and asks for no decisions.
        choose, self.choose, self.in_fallback = self.choose, Chooser({}), True
        self.scopes[0], self.kept = [], {}
        store(self.resolve([*guard.as_written]))
        steps.append(Conditional(ex.compute("less", zero, failures), tuple(self.scopes[0]), True))
        self.scopes[0], self.choose, self.in_fallback = steps, choose, False

    def name(self, stem: str) -> str:
        self.names[stem] += 1
        return f"{stem}{self.names[stem]}"

    def cut(self, axis: Axis, size: int, name: str, depth: int = 0) -> tuple[Var, Index, Axis]:
        """Cut an axis into pieces: the piece's number, their count, and the axis within one."""
        count = 1 if size > axis.high else ix.ceil_div(axis.extent, size)
        var = Var(name, 0, max(ix.high(count) - 1, 0))
        rest = axis.extent - var.index * size
        extent = rest if count == 1 else 1 if size == 1 else ix.least(size, rest)
        local = Axis(f"{axis}'" if count == 1 or not depth else f"{axis}'{name[5:]}", extent)
        self.depths[var] = depth
        self.depths[local] = max((self.depths.get(v, 0) for v in ix.free(extent)), default=0)
        self.depths[local] = depth if count != 1 else self.depths[local]
        self.axes += [local] * (local not in self.axes)
        return var, count, local

    def local_axes(self, *exprs: Expr) -> list[Axis]:
        return [axis for axis in self.axes if any(axis in x.free for x in exprs)]

    def depth(self, x: Expr) -> int:
        buffers = [part.attr.buffer for part in ex.walk([x]) if part.op == "load"]
        return max((self.depths.get(item, 0) for item in [*x.free, *buffers]), default=0)

    def allocate(
        self, axes: list[Axis], dtype: dtypes.DType, inner: Axis | None, panel: int = 0
    ) -> Access:
        """A local buffer. It is padded to whole vectors along `inner`, which is innermost."""
        axes = sorted(axes, key=lambda axis: axis == inner)
        shape = [axis.high + 1 for axis in axes]
        if inner in axes:
            shape[-1] += -shape[-1] % (self.target.vector_bytes // 4)
        panels = (len(axes) - 1, panel, 1) if inner in axes and 0 < panel < shape[-1] else None
        buffer = Buffer(self.name("local"), dtype, tuple(shape), "local", panels)
        return Access(buffer, tuple(axis.index for axis in axes))

    def assign(
        self, name: str, to: Access, value: Expr, axes: list[Axis], serial: Axes = ()
    ) -> None:
        """Emit a map stage into the innermost scope."""
        held = self.registers(name, value, axes, writes=to)
        value = self.pack_operands(name, value, axes, held)
        self.scopes[-1].append(Stage(to, value, (*serial, *axes), held, serial=tuple(serial)))

    def keep(self, x: Expr, held: RegisterTile | None = None, name: str = "") -> Expr:
        """Compute `x` into a local buffer, in the outermost scope that can; give its load."""
        if x not in self.kept:
            axes, depth, name = self.local_axes(x), self.depth(x), name or self.name("shared")
            own = held or self.registers(name, x, axes)
            panel = held.lanes * held.vectors if held and held.rows > 1 else 0
            to = self.allocate(axes, x.dtype, own.vector_axis, panel)
            if held:
                own = self.registers(name, x, axes, writes=to)
            self.scopes[depth].append(Stage(to, x, tuple(axes), own))
            self.depths[to.buffer], self.kept[x] = depth, ex.load(to)
        return self.kept[x]

    def needs_stage(self, x: Expr) -> bool:
        return x.op in ex.REDUCTIONS and not in_registers(x, self.target.dots)

    def resolve(self, exprs: list[Expr]) -> list[Expr]:
        """Emit every reduction that can be computed here, and put loads in their places."""
        while True:
            exprs = [ex.rewrite(x, self.kept.get) for x in exprs]
            ready, waiting = [], set[Expr]()
            for x in ex.walk(exprs):
                is_open = self.needs_stage(x) and ex.axes_of(x) <= {*self.axes}
                if not waiting.isdisjoint(x.args):
                    waiting.add(x)
                elif is_open:
                    waiting.add(x)
                    ready.append(x)
            if not ready:
                return exprs
            self.sweep([x for x in ready if x.attr == ready[0].attr])

    def sweep(self, group: list[Expr]) -> None:
        first, *rest = group[0].attr
        name, depth = self.name("block"), len(self.scopes)
        size = self.choose(f"{name} size", self.block_sizes(group))
        var, count, local = self.cut(first, size, name, depth)
        reduced = [local, *(self.cut(axis, axis.high + 1, name)[2] for axis in rest)]
        places: dict[Var, Index] = {a: b.index for a, b in zip(group[0].attr, reduced, strict=True)}
        places[first] = var.index * size + local.index
        members = {x: [ex.substitute(self.recall(a, first), places) for a in x.args] for x in group}
        if count == 1:
            self.block(members, reduced, None)
            return
        bodies = [(x.op, args[0]) for x, args in members.items()]
        running = [x for x in ex.walk(body for _, body in bodies) if x.op in ex.RUNNING]
        needed = skipping.needed(bodies + [("max", x.args[0]) for x in running], reduced)
        guards: list[tuple[Expr, list[Step]]] = []
        self.scopes.append([])
        for condition in [*needed.by_range, *needed.by_data]:
            if condition in needed.by_data:
                condition = ex.compute("less", ex.const(0, dtypes.int32), self.largest(condition))
            guards.append((condition, self.scopes[-1]))
            self.scopes[-1] = []
        self.block(members, reduced, count)
        body = self.scopes.pop()
        self.kept = {x: load for x, load in self.kept.items() if self.depth(load) < depth}
        for condition, before in reversed(guards):
            body = [*before, Conditional(condition, tuple(body))]
        self.scopes[-1].append(BlockLoop(var, count, tuple(body)))

    def largest(self, condition: Expr) -> Expr:
        """A scalar integer: 1 if `condition` is true at any point of its axes, and else 0."""
        value, axes = ex.compute("cast", condition, dtype=dtypes.int32), self.local_axes(condition)
        held = self.registers("", value, [], axes)
        to = self.allocate([], value.dtype, None)
        self.scopes[-1].append(Stage(to, value, (), held, "max" if axes else None, tuple(axes)))
        return ex.load(to)

    def block(
        self, members: dict[Expr, list[Expr]], reduced: list[Axis], count: Index | None
    ) -> None:
        """Emit one block's stages. With a `count` of blocks, they add to totals kept outside."""
        flat = iter(self.resolve([arg for args in members.values() for arg in args]))
        members = {x: [next(flat) for _ in args] for x, args in members.items()}
        running = [x for x in ex.walk(chain(*members.values())) if x.op in ex.RUNNING]
        peaks = [x.args[0] for x in running] + [a[0] for x, a in members.items() if x.op == "max"]
        sums = [args[0] for x, args in members.items() if x.op != "max"]
        shared = _shared([*dict.fromkeys(peaks), *sums], reduced)
        stand_ins: dict[Expr, Expr] = {}

        def settle(x: Expr) -> Expr | None:
            if x in shared and x not in stand_ins:
                whole = ex.with_args(x, tuple(ex.rewrite(arg, settle) for arg in x.args))
                stand_ins[x] = self.keep(whole)
            return stand_ins.get(x)

        finals: dict[Expr, Expr] = {}
        for peak in dict.fromkeys(peaks):
            mine = [x for x in running if x.args[0] is peak]
            stage = self.reduction("max", ex.rewrite(peak, settle), reduced, count)
            finals[peak] = total = ex.load(stage.target)
            for x in (x for x in mine if x.op == "prev" and count is not None):
                stand_ins[x] = self.snapshot(at_least(total, x.args[1]), stage)
            self.emit(stage, count)
            for x in (x for x in mine if x.op == "run"):
                stand_ins[x] = self.snapshot(at_least(total, x.args[1]), stage)
        for x, (body, *rescale) in members.items():
            if x.op == "max":
                self.kept[x] = finals[body]
                continue
            factor = ex.rewrite(rescale[0], settle) if rescale and count is not None else None
            factor = factor and ex.rewrite(
                factor, lambda y: None if y.op == "mul" else self.keep(y)
            )
            stage = self.reduction(x.op, ex.rewrite(body, settle), reduced, count, factor)
            self.emit(stage, count)
            total = ex.load(stage.target)
            is_wide = total.dtype != x.dtype
            self.kept[x] = ex.compute("cast", total, dtype=x.dtype) if is_wide else total
        for x in (*finals.values(), *(self.kept[x] for x in members)):
            for part in ex.walk([x]):
                if part.op == "load" and count is not None:
                    self.depths[part.attr.buffer] = len(self.scopes) - 2

    def snapshot(self, value: Expr, like: Stage) -> Expr:
        to = self.allocate([*like.axes], value.dtype, like.registers.vector_axis)
        self.depths[to.buffer] = len(self.scopes) - 1
        self.put(to, value, like.axes, -1)
        return ex.load(to)

    def put(self, to: Access, value: Expr, axes: tuple[Axis, ...], depth: int) -> None:
        self.scopes[depth].append(Stage(to, value, axes, self.registers("", value, axes, (), to)))

    def reduction(
        self, kind: str, body: Expr, reduced: Axes, count: Index | None, factor: Expr | None = None
    ) -> Stage:
        name = self.name(kind)
        axes = [axis for axis in self.local_axes(body, factor or body) if axis not in reduced]
        held = self.registers(name, body, axes, reduced)
        body = self.pack_operands(name, body, [*axes, *reduced], held)
        inner = held.vector_axis if held.vector_axis in axes else axes[-1] if axes else None
        is_long = count is not None and factor is None and self.is_long(body, reduced, count)
        widens = is_long and kind == "sum" and body.dtype == dtypes.float32
        to = self.allocate(axes, dtypes.float64 if widens else body.dtype, inner)
        initial = None if count is None else ex.load(to)
        initial = rescaled(initial, factor) if initial and factor else initial
        return Stage(to, body, tuple(axes), held, kind, tuple(reduced), initial)

    def emit(self, stage: Stage, count: Index | None) -> None:
        to = stage.target
        if count is not None:
            start = ex.const(dtypes.identity(stage.kind or "", to.buffer.dtype), to.buffer.dtype)
            self.put(to, start, stage.axes, -2)
        self.depths[to.buffer] = len(self.scopes) - 1
        self.scopes[-1].append(stage)


def _shared(bodies: list[Expr], reduced: list[Axis]) -> set[Expr]:
    """The largest computed values that several of a block's stages need."""
    needs = (ex.walk([body], lambda x: x.op not in ex.RUNNING) for body in bodies)
    readers = Counter(chain(*needs))
    users = (x for x in readers if x.op not in ex.RUNNING)
    largest = {*bodies, *(arg for x in users for arg in x.args if readers[x] < readers[arg])}
    shared = set()
    for x in largest:
        if readers[x] > 1 and x.op not in ex.RUNNING and not x.free.isdisjoint(reduced):
            parts = ex.walk([x])
            is_costly = len(parts) > 5 or any(part.op in ("exp2", "log2", "sin") for part in parts)
            is_closed = all(part.op not in ex.REDUCTIONS for part in parts)
            if is_costly and is_closed and volume(ex.axes_of(x)) <= LARGEST_COPY:
                shared.add(x)
    return shared
