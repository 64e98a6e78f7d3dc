"""Tracing a function once for all the layers that call it with the same shapes."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, NamedTuple

import lumora as lm
from lumora.graph import Graph, primitives, rebuild, trace


class _TensorType(NamedTuple):
    dtype: Any
    shape: tuple[Any, ...]


def traced_once(function: Callable[..., lm.Tensor]) -> Callable[..., lm.Tensor]:
    """Later calls copy the first call's graph, which shortens the trace that every start needs.

    `function` must be pure, and its arguments tensors or hashable values.
    """

    @lru_cache(maxsize=256)
    def graph_for(*signature: Any) -> Graph:
        def call(*tensors: lm.Tensor) -> lm.Tensor:
            given = iter(tensors)
            return function(*(next(given) if isinstance(x, _TensorType) else x for x in signature))

        types = (x for x in signature if isinstance(x, _TensorType))
        return trace(call, *(lm.Tensor(primitives.placeholder(*x)) for x in types))

    @wraps(function)
    def copy(*args: Any) -> lm.Tensor:
        signature = (_TensorType(x.dtype, x.shape) if isinstance(x, lm.Tensor) else x for x in args)
        graph, nodes = graph_for(*signature), [x.node for x in args if isinstance(x, lm.Tensor)]
        return lm.Tensor(rebuild(graph.outputs, dict(zip(graph.inputs, nodes, strict=True)))[0])

    return copy
