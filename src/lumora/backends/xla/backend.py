"""PJRT's first device. XLA takes the graph whole, and makes the kernels itself."""

import os
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import numpy as np

from lumora.backends.xla.printer import padded, print_module
from lumora.errors import BoundsError, LumoraError
from lumora.graph.atomic import atomic
from lumora.graph.dtypes import Array
from lumora.graph.index import Sizes, concrete
from lumora.graph.node import AnyArray, Graph, Node
from lumora.runtime.reports.report import Report
from lumora.storage import file_origin

_LEAST_BOUND = 64  # Of an open size. Bounds then double, and each is compiled when first needed.


class _Client:
    """JAX finds PJRT's plug-ins, and `JAX_PLATFORMS` picks among them."""

    def __init__(self) -> None:
        try:
            import jax
            import jax.extend
        except ImportError as error:
            raise LumoraError("XLA support is not installed: pip install 'lumora[xla]'") from error
        try:
            self._device = jax.local_devices()[0]
        except RuntimeError as error:
            raise LumoraError(f"XLA has no device: {error}") from error
        self._jax, self._process = jax, os.getpid()
        self.description = (
            f"{self._device.device_kind}, through PJRT's {self._device.platform} plug-in"
        )
        self.weights = WeakKeyDictionary[Node, Any]()
        self.lock = threading.RLock()

    def compile(self, text: str) -> Any:
        options = self._jax.extend.backend.get_compile_options(1, 1)
        try:
            return self._device.client.compile_and_load(text, [self._device], options)
        except self._jax.errors.JaxRuntimeError as error:
            raise LumoraError(f"XLA cannot compile this: {str(error).splitlines()[0]}") from error

    def put(self, array: Array) -> Any:
        """A copy: on the host, PJRT would otherwise read the array where it lies, and later."""
        if os.getpid() != self._process:
            raise LumoraError("XLA cannot be used after a fork: start processes with 'spawn'")
        with self._jax.enable_x64(True):
            return self._jax.device_put(np.array(array, order="C"), self._device)


_client = cache(_Client)


class _Held:
    """A state's memory. A call that changes it gives the old value up, to be written in place."""

    value: Any

    def __setitem__(self, everything: Any, array: Array) -> None:
        self.value = _client().put(array)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.value)


class XlaBackend:
    name = "xla"

    def __init__(self, threads: int | None = None) -> None:
        self.description = _client().description

    def program(self, graph: Graph, sizes: Sizes, *settings: Any) -> "_Program":
        return _Program(atomic(graph), sizes)

    def limits(self) -> NoReturn:
        raise LumoraError("XLA makes its own kernels, so Lumora has no limits to measure there")


class _Program:
    def __init__(self, graph: Graph, sizes: Sizes) -> None:
        self._graph, self._client, self._states = graph, _client(), graph.leaves("state")
        weights = graph.leaves("weight")
        self._weights = [*map(self._uploaded, weights)]
        self._held, self._built = [*weights, *self._states], dict[tuple[int, ...], Any]()
        self._executable(_bounds(sizes))

    def _uploaded(self, weight: Node) -> Any:
        """Programs share what is mapped from a file. Any other array may have changed since."""
        if weight not in self._client.weights or not file_origin(weight.attr.array):
            self._client.weights[weight] = self._client.put(weight.attr.array)
        return self._client.weights[weight]

    def _executable(self, bounds: Sizes) -> Any:
        if (key := tuple(bounds.values())) not in self._built:
            self._built[key] = self._client.compile(print_module(self._graph, bounds, self._held))
        return self._built[key]

    def run(self, arrays: Sequence[AnyArray], sizes: Sizes, spans: Any = None) -> list[AnyArray]:
        graph, put, bounds = self._graph, self._client.put, _bounds(sizes)
        pairs = zip(map(np.asarray, arrays), graph.inputs, strict=True)
        inputs = [put(_filled(x, padded(node.shape, bounds))) for x, node in pairs]
        numbers = [put(np.array(size, np.int64)) for size in sizes.values()]
        with self._client.lock:
            states = {x: x.attr.on("xla", lambda _: _Held()) for x in self._states}
            given = [*inputs, *self._weights, *(x.value for x in states.values()), *numbers]
            *results, failed = self._executable(bounds).execute(given)
            for (state, _), new in zip(graph.updates, results[len(graph.outputs) :], strict=True):
                states[state].value = new
        if np.asarray(failed):
            raise BoundsError("an index is outside its axis")
        ends: list[Any] = [(*map(slice, concrete(x.shape, sizes)), ...) for x in graph.outputs]
        return [np.array(np.asarray(x)[end]) for x, end in zip(results, ends, strict=False)]

    def tune(self, seconds: float, sizes: Sizes) -> None:
        """XLA makes the choices."""

    def report(self) -> Report:
        return Report(self._client.description, self._graph)


def _bounds(sizes: Sizes) -> Sizes:
    return {x: min(max(1 << (n - 1).bit_length(), _LEAST_BOUND), x.high) for x, n in sizes.items()}


def _filled(x: Array, shape: tuple[int, ...]) -> Array:
    return (
        x
        if x.shape == shape
        else np.pad(x, [(0, m - n) for m, n in zip(shape, x.shape, strict=True)])
    )
