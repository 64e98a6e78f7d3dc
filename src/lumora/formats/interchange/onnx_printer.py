"""Translating a graph's nodes into ONNX nodes.

A dynamic size becomes a tensor of one int64, which is computed from the shapes of the inputs.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import helper

from lumora.formats.interchange.onnx_nodes import OnnxBuilder, compute_type, value_info
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.contractions import recognise_matmuls
from lumora.graph.index import Index, NonlinearAtom, Shape, Var
from lumora.graph.node import ELEMENTWISE, Graph, Node, make, walk
from lumora.graph.rewriting import rewrite

_REDUCTIONS = {"sum": "ReduceSum", "max": "ReduceMax", "prod": "ReduceProd"}
_SIZE_OPS = {"//": "div", "%": "mod", "*": "mul"}


class OnnxPrinter:
    """Prints one graph, or one scan's body. `sizes` has the value of each dynamic size."""

    def __init__(self, out: OnnxBuilder, sizes: Mapping[Var, str]) -> None:
        self._out, self._sizes = out, sizes
        self._vectors: dict[Shape, str] = {}

    def print_graph(self, graph: Graph, inputs: Sequence[str]) -> list[str]:
        """Add the graph's nodes to the builder, and return the values of its outputs."""
        with_abs = rewrite(graph.outputs, _recognise_abs)
        roots = recognise_matmuls(tuple(with_abs[x] for x in graph.outputs))
        values: dict[Node, Any] = dict(zip(graph.inputs, inputs, strict=True))
        for node in walk(roots):
            if node not in values:
                values[node] = self._node(node, [values[x] for x in _operands(node)])
        results = [values[x] for x in roots]
        self._out.nodes = _without_dead_nodes(self._out.nodes, results)
        return results

    def _node(self, node: Node, operands: list[Any]) -> Any:
        """The node's value. A scan has a list of them."""
        out, attr = self._out, node.attr
        reads_nothing = node.op not in ("scan", "result") and any(0 in x.shape for x in node.inputs)
        if 0 in node.shape or reads_nothing:
            return self._fill(node, operands)
        if node.op in ELEMENTWISE:
            return out.elementwise(node.op, operands, node.inputs[-1].dtype, node.dtype)
        match node.op:
            case "const":
                return out.constant(np.frombuffer(attr, node.dtype).reshape(()))
            case "weight" | "state":
                return out.constant(attr.array, node)
            case "arange":
                return self._arange(attr, node.shape[0])
            case "abs":
                return out.op("Abs", *operands)
            case "product":
                return self._product(node, operands)
            case "scan":
                return self._scan(node, operands)
            case "result":
                return operands[0][attr]
            case "reshape":
                return self._reshape(operands[0], node.shape)
            case "permute":
                return out.op("Transpose", *operands, perm=attr)
            case "gather" if len(operands) > 2:
                return out.op("GatherND", operands[0], self._stack(node.inputs[1:], operands[1:]))
            case "gather":
                return out.op("Gather", operands[0], out.cast(operands[1], node.inputs[1].dtype))
        # The rest are computed in a wider type, each by the method of its name.
        assert node.op in ("broadcast", "pad", "reduce", "scatter", "slice", "window")
        wide, method = compute_type(node.dtype), getattr(self, f"_{node.op}")
        x = out.cast(operands[0], node.dtype, wide)
        return out.cast(method(node, x, *operands[1:]), wide, node.dtype)

    # Sizes.

    def _vector(self, *sizes: Index) -> str:
        """A one-dimensional int64 tensor of these sizes."""
        if all(isinstance(size, int) for size in sizes):
            return self._out.integers(ix.concrete(sizes, {}))
        if sizes not in self._vectors:
            if len(sizes) == 1:
                self._vectors[sizes] = self._affine(sizes[0])
            else:
                self._vectors[sizes] = self._out.op("Concat", *map(self._vector, sizes), axis=0)
        return self._vectors[sizes]

    def _affine(self, size: Index) -> str:
        out, (terms, constant) = self._out, ix.parts(size)
        total = out.integers([constant]) if constant else ""
        for atom, coefficient in terms:
            term = self._atom(atom)
            if coefficient != 1:
                term = out.op("Mul", term, out.integers([coefficient]))
            total = out.op("Add", total, term) if total else term
        return total

    def _atom(self, atom: Any) -> str:
        if not isinstance(atom, NonlinearAtom):
            return self._sizes[atom]
        sides = [self._vector(atom.left), self._vector(atom.right)]
        if atom.op == "min":
            return self._out.op("Min", *sides)
        return self._out.elementwise(_SIZE_OPS[atom.op], sides, dtypes.int64, dtypes.int64)

    def _reshape(self, x: str, shape: Shape) -> str:
        return self._out.op("Reshape", x, self._vector(*shape), allowzero=1)

    def _arange(self, start: Index, count: Index, step: int = 1) -> str:
        out = self._out
        x = out.op("Range", out.scalar(0), out.op("Squeeze", self._vector(count)), out.scalar(1))
        x = x if step == 1 else out.op("Mul", x, self._vector(step))
        return x if start == 0 else out.op("Add", x, self._vector(start))

    # One method for each primitive that needs more than a line.

    def _fill(self, node: Node, operands: list[str]) -> str:
        """A node that is empty or reads an empty tensor. Runtimes disagree on operators there."""
        if node.op == "scatter" and 0 not in node.shape:
            return operands[0]
        value = dtypes.identity(node.attr[0], node.dtype) if node.op == "reduce" else 0
        value = np.frombuffer(node.attr[1], node.dtype)[0] if node.op == "pad" else value
        wide = compute_type(node.dtype)
        scalar = self._out.constant(np.array(value, node.dtype).astype(wide))
        return self._out.cast(self._broadcast(node, scalar), wide, node.dtype)

    def _broadcast(self, node: Node, x: str) -> str:
        return self._out.op("Expand", x, self._vector(*node.shape))

    def _reduce(self, node: Node, x: str) -> str:
        out, (kind, axes) = self._out, node.attr
        if node.dtype.kind in "iu" and kind != "max":
            return self._reduce_pairwise(node, x)
        if node.dtype != dtypes.uint64:
            return out.op(_REDUCTIONS[kind], x, out.integers(axes), keepdims=0)
        top_bit = out.scalar(-(2**63))  # Flipping it gives them the order of signed numbers.
        largest = out.op("ReduceMax", out.op("Add", x, top_bit), out.integers(axes), keepdims=0)
        return out.op("Add", largest, top_bit)

    def _reduce_pairwise(self, node: Node, x: str) -> str:
        """An integer sum or product: pad each axis to a power of two, and halve it repeatedly.

        A runtime's own reduction may go through floats, and so neither wrap nor be exact.
        """
        out, (kind, axes) = self._out, node.attr
        identity = out.scalar(kind == "prod", compute_type(node.dtype))
        for axis in axes:
            size, axis_input = node.inputs[0].shape[axis], out.integers([axis])
            length = 1 << max(ix.high(size) - 1, 0).bit_length()
            x = out.op("Pad", x, self._vector(0, length - size), identity, axis_input)
            while length > 1:
                start, middle, end = (out.integers([n]) for n in (0, length // 2, length))
                left = out.op("Slice", x, start, middle, axis_input)
                right = out.op("Slice", x, middle, end, axis_input)
                x, length = out.op("Add" if kind == "sum" else "Mul", left, right), length // 2
        return self._reshape(x, node.shape)

    def _product(self, node: Node, operands: list[str]) -> str:
        """The operands have groups of axes: `[batch, rows, depth]` and `[batch, depth, rest]`."""
        (batch, rows, depth, _), (left, right) = node.attr, (x.shape for x in node.inputs)
        m, k = ix.count(left[batch : batch + rows]), ix.count(right[batch : batch + depth])
        n = ix.count(right[batch + depth :])
        matrices = (*left[:batch], m, k), (*left[:batch], k, n)
        triples = zip(operands, (left, right), matrices, strict=True)
        factors = [x if old == new else self._reshape(x, new) for x, old, new in triples]
        return self._reshape(self._out.widened("MatMul", node.dtype, factors), node.shape)

    def _slice(self, node: Node, x: str) -> str:
        for axis, (start, step, size) in enumerate(zip(*node.attr, node.shape, strict=True)):
            if step < 0:
                x = self._out.op("Gather", x, self._arange(start, size, step), axis=axis)
            elif (start, step, size) != (0, 1, node.inputs[0].shape[axis]):
                limits = start, start + size * step, axis, step
                x = self._out.op("Slice", x, *map(self._vector, limits))
        return x

    def _pad(self, node: Node, x: str) -> str:
        before, fill = node.attr[0], np.frombuffer(node.attr[1], node.dtype).reshape(())
        sizes = zip(node.shape, node.inputs[0].shape, before, strict=True)
        widths = self._vector(*before, *(new - old - width for new, old, width in sizes))
        return self._out.op("Pad", x, widths, self._out.scalar(fill, compute_type(node.dtype)))

    def _window(self, node: Node, x: str) -> str:
        (axis, step, dilation), count, rank = node.attr, node.shape[node.attr[0]], len(node.shape)
        starts = self._reshape(self._arange(0, count, step), (count, 1))
        positions = self._out.op("Add", starts, self._arange(0, node.shape[-1], dilation))
        order = [*range(axis + 1), *range(axis + 2, rank), axis + 1]
        windows = self._out.op("Gather", x, positions, axis=axis)
        return self._out.op("Transpose", windows, perm=order)

    def _stack(self, nodes: Sequence[Node], indices: Sequence[str]) -> str:
        """Indices stacked along a new last axis, as GatherND and ScatterND take them."""
        out = self._out
        wide = (out.cast(x, node.dtype) for node, x in zip(nodes, indices, strict=True))
        columns = (out.op("Unsqueeze", x, out.integers([-1])) for x in wide)
        return out.op("Concat", *columns, axis=-1)

    def _scatter(self, node: Node, x: str, values: str, *indices: str) -> str:
        values = self._out.cast(values, node.dtype, compute_type(node.dtype))
        mode = {"reduction": "add"} if node.attr == "add" else {}
        return self._out.op("ScatterND", x, self._stack(node.inputs[2:], indices), values, **mode)

    def _scan(self, node: Node, operands: list[str]) -> list[str]:
        out, loop, outputs = self._out, node.attr, node.attr.body.outputs
        if loop.length == 0:  # The stacked outputs are empty, so `_fill` makes them.
            return operands[: loop.carries] + [""] * len(outputs)
        length, last = (self._reshape(self._vector(n), ()) for n in (loop.length, loop.length - 1))
        body = self._loop_body(node, operands, last)
        results = [out.new_name() for _ in outputs]
        condition = operands[0] if loop.ends_early else out.scalar(True, dtypes.bool_)
        inputs = [length, condition, *operands[: loop.carries]]
        out.nodes.append(helper.make_node("Loop", inputs, results, body=body))
        for i in range(loop.carries, len(outputs)):
            results[i] = self._reshape(results[i], (loop.length, *outputs[i].shape))
            if loop.reverse:
                backwards = self._arange(loop.length - 1, loop.length, -1)
                results[i] = out.op("Gather", results[i], backwards)
        return results

    def _loop_body(self, scan: Node, operands: list[str], last_iteration: str) -> Any:
        """ONNX's body takes the iteration, a condition and the carries, and captures the rest."""
        out, loop, body = self._out, scan.attr, scan.attr.body
        iteration, condition, *carries = (out.new_name() for _ in range(2 + loop.carries))
        outer_nodes, out.nodes = out.nodes, []
        position = out.op("Sub", last_iteration, iteration) if loop.reverse else iteration
        sequences_end = loop.carries + loop.sequences
        rows = [out.op("Gather", x, position) for x in operands[loop.carries : sequences_end]]
        printer = OnnxPrinter(out, self._sizes)
        results = printer.print_graph(body, [*carries, *rows, *operands[sequences_end:]])
        next_condition = out.op("Identity", results[0] if loop.ends_early else condition)
        results = [out.op("Identity", x) for x in results]
        inputs = [value_info(iteration, dtypes.int64, ()), value_info(condition, dtypes.bool_, ())]
        inputs += map(_declare, carries, body.inputs)
        outputs = [value_info(next_condition, dtypes.bool_, ())]
        outputs += map(_declare, results, body.outputs)
        body_nodes, out.nodes = out.nodes, outer_nodes
        return helper.make_graph(body_nodes, "body", inputs, outputs)


def _declare(name: str, node: Node) -> Any:
    return value_info(name, node.dtype, [n if isinstance(n, int) else None for n in node.shape])


def _operands(node: Node) -> Sequence[Node]:
    """ONNX broadcasts elementwise operands itself, if one of them has the whole shape."""
    sources = [x.inputs[0] if x.op == "broadcast" else x for x in node.inputs]
    is_implicit = node.op in ELEMENTWISE and any(x.shape == node.shape for x in sources)
    return sources if is_implicit else node.inputs


def _without_dead_nodes(nodes: list[Any], results: Sequence[str]) -> list[Any]:
    live, kept = set(results), []
    for node in reversed(nodes):
        if not live.isdisjoint(node.output):
            live.update(_names_read(node))
            kept.append(node)
    return kept[::-1]


def _names_read(node: Any) -> list[str]:
    """An ONNX node's inputs, and those of the nodes in its subgraphs."""
    inner = (x for attribute in node.attribute for x in attribute.g.node)
    return [*node.input, *(name for x in inner for name in _names_read(x))]


def _recognise_abs(node: Node, inputs: Sequence[Node]) -> Node | None:
    """Clearing a float's sign bit as written would need `BitCast`, which few runtimes have yet."""
    if node.op != "bitcast" or node.dtype.kind != "f" or inputs[0].op != "bitand":
        return None
    bits, mask = inputs[0].inputs
    mask = mask.inputs[0] if mask.op == "broadcast" else mask
    if mask.op != "const" or bits.op != "bitcast" or bits.inputs[0].dtype != node.dtype:
        return None
    clears_sign = np.frombuffer(mask.attr, mask.dtype)[0] == 2 ** (8 * node.dtype.itemsize - 1) - 1
    return make("abs", bits.inputs, node.dtype, node.shape) if clears_sign else None
