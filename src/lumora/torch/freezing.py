"""Compiles an inference graph with its module's parameters and buffers as weights, not inputs.

Dynamo passes them as inputs, and uses one graph for all instances of a class. So the instance is
recognised at each call, by its parameters, and each gets a program of its own.
"""

import weakref
from collections.abc import Collection
from operator import attrgetter
from typing import Any

import torch
from torch._dynamo.utils import get_static_address_type

from lumora.torch.executor import GraphExecutor, Select, selector
from lumora.torch.symbols import symbols_in

_address_of, _version_of = torch.Tensor.data_ptr, attrgetter("_version")


class _FrozenInstance:
    """The graph with the arguments at `positions` as weights."""

    def __init__(self, graph: GraphExecutor, args: tuple[Any, ...], positions: list[int]) -> None:
        self.positions = positions
        # Tensors that were made in inference mode have no version counter.
        self._versioned = [i for i in positions if not args[i].is_inference()]
        self._select_all, self._select_versioned = selector(positions), selector(self._versioned)
        self._stamp = self._read_stamp(args)
        # The weights keep their memory alive, so no other tensor can get the same address.
        self.executor = graph.with_weights({i: args[i].detach() for i in positions})

    def _read_stamp(self, args: tuple[Any, ...]) -> tuple[list[int], list[int] | None]:
        addresses = [*map(_address_of, self._select_all(args))]
        try:
            return addresses, [*map(_version_of, self._select_versioned(args))]
        except RuntimeError:  # One was replaced by a tensor with no version counter.
            return addresses, None

    def changed(self, args: tuple[Any, ...]) -> Collection[int]:
        """The positions of the weights that have since been replaced or written to."""
        stamp = self._read_stamp(args)
        if stamp == self._stamp:
            return ()
        changed: set[int] = set()
        groups = self.positions, self._versioned
        for positions, old, new in zip(groups, self._stamp, stamp, strict=True):
            if old is None or new is None:
                changed.update(positions)
            else:
                changed.update(i for i, a, b in zip(positions, old, new, strict=True) if a != b)
        return changed


class FreezingExecutor:
    """Like `GraphExecutor`. `mutated` are the positions of the inputs that the graph updates."""

    def __init__(self, graph: GraphExecutor, mutated: Collection[int]) -> None:
        self._graph = graph
        examples = [node.meta.get("val") for node in graph.inputs]
        self._candidates = [
            i
            for i, x in enumerate(examples)
            if isinstance(x, torch.Tensor) and i not in mutated and not symbols_in(x)
        ]
        self._select_parameters: Select | None = None
        self._instances: dict[tuple[int, ...], _FrozenInstance] = {}

    def __call__(self, *args: Any) -> Any:
        if self._select_parameters is None:
            # Dynamo marks a module's tensors as static, but only in the instance that it traced.
            self._candidates = [i for i in self._candidates if _belongs_to_module(args[i])]
            parameters = [i for i in self._candidates if _is_parameter(args[i])]
            self._select_parameters = selector(parameters)
        key = tuple(map(id, self._select_parameters(args)))
        if (instance := self._instances.get(key)) is None:
            positions = [i for i in self._candidates if _can_freeze(args[i])]
            instance = self._instances[key] = _FrozenInstance(self._graph, args, positions)
            for parameter in self._select_parameters(args):
                weakref.finalize(parameter, _forget, weakref.ref(self), key).atexit = False
        elif changed := instance.changed(args):
            # What changed once may change at every call, so it stays an input from now on.
            positions = [i for i in instance.positions if i not in changed]
            instance = self._instances[key] = _FrozenInstance(self._graph, args, positions)
        return instance.executor(*args)


def _forget(owner: weakref.ref[FreezingExecutor], key: tuple[int, ...]) -> None:
    """Frees a deleted module's program, before another parameter can get the same `id`."""
    if (executor := owner()) is not None:
        executor._instances.pop(key, None)


def _is_parameter(x: torch.Tensor) -> bool:
    return isinstance(x, torch.nn.Parameter)


def _belongs_to_module(x: torch.Tensor) -> bool:
    return _is_parameter(x) or get_static_address_type(x) is not None


def _can_freeze(x: torch.Tensor) -> bool:
    """Another graph may update a buffer, so one is frozen only if it has a version counter."""
    return _is_parameter(x) or not x.is_inference()
