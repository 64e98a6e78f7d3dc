"""What all GPUs share as devices: tiles for blocks of threads, their costs, and their weights."""

import hashlib
import os
from collections.abc import Callable, Mapping
from typing import Any, Protocol
from weakref import WeakValueDictionary

from lumora.backends.gpu.features import PRIOR, Features, features
from lumora.backends.gpu.hardware import VECTOR_BYTES, Gpu
from lumora.backends.gpu.lowering import lower
from lumora.backends.gpu.placement import place
from lumora.backends.gpu.program import BlockProgram
from lumora.backends.gpu.tiler import BlockTiler
from lumora.compiler.choices import Chooser
from lumora.compiler.ir.expr import Panel, Region
from lumora.compiler.ir.loops import Kernel
from lumora.compiler.target import Target
from lumora.graph.device_array import DeviceArray
from lumora.graph.dtypes import DType, raw_bytes
from lumora.graph.index import Var
from lumora.graph.node import AnyArray, Node
from lumora.storage import code_version, digest, file_origin

_PART_SIZES = (32, 64, 128, 256, 1024, 4096, 65536)
_uploaded: WeakValueDictionary[Any, DeviceArray] = WeakValueDictionary()


class Hardware(Protocol):
    description: str
    fingerprint: str
    gpu: Gpu

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray: ...

    def seconds(self, launches: Callable[[], object]) -> float: ...


class GpuBackend:
    """A back end adds `print`, `build`, `load`, `hold` and `limits`. `folders` have its source."""

    prior: Mapping[str, float] = PRIOR

    def __init__(self, hardware: Hardware, threads: int | None, *folders: str) -> None:
        self._hardware, self.threads = hardware, threads or min(os.cpu_count() or 1, 16)
        self.gpu, self.description = hardware.gpu, hardware.description
        workers = 2 * self.gpu.multiprocessors
        self.target = Target(
            VECTOR_BYTES, 255, workers, part_sizes=_PART_SIZES, light=8192, has_panels=False
        )
        version = code_version("backends/gpu", *folders)
        self.fingerprint = digest(hardware.fingerprint, version)

    def tile(self, region: Region, choose: Chooser) -> BlockProgram:
        return place(region, BlockTiler(choose, self.target, gpu=self.gpu))

    def features(self, program: BlockProgram, sizes: Mapping[Var, int], cold: bool) -> Features:
        return features(program, sizes, self.gpu, cold)

    def lower(self, program: BlockProgram) -> Kernel:
        return lower(program)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        return self._hardware.empty(shape, dtype)

    def hold(self, array: AnyArray) -> DeviceArray:
        raise NotImplementedError

    def weights(self, panels: Mapping[Node, Panel | None]) -> dict[Node, DeviceArray]:
        """Programs that find the same values share one copy."""
        held = {}
        for node in panels:
            array = node.attr.array
            content = file_origin(array) or hashlib.sha1(raw_bytes(array)).digest()
            key = self._hardware, content, array.shape, array.dtype
            found = _uploaded.get(key)
            held[node] = _uploaded[key] = self.hold(array) if found is None else found
        return held

    def seconds(self, launches: Callable[[], object]) -> float:
        return self._hardware.seconds(launches)
