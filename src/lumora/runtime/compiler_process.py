"""Compiles a large model in a child process, which leaves the plan and the kernels in the cache.

Compiling a language model grows Python's heap by over 100 MB. Objects that outlive the compile are
scattered through it, so a process gives that memory back only by ending.
"""

import io
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from lumora.compiler.processes import exit_with_parent, start_module
from lumora.errors import LumoraError
from lumora.graph.device_array import DeviceArray
from lumora.graph.dtypes import Array
from lumora.graph.node import Graph, Node, Weight, make
from lumora.graph.tensor import State
from lumora.runtime.garbage import with_less_garbage_collection
from lumora.storage.mapping import FileStamp, MappedFile, base_array, mapped_file

# Weights that are not in a mapped file must be copied. More would take the memory that is saved.
MAX_COPIED_BYTES = 64 << 20


def run_in_child(function: Callable[..., None], *arguments: Any) -> None:
    """For a function that only fills the cache. If it fails, the caller must do the work itself."""
    try:
        job = pickled((function, arguments))
        child = start_module(__name__, stdin=subprocess.PIPE)
    except (pickle.PicklingError, RecursionError, OSError):
        return
    try:
        child.communicate(job)
    except KeyboardInterrupt:
        child.send_signal(signal.SIGINT)  # An interrupted search keeps what it has found.
        child.wait()
        raise


def pickled(value: Any) -> bytes:
    """Graphs in `value` refer to mapped weights by their files, and lose their states' values."""
    file = io.BytesIO()
    _GraphPickler(file).dump(value)
    return file.getvalue()


class _GraphPickler(pickle.Pickler):
    _copied_bytes = 0

    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, Graph):  # Its nodes go first, in order, so that pickling does not recurse.
            return _graph, (x.nodes(), [getattr(x, field.name) for field in fields(x)])
        if isinstance(x, Node):
            return make, (x.op, x.inputs, x.dtype, x.shape, x.attr, x.line)
        if isinstance(x, State):
            return State, (0,)
        if type(x) is Weight:
            return Weight, (x.data,)
        if isinstance(x, DeviceArray):
            raise pickle.PicklingError("a weight is on a device")
        return self._reduce_array(x) if isinstance(x, np.ndarray) else NotImplemented

    def _reduce_array(self, x: Array) -> Any:
        if x.size and (file := mapped_file(x)) is not None:
            offset = x.ctypes.data - base_array(x).ctypes.data
            return _view, (file.path, file.stamp, x.shape, x.dtype, offset, x.strides)
        self._copied_bytes += x.nbytes
        if self._copied_bytes > MAX_COPIED_BYTES:
            raise pickle.PicklingError("too many weights are not in a mapped file")
        return NotImplemented


def _graph(nodes: list[Node], values: list[Any]) -> Graph:
    return Graph(*values)


def _view(
    path: Path,
    stamp: FileStamp,
    shape: tuple[int, ...],
    dtype: Any,
    offset: int,
    strides: tuple[int, ...],
) -> Array:
    return np.ndarray(shape, dtype, _mapping(path, stamp), offset, strides)


@cache
def _mapping(path: Path, stamp: FileStamp) -> Array:
    file = MappedFile.open(path)
    if file.stamp != stamp:
        raise LumoraError(f"{path} is not the file that was loaded")
    return file.array()


def _run(job: bytes) -> None:
    function, arguments = pickle.loads(job)
    function(*arguments)


if __name__ == "__main__":
    exit_with_parent(int(sys.argv[1]))
    with suppress(LumoraError, OSError, KeyboardInterrupt):  # The parent will meet it too.
        with_less_garbage_collection(_run)(sys.stdin.buffer.read())
