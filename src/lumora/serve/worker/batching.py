"""Serving a function: requests that differ only in their rows share one call."""

import time
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lumora.errors import LumoraError
from lumora.formats import Function
from lumora.serve.interface import Spec
from lumora.serve.worker import tensors
from lumora.serve.worker.jobs import Job

_MOST_WAIT_SECONDS = 0.005


class _Waiting(NamedTuple):
    job: Job
    request: tensors.Request
    arrays: dict[str, NDArray[Any]]
    rows: int
    rest: list[Any]  # All else about the inputs. Only equals can share a call.


class Batcher:
    def __init__(self, function: Function, spec: Spec) -> None:
        self._function, self._spec, batch = function, spec, function.batch
        self._most_rows = min(function.dims[batch].max, spec.most_batch) if batch else 1
        self._input_axes, self._output_axes = (
            {name: x.shape.index(batch) for name, x in ports.items() if batch and batch in x.shape}
            for ports in (function.inputs, function.outputs)
        )
        self._queue: list[_Waiting] = []
        self._last_shapes: Any = None
        self._expected, self._last_seconds, self._last_end = 0, 0.0, 0.0
        self.description: dict[str, Any] = {
            "routes": ["infer"],
            "batch": batch,
            "batch_refusal": function.batch_refusal,
            "inputs": tensors.described(function.inputs),
            "outputs": tensors.described(function.outputs),
        }

    def submit(self, job: Job) -> None:
        function = self._function
        request, arrays = tensors.decode(job.payload, job.fields, function.inputs)
        for name, count in Counter(x.name for x in request.outputs or ()).items():
            if name not in function.outputs or count > 1:
                known = ", ".join(function.outputs)
                raise LumoraError(f"cannot give the output {name[:80]!r}: ask once for {known}")
        # Sizes that are wrong in each of two requests could be right in their sum.
        shapes = {name: x.shape for name, x in arrays.items()}
        if shapes != self._last_shapes:
            function.compiled.prepare(*function.check(arrays).values())
            self._last_shapes = shapes
        rows, rest = 1, list[Any]()
        for name, x in sorted(arrays.items()):
            if (axis := self._input_axes.get(name)) is None:
                rest.append((x.shape, x.tobytes() if function.batch else b""))
            else:
                rows = x.shape[axis]
                rest.append(x.shape[:axis] + x.shape[axis + 1 :])
        self._queue.append(_Waiting(job, request, arrays, rows, rest))

    def patience(self) -> float | None:
        """Callers who were just answered tend to be back soon. A lone one never waits."""
        if not self._queue:
            return None
        if len(self._queue) >= min(self._expected, self._most_rows):
            return 0.0
        left = self._last_end + self._last_seconds - time.monotonic()
        return max(0.0, min(left, self._last_seconds / 4, _MOST_WAIT_SECONDS))

    def step(self) -> None:
        batch, left, rows = list[_Waiting](), [], 0
        for x in self._queue:
            if x.job.is_cancelled:
                x.job.give_up()
            elif not batch or (rows + x.rows <= self._most_rows and x.rest == batch[0].rest):
                batch.append(x)
                rows += x.rows
            else:
                left.append(x)
        self._queue, start = left, time.monotonic()
        if batch:
            self._run(batch)
        self._last_end = time.monotonic()
        self._last_seconds = self._last_end - start
        self._expected = len(batch) + len(left)

    def _run(self, batch: list[_Waiting]) -> None:
        arrays = dict(batch[0].arrays)
        for name, axis in self._input_axes.items() if len(batch) > 1 else ():
            arrays[name] = np.concatenate([x.arrays[name] for x in batch], axis)
        try:
            start = time.perf_counter()
            results = self._function.run(arrays)
            seconds = time.perf_counter() - start
        except LumoraError as error:
            # Halving finds the request with the bad index. Nobody pays for a call that failed.
            if len(batch) == 1:
                return batch[0].job.refuse(error)
            self._run(batch[: len(batch) // 2])
            return self._run(batch[len(batch) // 2 :])
        total, end = sum(x.rows for x in batch), 0
        for x in batch:
            rows, own = slice(end, end := end + x.rows), dict(results)
            for name, axis in self._output_axes.items():
                own[name] = results[name][(slice(None),) * axis + (rows,)]
            body, headers = tensors.encode(x.request, own, self._spec.name, self._spec.version)
            used = {"seconds": seconds * x.rows / total}
            x.job.finish(body, headers=headers, used=used, observed={"batch": len(batch)})
