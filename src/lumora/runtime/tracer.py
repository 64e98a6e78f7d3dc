"""Tracing a Python function into a graph, for the signature of one call."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from lumora.errors import LumoraError
from lumora.graph import primitives, trees
from lumora.graph.index import Var
from lumora.graph.node import Graph
from lumora.graph.rewriting import inline_calls
from lumora.graph.tensor import Tensor
from lumora.graph.tracing import record
from lumora.runtime.signature import ArrayType, CallArguments, Dim


class TracedCall(NamedTuple):
    graph: Graph
    results: trees.Structure  # How the graph's outputs nest.
    sizes: dict[Var, int]  # The dynamic sizes to tune the graph at.


class FunctionTracer:
    """A function, with `marks` that say which sizes of each parameter are dynamic."""

    def __init__(self, function: Callable[..., Any], dynamic: Any) -> None:
        self.function, self.signature = function, inspect.signature(function)
        names, marks = list(self.signature.parameters), trees.children(dynamic)
        if marks is None or not set(marks) <= {*names, *range(len(names))}:
            remedy = f"give marks by name or position, for the parameters {names}"
            raise LumoraError(f"dynamic: {remedy}")
        self.marks = {names[key] if isinstance(key, int) else key: x for key, x in marks.items()}
        named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
        parameters = enumerate(self.signature.parameters.values())
        self._positions = {x.name: i for i, x in parameters if x.kind in named}

    def in_parameter_order(self, keywords: Iterable[str]) -> list[str]:
        """Sorts keywords as binding them does. Those that go into `**kwargs` come last."""
        last = len(self.signature.parameters)
        return sorted(keywords, key=lambda name: self._positions.get(name, last))

    def unflatten(self, call: CallArguments, leaves: Iterable[Any]) -> inspect.BoundArguments:
        """Arguments that nest as those of `call` do, and hold these leaves."""
        bound, remaining = self.signature.bind_partial(), iter(leaves)
        bound.arguments = {name: trees.unflatten(x, remaining) for name, x in call.nesting.items()}
        return bound

    def trace(self, call: CallArguments, keeps: Callable[[Any], bool] | None = None) -> TracedCall:
        """Run the function on placeholders. `keeps` selects the `call` nodes not to inline."""
        leaves = [
            Tensor(primitives.placeholder(leaf.dtype, leaf.shape), leaf.weak)
            if isinstance(leaf, ArrayType)
            else leaf.value
            for leaf in call.leaves
        ]
        inputs = [x.node for x in leaves if isinstance(x, Tensor)]
        bound = self.unflatten(call, leaves)
        graph, results = record(lambda: self.function(*bound.args, **bound.kwargs), inputs)
        graph = inline_calls(graph, keeps)
        escaped = len(graph.leaves("input")) > len(inputs)
        primitives.check(not escaped, "a tensor from another trace was used here: pass it in")
        return TracedCall(graph, results, call.sizes)

    def without_buckets(self, name: str | None) -> "FunctionTracer":
        """The same function, traced once for all sizes of the dimension `name`, or of all."""

        def merged(marks: Any) -> Any:
            if isinstance(marks, Dim):
                return replace(marks, buckets=()) if name in (None, marks.name) else marks
            parts = {key: merged(part) for key, part in (trees.children(marks) or {}).items()}
            return list(parts.values()) if isinstance(marks, tuple | list) else parts or marks

        return FunctionTracer(self.function, merged(self.marks))
