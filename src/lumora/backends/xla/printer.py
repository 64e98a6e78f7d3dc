"""Prints a whole graph as a StableHLO module.

XLA needs static shapes. So a dynamic axis is padded to a bound, its true size is an argument, and
the padding is masked out of every reduction and index.
"""

import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from lumora.backends.xla.arithmetic import elementwise
from lumora.backends.xla.stablehlo import HloBuilder, Value, types_of
from lumora.graph import contractions, dtypes
from lumora.graph import index as ix
from lumora.graph.index import Index, NonlinearAtom, Shape, Sizes, Var
from lumora.graph.node import ELEMENTWISE, VIEWS, Graph, Node, walk

_REDUCERS = {"sum": "add", "max": "maximum", "prod": "multiply"}
_INDEX_OPERATIONS = {"//": "div", "%": "mod", "*": "mul"}
# XLA's compile time triples with each further reshape of a transpose that it fuses.
_MAX_FUSED_RESHAPES = 6
# By default, a TPU multiplies float32 in bfloat16.
_FULL_PRECISION = "[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]"


def padded(shape: Shape, bounds: Sizes) -> tuple[int, ...]:
    """The largest that `shape` can be while each dynamic size is within its bound."""
    ranges = {var: Var(var.name, var.low, bound).index for var, bound in bounds.items()}
    return tuple(max(ix.high(ix.substitute(size, ranges)), 0) for size in shape)


def print_module(graph: Graph, bounds: Sizes, parameters: Sequence[Node]) -> str:
    """`main` takes the inputs, the weights and states in `parameters`, and the dynamic sizes.

    It returns the outputs, the states' new values, and whether an index was out of range. A weight
    that is not among the `parameters` becomes a constant.
    """
    hlo = HloBuilder()
    given = {x: hlo.value(x.dtype, padded(x.shape, bounds)) for x in (*graph.inputs, *parameters)}
    sizes = {var: hlo.value(dtypes.int64, ()) for var in bounds}
    printer = _GraphPrinter(hlo, bounds, sizes, hlo.constant(np.array(False)))
    roots = [*graph.outputs, *(new for _, new in graph.updates)]
    # A law's check that fails reads an index that is out of range.
    results = [*printer.run([*roots, *graph.checks], given)[: len(roots)], printer.failed]
    hlo.emit("func.return", results, [])
    arguments = {x: f"{x.name}: {x.type}" for x in (*given.values(), *sizes.values())}
    for position, (state, _) in enumerate(graph.updates, len(graph.outputs)):
        arguments[given[state]] += f" {{tf.aliasing_output = {position} : i32}}"  # In place.
    header = f"func.func public @main({', '.join(arguments.values())}) -> ({types_of(results)}) {{"
    return "\n".join(["module @lumora {", header, *hlo.lines, "}", "}\n"])


