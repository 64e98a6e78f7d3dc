"""The part of the `Backend` protocol that all GPUs share: tiling, costs, lowering and weights."""

import hashlib
import os
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakValueDictionary

import numpy as np

from lumora.backends.gpu import hardware, tuning
from lumora.backends.gpu.features import PRIOR, features
from lumora.backends.gpu.program import GpuProgram
from lumora.compiler.choices import Chooser
from lumora.compiler.ir.buffers import Panel
from lumora.compiler.ir.loops import Kernel
from lumora.compiler.ir.region import Region
from lumora.compiler.target import Target
from lumora.graph.device_array import DeviceArray, DeviceLink
from lumora.graph.dtypes import DType, raw_bytes
from lumora.graph.index import Var
from lumora.graph.node import AnyArray, Node
from lumora.storage import code_version, digest, mapping

if TYPE_CHECKING:
    from lumora.backends.gpu.policy import GpuPolicy

_REGISTERS = 255  # The most that one thread can have.
_MAX_HOST_THREADS = 16  # They only run compilers, so more would gain little.
_uploaded: WeakValueDictionary[Any, DeviceArray] = WeakValueDictionary()


class GpuDevice(DeviceLink, Protocol):
    """A GPU, or its emulator, as a vendor's API presents it."""

    description: str
    fingerprint: str
    gpu: hardware.Gpu

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray: ...

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        return self.hold(np.zeros(shape, dtype))

    def total_memory(self) -> int | None:
        """The device's memory in bytes, or None if the API does not report it."""
        return None

    def hold(self, array: AnyArray) -> DeviceArray:
        """`array` on this device. Any copy goes through the host."""
        if isinstance(array, DeviceArray) and array.link is self:
            return array
        copy = self.empty(array.shape, array.dtype)
        copy[...] = np.asarray(array)
        return copy

    def seconds(self, launches: Callable[[], object]) -> float:
        """Times `launches` with the host's clock. A device with its own timers overrides this."""
        self.synchronize()
        start = time.perf_counter()
        launches()
        self.synchronize()
        return time.perf_counter() - start


class GpuBackend:
    """A subclass adds `print`, `build`, `load` and `limits`.

    `folders` hold the subclass's source, which is hashed into the fingerprint.
    Tiling and lowering are imported on first use: a warm start needs neither.
    """

    prior: Mapping[str, float] = PRIOR
    has_own_memory = True

    def __init__(self, device: GpuDevice, threads: int | None, *folders: str) -> None:
        self.threads = threads or min(os.cpu_count() or 1, _MAX_HOST_THREADS)
        self.device, self.gpu, self.description = device, device.gpu, device.description
        workers = tuning.BLOCKS_PER_MULTIPROCESSOR * self.gpu.multiprocessors
        self.target = Target(hardware.VECTOR_BYTES, _REGISTERS, workers, has_panels=False)
        self.fingerprint = digest(device.fingerprint, code_version("backends/gpu", *folders))

    @property
    def policy(self) -> "GpuPolicy":
        from lumora.backends.gpu.policy import GpuPolicy

        return GpuPolicy(self.target, tuning.SHARED, self.gpu)

    def tile(self, region: Region, choose: Chooser) -> GpuProgram:
        from lumora.backends.gpu.pipeline import tile_for_gpu

        return tile_for_gpu(region, choose, self.policy)

    def features(self, program: Any, sizes: Mapping[Var, int], cold: bool) -> Mapping[str, float]:
        return features(program, sizes, cold)

    def lower(self, program: GpuProgram) -> Kernel:
        from lumora.backends.gpu.lowering import lower

        return lower(program)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        return self.device.empty(shape, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        return self.device.zeros(shape, dtype)

    @property
    def memory_bytes(self) -> int | None:
        return self.device.total_memory()

    def hold(self, array: AnyArray) -> DeviceArray:
        return self.device.hold(array)

    def weights(self, panels: Mapping[Node, Panel | None]) -> dict[Node, DeviceArray]:
        """Uploads each weight. Programs that have the same values share one copy."""
        uploaded = {}
        for node in panels:
            array = node.attr.array
            content = mapping.file_origin(array) or hashlib.sha1(raw_bytes(array)).digest()
            key = self.device, content, array.shape, array.dtype
            found = _uploaded.get(key)
            uploaded[node] = _uploaded[key] = self.hold(array) if found is None else found
        return uploaded

    def seconds(self, launches: Callable[[], object]) -> float:
        return self.device.seconds(launches)
