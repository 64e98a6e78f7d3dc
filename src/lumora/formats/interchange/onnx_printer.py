"""A graph as ONNX nodes. A size is a tensor of one integer, computed from the inputs' shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import helper

from lumora.formats.interchange.onnx_nodes import Nodes, carrier, declared
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.contractions import with_products
from lumora.graph.index import Index, Shape, Term, Var
from lumora.graph.node import ELEMENTWISE, Node, walk

_REDUCERS = {"sum": "ReduceSum", "max": "ReduceMax", "prod": "ReduceProd"}
_TERMS = {"//": "div", "%": "mod", "*": "mul"}


@dataclass
class Printer:
    out: Nodes
    sizes: Mapping[Var, str]
    known: dict[Shape, str] = field(default_factory=dict)

    def run(self, roots: Sequence[Node], given: Mapping[Node, str]) -> list[str]:
        roots, values = with_products(roots), dict[Node, Any](given)
        order = [x for x in walk(roots, given.__contains__) if x not in given]
        for node in order:
            operands = [values[x] for x in _operands(node)]
            values[node] = self.node(node, operands)
        self.out.made = _needed(self.out.made, [values[x] for x in roots])
        return [values[x] for x in roots]

    def vector(self, sizes: Shape) -> str:
        out, sizes = self.out, tuple(sizes)
        if all(isinstance(size, int) for size in sizes):
            return out.integers(ix.concrete(sizes, {}))
        if sizes not in self.known:
            parts = [self.vector((x,)) for x in sizes] if len(sizes) > 1 else ()
            self.known[sizes] = out.op("Concat", *parts, axis=0) if parts else self.sum(sizes[0])
        return self.known[sizes]

    def sum(self, x: Index) -> str:
        out, (terms, constant) = self.out, ix.parts(x)
        total = out.integers([constant]) if constant else ""
        for atom, factor in terms:
            term = (
                self.atom(atom)
                if factor == 1
                else out.op("Mul", self.atom(atom), out.integers([factor]))
            )
            total = out.op("Add", total, term) if total else term
        return total

    def atom(self, atom: Any) -> str:
        if not isinstance(atom, Term):
            return self.sizes[atom]
        sides = [self.vector((atom.left,)), self.vector((atom.right,))]
        if atom.op == "min":
            return self.out.op("Min", *sides)
        return self.out.elementwise(_TERMS[atom.op], sides, dtypes.int64, dtypes.int64)

    def reshaped(self, x: str, shape: Shape) -> str:
        return self.out.op("Reshape", x, self.vector(shape), allowzero=1)

    def positions(self, start: Index, count: Index, step: int = 1) -> str:
        out, zero = self.out, self.out.scalar(0, dtypes.int64)
        at = out.op(
            "Range", zero, out.op("Squeeze", self.vector((count,))), out.scalar(1, dtypes.int64)
        )
        at = at if step == 1 else out.op("Mul", at, self.vector((step,)))
        return at if start == 0 else out.op("Add", at, self.vector((start,)))

    def node(self, node: Node, operands: list[Any]) -> Any:
        out, attr = self.out, node.attr
        if 0 in node.shape or (node.op not in ("scan", "result") and _has_empty_operand(node)):
            return self.without_elements(node, operands)
        if node.op in ELEMENTWISE:
            return out.elementwise(node.op, operands, node.inputs[-1].dtype, node.dtype)
        match node.op:
            case "const":
                return out.constant(np.frombuffer(attr, node.dtype).reshape(()))
            case "weight" | "state":
                return out.constant(attr.array, node)
            case "arange":
                return self.positions(attr, node.shape[0])
            case "product":
                return self.product(node, operands)
            case "scan":
                return self.scan(node, operands)
            case "result":
                return operands[0][attr]
            case "reshape":
                return self.reshaped(operands[0], node.shape)
            case "permute":
                return out.op("Transpose", *operands, perm=attr)
            case "gather":
                return self.gather(node, operands)
        wide = carrier(node.dtype)
        x = out.cast(operands[0], node.dtype, wide)
        return out.cast(getattr(self, node.op)(node, x, *operands[1:]), wide, node.dtype)

    def without_elements(self, node: Node, operands: list[str]) -> str:
        """Runtimes differ over empty tensors."""
        if node.op == "scatter" and 0 not in node.shape:
            return operands[0]
        value = dtypes.identity(node.attr[0], node.dtype) if node.op == "reduce" else 0
        value = np.frombuffer(node.attr[1], node.dtype)[0] if node.op == "pad" else value
        wide = carrier(node.dtype)
        filled = self.out.constant(np.array(value, node.dtype).astype(wide))
        return self.out.cast(self.broadcast(node, filled), wide, node.dtype)

    def broadcast(self, node: Node, x: str) -> str:
        return self.out.op("Expand", x, self.vector(node.shape))

    def reduce(self, node: Node, x: str) -> str:
        out, (kind, axes) = self.out, node.attr
        if node.dtype.kind in "iu" and kind != "max":
            return self.by_halves(node, x)
        if node.dtype != dtypes.uint64:
            return out.op(_REDUCERS[kind], x, out.integers(axes), keepdims=0)
        shift = out.scalar(-(2**63), dtypes.int64)  # It gives them the order of signed numbers.
        largest = out.op("ReduceMax", out.op("Add", x, shift), out.integers(axes), keepdims=0)
        return out.op("Add", largest, shift)

    def by_halves(self, node: Node, x: str) -> str:
        """A runtime's own reduction may go through floats, and so neither wrap nor be exact."""
        out, (kind, axes) = self.out, node.attr
        start = out.scalar(kind == "prod", carrier(node.dtype))
        for axis in axes:
            size, place = node.inputs[0].shape[axis], out.integers([axis])
            length = 1 << max(ix.high(size) - 1, 0).bit_length()
            x = out.op("Pad", x, self.vector((0, length - size)), start, place)
            while (length := length // 2) > 0:
                ends = [out.integers([n * length]) for n in range(3)]
                halves = (out.op("Slice", x, *ends[i : i + 2], place) for i in range(2))
                x = out.op("Add" if kind == "sum" else "Mul", *halves)
        return self.reshaped(x, node.shape)

    def product(self, node: Node, operands: list[str]) -> str:
        (batch, rows, depth, _), (left, right) = node.attr, (x.shape for x in node.inputs)
        inner = ix.count(right[batch : batch + depth])
        shapes = (
            (ix.count(left[batch : batch + rows]), inner),
            (inner, ix.count(right[batch + depth :])),
        )
        wanted = [(*left[:batch], *shape) for shape in shapes]
        triples = zip(operands, (left, right), wanted, strict=True)
        factors = [x if old == new else self.reshaped(x, new) for x, old, new in triples]
        return self.reshaped(self.out.carried("MatMul", node.dtype, factors), node.shape)

    def slice(self, node: Node, x: str) -> str:
        for axis, (start, step, size) in enumerate(zip(*node.attr, node.shape, strict=True)):
            if step < 0:
                x = self.out.op("Gather", x, self.positions(start, size, step), axis=axis)
            elif (start, step, size) != (0, 1, node.inputs[0].shape[axis]):
                limits = start, start + size * step, axis, step
                x = self.out.op("Slice", x, *(self.vector((n,)) for n in limits))
        return x

    def pad(self, node: Node, x: str) -> str:
        before, fill = node.attr[0], np.frombuffer(node.attr[1], node.dtype).reshape(())
        after = [
            new - old - n
            for new, old, n in zip(node.shape, node.inputs[0].shape, before, strict=True)
        ]
        fill = fill.astype(carrier(node.dtype))
        return self.out.op("Pad", x, self.vector((*before, *after)), self.out.constant(fill))

    def window(self, node: Node, x: str) -> str:
        (axis, step, dilation), count, rank = node.attr, node.shape[node.attr[0]], len(node.shape)
        starts = self.reshaped(self.positions(0, count, step), (count, 1))
        at = self.out.op("Add", starts, self.positions(0, node.shape[-1], dilation))
        order = [*range(axis + 1), *range(axis + 2, rank), axis + 1]
        return self.out.op("Transpose", self.out.op("Gather", x, at, axis=axis), perm=order)

    def stacked(self, nodes: Sequence[Node], indices: Sequence[str]) -> str:
        out, pairs = self.out, zip(nodes, indices, strict=True)
        wide = (out.cast(x, node.dtype, dtypes.int64) for node, x in pairs)
        return out.op(
            "Concat", *(out.op("Unsqueeze", x, out.integers([-1])) for x in wide), axis=-1
        )

    def gather(self, node: Node, operands: list[str]) -> str:
        if len(operands) > 2:
            return self.out.op("GatherND", operands[0], self.stacked(node.inputs[1:], operands[1:]))
        return self.out.op(
            "Gather", operands[0], self.out.cast(operands[1], node.inputs[1].dtype, dtypes.int64)
        )

    def scatter(self, node: Node, x: str, values: str, *indices: str) -> str:
        values = self.out.cast(values, node.dtype, carrier(node.dtype))
        how = {"reduction": "add"} if node.attr == "add" else {}
        return self.out.op("ScatterND", x, self.stacked(node.inputs[2:], indices), values, **how)

    def scan(self, node: Node, operands: list[str]) -> list[str]:
        out, loop, body = self.out, node.attr, node.attr.body
        if loop.length == 0:
            return operands[: loop.carries] + [""] * len(body.outputs)
        carries, rows, outer = loop.carries, loop.carries + loop.sequences, self.out.made
        length, last = (
            self.reshaped(self.vector((n,)), ()) for n in (loop.length, loop.length - 1)
        )
        turn, goes_on, *state = (out.name() for _ in range(2 + carries))
        out.made = []
        row = out.op("Sub", last, turn) if loop.reverse else turn
        given = [
            *state,
            *(out.op("Gather", x, row) for x in operands[carries:rows]),
            *operands[rows:],
        ]
        ends = Printer(out, self.sizes).run(
            body.outputs, dict(zip(body.inputs, given, strict=True))
        )
        ends = [out.op("Identity", x) for x in (ends[0] if loop.ends_early else goes_on, *ends)]

        def typed(names: Sequence[str], nodes: Sequence[Node]) -> list[Any]:
            shapes = ([n if isinstance(n, int) else None for n in x.shape] for x in nodes)
            return [
                declared(*x) for x in zip(names, (x.dtype for x in nodes), shapes, strict=False)
            ]

        inputs = [
            declared(turn, dtypes.int64, ()),
            declared(goes_on, dtypes.bool_, ()),
            *typed(state, body.inputs),
        ]
        outputs = [declared(ends[0], dtypes.bool_, ()), *typed(ends[1:], body.outputs)]
        inner, out.made = helper.make_graph(out.made, "turn", inputs, outputs), outer
        results, given = (
            [out.name() for _ in body.outputs],
            [length, operands[0] if loop.ends_early else out.scalar(True, dtypes.bool_)],
        )
        out.made.append(
            helper.make_node("Loop", [*given, *operands[:carries]], results, body=inner)
        )
        for i, x in enumerate(body.outputs[carries:], carries):
            results[i] = self.reshaped(results[i], (loop.length, *x.shape))
            if loop.reverse:
                results[i] = out.op(
                    "Gather", results[i], self.positions(loop.length - 1, loop.length, -1)
                )
        return results


def _has_empty_operand(node: Node) -> bool:
    return any(0 in x.shape for x in node.inputs)


def _operands(node: Node) -> Sequence[Node]:
    """ONNX broadcasts by itself, so one operand of the whole shape is enough."""
    plain = [x.inputs[0] if x.op == "broadcast" else x for x in node.inputs]
    return (
        plain
        if node.op in ELEMENTWISE and any(x.shape == node.shape for x in plain)
        else node.inputs
    )


def _needed(nodes: list[Any], results: Sequence[str]) -> list[Any]:
    wanted, kept = set(results), []

    def reads(node: Any) -> list[str]:
        inner = (x for attribute in node.attribute for x in attribute.g.node)
        return [*node.input, *(name for x in inner for name in reads(x))]

    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            wanted.update(reads(node))
            kept.append(node)
    return kept[::-1]
