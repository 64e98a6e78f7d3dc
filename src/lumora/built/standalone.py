"""Runs a folder from `lumora build`. Each folder has this file as `model.py`: it needs only NumPy.

from model import Model

outputs = Model().run({"x": x})
"""

import ctypes
import hashlib
import json
import math
import operator
import os
import platform
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

FORMAT, VERSION = "lumora-built", 1
DESCRIPTION, FILES, LIBRARY = "model.json", "files", "libmodel.so"
_BAD_INDEX, _NO_MEMORY, _BAD_SIZE = 1, 2, 3  # As in `model.h`.
_MAX_THREADS, _CACHE_LINE = 1024, 64
_COPY_AGAIN = "copy the whole folder again"


class Model:
    """An open folder. Its library is machine code: open only a folder that you trust."""

    _error: type[Exception] = RuntimeError
    _shape_error: type[Exception] = ValueError
    _type_error: type[Exception] = TypeError
    _index_error: type[Exception] = IndexError

    def __init_subclass__(cls, errors: Sequence[type[Exception]] = ()) -> None:
        """A subclass may name four `errors` to raise in place of those above, in their order."""
        if errors:
            cls._error, cls._shape_error, cls._type_error, cls._index_error = errors

    def __init__(
        self, folder: str | os.PathLike[str] = Path(__file__).parent, threads: int | None = None
    ) -> None:
        if threads is not None and threads not in range(1, _MAX_THREADS + 1):
            raise self._error(f"threads must be from 1 to {_MAX_THREADS}, not {threads!r}")
        self.folder = Path(folder).expanduser().resolve()
        self._library = library = self._open_library()
        # Arrays are checked against the library's own copy, since model.json could be edited.
        self.description: dict[str, Any] = json.loads(library.lumora_description())
        self.programs: dict[str, Any] = self.description["programs"]
        if not (handle := library.lumora_open(os.fsencode(self.folder), int(threads or 0))):
            raise self._error(self._last_error())
        self._handle = ctypes.c_void_p(handle)
        self._lock = threading.Lock()
        self._close = weakref.finalize(self, library.lumora_close, self._handle)
        self._close.atexit = False  # A daemon thread may still be in a call.

    def run(self, inputs: Mapping[str, Any], program: str = "main") -> dict[str, Any]:
        """Runs a program on arrays by name, and returns a new array for each output."""
        if program not in self.programs:
            raise self._error(f"there is no program {program!r}: the folder has {[*self.programs]}")
        signature, library = self.programs[program], self._library
        arrays, sizes = self._check_inputs(signature, inputs)
        number, c_sizes = signature["number"], (ctypes.c_int64 * len(sizes))(*sizes)
        outputs = {}
        for position, (name, port) in enumerate(signature["outputs"].items()):
            shape = (ctypes.c_int64 * len(port["shape"]))()
            self._check(library.lumora_output_shape(number, c_sizes, position, shape))
            outputs[name] = _empty(shape[:], _dtype(port["dtype"]))
        self._call(library.lumora_run, number, c_sizes, *map(_pointers, (arrays, outputs.values())))
        return outputs

    def reset(self) -> None:
        """Reset every state to the value that it had in the exported file."""
        self._call(self._library.lumora_reset)

    def close(self) -> None:
        """End the threads and free the memory."""
        with self._lock:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_library(self) -> ctypes.CDLL:
        description, path = self._read_description(), self.folder / LIBRARY
        if (sys.platform, platform.machine()) != ("linux", description.get("architecture")):
            raise self._error(
                f"{self.folder} is for Linux on {description.get('architecture')}, not for "
                f"{platform.system()} on {platform.machine()}: build it again for this machine"
            )
        try:
            # The loader would crash on a library that is cut short.
            if hashlib.sha256(path.read_bytes()).hexdigest() != description.get("library_sha256"):
                raise self._error(f"{path} is damaged or from another build: {_COPY_AGAIN}")
            # `dlopen` caches libraries by path, and would return an earlier build of this folder.
            # So the path is made unique to the file, with its inode's bits as "/" and "./".
            padding = f"{path.stat().st_ino:b}".replace("0", "/").replace("1", "./")
            library = ctypes.CDLL(f"{self.folder}/{padding}{LIBRARY}")
        except OSError as error:
            reason = error.strerror or str(error).rpartition(f"{LIBRARY}: ")[2]
            remedy = _COPY_AGAIN if error.errno else "build it on a system like this one"
            raise self._error(f"cannot load {path} ({reason}): {remedy}") from error
        library.lumora_description.restype = library.lumora_error.restype = ctypes.c_char_p
        library.lumora_open.restype, library.lumora_close.restype = ctypes.c_void_p, None
        return library

    def _read_description(self) -> dict[str, Any]:
        try:
            description = json.loads((self.folder / DESCRIPTION).read_bytes())
        except (OSError, ValueError, RecursionError):
            description = None
        if not isinstance(description, dict) or description.get("format") != FORMAT:
            remedy = "give a folder from `lumora build`"
            raise self._error(f"{self.folder} has no valid {DESCRIPTION}: {remedy}")
        if (version := description.get("version")) != VERSION:
            raise self._error(
                f"{self.folder} has format version {version!r:.20}, and this loader reads "
                f"{VERSION}: build it again, or use the folder's own model.py"
            )
        return description

    def _check_inputs(
        self, signature: Any, inputs: Mapping[str, Any]
    ) -> tuple[list[Any], list[int]]:
        """The arrays in order, and the dynamic sizes that they agree on."""
        if inputs.keys() != signature["inputs"].keys():
            raise self._error(f"the inputs must be {[*signature['inputs']]}, not {[*inputs]}")
        arrays, sizes = [], dict[str, int]()
        for name, port in signature["inputs"].items():
            if port["size"]:
                extents = [(port["size"], self._integer(name, inputs[name]))]
            else:
                arrays.append(self._array(name, port, inputs[name]))
                extents = [*zip(port["shape"], arrays[-1].shape, strict=True)]
            for size, n in extents:
                if isinstance(size, str) and sizes.setdefault(size, n) != n:
                    raise self._shape_error(f"the size {size} is both {sizes[size]} and {n}")
        return arrays, [sizes[name] for name in signature["sizes"]]

    def _integer(self, name: str, value: Any) -> int:
        try:
            return int(np.int64(operator.index(value)))
        except (TypeError, OverflowError):
            raise self._type_error(f"the input {name!r} must be one 64-bit integer") from None

    def _array(self, name: str, port: Any, value: Any) -> Any:
        dtype, shape = _dtype(port["dtype"]), port["shape"]
        try:
            x = np.asarray(value)
            # Numbers and lists take the port's type, unless that would cut off a fraction.
            kinds = {"b": "b", "i": "biu", "u": "biu"}.get(dtype.kind, "biuf")
            if not hasattr(value, "dtype") and x.dtype.kind in kinds:
                x = np.array(value, dtype)
        except (OverflowError, TypeError, ValueError):
            given = f"this {type(value).__name__}"
            raise self._type_error(f"the input {name!r} must be {dtype}, not {given}") from None
        pairs = zip(shape, x.shape, strict=False)
        fits = x.ndim == len(shape) and all(isinstance(a, str) or a == b for a, b in pairs)
        if x.dtype != dtype or not fits:
            error = self._type_error if fits else self._shape_error
            wanted = f"{dtype}[{', '.join(map(str, shape))}]"
            raise error(f"the input {name!r} must be {wanted}, not {x.dtype}{list(x.shape)}")
        if dtype.kind == "b":  # Raw bytes may be any number, where kernels count on 0 or 1.
            x = np.asarray(x.view(np.uint8) != 0)
        return x if x.flags.c_contiguous and x.flags.aligned else x.copy()

    def _call(self, function: Any, *arguments: Any) -> None:
        with self._lock:
            if not self._close.alive:
                raise self._error("the model is closed: open its folder again")
            self._check(function(self._handle, *arguments))

    def _check(self, status: int) -> None:
        if status:
            errors = {_BAD_INDEX: self._index_error, _BAD_SIZE: self._shape_error}
            errors[_NO_MEMORY] = MemoryError
            raise errors.get(status, self._error)(self._last_error())

    def _last_error(self) -> str:
        return self._library.lumora_error().decode(errors="replace")


def _dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes  # NumPy has no such type.

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def _empty(shape: list[int], dtype: np.dtype[Any]) -> Any:
    """An array that starts on a cache line, so that no vector store straddles two."""
    raw = np.empty(math.prod(shape) * dtype.itemsize + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % _CACHE_LINE)


def _pointers(arrays: Any) -> Any:
    return (ctypes.c_void_p * len(arrays))(*(x.ctypes.data for x in arrays))
