"""A graph of ATen operations as one segment, or as several around what PyTorch has to run."""

import operator
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_leaves

from lumora.errors import LumoraError
from lumora.torch.aliases import set_views_apart
from lumora.torch.aten import TABLE, name_of
from lumora.torch.segment import Segment
from lumora.torch.symbols import SYMBOLIC, Bindings, bind, is_computable, value_of
from lumora.torch.tensors import DTYPES


class Program:
    def __init__(self, module: GraphModule, settings: Mapping[str, Any], fallback: bool) -> None:
        graph = module.graph
        views = set_views_apart(graph)
        graph.eliminate_dead_code()
        self.inputs, self.result = graph.find_nodes(op="placeholder"), graph.output_node().args[0]
        attributes = graph.find_nodes(op="get_attr")
        self.constants = {x: operator.attrgetter(str(x.target))(module) for x in attributes}
        nodes = [x for x in graph.nodes if x.op == "call_function" and not is_computable(x)]
        obstacles = obstacles_among(node for node in nodes if node not in views)
        if obstacles and not fallback:
            way = 'write it another way, or pass options={"fallback": True} to run it in PyTorch'
            raise LumoraError(f"Lumora cannot compile {listed(obstacles)}: {way}")
        self.steps: list[Segment | Node] = []
        for is_eager, group in groupby(nodes, lambda node: node in obstacles or node in views):
            run = list(group)
            self.steps += run if is_eager else [Segment(run, self.constants, settings)]
        self.symbolic = [(i, x) for i, x in enumerate(self.inputs) if _has_symbols(x)]

    def __call__(self, *args: Any) -> Any:
        values = self.constants | dict(zip(self.inputs, args, strict=True))
        sizes: Bindings = {}
        for i, node in self.symbolic:
            bind(node.meta["val"], args[i], sizes)

        def look_up(node: Node) -> Any:
            return values[node] if node in values else value_of(node.meta["val"], sizes)

        for step in self.steps:
            if isinstance(step, Segment):
                values.update(step(look_up, sizes))
                continue
            given, named = torch.fx.map_arg((step.args, step.kwargs), look_up)
            values[step] = step.target(*given, **named)  # type: ignore[operator]
            bind(step.meta.get("val"), values[step], sizes)
        return torch.fx.map_arg(self.result, look_up)


def _has_symbols(node: Node) -> bool:
    example = node.meta.get("val")
    return isinstance(example, (torch.Tensor, *SYMBOLIC)) and bool(free_symbols(example))


def obstacles_among(nodes: Iterable[Node]) -> dict[Node, str]:
    """The nodes that Lumora cannot run, each with the reason, or with none if it only follows."""
    found: dict[Node, str] = {}
    for node in nodes:
        if node.op != "call_function" or is_computable(node):
            continue
        if node.target is operator.getitem:
            found |= {node: ""} if node.args[0] in found else {}
        elif reason := next(_reasons(node), ""):
            found[node] = reason
    return found


def _reasons(node: Node) -> Iterator[str]:
    name = name_of(node)
    if name not in TABLE:
        yield name
    elif refused := TABLE[name].refuses(node):
        yield f"{name} {refused}"
    for x in tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)]):
        if isinstance(x, torch.Tensor) and x.dtype not in DTYPES:
            yield f"{name} of {x.dtype}"
        elif isinstance(x, torch.Tensor) and x.layout != torch.strided:
            yield f"{name} of a {x.layout} tensor"
        elif isinstance(x, torch.Tensor) and x.device.type not in ("cpu", "cuda"):
            yield f"{name} on the device {x.device.type}"


def listed(obstacles: dict[Node, str]) -> str:
    first = {reason: node for node, reason in reversed(obstacles.items()) if reason}
    return ", ".join(f"{reason}{_line(node)}" for reason, node in sorted(first.items()))


def _line(node: Node) -> str:
    places = re.findall(r'([^/\\"]+)", line (\d+)', node.stack_trace or "")
    return f" ({':'.join(places[-1])})" if places else ""
