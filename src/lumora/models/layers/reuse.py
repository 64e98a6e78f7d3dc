"""Trace a piece of a network once for all the layers that have its shapes."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

import lumora as lm
from lumora.graph import Graph, primitives, rebuild, trace


def traced_once(function: Callable[..., lm.Tensor]) -> Callable[..., lm.Tensor]:
    """For a pure function of tensors and of settings that hash. Every start traces the model."""

    @lru_cache(maxsize=256)
    def pattern(kinds: tuple[tuple[bool, Any], ...]) -> Graph:
        def with_settings(*tensors: lm.Tensor) -> lm.Tensor:
            given = iter(tensors)
            return function(*(next(given) if is_tensor else x for is_tensor, x in kinds))

        blanks = [lm.Tensor(primitives.placeholder(*x)) for is_tensor, x in kinds if is_tensor]
        return trace(with_settings, *blanks)

    @wraps(function)
    def copy(*args: Any) -> lm.Tensor:
        graph = pattern(tuple(map(_kind, args)))
        nodes = [x.node for x in args if isinstance(x, lm.Tensor)]
        return lm.Tensor(rebuild(graph.outputs, dict(zip(graph.inputs, nodes, strict=True)))[0])

    return copy


def _kind(x: Any) -> tuple[bool, Any]:
    return (True, (x.dtype, x.shape)) if isinstance(x, lm.Tensor) else (False, x)
