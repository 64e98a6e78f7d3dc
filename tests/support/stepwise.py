"""A graph run region by region in NumPy. It checks cuts and extractions, and needs no compiler."""

import numpy as np

from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.interpreter import interpret
from lumora.graph.node import inlined
from lumora.kernel.schedule import Target
from lumora.plan.tasks import Task, partition
from lumora.rewrite import expr as ex
from lumora.rewrite.extract import forms
from lumora.rewrite.online import at_least
from lumora.search.reference import Evaluation


def extractions(graph, given, sizes):
    """The graph's outputs, once for each rank of form that some region has."""
    graph = inlined(graph)
    steps = partition(graph, Target(32, 16, 1)).steps
    # What a loop gives, and a mere copy, are left to the interpreter.
    built = [x.built for x in steps if isinstance(x, Task)]
    built = [x for x in built if len(set(x.operands)) == len(x.operands)]
    choices = [[form.region for form in forms(x.region).values()] for x in built]
    for rank in range(max(map(len, choices), default=1)):
        values = dict(given)
        for task, regions in zip(built, choices, strict=True):
            region = regions[min(rank, len(regions) - 1)]
            values |= _run(region, task.operands, values, sizes)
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
    whole = region.with_values([ex.rewrite(x, _in_one_block) for x in region.values])
    points = {axis: np.arange(ix.concrete((axis.extent,), sizes)[0]) for axis in region.axes}
    stored = dict(zip(region.buffers, arrays, strict=True))
    evaluation = Evaluation(whole, stored, sizes, points, dtypes.float32)
    for i in range(len(written)):
        where, found, is_valid = evaluation.result(i)
        assert is_valid
        arrays[i][where] = found if where else found.reshape(())
    return dict(zip(written, arrays, strict=False))


def _in_one_block(total):
    """An online sum that meets all of its terms at once has nothing to rescale."""
    if total.op != "sum" or len(total.args) == 1:
        return None

    def settled(x):
        if x.op != "run":
            return _in_one_block(x)
        peak = ex.make("max", (ex.rewrite(x.args[0], _in_one_block),), x.dtype, total.attr)
        return at_least(peak, x.args[1])

    return ex.make("sum", (ex.rewrite(total.args[0], settled),), total.dtype, total.attr)
