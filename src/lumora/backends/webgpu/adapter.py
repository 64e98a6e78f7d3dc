"""The adapter, through wgpu: what it offers, and its memory."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import count
from math import prod
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from lumora.backends.gpu.hardware import THREADS, VECTOR_BYTES, WARP, Gpu
from lumora.backends.webgpu.dialect import Dialect
from lumora.errors import LumoraError
from lumora.graph.device_array import HOST, DeviceArray, to_capsule
from lumora.graph.dtypes import Array, DType
from lumora.graph.node import AnyArray
from lumora.storage import digest

_OFFSET_BITS = 40  # Of an address. Those above them number its buffer.
_MULTIPROCESSORS = 16  # No adapter tells how many it has.
_INTEL, _INTEL_SUBGROUP = 0x8086, 8  # Its compiler picks a width for each kernel.
_SUBGROUP_PROBE = """
@group(0) @binding(0) var<storage, read_write> found: u32;
@compute @workgroup_size(256) fn main(@builtin(subgroup_size) size: u32) { found = size; }
"""


@dataclass(eq=False)
class WebArray(DeviceArray):
    """No other library can reach a WebGPU buffer, so each gets a copy on the host."""

    def __dlpack__(self, **options: Any) -> Any:
        return to_capsule(np.asarray(self), **options)


class Adapter:
    def __init__(self, without: frozenset[str]) -> None:
        self.api, chosen = _choose()
        info, limits, features = chosen.info, chosen.limits, set(chosen.features) - without
        self.description = f"{info['device']}, through {info['backend_type']}"
        if "shader-int64" not in features:
            raise LumoraError(f"{self.description} has no 64-bit integers: use another device")
        wanted = sorted(features & {"shader-int64", "shader-f64", "subgroup"})
        sizes = {x: limits[x] for x in limits if "storage" in x or "buffer-size" in x}
        self._device = chosen.request_device_sync(required_features=wanted, required_limits=sizes)
        self._process, self.lock = os.getpid(), threading.RLock()
        self._buffers, self._numbers = WeakValueDictionary[int, Any](), count(1)
        self._most_bytes, is_software = limits["max-buffer-size"], info["adapter_type"] == "CPU"
        self._fence = self.buffer(4)
        warp = self._subgroup_size(info["vendor_id"]) if "subgroup" in features else 1
        self.gpu = Gpu(
            (os.cpu_count() or 1) if is_software else _MULTIPROCESSORS,
            limits["max-compute-workgroup-storage-size"],
            warp=warp,
            copies_ahead=False,
            has_doubles="shader-f64" in features,
        )
        self.dialect = Dialect(
            self.description,
            warp,
            self.gpu.has_doubles,
            min(limits["max-storage-buffer-binding-size"], 1 << 30),
            min(limits["max-storage-buffers-per-shader-stage"], 28),  # Of Metal's 31.
            cuts_loops="llvmpipe" in info["device"],
        )
        self.fingerprint = digest(info["description"], self.gpu, self.dialect)

    @property
    def device(self) -> Any:
        if os.getpid() != self._process:
            raise LumoraError("WebGPU cannot be used after a fork: start processes with 'spawn'")
        return self._device

    def buffer(self, nbytes: int, use: str = "STORAGE") -> Any:
        if nbytes > self._most_bytes - VECTOR_BYTES:
            most = f"{self.description} takes {self._most_bytes:,} in one buffer"
            raise LumoraError(f"{nbytes:,} bytes are wanted, and {most}: use smaller sizes")
        size = max(nbytes + -nbytes % VECTOR_BYTES, VECTOR_BYTES)
        try:
            return self.device.create_buffer(size=size, usage=f"{use} | COPY_SRC | COPY_DST")
        except self.api.GPUError as error:
            raise LumoraError(
                "the GPU is out of memory: free some, or use smaller sizes"
            ) from error

    def empty(self, shape: tuple[int, ...], dtype: DType) -> WebArray:
        number = next(self._numbers)
        self._buffers[number] = buffer = self.buffer(prod(shape) * dtype.itemsize)
        return WebArray(number << _OFFSET_BITS, shape, dtype, (HOST, 0), buffer, self)

    def hold(self, array: AnyArray) -> DeviceArray:
        if isinstance(array, DeviceArray) and array.link is self:
            return array
        held = self.empty(array.shape, array.dtype)
        held[...] = np.asarray(array)
        return held

    def locate(self, address: int) -> tuple[Any, int]:
        return self._buffers[address >> _OFFSET_BITS], address % (1 << _OFFSET_BITS)

    def upload(self, address: int, array: Array) -> None:
        """Copies are of whole words, for which each buffer has room at its end."""
        data = array.reshape(-1).view(np.uint8)
        if data.size:
            padded = np.pad(data, (0, -data.size % 4)) if data.size % 4 else data
            self.device.queue.write_buffer(*self.locate(address), padded)

    def download(self, address: int, array: Array) -> None:
        if nbytes := array.nbytes:
            data = self.read(*self.locate(address), nbytes + -nbytes % 4)
            array.reshape(-1).view(np.uint8)[:] = np.frombuffer(data, np.uint8, nbytes)

    def read(self, buffer: Any, offset: int, nbytes: int) -> Any:
        device = self.device
        with self.lock:
            return device.queue.read_buffer(buffer, offset, nbytes)

    def synchronize(self) -> None:
        self.read(self._fence, 0, 4)

    def seconds(self, launches: Callable[[], object]) -> float:
        self.synchronize()
        start = time.perf_counter()
        launches()
        self.synchronize()
        return time.perf_counter() - start

    def _subgroup_size(self, vendor: int) -> int:
        device = self.device
        stage = {"module": device.create_shader_module(code=_SUBGROUP_PROBE), "entry_point": "main"}
        pipeline = device.create_compute_pipeline(layout="auto", compute=stage)
        entries = [{"binding": 0, "resource": {"buffer": self._fence}}]
        group = device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
        encoder = device.create_command_encoder()
        work = encoder.begin_compute_pass()
        work.set_pipeline(pipeline)
        work.set_bind_group(0, group)
        work.dispatch_workgroups(1)
        work.end()
        device.queue.submit([encoder.finish()])
        size = int(np.frombuffer(self.read(self._fence, 0, 4), np.uint32)[0])
        return min(size, _INTEL_SUBGROUP if vendor == _INTEL else WARP, THREADS)


def _choose() -> tuple[Any, Any]:
    """`WGPUPY_WGPU_ADAPTER_NAME` picks another. OpenGL's has too little to offer."""
    try:
        import wgpu
        from wgpu.backends.wgpu_native.extras import set_instance_extras
    except ImportError as error:
        raise LumoraError(
            "WebGPU support is not installed: pip install 'lumora[webgpu]'"
        ) from error
    try:
        _only_native(set_instance_extras)
        return wgpu, wgpu.gpu.request_adapter_sync(power_preference="high-performance")
    except (RuntimeError, ValueError) as error:
        remedy = "install a Vulkan driver, or use another device"
        raise LumoraError(f"WebGPU has no adapter on this machine: {remedy}") from error


@cache
def _only_native(configure: Callable[..., None]) -> None:
    with suppress(RuntimeError):  # The program has set wgpu up itself.
        configure(backends=["Primary"])


_adapter = cache(Adapter)


def open_adapter() -> Adapter:
    """`LUMORA_WEBGPU_WITHOUT` lists features to leave unused, as `shader-f64` to act as Metal."""
    return _adapter(
        frozenset(os.environ.get("LUMORA_WEBGPU_WITHOUT", "").replace(",", " ").split())
    )
