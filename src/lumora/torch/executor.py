"""Runs an FX graph of ATen operations.

Usually the whole graph is one compiled segment. Between segments, PyTorch runs the views that must
alias and, with `fallback`, the operations that Lumora lacks.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from itertools import groupby
from operator import itemgetter
from typing import Any

from torch.fx import GraphModule, Node, map_arg

from lumora.errors import LumoraError
from lumora.torch.aliasing import split_off_output_views
from lumora.torch.direct_call import DirectCall
from lumora.torch.segment import CompiledSegment, collected_reports
from lumora.torch.symbols import (
    SymbolValues,
    bind_symbols,
    evaluate,
    symbol_readers,
    tensor_operations,
)
from lumora.torch.translation import describe_unsupported, find_unsupported, graph_constants

Select = Callable[[tuple[Any, ...]], tuple[Any, ...]]


def selector(positions: Sequence[int]) -> Select:
    """Like `itemgetter`, but it gives a tuple for any number of positions."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class GraphExecutor:
    """The graph as a function of its flat inputs. `options` are those of `lm.compile`."""

    def __init__(self, module: GraphModule, options: Mapping[str, Any], fallback: bool) -> None:
        graph = module.graph
        views = split_off_output_views(graph)
        graph.eliminate_dead_code()
        self.inputs = graph.find_nodes(op="placeholder")
        self.result: Any = graph.output_node().args[0]
        self.constants, nodes = graph_constants(module), tensor_operations(graph.nodes)
        unsupported = find_unsupported(node for node in nodes if node not in views)
        if unsupported and not fallback:
            advice = 'write it another way, or pass options={"fallback": True} to run it in PyTorch'
            reasons = describe_unsupported(unsupported)
            raise LumoraError(f"Lumora cannot compile {reasons}: {advice}")
        self.options = options
        self.steps: list[CompiledSegment | Node] = []
        for is_eager, group in groupby(nodes, lambda node: node in unsupported or node in views):
            run = list(group)
            self.steps += run if is_eager else [CompiledSegment(run, self.constants, options)]
        self._symbol_readers = symbol_readers([x.meta.get("val") for x in self.inputs])
        self._wiring = self._find_wiring()
        self._shortcut: tuple[DirectCall, Select, Select] | None = None

    @property
    def is_one_launch(self) -> bool:
        """Whether the graph is one segment, and leaves nothing for PyTorch to do."""
        return self._wiring is not None

    def _find_wiring(self) -> tuple[CompiledSegment, Select, Select] | None:
        """The only segment, and the functions that select its operands and the graph's results.

        Both select from the graph's inputs, followed by the segment's outputs and a None.
        """
        if len(self.steps) != 1 or not isinstance(segment := self.steps[0], CompiledSegment):
            return None
        positions = {x: i for i, x in enumerate([*self.inputs, *segment.outputs, None])}
        if not all(x in positions for x in (*segment.inputs, *self.result)):
            return None
        operands, results = ([positions[x] for x in xs] for xs in (segment.inputs, self.result))
        return segment, selector(operands), selector(results)

    def with_weights(self, weights: Mapping[int, Any]) -> "GraphExecutor":
        """The same function, with the inputs at these positions compiled in as constants."""
        frozen = copy(self)
        constants = self.constants | {self.inputs[i]: x for i, x in weights.items()}
        frozen.steps = [
            step if isinstance(step, Node) else CompiledSegment(step.nodes, constants, self.options)
            for step in self.steps
        ]
        frozen._wiring, frozen._shortcut = frozen._find_wiring(), None
        return frozen

    def __call__(self, *args: Any) -> Any:
        if self._shortcut is not None and collected_reports.get() is None:
            direct, operands, results = self._shortcut
            if outputs := direct.run(operands(args)):
                return [*results((*args, *outputs, None))]
        sizes = {symbol: read(args[i]) for symbol, i, read in self._symbol_readers}
        if self._wiring is None:
            return self._run_steps(args, sizes)
        segment, operands, results = self._wiring
        outputs = segment(operands(args), sizes)
        if (call := segment.static_call) is not None:
            self._shortcut = call, operands, results
        return [*results((*args, *outputs, None))]

    def _run_steps(self, args: Sequence[Any], sizes: SymbolValues) -> Any:
        values = self.constants | dict(zip(self.inputs, args, strict=True))

        def look_up(node: Node) -> Any:
            return values[node] if node in values else evaluate(node.meta["val"], sizes)

        for step in self.steps:
            if isinstance(step, CompiledSegment):
                outputs = step([*map(look_up, step.inputs)], sizes)
                for node, output in zip(step.outputs, outputs, strict=True):
                    values[node] = output
                    if step.has_data_sizes:
                        bind_symbols(node.meta["val"], output, sizes)
                continue
            positional, keywords = map_arg((step.args, step.kwargs), look_up)
            values[step] = step.target(*positional, **keywords)  # type: ignore[operator]
            bind_symbols(step.meta.get("val"), values[step], sizes)  # They may depend on data.
        return map_arg(self.result, look_up)
