"""An array in a device's memory, and its exchange with other libraries through DLPack."""

from __future__ import annotations

import ctypes
import weakref
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from string import digits
from types import SimpleNamespace
from typing import Any, Protocol

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from lumora.errors import DTypeError, LumoraError

HOST, CUDA, ROCM = 1, 2, 10  # DLPack's device types.
_DEFAULT_STREAM = 1  # DLPack's name for the stream on which all launches are ordered.
_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}


class DeviceLink(Protocol):
    """Copies between the host and one device."""

    def upload(self, address: int, array: NDArray[Any]) -> None: ...

    def download(self, address: int, array: NDArray[Any]) -> None: ...

    def synchronize(self) -> None: ...

    def wait_for_other_streams(self) -> None:
        """Order Lumora's later work, frees included, after all that other libraries have queued.

        There is nothing to do on a device that they cannot queue work on.
        """


class _DLTensor(ctypes.Structure):
    """DLPack's `DLTensor`, with which the content of an unversioned capsule begins."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(eq=False)
class DeviceArray:
    """An array in a device's memory.

    `device` is DLPack's (type, number). `owner` keeps the memory alive, and `link` copies to and
    from it. `strides` count elements; None means row-major.
    """

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    device: tuple[int, int]
    owner: Any
    link: DeviceLink | None = None
    strides: tuple[int, ...] | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> DeviceArray:
        """The rows from `rows.start` on."""
        address = self.address + self.nbytes // len(self) * rows.start
        return replace(self, address=address, shape=(len(self) - rows.start, *self.shape[1:]))

    def __setitem__(self, ellipsis: Any, values: NDArray[Any]) -> None:
        """Only `array[...] = values` is supported."""
        whole = np.broadcast_to(values, self.shape)
        self._link().upload(self.address, np.ascontiguousarray(whole, self.dtype))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if self.strides is None:
            array = np.empty(self.shape, self.dtype)
            self._link().download(self.address, array)
            return np.asarray(array, dtype)
        # Download the whole span that the strides cover. Negative ones reach before the address.
        ends = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        before, item = -sum(min(end, 0) for end in ends), self.dtype.itemsize
        whole = np.empty(sum(map(abs, ends)) + 1, self.dtype)
        self._link().download(self.address - before * item, whole)
        steps = [step * item for step in self.strides]
        return np.asarray(np.ndarray(self.shape, self.dtype, whole, before * item, steps), dtype)

    def _link(self) -> DeviceLink:
        if self.link is None:
            raise LumoraError("an argument is on a GPU: move it, or compile with device='cuda'")
        return self.link

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        if options.get("dl_device") not in (None, self.device) or options.get("copy"):
            return to_capsule(np.asarray(self), **options)
        if stream not in (None, _DEFAULT_STREAM, -1):  # With -1 the consumer asks for no wait.
            self._link().synchronize()
        # NumPy makes the capsule and frees it. It never looks at what the address holds.
        layout = {"data": (self.address, False), "shape": self.shape, "version": 3}
        layout["typestr"] = f"<u{self.dtype.itemsize}"
        exported = np.asarray(SimpleNamespace(__array_interface__=layout))
        weakref.finalize(exported, self._end_export).atexit = False  # This keeps `self` alive.
        capsule = exported.__dlpack__()
        tensor = _open_capsule(capsule, b"dltensor").contents
        tensor.device[:], tensor.code = self.device, _TYPE_CODES[self.dtype.name.rstrip(digits)]
        return capsule

    def _end_export(self) -> None:
        """The other library has let go, but kernels that it has queued may still read the array.

        They may be on any stream, not only the one that it named: PyTorch's `record_stream` does
        nothing for memory that PyTorch did not allocate.
        """
        with suppress(LumoraError):  # After a fork or a fault, nothing is running.
            self._link().wait_for_other_streams()


def to_array(value: Any) -> NDArray[Any]:
    """A NumPy view, in native byte order, of a NumPy, Lumora or DLPack array."""
    array = _from_host(value) if _is_foreign(value) else np.asarray(value)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def to_memory(value: Any) -> NDArray[Any] | DeviceArray:
    """Like `to_array`, but an array on a device stays there, as a `DeviceArray`."""
    if _is_foreign(value) and value.__dlpack_device__()[0] == CUDA:
        return borrow(value)
    return getattr(value, "__device_array__", None) or to_array(value)


def _is_foreign(value: Any) -> bool:
    """Whether `value` is neither NumPy's nor Lumora's, and so must be read through DLPack."""
    return not isinstance(value, np.ndarray | np.generic) and not hasattr(value, "__device_array__")


def _from_host(value: Any) -> NDArray[Any]:
    """A view of another library's array. NumPy lacks bfloat16, so that travels as its bits."""
    device: Any = "cpu" if value.__dlpack_device__()[0] == CUDA else None
    if not str(getattr(value, "dtype", "")).endswith("bfloat16"):
        return np.from_dlpack(value, device=device)

    def as_bits(**options: Any) -> Any:
        capsule = value.__dlpack__(**{"dl_device": (HOST, 0)} if device else {})
        _open_capsule(capsule, b"dltensor").contents.code = _TYPE_CODES["uint"]
        return capsule

    return np.from_dlpack(SimpleNamespace(__dlpack__=as_bits)).view(ml_dtypes.bfloat16)


def to_capsule(array: NDArray[Any] | DeviceArray, **options: Any) -> Any:
    """A DLPack capsule of `array`. Its consumer may write to it, so a read-only one is copied."""
    if isinstance(array, DeviceArray):
        return array.__dlpack__(**options)
    array = np.require(array, None, "W")
    if array.dtype != ml_dtypes.bfloat16:
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options | {"max_version": None})
    _open_capsule(capsule, b"dltensor").contents.code = _TYPE_CODES["bfloat"]
    return capsule


def borrow(value: Any) -> DeviceArray:
    """A view of another library's GPU array. Work pending on it is ordered before Lumora's."""
    capsule = value.__dlpack__(stream=_DEFAULT_STREAM)  # Never marked as used, it frees itself.
    tensor = _open_capsule(capsule, b"dltensor").contents
    kind = next((name for name, code in _TYPE_CODES.items() if code == tensor.code), None)
    if kind is None or tensor.lanes != 1:
        raise DTypeError(f"cannot take an array of {getattr(value, 'dtype', 'this type')}")
    name = kind if kind == "bool" else f"{kind}{tensor.bits}"
    dtype = np.dtype(ml_dtypes.bfloat16 if kind == "bfloat" else name)
    shape = tuple(tensor.shape[: tensor.ndim])
    address, device = tensor.data + tensor.byte_offset, (tensor.device[0], tensor.device[1])
    array = DeviceArray(address, shape, dtype, device, capsule)
    if tensor.strides and all(shape):
        strides = tuple(tensor.strides[: tensor.ndim])
        if any(strides[i] != prod(shape[i + 1 :]) for i, size in enumerate(shape) if size > 1):
            array.strides = strides
    return array
