"""Opens a WebGPU adapter with wgpu, finds its features and limits, and manages its buffers."""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import count
from math import prod
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from lumora.backends.drivers import OUT_OF_MEMORY, check_not_forked
from lumora.backends.gpu.backend import GpuDevice
from lumora.backends.gpu.hardware import VECTOR_BYTES, WARP, Gpu
from lumora.backends.webgpu import dialect, tuning
from lumora.errors import LumoraError
from lumora.graph.device_array import HOST, DeviceArray, to_capsule
from lumora.graph.dtypes import Array, DType
from lumora.storage import digest

# WebGPU has no addresses, so Lumora makes them up: a buffer's number, then this many offset bits.
_OFFSET_BITS = 40
# Intel's compiler picks a subgroup size for each kernel, so only its smallest can be relied on.
_INTEL, _INTEL_SUBGROUP = 0x8086, 8
_MAX_BINDING_BYTES = 1 << 30  # Kernels compute byte offsets into a binding in 32 bits.
_MAX_BINDINGS = 28  # Metal has 31 buffer slots, not all of which are for storage bindings.
_SUBGROUP_PROBE = """
@group(0) @binding(0) var<storage, read_write> found: u32;
@compute @workgroup_size(256) fn main(@builtin(subgroup_size) size: u32) { found = size; }
"""


@dataclass(eq=False)
class WebGpuArray(DeviceArray):
    """No other library can reach a WebGPU buffer, so each gets a copy on the host."""

    def __dlpack__(self, **options: Any) -> Any:
        return to_capsule(np.asarray(self), **options)


class BufferRange(NamedTuple):
    buffer: Any
    offset: int
    size: int

    def overlaps(self, other: "BufferRange") -> bool:
        end = min(self.offset + self.size, other.offset + other.size)
        return self.buffer is other.buffer and max(self.offset, other.offset) < end


class WebGpuAdapter(GpuDevice):
    """`without` names features to leave unused."""

    def __init__(self, without: frozenset[str]) -> None:
        self.api, adapter = _request_adapter()
        info, limits, features = adapter.info, adapter.limits, set(adapter.features) - without
        self.description = f"{info['device']}, through {info['backend_type']}"
        if "shader-int64" not in features:
            raise LumoraError(f"{self.description} has no 64-bit integers: use another device")
        wanted = sorted(features & {"shader-int64", "shader-f64", "subgroup"})
        sizes = {x: limits[x] for x in limits if "storage" in x or "buffer-size" in x}
        self._device = adapter.request_device_sync(required_features=wanted, required_limits=sizes)
        self._process, self.lock = os.getpid(), threading.RLock()
        self._buffers, self._numbers = WeakValueDictionary[int, Any](), count(1)
        self._max_buffer_bytes = limits["max-buffer-size"]
        self._fence = self.buffer(4)
        warp = self._subgroup_size(info["vendor_id"]) if "subgroup" in features else 1
        self.gpu = Gpu(
            (os.cpu_count() or 1) if info["adapter_type"] == "CPU" else tuning.MULTIPROCESSORS,
            limits["max-compute-workgroup-storage-size"],
            warp=warp,
            has_async_copies=False,
            overlaps_kernels=False,
            has_doubles="shader-f64" in features,
            has_fma=False,  # WGSL lets a driver round the product first.
        )
        self.dialect = dialect.WgslDialect(
            self.description,
            warp,
            self.gpu.has_doubles,
            min(limits["max-storage-buffer-binding-size"], _MAX_BINDING_BYTES),
            min(limits["max-storage-buffers-per-shader-stage"], _MAX_BINDINGS),
            truncates_loops="llvmpipe" in info["device"],
        )
        self.fingerprint = digest(info["description"], self.gpu, self.dialect)

    @property
    def device(self) -> Any:
        check_not_forked("WebGPU", self._process)
        return self._device

    def buffer(self, nbytes: int, use: str = "STORAGE") -> Any:
        if nbytes > self._max_buffer_bytes - VECTOR_BYTES:
            limit = f"{self.description} takes {self._max_buffer_bytes:,} in one buffer"
            raise LumoraError(f"{nbytes:,} bytes are needed, but {limit}: use smaller sizes")
        size = max(nbytes + -nbytes % VECTOR_BYTES, VECTOR_BYTES)
        try:
            return self.device.create_buffer(size=size, usage=f"{use} | COPY_SRC | COPY_DST")
        except self.api.GPUError as error:
            raise LumoraError(OUT_OF_MEMORY) from error

    def pipeline(self, source: str, layout: Any) -> Any:
        stage = {"module": self.device.create_shader_module(code=source), "entry_point": "main"}
        return self.device.create_compute_pipeline(layout=layout, compute=stage)

    def bind_group(self, layout: Any, ranges: Sequence[BufferRange]) -> Any:
        entries = [{"binding": i, "resource": x._asdict()} for i, x in enumerate(ranges)]
        return self.device.create_bind_group(layout=layout, entries=entries)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> WebGpuArray:
        number = next(self._numbers)
        self._buffers[number] = buffer = self.buffer(prod(shape) * dtype.itemsize)
        return WebGpuArray(number << _OFFSET_BITS, shape, dtype, (HOST, 0), buffer, self)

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
        device = self.device  # After a fork this fails, whereas the lock might never be released.
        with self.lock:
            return device.queue.read_buffer(buffer, offset, nbytes)

    def synchronize(self) -> None:
        self.read(self._fence, 0, 4)  # A read waits for all earlier work.

    def _subgroup_size(self, vendor: int) -> int:
        """Runs a kernel to find it, since the adapter does not report it."""
        pipeline = self.pipeline(_SUBGROUP_PROBE, "auto")
        group = self.bind_group(pipeline.get_bind_group_layout(0), [BufferRange(self._fence, 0, 4)])
        encoder = self.device.create_command_encoder()
        work = encoder.begin_compute_pass()
        work.set_pipeline(pipeline)
        work.set_bind_group(0, group)
        work.dispatch_workgroups(1)
        work.end()
        self.device.queue.submit([encoder.finish()])
        size = int(np.frombuffer(self.read(self._fence, 0, 4), np.uint32)[0])
        return min(size, _INTEL_SUBGROUP if vendor == _INTEL else WARP)


def _request_adapter() -> tuple[Any, Any]:
    """The wgpu module, and its fastest adapter or the one in `WGPUPY_WGPU_ADAPTER_NAME`."""
    try:
        import wgpu
        from wgpu.backends.wgpu_native.extras import set_instance_extras
    except ImportError as error:
        remedy = "pip install wgpu"
        raise LumoraError(f"WebGPU support is not installed: {remedy}") from error
    try:
        with suppress(RuntimeError):  # wgpu has been set up already.
            set_instance_extras(backends=["Primary"])  # Not OpenGL, which has too few features.
        return wgpu, wgpu.gpu.request_adapter_sync(power_preference="high-performance")
    except (RuntimeError, ValueError) as error:
        remedy = "install a Vulkan driver, or use another device"
        raise LumoraError(f"WebGPU has no adapter on this machine: {remedy}") from error


_adapter = cache(WebGpuAdapter)


def open_adapter() -> WebGpuAdapter:
    """`LUMORA_WEBGPU_WITHOUT` lists features to leave unused, as `shader-f64` to act as Metal."""
    without = os.environ.get("LUMORA_WEBGPU_WITHOUT", "").replace(",", " ").split()
    return _adapter(frozenset(without))
