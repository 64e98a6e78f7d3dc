"""Runs an FX graph of ATen operations.

Usually the whole graph is one compiled segment. Between segments, PyTorch runs the views that must
alias and, with `fallback`, the operations that Lumora lacks.
"""

from collections.abc import Mapping
from copy import copy
from itertools import groupby
from typing import Any

from torch.fx import GraphModule, Node, map_arg

from lumora.errors import LumoraError
from lumora.torch.aliasing import split_off_output_views
from lumora.torch.segment import CompiledSegment
from lumora.torch.symbols import SymbolValues, bind_symbols, evaluate, symbols_in, tensor_operations
from lumora.torch.translation import describe_unsupported, find_unsupported, graph_constants


class GraphExecutor:
    """The graph as a function of its flat inputs. `options` are those of `lm.compile`."""

    def __init__(self, module: GraphModule, options: Mapping[str, Any], fallback: bool) -> None:
        graph = module.graph
        views = split_off_output_views(graph)
        graph.eliminate_dead_code()
        self.inputs, self.result = graph.find_nodes(op="placeholder"), graph.output_node().args[0]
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
        self.dynamic_inputs = [x for x in self.inputs if symbols_in(x.meta.get("val"))]

    def with_weights(self, weights: Mapping[int, Any]) -> "GraphExecutor":
        """The same function, with the inputs at these positions compiled in as constants."""
        frozen = copy(self)
        constants = self.constants | {self.inputs[i]: x for i, x in weights.items()}
        frozen.steps = [
            step if isinstance(step, Node) else CompiledSegment(step.nodes, constants, self.options)
            for step in self.steps
        ]
        return frozen

    def __call__(self, *args: Any) -> Any:
        values = self.constants | dict(zip(self.inputs, args, strict=True))
        sizes: SymbolValues = {}
        for node in self.dynamic_inputs:
            bind_symbols(node.meta["val"], values[node], sizes)

        def look_up(node: Node) -> Any:
            return values[node] if node in values else evaluate(node.meta["val"], sizes)

        for step in self.steps:
            if isinstance(step, CompiledSegment):
                values.update(step(look_up, sizes))
                continue
            positional, keywords = map_arg((step.args, step.kwargs), look_up)
            values[step] = step.target(*positional, **keywords)  # type: ignore[operator]
            bind_symbols(step.meta.get("val"), values[step], sizes)  # They may depend on data.
        return map_arg(self.result, look_up)
