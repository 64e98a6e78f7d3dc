"""A graph as StableHLO.

XLA wants fixed shapes. An axis whose size is known only at run time is padded to a bound, and what
lies past its end is kept out of every reduction, index and result.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from lumora.backends.xla.arithmetic import elementwise, hidden
from lumora.backends.xla.module import Module, Value, integers, signature
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.contractions import with_products
from lumora.graph.index import Index, Shape, Sizes, Term, Var
from lumora.graph.node import ELEMENTWISE, Graph, Node, walk

_REDUCERS = {"sum": "add", "max": "maximum", "prod": "multiply"}
_TERMS = {"//": "div", "%": "mod", "*": "mul"}


def padded(shape: Shape, bounds: Sizes) -> tuple[int, ...]:
    ranges = {var: Var(var.name, var.low, bound).index for var, bound in bounds.items()}
    return tuple(max(ix.high(ix.substitute(size, ranges)), 0) for size in shape)


def print_module(graph: Graph, bounds: Sizes, held: Sequence[Node]) -> str:
    """`main` takes the inputs, each of `held`, and each size that has a bound.

    It gives the outputs, the states' new values, and whether an index was outside its axis. A
    weight that is not `held` is a constant.
    """
    m = Module()
    given = {x: m.value(x.dtype, padded(x.shape, bounds)) for x in (*graph.inputs, *held)}
    sizes = {var: m.value(dtypes.int64, ()) for var in bounds}
    printer = _Printer(m, bounds, sizes, m.constant(np.array(False)))
    results = printer.run([*graph.outputs, *(new for _, new in graph.updates)], given)
    m.emit("func.return", results := [*results, printer.failed], [])
    reused = {given[x]: i for i, (x, _) in enumerate(graph.updates, len(graph.outputs))}
    arguments = [
        signature([x]) + f" {{tf.aliasing_output = {reused.get(x)} : i32}}" * (x in reused)
        for x in (*given.values(), *sizes.values())
    ]
    types = ", ".join(x.type for x in results)
    head = f"func.func public @main({', '.join(arguments)}) -> ({types}) {{"
    return "\n".join(["module @lumora {", head, *m.lines, "}", "}\n"])


@dataclass
class _Printer:
    m: Module
    bounds: Sizes
    sizes: Mapping[Var, Value]
    failed: Value
    numbers: dict[Index, Value] = field(default_factory=dict)

    def run(self, roots: Sequence[Node], given: Mapping[Node, Value]) -> list[Value]:
        roots, values = with_products(roots), dict[Node, Any](given)
        for node in walk(roots, given.__contains__):
            if node not in given:
                values[node] = self.node(node, [values[x] for x in node.inputs])
        return [values[x] for x in roots]

    def number(self, x: Index) -> Value:
        if x not in self.numbers:
            terms, constant = ix.parts(x)
            total = self.m.constant(np.array(constant, np.int64))
            for atom, factor in terms:
                total = self.m.apply(
                    "add", total, self.m.apply("multiply", self.atom(atom), factor)
                )
            self.numbers[x] = total
        return self.numbers[x]

    def atom(self, atom: Any) -> Value:
        if not isinstance(atom, Term):
            return self.sizes[atom]
        sides = [self.number(atom.left), self.number(atom.right)]
        if atom.op == "min":
            return self.m.op("minimum", sides)
        return elementwise(self.m, _TERMS[atom.op], sides, dtypes.int64)

    def inside(self, shape: Shape, axes: Sequence[int]) -> Value | None:
        """Which elements are no padding along these axes, if any may be."""
        m, room = self.m, padded(shape, self.bounds)
        open_axes = [axis for axis in axes if not isinstance(shape[axis], int)]
        tests = [m.compare("LT", m.iota(room, a), self.number(shape[a])) for a in open_axes]
        return reduce(lambda a, b: m.apply("and", a, b), tests) if tests else None

    def masked(self, x: Value, shape: Shape, axes: Sequence[int], fill: float) -> Value:
        return self.m.select(inside, x, fill) if (inside := self.inside(shape, axes)) else x

    def positions(self, count: int, start: Index, step: int = 1) -> Value:
        return self.m.apply(
            "add", self.m.apply("multiply", self.m.iota([count]), step), self.number(start)
        )

    def node(self, node: Node, operands: list[Any]) -> Any:
        m, shape, attr = self.m, padded(node.shape, self.bounds), node.attr
        if node.op in ELEMENTWISE:
            return elementwise(m, node.op, operands, node.dtype)
        match node.op:
            case "const":
                value = m.constant(np.frombuffer(attr, node.dtype).reshape(()))
                return hidden(m, value) if node.dtype in dtypes.FLOATS else value
            case "weight" | "state":
                return m.constant(attr.array)
            case "arange":
                return self.positions(shape[0], attr)
            case "reduce":
                start = dtypes.identity(attr[0], node.dtype)
                x = self.masked(operands[0], node.inputs[0].shape, attr[1], start)
                return m.reduce(_REDUCERS[attr[0]], x, attr[1], start)
            case "product":
                return self.product(node, operands, shape)
            case "gather" | "scatter":
                return self.indexed(node, operands)
            case "scan":
                return self.scan(node, operands)
            case "result":
                return operands[0][attr]
            case "permute":
                return m.op("transpose", operands, shape, permutation=integers(attr))
            case "broadcast":
                return m.spread(
                    operands[0], shape, range(len(shape))[len(shape) - len(operands[0].shape) :]
                )
        return getattr(self, node.op)(node, operands[0], shape)

    def product(self, node: Node, operands: list[Value], shape: tuple[int, ...]) -> Value:
        batch, rows, depth, _ = node.attr
        summed = [[*range(start, start + depth)] for start in (batch + rows, batch)]
        factors = [
            self.masked(x, y.shape, axes, 0)
            for x, y, axes in zip(operands, node.inputs, summed, strict=True)
        ]
        numbers = ", ".join(
            f"{side}_batching_dimensions = {[*range(batch)]}, "
            f"{side}_contracting_dimensions = {axes}"
            for side, axes in zip(("lhs", "rhs"), summed, strict=True)
        )
        exact = "[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]"
        settings = {
            "dot_dimension_numbers": f"#stablehlo.dot<{numbers}>",
            "precision_config": exact,
        }
        return self.m.op("dot_general", factors, shape, **settings)

    def reshape(self, node: Node, x: Value, shape: tuple[int, ...]) -> Value:
        m, old = self.m, node.inputs[0].shape
        if _runs(old) == _runs(node.shape):
            return m.reshape(x, shape)
        rest = offset = m.spread(self.number(0), shape)
        for axis, size in enumerate(node.shape):
            rest = m.apply("add", m.apply("multiply", rest, self.number(size)), m.iota(shape, axis))
        for axis, size in reversed([*enumerate(old)]):
            within = m.apply("remainder", rest, self.number(size))
            offset = m.apply("add", offset, m.apply("multiply", within, prod(x.shape[axis + 1 :])))
            rest = m.apply("divide", rest, self.number(size))
        return m.take(m.reshape(x, [prod(x.shape)]), offset, 0)

    def slice(self, node: Node, x: Value, shape: tuple[int, ...]) -> Value:
        for axis, (start, step, size) in enumerate(zip(*node.attr, shape, strict=True)):
            starts, ends, steps = [0] * len(shape), list(x.shape), [1] * len(shape)
            if (
                isinstance(start, int)
                and step > 0
                and start < (end := start + (size - 1) * step + 1) <= ends[axis]
            ):
                starts[axis], ends[axis], steps[axis] = start, end, step
                limits = zip(
                    ("start_indices", "limit_indices", "strides"),
                    (starts, ends, steps),
                    strict=True,
                )
                kept = (*x.shape[:axis], size, *x.shape[axis + 1 :])
                if kept != x.shape:
                    x = self.m.op("slice", [x], kept, **{name: integers(n) for name, n in limits})
            else:
                x = self.m.take(x, self.positions(size, start, step), axis)
        return x

    def pad(self, node: Node, x: Value, shape: tuple[int, ...]) -> Value:
        m, fill = self.m, self.m.constant(np.frombuffer(node.attr[1], node.dtype).reshape(()))
        for axis, (before, size) in enumerate(zip(node.attr[0], node.inputs[0].shape, strict=True)):
            if size != node.shape[axis]:
                at = self.positions(shape[axis], -before)
                inside = m.apply(
                    "and", m.compare("GE", at, 0), m.compare("LT", at, self.number(size))
                )
                x = m.take(x, at, axis)
                x = m.select(m.spread(inside, x.shape, [axis]), x, fill)
        return x

    def window(self, node: Node, x: Value, shape: tuple[int, ...]) -> Value:
        m, (axis, step, dilation) = self.m, node.attr
        grid = shape[axis], shape[-1]
        at = (
            m.apply("multiply", m.iota(grid, 0), step),
            m.apply("multiply", m.iota(grid, 1), dilation),
        )
        order = [*range(axis + 1), *range(axis + 2, len(shape)), axis + 1]
        return m.op(
            "transpose", [m.take(x, m.apply("add", *at), axis)], shape, permutation=integers(order)
        )

    def indexed(self, node: Node, operands: list[Value]) -> Value:
        m, table, first = self.m, operands[0], 1 if node.op == "gather" else 2
        block, columns = node.inputs[first].shape, []
        counts = self.inside(block, range(len(block)))
        for given, size in zip(operands[first:], node.inputs[0].shape, strict=False):
            index, extent = m.cast(given, dtypes.int64), self.number(size)
            if given.dtype.kind == "i":
                index = m.select(m.compare("LT", index, 0), m.apply("add", index, extent), index)
            is_good = m.apply("and", m.compare("GE", index, 0), m.compare("LT", index, extent))
            is_bad = m.op("not", [is_good])
            if counts:
                is_good, is_bad = m.apply("and", is_good, counts), m.apply("and", is_bad, counts)
            self.failed = m.apply(
                "or", self.failed, m.reduce("or", is_bad, range(len(block)), False)
            )
            columns.append(m.reshape(m.select(is_good, index, -1), (*index.shape, 1)))
        room, axes = columns[0].shape[:-1], range(len(columns))
        where = m.op("concatenate", columns, (*room, len(axes)), dimension=f"{len(room)} : i64")
        if node.op == "gather":
            return m.gather(table, where, axes)
        if node.attr == "set" and prod(room) > 1:  # The last wins, in whatever order XLA writes.
            turns = m.reshape(m.iota([prod(room)]), room)
            last = m.scatter(
                "maximum", m.spread(self.number(0), table.shape[: len(axes)]), where, turns
            )
            wins = m.compare("EQ", m.gather(last, where, axes), turns)
            where = m.select(m.spread(wins, where.shape, range(len(room))), where, -1)
        return m.scatter("add" if node.attr == "add" else None, table, where, operands[1])

    def scan(self, node: Node, operands: list[Value]) -> list[Value]:
        m, loop, body = self.m, node.attr, node.attr.body
        length, carries, rows = (
            self.number(loop.length),
            loop.carries,
            loop.carries + loop.sequences,
        )
        stacks = [
            m.spread(
                m.constant(np.zeros((), x.dtype)), padded((loop.length, *x.shape), self.bounds)
            )
            for x in body.outputs[carries:]
        ]

        def turn(number: Value, failed: Value, *state: Value) -> list[Value]:
            inner = _Printer(m, self.bounds, self.sizes, failed)
            row = (
                m.apply("subtract", m.apply("subtract", length, 1), number)
                if loop.reverse
                else number
            )
            given = [
                *state[:carries],
                *(m.take(x, row, 0) for x in operands[carries:rows]),
                *operands[rows:],
            ]
            ends = inner.run(body.outputs, dict(zip(body.inputs, given, strict=True)))
            for i, stack in enumerate(state[carries:], carries):
                at = [row, *[inner.number(0)] * len(ends[i].shape)]
                update = m.reshape(ends[i], (1, *ends[i].shape))
                ends[i] = m.op(
                    "dynamic_update_slice", [stack, update, *at], stack.shape, stack.dtype
                )
            return [m.apply("add", number, 1), inner.failed, *ends]

        def goes_on(number: Value, failed: Value, *state: Value) -> list[Value]:
            is_left = m.compare("LT", number, length)
            if not loop.ends_early:
                return [is_left]
            # After a bad index the condition means nothing, and might stay true for ever.
            return [m.apply("and", m.apply("and", is_left, state[0]), m.op("not", [failed]))]

        start = [self.number(0), self.failed, *operands[:carries], *stacks]
        if padded((loop.length,), self.bounds) == (0,):
            return start[2:]
        ends = [m.value(x.dtype, x.shape) for x in start]
        m.emit("while", start, ends, f"{m.region(start, goes_on)}, {m.region(start, turn)}")
        self.failed = ends[1]
        return ends[2:]


def _runs(shape: Shape) -> list[Index]:
    """Open sizes, and the products of the fixed ones between them."""
    runs: list[Index] = [1]
    for size in shape:
        if isinstance(size, int):
            runs[-1] *= size
        else:
            runs += [size, 1]
    return runs
