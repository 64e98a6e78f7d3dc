"""Dynamic batching: concurrent requests to an exported function are joined into one call."""

import time
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lumora.errors import LumoraError
from lumora.formats import LoadedFunction
from lumora.serve.protocol import WorkerSpec
from lumora.serve.worker import tensors
from lumora.serve.worker.handler import WorkerRequest

_MAX_QUEUE_DELAY_SECONDS = 0.005  # The most latency that waiting for a fuller batch may add.


class _QueuedInference(NamedTuple):
    request: WorkerRequest
    body: tensors.InferRequest
    arrays: dict[str, NDArray[Any]]
    rows: int
    batch_key: list[Any]  # Requests can share a call only if their keys are equal.


class DynamicBatcher:
    def __init__(self, function: LoadedFunction, spec: WorkerSpec) -> None:
        self._function, self._spec, batch = function, spec, function.batch
        self._max_rows = min(function.dims[batch].max, spec.max_batch) if batch else 1
        self._input_axes = _batch_axes(function.inputs, batch)
        self._output_axes = _batch_axes(function.outputs, batch)
        self._queue: list[_QueuedInference] = []
        self._checked_shapes: Any = None
        self._expected_requests, self._last_step_seconds, self._last_step_end = 0, 0.0, 0.0
        self.metadata: dict[str, Any] = {
            "routes": ["infer"],
            "batch": batch,
            "batch_refusal": function.batch_refusal,
            "inputs": tensors.tensor_metadata(function.inputs),
            "outputs": tensors.tensor_metadata(function.outputs),
        }

    def submit(self, request: WorkerRequest) -> None:
        function = self._function
        body, arrays = tensors.decode(request.body, request.fields, function.inputs)
        for name, count in Counter(output.name for output in body.outputs or ()).items():
            if name not in function.outputs or count > 1:
                known = ", ".join(function.outputs)
                raise LumoraError(f"cannot give the output {name[:80]!r}: ask once for {known}")
        # Each request is checked alone, because two with wrong sizes could have a valid sum.
        shapes = {name: array.shape for name, array in arrays.items()}
        if shapes != self._checked_shapes:
            function.compiled.prepare(*function.check(arrays).values())
            self._checked_shapes = shapes
        rows, key = 1, list[Any]()
        for name, array in sorted(arrays.items()):
            axis = self._input_axes.get(name)
            if axis is not None:
                rows = array.shape[axis]
                key.append(array.shape[:axis] + array.shape[axis + 1 :])
            elif function.batch:  # The whole batch shares an input that has no batch axis.
                key.append((array.shape, array.tobytes()))
        self._queue.append(_QueuedInference(request, body, arrays, rows, key))

    def max_wait(self) -> float | None:
        """Wait briefly for the last batch's clients, which tend to send again. One never waits."""
        if not self._queue:
            return None
        if len(self._queue) >= min(self._expected_requests, self._max_rows):
            return 0.0
        # The waits add up to at most the time of the last step, and each is a part of that.
        remaining = self._last_step_end + self._last_step_seconds - time.monotonic()
        return max(0.0, min(remaining, self._last_step_seconds / 4, _MAX_QUEUE_DELAY_SECONDS))

    def step(self) -> None:
        """Run the oldest request, together with all later ones that can join it."""
        queued, self._queue = self._queue, []
        batch, rows = list[_QueuedInference](), 0
        for item in queued:
            fits = rows + item.rows <= self._max_rows
            if item.request.is_cancelled:
                item.request.abort()
            elif not batch or (fits and item.batch_key == batch[0].batch_key):
                batch.append(item)
                rows += item.rows
            else:
                self._queue.append(item)
        start = time.monotonic()
        if batch:
            self._run(batch)
        self._last_step_end = time.monotonic()
        self._last_step_seconds = self._last_step_end - start
        self._expected_requests = len(batch) + len(self._queue)

    def _run(self, batch: list[_QueuedInference]) -> None:
        arrays = dict(batch[0].arrays)
        if len(batch) > 1:
            for name, axis in self._input_axes.items():
                arrays[name] = np.concatenate([item.arrays[name] for item in batch], axis)
        start = time.perf_counter()
        try:
            results = self._function.run(arrays)
        except LumoraError as error:
            # Bisect to find the request at fault, such as for a bad index. Failed calls are free.
            if len(batch) == 1:
                return batch[0].request.fail(error)
            self._run(batch[: len(batch) // 2])
            return self._run(batch[len(batch) // 2 :])
        seconds_per_row = (time.perf_counter() - start) / sum(item.rows for item in batch)
        first_row, observations = 0, {"batch_size": len(batch)}
        for item in batch:
            rows, outputs = slice(first_row, first_row + item.rows), dict(results)
            first_row += item.rows
            for name, axis in self._output_axes.items():
                outputs[name] = results[name][(slice(None),) * axis + (rows,)]
            body, headers = tensors.encode(item.body, outputs, self._spec.name, self._spec.version)
            usage = {"seconds": seconds_per_row * item.rows}
            item.request.finish(body, headers=headers, usage=usage, observations=observations)


def _batch_axes(ports: Any, batch: str | None) -> dict[str, int]:
    """The position of the batch axis in each input or output that has one."""
    return {name: p.shape.index(batch) for name, p in ports.items() if batch and batch in p.shape}
