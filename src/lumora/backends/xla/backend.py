"""The device `xla`: PJRT's first device. XLA takes the whole graph and makes the kernels itself."""

import os
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import numpy as np

from lumora.backends.drivers import check_not_forked
from lumora.backends.xla.algorithms import with_laws
from lumora.backends.xla.printer import padded, print_module
from lumora.errors import LumoraError
from lumora.graph.dtypes import Array
from lumora.graph.index import Sizes, concrete
from lumora.graph.index_errors import bounds_error
from lumora.graph.node import AnyArray, Graph, Node
from lumora.graph.state_rollback import guard_state_updates
from lumora.runtime.reports.report import Report
from lumora.storage.mapping import file_origin

# A dynamic size is padded to a power of two, and each such bound is compiled when first needed.
# Below this bound, another compilation would cost more than the padding does.
_MIN_BOUND = 64


class _PjrtClient:
    """JAX finds PJRT's plug-ins, and `JAX_PLATFORMS` picks among them."""

    def __init__(self) -> None:
        try:
            import jax
            import jax.extend
        except ImportError as error:
            raise LumoraError("XLA support is not installed: pip install jax") from error
        try:
            self._device = jax.local_devices()[0]
        except RuntimeError as error:
            raise LumoraError(f"XLA has no device: {error}") from error
        self._jax, self._process = jax, os.getpid()
        kind, platform = self._device.device_kind, self._device.platform
        self.description = f"{kind}, through PJRT's {platform} plug-in"
        self.is_host = platform == "cpu"
        self.weights = WeakKeyDictionary[Node, Any]()
        self.lock = threading.RLock()

    def compile(self, text: str) -> Any:
        options = self._jax.extend.backend.get_compile_options(1, 1)
        try:
            return self._device.client.compile_and_load(text, [self._device], options)
        except self._jax.errors.JaxRuntimeError as error:
            raise LumoraError(f"XLA cannot compile this: {str(error).splitlines()[0]}") from error

    def put(self, array: Array) -> Any:
        """Copies first: on the host, PJRT would alias the array, and read it at some later time."""
        check_not_forked("XLA", self._process)
        with self._jax.enable_x64(True):
            return self._jax.device_put(np.array(array, order="C"), self._device)


_client = cache(_PjrtClient)


class _StateBuffer:
    """A state's value. A call that updates it donates the old buffer, to be written in place."""

    value: Any

    def __setitem__(self, index: Any, array: Array) -> None:
        """Replaces the whole value, whatever the index."""
        self.value = _client().put(array)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.value)


class XlaBackend:
    name = "xla"

    def __init__(self, threads: int | None = None) -> None:
        self.description = _client().description

    def program(self, graph: Graph, sizes: Sizes, *settings: Any) -> "_XlaProgram":
        return _XlaProgram(graph, sizes)

    def limits(self) -> NoReturn:
        raise LumoraError("XLA makes its own kernels, so Lumora has no limits to measure there")


class _XlaProgram:
    """A graph, with an executable for each set of bounds that calls have needed.

    A call that fails one of a law's checks changes nothing. It is then run again, with the
    laws that need checks turned off.
    """

    def __init__(self, traced: Graph, sizes: Sizes, allows_checks: bool = True) -> None:
        self._traced, self._client = traced, _client()
        rewritten = with_laws(traced, self._client.is_host, allows_checks)
        self._laws, self._has_checks = rewritten.applied, bool(rewritten.graph.checks)
        self._unchecked: _XlaProgram | None = None
        self._graph = graph = guard_state_updates(rewritten.graph)
        self._states = graph.leaves("state")
        weights = graph.leaves("weight")
        self._weights = [*map(self._uploaded, weights)]
        self._parameters = [*weights, *self._states]
        self._executables: dict[tuple[int, ...], Any] = {}
        self._executable(_bounds(sizes))

    def _uploaded(self, weight: Node) -> Any:
        """Programs share a weight that is mapped from a file. Others may have been modified."""
        if weight not in self._client.weights or not file_origin(weight.attr.array):
            self._client.weights[weight] = self._client.put(weight.attr.array)
        return self._client.weights[weight]

    def _executable(self, bounds: Sizes) -> Any:
        if (key := tuple(bounds.values())) not in self._executables:
            text = print_module(self._graph, bounds, self._parameters)
            self._executables[key] = self._client.compile(text)
        return self._executables[key]

    def run(self, arrays: Sequence[AnyArray], sizes: Sizes, spans: Any = None) -> list[AnyArray]:
        graph, put, bounds = self._graph, self._client.put, _bounds(sizes)
        pairs = zip(map(np.asarray, arrays), graph.inputs, strict=True)
        inputs = [put(_zero_padded(x, padded(node.shape, bounds))) for x, node in pairs]
        size_values = [put(np.array(size, np.int64)) for size in sizes.values()]
        with self._client.lock:
            states = {x: x.attr.on("xla", lambda _: _StateBuffer()) for x in self._states}
            given = [*inputs, *self._weights, *(x.value for x in states.values()), *size_values]
            *results, failed = self._executable(bounds).execute(given)
            for (state, _), new in zip(graph.updates, results[len(graph.outputs) :], strict=True):
                states[state].value = new
        if np.asarray(failed) and self._has_checks:
            with self._client.lock:
                self._unchecked = self._unchecked or _XlaProgram(self._traced, sizes, False)
            return self._unchecked.run(arrays, sizes)
        if np.asarray(failed):
            raise bounds_error(self._traced, sizes)
        shapes = [concrete(x.shape, sizes) for x in graph.outputs]
        return [_unpadded(x, shape) for x, shape in zip(results, shapes, strict=False)]

    def tune(self, seconds: float, sizes: Sizes) -> None:
        """XLA has no schedules for Lumora to search."""

    def report(self) -> Report:
        return Report(self._client.description, self._traced, laws=self._laws)


def _bounds(sizes: Sizes) -> Sizes:
    """What each dynamic size is padded to."""
    return {x: min(max(1 << (n - 1).bit_length(), _MIN_BOUND), x.high) for x, n in sizes.items()}


def _unpadded(x: Any, shape: tuple[int, ...]) -> Array:
    return np.array(np.asarray(x)[tuple(slice(n) for n in shape)])


def _zero_padded(x: Array, shape: tuple[int, ...]) -> Array:
    padding = [(0, full - n) for full, n in zip(shape, x.shape, strict=True)]
    return x if x.shape == shape else np.pad(x, padding)
