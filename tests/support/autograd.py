"""The gradients of any graph in float64: Lumora's, and PyTorch's of the same primitives."""

from dataclasses import replace

import numpy as np
import torch
from support.cases import FLOATS

import lumora as lm
from lumora.graph import index as ix
from lumora.graph import rebuild, walk
from lumora.graph.interpreter import interpret
from lumora.graph.node import Weight, make
from lumora.graph.rewriting import inline_calls

ARITHMETIC = {"exp2": torch.exp2, "log2": torch.log2, "sin": torch.sin, "sqrt": torch.sqrt}
ARITHMETIC |= {"add": torch.add, "mul": torch.mul, "div": torch.div, "mod": torch.remainder}
ARITHMETIC |= {"select": torch.where}


def widened(graph):
    """Every float becomes a float64, so that two orders of evaluation agree closely."""
    new = {}
    for x in graph.nodes():
        inputs, attr = tuple(new[operand] for operand in x.inputs), x.attr
        is_float = x.op != "scan" and x.dtype in FLOATS

        def wide(raw, x=x):
            return np.frombuffer(raw, x.dtype).astype(np.float64).tobytes()

        if x.op == "scan":
            attr = replace(attr, body=widened(attr.body))
        elif x.op == "bitcast":
            inputs = (make("cast", inputs, x.inputs[0].dtype, x.shape),)
        elif is_float and x.op == "weight":
            attr = Weight(attr.array.astype(np.float64))
        elif is_float and x.op in ("const", "pad"):
            attr = wide(attr) if x.op == "const" else (attr[0], wide(attr[1]))
        new[x] = make(x.op, inputs, lm.float64 if is_float else x.dtype, x.shape, attr)
    inputs, outputs = (tuple(new[x] for x in xs) for xs in (graph.inputs, graph.outputs))
    return replace(graph, inputs=inputs, outputs=outputs)


def check_gradients(graph, given, sizes, device, dynamic):
    """Of the sum of the float outputs' sines, by every float input and weight."""
    graph = widened(inline_calls(graph))
    values = [x.astype(np.float64) if x.dtype in FLOATS else x for x in given.values()]
    values = dict(zip(graph.inputs, values, strict=True))
    values |= {x: x.attr.array for x in graph.leaves("weight")}
    sources = [x for x in values if x.dtype == lm.float64]
    outputs = [x for x in graph.outputs if x.dtype == lm.float64]

    tensors = {x: torch.tensor(array, requires_grad=x in sources) for x, array in values.items()}
    loss = sum(y.sin().sum() for y in _run(outputs, tensors, sizes))
    if not (sources and outputs and loss.requires_grad):
        return False
    expected = torch.autograd.grad(loss, [tensors[x] for x in sources], materialize_grads=True)

    def gradients(inputs):
        known = {x: y.node for x, y in zip(graph.inputs, inputs, strict=True)}

        def loss(varied):
            varied = {x: y.node for x, y in zip(sources, varied, strict=True)}
            return sum(lm.sum(lm.sin(lm.Tensor(y))) for y in rebuild(outputs, known | varied))

        return lm.train.grad(loss)([lm.Tensor(known.get(x, x)) for x in sources])

    compiled = lm.compile(gradients, device=device, search=0, dynamic=dynamic)
    for found, wanted in zip(compiled([values[x] for x in graph.inputs]), expected, strict=True):
        scale = 1 + np.abs(wanted.numpy()).max(initial=0)
        np.testing.assert_allclose(np.asarray(found), wanted.numpy(), 0, 1e-7 * scale)
    return True


def _run(roots, given, sizes):
    values = dict(given)
    for x in walk(roots, stop=given.__contains__):
        if x in values:
            continue
        operands = [values[operand] for operand in x.inputs]
        if x.op == "reduce" and x.attr[0] == "max" and _varies(operands[0]):
            # The last bit decides which values tie, so both sides must see the same ones.
            (same,) = interpret(x.inputs, {y: _array(z) for y, z in given.items()}, sizes)
            operands = [torch.tensor(same.copy()) + (operands[0] - operands[0].detach())]
        values[x] = _evaluate(x, operands, sizes)
    return [values[x] for x in roots]


def _evaluate(node, operands, sizes):
    if node.op in ("scan", "result"):
        return _scan(node.attr, operands, sizes) if node.op == "scan" else operands[0][node.attr]
    if node.dtype != lm.float64 or not any(_varies(x) for x in operands):
        # No gradient passes here, and the forward pass has checks of its own.
        known = {x: _array(y) for x, y in zip(node.inputs, operands, strict=True)}
        (value,) = interpret([node], known, sizes)
        return torch.tensor(value.copy()) if value.dtype in (lm.float64, lm.bool) else value
    x, shape = operands[0], ix.concrete(node.shape, sizes)
    if node.op in ARITHMETIC:
        return ARITHMETIC[node.op](*operands)
    if node.op == "cast":
        return x
    if node.op == "reduce":
        kind, axes = node.attr
        for axis in sorted(axes, reverse=True) if kind != "max" else ():
            x = getattr(x, kind)(axis)
        return x.amax(axes) if kind == "max" else x
    if node.op == "scatter" and node.attr == "add":
        where = tuple(torch.tensor(_array(i).astype(np.int64)) for i in operands[2:])
        return x.index_put(where, operands[1], accumulate=True)
    return _moved(node, operands, sizes).reshape(shape)


def _moved(node, operands, sizes):
    """A view, a gather or a scatter only moves elements. Moving their numbers shows how."""
    sources, known, first = [], {}, 0
    for x, y in zip(node.inputs, operands, strict=True):
        stand_in = make("input", (), x.dtype, x.shape, object())
        known[stand_in] = _array(y)
        if x.dtype == lm.float64:
            known[stand_in] = np.arange(first, first + y.numel(), dtype=float).reshape(y.shape)
            first += y.numel()
            sources.append(y.reshape(-1))
    attr = node.attr
    if node.op == "pad":
        sources.append(torch.tensor(np.frombuffer(attr[1])))
        attr = (attr[0], np.float64(first).tobytes())
    (numbers,) = interpret([make(node.op, (*known,), node.dtype, node.shape, attr)], known, sizes)
    return torch.cat(sources)[torch.tensor(numbers.astype(np.int64))]


def _scan(loop, operands, sizes):
    carries, rest = operands[: loop.carries], operands[loop.carries :]
    (length,), rows = ix.concrete((loop.length,), sizes), {}
    for iteration in range(length)[:: -1 if loop.reverse else 1]:
        row = [x[iteration, ...] for x in rest[: loop.sequences]]
        given = [*carries, *row, *rest[loop.sequences :]]
        results = _run(loop.body.outputs, dict(zip(loop.body.inputs, given, strict=True)), sizes)
        carries, rows[iteration] = results[: loop.carries], results[loop.carries :]
    stacks = []
    for i, y in enumerate(loop.body.outputs[loop.carries :]):
        empty = np.zeros((0, *ix.concrete(y.shape, sizes)), y.dtype)
        column = [rows[iteration][i] for iteration in range(length)]
        if y.dtype == lm.float64:
            stacks.append(torch.stack(column) if column else torch.tensor(empty))
        else:
            stacks.append(np.stack([*map(_array, column)]) if column else empty)
    return [*carries, *stacks]


def _varies(x):
    return isinstance(x, torch.Tensor) and x.requires_grad


def _array(x):
    return x.detach().numpy() if isinstance(x, torch.Tensor) else x
