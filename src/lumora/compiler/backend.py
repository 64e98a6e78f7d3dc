"""What a device provides: its lowering and costs, a printer, a builder, memory and a launcher."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from lumora.compiler.choices import Chooser
from lumora.compiler.ir.buffers import Panel
from lumora.compiler.ir.loops import Kernel
from lumora.compiler.ir.plan import Plan
from lumora.compiler.ir.region import Region
from lumora.compiler.ir.tiles import TileProgram
from lumora.compiler.target import Target
from lumora.errors import LumoraError
from lumora.graph.dtypes import DType
from lumora.graph.index import Var
from lumora.graph.node import AnyArray, Node
from lumora.storage import code_version, digest

if TYPE_CHECKING:
    from lumora.compiler.policy.interface import Policy

Slots = Sequence[Any]  # Memory for each slot, or None where each call brings it.


class Span(NamedTuple):
    """A worker's time at one kernel's tiles, or waiting for them to be ready, in nanoseconds."""

    worker: int
    kernel: int
    start: int
    end: int
    is_waiting: bool


class Launch(Protocol):
    def __call__(
        self, arrays: Sequence[AnyArray], sizes: Sequence[int], spans: list[Span] | None = None
    ) -> bool:
        """`arrays` fill the slots that each call supplies. Timings are appended to `spans`.

        Returns False if an index was out of range.
        """


class Limits(NamedTuple):
    """The most that a device was measured to do: reading main memory, and float32 arithmetic.

    `dot_rates` has its dot instructions' operations a second, by the name of the operands' type.
    `cached_rates` pairs a few sizes of working set with the bytes a second for rereading them.
    """

    bytes_per_second: float
    flops_per_second: float
    threads: int
    dot_rates: Mapping[str, float] = {}
    cached_rates: Sequence[tuple[int, float]] = ()

    def best_with(self, other: "Limits") -> "Limits":
        """The higher of each figure, from two measurements of one device."""

        def higher(ours: Mapping[Any, float], theirs: Mapping[Any, float]) -> dict[Any, float]:
            return {key: max(ours.get(key, 0), theirs.get(key, 0)) for key in {**ours, **theirs}}

        return Limits(
            max(self.bytes_per_second, other.bytes_per_second),
            max(self.flops_per_second, other.flops_per_second),
            self.threads,
            higher(self.dot_rates, other.dot_rates),
            list(higher(dict(self.cached_rates), dict(other.cached_rates)).items()),
        )

    def bandwidth(self, working_set: int) -> float:
        """The most bytes a second, for reading the same `working_set` bytes again and again."""
        # The rate of the next smaller measured size is an upper bound. A working set of twice the
        # largest measured size is taken to fit in no cache.
        sizes = [size for size, _ in self.cached_rates]
        if not sizes or working_set >= 2 * max(sizes):
            return self.bytes_per_second
        least = max((size for size in sizes if size <= working_set), default=0)
        return max(self.bytes_per_second, *(x for size, x in self.cached_rates if size >= least))

    def peak(self, operands: str) -> float | None:
        """The most operations a second on a type such as "int8". None if that was not measured."""
        if operands == "float32":
            return self.flops_per_second
        # Without a quicker instruction, narrow operands can always be widened.
        rate = self.dot_rates.get(operands, 0.0)
        return max(rate, self.flops_per_second) if self.dot_rates else None


class Backend(Protocol):
    """A device that runs the pipeline's kernels.

    A device that compiles whole graphs by itself, such as XLA or a mesh, has a method `program`
    instead of these, and the pipeline does not run for it: see `runtime/program.py`.
    """

    name: str
    description: str
    fingerprint: str  # Changes with anything that could change a timing or a binary.
    target: Target
    threads: int  # Of the host.
    has_own_memory: bool  # Whether results stay on the device, so that reading one is a transfer.
    prior: Mapping[str, float]  # Nanoseconds for one of each of the `features`.

    @property
    def policy(self) -> "Policy": ...

    def tile(self, region: Region, choose: Chooser) -> TileProgram:
        """Runs `compiler/tiling` with the device's policy, and then any passes of its own."""

    def features(self, program: Any, sizes: Mapping[Var, int], cold: bool) -> Mapping[str, float]:
        """What a tile program asks of the device. If `cold`, weights and states are in no cache."""

    def lower(self, program: Any) -> Kernel: ...

    def print(self, kernel: Kernel) -> str: ...

    def build(self, sources: Sequence[str]) -> Any:
        """The binaries of a plan's kernels, in a form that can be sent to another process."""

    def load(
        self, plan: Plan, binaries: Any, scratch_bytes: int, memory: Slots, rehearse: bool = False
    ) -> Launch:
        """With `rehearse`, it may benchmark its launch modes and keep the fastest."""

    def empty(self, shape: tuple[int, ...], dtype: DType) -> AnyArray: ...

    def hold(self, array: AnyArray) -> AnyArray:
        """Moves `array` to the device, in row-major order. It is copied only if need be."""

    def weights(self, panels: Mapping[Node, Panel | None]) -> Mapping[Node, AnyArray]: ...

    def seconds(self, launches: Callable[[], object]) -> float: ...

    def limits(self) -> Limits: ...


_PLUGIN_GROUP = "lumora.devices"
# Listed here rather than in the package's metadata, which a plain checkout does not have.
_BUILT_IN = {
    name: EntryPoint(name, f"lumora.backends.{backend}", _PLUGIN_GROUP)
    for name, backend in {
        "cpu": "cpu:CpuBackend",
        "cuda": "cuda:CudaBackend",
        "cuda-emulator": "cuda:CudaEmulatorBackend",
        "hip": "hip:HipBackend",
        "hip-emulator-32": "hip:HipEmulator32Backend",
        "hip-emulator-64": "hip:HipEmulator64Backend",
        "webgpu": "webgpu:WebGpuBackend",
        "xla": "xla:XlaBackend",
    }.items()
}


@cache
def installed() -> dict[str, EntryPoint]:
    """The built-in devices, then those of plug-ins. A plug-in cannot take a built-in name."""
    plugins = entry_points(group=_PLUGIN_GROUP)
    return _BUILT_IN | {point.name: point for point in plugins if point.name not in _BUILT_IN}


def open_backend(device: Any, threads: int | None) -> Backend:
    if hasattr(device, "program"):
        return device
    # Looking for plug-ins reads the metadata of every installed package, so it comes second.
    if (point := _BUILT_IN.get(device) or installed().get(device)) is None:
        known = ", ".join([*installed(), "reference"])
        raise LumoraError(f"there is no device {device!r}: choose one of {known}")
    return point.load()(threads)


def machine_key(backend: Backend) -> str:
    """A hash of what a timing depends on: hardware, toolchain, and the passes that make kernels."""
    folders = (f"compiler/{name}" for name in ("ir", "algebra", "policy", "tiling", "lowering"))
    return digest(backend.fingerprint, code_version(*folders))