@dataclass
class _GraphPrinter:
    """Prints a graph, or a loop's body. Each method with the name of an operation prints that."""

    hlo: HloBuilder
    bounds: Sizes
    sizes: Mapping[Var, Value]
    failed: Value  # Whether any index so far was out of range.
    scalars: dict[Index, Value] = field(default_factory=dict)

    def run(self, roots: Sequence[Node], given: Mapping[Node, Value]) -> list[Value]:
        roots, values = contractions.recognise_matmuls(roots), dict[Node, Any](given)
        reshapes = Counter[Node]()  # In the longest chain that XLA could fuse into each node.
        for node in walk(roots, stop=given.__contains__):
            if node in given:
                continue
            values[node] = self.node(node, [values[x] for x in node.inputs])
            if node.op in (*ELEMENTWISE, *VIEWS):
                before = max((reshapes[x] for x in node.inputs), default=0)
                reshapes[node] = before + (node.op == "reshape" and _regroups(node))
            if reshapes[node] >= _MAX_FUSED_RESHAPES:
                values[node], reshapes[node] = self.gathered_copy(values[node]), 0
        return [values[x] for x in roots]

    def gathered_copy(self, x: Value) -> Value:
        """Copies `x` with a gather, to stop fusion. XLA removes barriers before it fuses."""
        count = prod(x.shape)
        positions = self.hlo.iota([count]).apply("optimization_barrier")
        return x.reshape([count]).take(positions, 0).reshape(x.shape) if count else x

    def scalar(self, x: Index) -> Value:
        """The run-time value of an expression in the dynamic sizes."""
        if x not in self.scalars:
            terms, constant = ix.parts(x)
            total = self.hlo.constant(np.array(constant, np.int64))
            for atom, factor in terms:
                total += self.atom(atom) * factor
            self.scalars[x] = total
        return self.scalars[x]

    def atom(self, atom: Any) -> Value:
        if not isinstance(atom, NonlinearAtom):
            return self.sizes[atom]
        left, right = self.scalar(atom.left), self.scalar(atom.right)
        if atom.op == "min":
            return left.apply("minimum", right)
        return elementwise(_INDEX_OPERATIONS[atom.op], [left, right], dtypes.int64)

    def not_padding(self, shape: Shape, axes: Sequence[int]) -> Value | None:
        """Which elements are within the true sizes of these axes. None if they are all static."""
        full = padded(shape, self.bounds)
        dynamic = [axis for axis in axes if not isinstance(shape[axis], int)]
        tests = [self.hlo.iota(full, axis) < self.scalar(shape[axis]) for axis in dynamic]
        return reduce(operator.and_, tests) if tests else None

    def fill_padding(self, x: Value, shape: Shape, axes: Sequence[int], fill: float) -> Value:
        mask = self.not_padding(shape, axes)
        return mask.select(x, fill) if mask else x

    def arange(self, count: int, start: Index, step: int = 1) -> Value:
        return self.hlo.iota([count]) * step + self.scalar(start)

    def node(self, node: Node, operands: list[Any]) -> Any:
        """A value, or for a scan a list of them."""
        shape, attr = padded(node.shape, self.bounds), node.attr
        if node.op in ELEMENTWISE:
            return elementwise(node.op, operands, node.dtype)
        match node.op:
            case "const":  # XLA would regroup float arithmetic around a constant that it can see.
                value = self.hlo.constant(np.frombuffer(attr, node.dtype).reshape(()))
                return value.apply("optimization_barrier") if node.dtype in dtypes.FLOATS else value
            case "weight" | "state":
                return self.hlo.constant(attr.array)
            case "arange":
                return self.arange(shape[0], attr)
            case "reduce":
                kind, axes = attr[:2]
                identity = dtypes.identity(kind, node.dtype)
                x = self.fill_padding(operands[0], node.inputs[0].shape, axes, identity)
                result = x.reduce(_REDUCERS[kind], axes, identity)
                if kind != "max" or node.dtype.kind != "f":
                    return result
                # On a CPU, XLA hands a long maximum to a library that ignores NaN.
                is_nan = x.differs(x).reduce("or", axes, False)
                return is_nan.select(result.like(np.nan), result)
            case "result":
                return operands[0][attr]
            case "permute":
                return operands[0].view("transpose", shape, permutation=attr)
            case "broadcast":
                first = len(shape) - len(operands[0].shape)
                return operands[0].broadcast(shape, range(first, len(shape)))
        return getattr(self, node.op)(node, shape, *operands)

    def product(self, node: Node, shape: tuple[int, ...], *operands: Value) -> Value:
        batch, rows, depth, _ = node.attr  # Each is a number of axes.
        factors, numbers = [], []
        for i, (side, start) in enumerate([("lhs", batch + rows), ("rhs", batch)]):
            summed = list(range(start, start + depth))
            factors.append(self.fill_padding(operands[i], node.inputs[i].shape, summed, 0))
            numbers.append(f"{side}_batching_dimensions = {list(range(batch))}")
            numbers.append(f"{side}_contracting_dimensions = {summed}")
        attributes = {"dot_dimension_numbers": f"#stablehlo.dot<{', '.join(numbers)}>"}
        attributes["precision_config"] = _FULL_PRECISION
        return self.hlo.op("dot_general", factors, factors[1].dtype, shape, **attributes)

    def reshape(self, node: Node, shape: tuple[int, ...], x: Value) -> Value:
        """If a dynamic axis is merged or split, its padding moves, and that takes a gather."""
        old_shape = node.inputs[0].shape
        if _merge_static_axes(old_shape) == _merge_static_axes(node.shape):
            return x.reshape(shape)
        position = padded_position = self.scalar(0).broadcast(shape)
        for axis, size in enumerate(node.shape):
            position = position * self.scalar(size) + self.hlo.iota(shape, axis)
        for axis, size in reversed(list(enumerate(old_shape))):
            coordinate = position.apply("remainder", self.scalar(size))
            padded_position += coordinate * prod(x.shape[axis + 1 :])
            position = position.apply("divide", self.scalar(size))
        return x.reshape([prod(x.shape)]).take(padded_position, 0)

    def slice(self, node: Node, shape: tuple[int, ...], x: Value) -> Value:
        """StableHLO's slice is static, forwards and within bounds. Any other is a gather."""
        for axis, (start, step, size) in enumerate(zip(*node.attr, shape, strict=True)):
            end = start + (size - 1) * step + 1
            if not (isinstance(start, int) and step > 0 and start < end <= x.shape[axis]):
                x = x.take(self.arange(size, start, step), axis)
            elif size != x.shape[axis]:
                starts, ends, steps = [0] * len(shape), list(x.shape), [1] * len(shape)
                starts[axis], ends[axis], steps[axis] = start, end, step
                sliced = (*x.shape[:axis], size, *x.shape[axis + 1 :])
                x = x.view("slice", sliced, start_indices=starts, limit_indices=ends, strides=steps)
        return x

    def pad(self, node: Node, shape: tuple[int, ...], x: Value) -> Value:
        fill = self.hlo.constant(np.frombuffer(node.attr[1], node.dtype).reshape(()))
        for axis, (before, size) in enumerate(zip(node.attr[0], node.inputs[0].shape, strict=True)):
            if size != node.shape[axis]:
                positions = self.arange(shape[axis], -before)
                inside = (positions >= 0) & (positions < self.scalar(size))
                x = x.take(positions, axis)
                x = inside.broadcast(x.shape, [axis]).select(x, fill)
        return x

    def window(self, node: Node, shape: tuple[int, ...], x: Value) -> Value:
        axis, step, dilation = node.attr
        grid = shape[axis], shape[-1]
        positions = self.hlo.iota(grid, 0) * step + self.hlo.iota(grid, 1) * dilation
        order = [*range(axis + 1), *range(axis + 2, len(shape)), axis + 1]
        return x.take(positions, axis).view("transpose", shape, permutation=order)

    def gather(self, node: Node, _: object, table: Value, *indices: Value) -> Value:
        return table.gather(self.checked_indices(node, indices), range(len(indices)))

    def scatter(self, node: Node, _: object, table: Value, values: Value, *indices: Value) -> Value:
        where, batch = self.checked_indices(node, indices), indices[0].shape
        if node.attr == "set" and prod(batch) > 1:
            # XLA writes in any order, so all but the last write to each element are dropped.
            order = self.hlo.iota([prod(batch)]).reshape(batch)
            zeros = self.scalar(0).broadcast(table.shape[: len(indices)])
            last = zeros.scatter("maximum", where, order).gather(where, range(len(indices)))
            where = last.equals(order).broadcast(where.shape, range(len(batch))).select(where, -1)
        return table.scatter("add" if node.attr == "add" else None, where, values)

    def checked_indices(self, node: Node, indices: Sequence[Value]) -> Value:
        """The indices, stacked along a last axis. Padding and out-of-range indices become -1."""
        batch, columns = indices[0].shape, []
        is_real = self.not_padding(node.inputs[-1].shape, range(len(batch)))
        for given, size in zip(indices, node.inputs[0].shape, strict=False):
            index, extent = given.cast(dtypes.int64), self.scalar(size)
            if given.dtype.kind == "i":
                index = (index < 0).select(index + extent, index)
            is_good = (index >= 0) & (index < extent)
            is_bad = is_good.apply("not")
            if is_real:
                is_good, is_bad = is_good & is_real, is_bad & is_real
            self.failed |= is_bad.reduce("or", range(len(batch)), False)
            columns.append(is_good.select(index, -1).reshape((*batch, 1)))
        shape, axis = (*batch, len(columns)), f"{len(batch)} : i64"
        return self.hlo.op("concatenate", columns, dtypes.int64, shape, dimension=axis)

    def scan(self, node: Node, _: object, *operands: Value) -> list[Value]:
        """A `while` whose state is the iteration, `failed`, the carries and the stacked outputs."""
        hlo, loop, body = self.hlo, node.attr, node.attr.body
        length, carries = self.scalar(loop.length), loop.carries
        sequences = operands[carries : carries + loop.sequences]
        invariants = operands[carries + loop.sequences :]
        shapes = [(x.dtype, (loop.length, *x.shape)) for x in body.outputs[carries:]]
        stacks = [hlo.zeros(dtype, padded(shape, self.bounds)) for dtype, shape in shapes]

        def condition(iteration: Value, failed: Value, *state: Value) -> list[Value]:
            continues = iteration < length
            # After a bad index the condition means nothing, and might stay true for ever.
            return [continues & state[0] & failed.apply("not") if loop.ends_early else continues]

        def step(iteration: Value, failed: Value, *state: Value) -> list[Value]:
            inner = _GraphPrinter(hlo, self.bounds, self.sizes, failed)
            row = length - 1 - iteration if loop.reverse else iteration
            given = [*state[:carries], *(x.take(row, 0) for x in sequences), *invariants]
            new = inner.run(body.outputs, dict(zip(body.inputs, given, strict=True)))
            for i, stack in enumerate(state[carries:], carries):
                start = [row, *[inner.scalar(0)] * len(new[i].shape)]
                update = [stack, new[i].reshape((1, *new[i].shape)), *start]
                new[i] = hlo.op("dynamic_update_slice", update, stack.dtype, stack.shape)
            return [iteration + 1, inner.failed, *new]

        initial = [self.scalar(0), self.failed, *operands[:carries], *stacks]
        if padded((loop.length,), self.bounds) == (0,):
            return initial[2:]
        final = [hlo.value(x.dtype, x.shape) for x in initial]
        regions = f"{hlo.region(initial, condition)}, {hlo.region(initial, step)}"
        hlo.emit("stablehlo.while", initial, final, regions=regions)
        self.failed = final[1]
        return final[2:]


def _regroups(reshape: Node) -> bool:
    """Whether it does more than add and remove axes of size 1."""
    old, new = ([n for n in x.shape if n != 1] for x in (reshape.inputs[0], reshape))
    return old != new


def _merge_static_axes(shape: Shape) -> list[Index]:
    """The dynamic sizes, with the product of the static ones before, between and after them."""
    merged: list[Index] = [1]
    for size in shape:
        if isinstance(size, int):
            merged[-1] *= size
        else:
            merged += [size, 1]
    return merged
