"""Dynamic batching: concurrent requests to an exported function are joined into one call.

A request with more rows than one call takes is run in parts, which take turns with other requests.
"""

import time
from collections import Counter
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lumora.errors import LumoraError
from lumora.formats import LoadedFunction
from lumora.serve.errors import ApiError
from lumora.serve.limits import MAX_JOINED_BYTES, MAX_QUEUED_BYTES, MIB
from lumora.serve.protocol import WorkerSpec
from lumora.serve.worker import tensors
from lumora.serve.worker.handler import WorkerRequest

_MAX_QUEUE_DELAY_SECONDS = 0.005  # The most latency that waiting for a fuller batch may add.


@dataclass(eq=False)
class _QueuedInference:
    request: WorkerRequest
    body: tensors.InferRequest
    arrays: dict[str, NDArray[Any]]
    rows: int
    batch_key: list[Any]  # Requests can share a call only if their keys are equal.
    done_rows: int = 0
    seconds: float = 0.0
    outputs: dict[str, NDArray[Any]] = field(default_factory=dict)  # Filled in part by part.

    @property
    def usage(self) -> dict[str, Any]:
        """The fields of a final message that charge for the parts that have run."""
        return {"usage": {"seconds": self.seconds}} if self.done_rows else {}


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
        shapes = {name: array.shape for name, array in arrays.items()}
        if shapes != self._checked_shapes:
            self._check(function.check(arrays))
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

    def _check(self, arrays: dict[str, Any]) -> None:
        """Each request is checked alone, because two with wrong sizes could have a valid sum."""
        if not self._input_axes:
            self._refuse_oversized(arrays)
        counts = {name: arrays[name].shape[axis] for name, axis in self._input_axes.items()}
        if len(set(counts.values())) > 1:
            listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
            raise LumoraError(f"the inputs must have the same batch size, but {listed}")
        rows = max(counts.values(), default=1)
        for size in {min(rows, self._max_rows), rows % self._max_rows or min(rows, self._max_rows)}:
            self._function.compiled.prepare(*_take(arrays, self._input_axes, 0, size).values())

    def _refuse_oversized(self, arrays: dict[str, Any]) -> None:
        """A request can be split only if its rows are proved independent, so it must fit."""
        function = self._function
        for name, port in function.inputs.items():
            dim = function.dims.get(str(port.shape[0])) if port.shape else None
            if dim and (rows := len(arrays[name])) > dim.max:
                reason = function.batch_refusal or "the model was exported without a batch"
                raise LumoraError(
                    f"the input {name!r} has {rows} rows, but {dim.name} is at most {dim.max}. "
                    f"The request cannot be split, since {reason}: send fewer rows, or export "
                    "the model with --batch"
                )

    def max_wait(self) -> float | None:
        """Wait briefly for the last batch's clients to send again. A lone client never waits."""
        if not self._queue:
            return None
        is_full = self._next_rows(self._queue[0]) == self._max_rows
        if is_full or len(self._queue) >= min(self._expected_requests, self._max_rows):
            return 0.0
        # The waits add up to at most the time of the last step, and each is a part of that.
        remaining = self._last_step_end + self._last_step_seconds - time.monotonic()
        return max(0.0, min(remaining, self._last_step_seconds / 4, _MAX_QUEUE_DELAY_SECONDS))

    def step(self) -> None:
        """Run the oldest request, together with all later ones that can join it."""
        queued, self._queue = self._queue, []
        batch, rows = list[_QueuedInference](), 0
        for item in queued:
            fits = rows + self._next_rows(item) <= self._max_rows
            if item.request.is_cancelled and item.done_rows:
                problem = f"only {item.done_rows} of {item.rows} rows had run at the deadline"
                item.request.fail(ApiError(504, f"{problem}: send fewer at once"), **item.usage)
            elif item.request.is_cancelled:
                item.request.abort()
            elif not batch or (fits and item.batch_key == batch[0].batch_key):
                batch.append(item)
                rows += self._next_rows(item)
            else:
                self._queue.append(item)
        start = time.monotonic()
        if batch:
            self._run(batch)
        self._last_step_end = time.monotonic()
        self._last_step_seconds = self._last_step_end - start
        self._expected_requests = len({*batch, *self._queue})

    def _next_rows(self, item: _QueuedInference) -> int:
        return min(item.rows - item.done_rows, self._max_rows)

    def _run(self, batch: list[_QueuedInference]) -> None:
        counts = [self._next_rows(item) for item in batch]
        parts = [
            _take(item.arrays, self._input_axes, item.done_rows, count)
            for item, count in zip(batch, counts, strict=True)
        ]
        arrays = parts[0]
        if len(batch) > 1:
            for name, axis in self._input_axes.items():
                arrays[name] = np.concatenate([part[name] for part in parts], axis)
        start = time.perf_counter()
        try:
            results = self._function.run(arrays)
        except LumoraError as error:
            # Bisect to find the request at fault, such as for a bad index. Failed calls are free.
            if len(batch) == 1:
                return batch[0].request.fail(error, **batch[0].usage)
            self._run(batch[: len(batch) // 2])
            return self._run(batch[len(batch) // 2 :])
        seconds_per_row, first_row = (time.perf_counter() - start) / sum(counts), 0
        for item, count in zip(batch, counts, strict=True):
            item.seconds += seconds_per_row * count
            try:
                self._store(item, _take(results, self._output_axes, first_row, count), count)
            except ApiError as error:
                item.request.fail(error, **item.usage)
            else:
                self._finish_or_requeue(item, len(batch))
            first_row += count

    def _store(self, item: _QueuedInference, part: dict[str, NDArray[Any]], count: int) -> None:
        """Put the outputs of a request's next `count` rows in their place."""
        first_row, item.done_rows = item.done_rows, item.done_rows + count
        if count == item.rows:
            item.outputs = part
            return
        if not first_row:
            item.outputs = self._allocate_outputs(item, part)
        for name, rows in _take(item.outputs, self._output_axes, first_row, count).items():
            rows[...] = part[name]

    def _allocate_outputs(
        self, item: _QueuedInference, part: dict[str, NDArray[Any]]
    ) -> dict[str, NDArray[Any]]:
        """Room for all rows of the requested outputs, whose other sizes the first part shows."""
        names = [output.name for output in item.body.outputs or ()] or list(part)
        shapes = {name: list(part[name].shape) for name in names}
        for name in shapes.keys() & self._output_axes.keys():
            shapes[name][self._output_axes[name]] = item.rows
        size = sum(prod(shape) * part[name].itemsize for name, shape in shapes.items())
        bound = self._function.dims[str(self._function.batch)].max
        if item.rows > bound:  # Up to its bound, the model itself limits the outputs' size.
            if size > MAX_JOINED_BYTES:
                problem = f"the outputs of {item.rows} rows are over {MAX_JOINED_BYTES // MIB} MiB"
                max_rows = max(bound, item.rows * MAX_JOINED_BYTES // size)
                raise ApiError(413, f"{problem}: send at most {max_rows} rows at once")
            held = sum(x.nbytes for other in self._queue for x in other.outputs.values())
            if held + size > MAX_QUEUED_BYTES:
                raise ApiError(429, "too many large requests are running: try again shortly")
        return {name: np.empty(shape, part[name].dtype) for name, shape in shapes.items()}

    def _finish_or_requeue(self, item: _QueuedInference, batch_size: int) -> None:
        if item.done_rows < item.rows:
            item.request.send(busy=True)
            self._queue.append(item)  # Those that were waiting go first.
            return
        body, headers = tensors.encode(item.body, item.outputs, self._spec.name, self._spec.version)
        observations = {"batch_size": batch_size}
        item.request.finish(body, headers=headers, observations=observations, **item.usage)


def _take(arrays: dict[str, Any], axes: dict[str, int], first: int, count: int) -> dict[str, Any]:
    """Views of `count` rows. An array that has no batch axis is taken whole."""
    rows = slice(first, first + count)
    return {
        name: x[(slice(None),) * axes[name] + (rows,)] if name in axes else x
        for name, x in arrays.items()
    }


def _batch_axes(ports: Any, batch: str | None) -> dict[str, int]:
    """The position of the batch axis in each input or output that has one."""
    return {name: p.shape.index(batch) for name, p in ports.items() if batch and batch in p.shape}
