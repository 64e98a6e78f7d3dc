"""A graph run region by region in NumPy. It checks fusion and algebra, and needs no compiler."""

from dataclasses import replace

import numpy as np
from support import fusion

from lumora.compiler.algebra.extract import equivalent_forms
from lumora.compiler.algebra.online import at_least, rescaled
from lumora.compiler.ir import expr as ex
from lumora.compiler.planning.steps import KernelCall
from lumora.compiler.search.reference import Evaluation
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.interpreter import interpret
from lumora.graph.rewriting import inline_calls


def extractions(graph, given, sizes):
    """The graph's outputs, once for each rank of form that some region has."""
    graph = inline_calls(graph)
    fused = fusion.fused(graph)
    steps = fused.steps
    # What a loop gives, and a mere copy, are left to the interpreter.
    calls = [x for x in steps if isinstance(x, KernelCall) and len(set(x.nodes)) == len(x.nodes)]
    choices = [[form.region for form in equivalent_forms(x.region).values()] for x in calls]
    for rank in range(max(map(len, choices), default=1)):
        values = dict(given)
        for call, regions in zip(calls, choices, strict=True):
            region = regions[min(rank, len(regions) - 1)]
            if (results := _run(region, call.nodes, values, sizes)) is None:
                assert fused.graph.checks  # A law's check failed, so a call would not use this.
                return
            values |= results
        yield interpret(graph.outputs, values, sizes)


def _run(region, operands, values, sizes):
    written, read = operands[: len(region.targets)], operands[len(region.targets) :]
    arrays = [
        interpret(x.inputs[:1], values, sizes)[0].copy()
        if x.op == "scatter"
        else np.zeros(ix.concrete(x.shape, sizes), x.dtype)
        for x in written
    ]
    arrays += interpret(read, values, sizes)
    if any(x.size == 0 for x in arrays):
        return {}
    whole = _with_guard_applied(region).map_values(
        lambda x: ex.replace_outermost(x, _in_two_blocks)
    )
    points = {axis: np.arange(ix.concrete((axis.extent,), sizes)[0]) for axis in region.axes}
    stored = dict(zip(region.buffers, arrays, strict=True))
    evaluation = Evaluation(whole, stored, sizes, points, dtypes.float32)
    for i in range(len(written)):
        where, found, is_valid = evaluation.result(i)
        if not is_valid:
            return None
        arrays[i][where] = found if where else found.reshape(())
    return dict(zip(written, arrays, strict=False))


def _with_guard_applied(region):
    """Element by element, which is stricter than a kernel's tile by tile."""
    if not region.guard:
        return region
    pairs = zip(region.guard.as_written, region.values, strict=True)
    values = tuple(ex.compute("select", region.guard.test, *pair) for pair in pairs)
    return replace(region, values=values, guard=None)


def _in_two_blocks(total):
    """A sum that uses running maxima, with each half of its axis as one block."""
    inside = ex.walk(total.args[:1], into=lambda x: x.op not in ex.REDUCTIONS)
    if total.op != "sum" or all(x.op != "run" for x in inside):
        return None
    axis = total.attr[0]
    is_early = ex.is_nonnegative(axis.high // 2 - axis.index)
    zero, lowest = ex.const(0, total.dtype), ex.const(-np.inf, total.dtype)

    def settled(root, is_first_block):
        def change(x):
            if x.op not in ex.RUNNING:
                return _in_two_blocks(x)
            seen = ex.replace_outermost(x.args[0], _in_two_blocks)
            if is_first_block or x.op == "prev":
                seen = ex.compute("select", is_early, seen, lowest)
            return at_least(ex.make("max", (seen,), x.dtype, total.attr), x.args[1])

        return ex.replace_outermost(root, change)

    first = ex.compute("select", is_early, settled(total.args[0], True), zero)
    second = ex.compute("select", is_early, zero, settled(total.args[0], False))
    first, second = (ex.make("sum", (x,), total.dtype, total.attr) for x in (first, second))
    first = rescaled(first, settled(total.args[1], False)) if total.args[1:] else first
    return ex.compute("add", first, second)
