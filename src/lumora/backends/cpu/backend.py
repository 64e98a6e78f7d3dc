"""The host's processor as a device: it ties this folder's parts to the `Backend` protocol."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any

from lumora.backends.cpu import machine, printer
from lumora.backends.cpu.batches import BackgroundBuilder, BuiltKernel, build_kernels
from lumora.backends.cpu.fitted_costs import FITTED
from lumora.backends.cpu.launcher import CpuLauncher, on_host, thread_pool
from lumora.backends.cpu.memory import zero_bytes
from lumora.backends.cpu.targets import instruction_set, streaming
from lumora.backends.cpu.toolchain import Toolchain, toolchain
from lumora.backends.cpu.weights import packed
from lumora.compiler.backend import Limits, Slots
from lumora.compiler.choices import Chooser
from lumora.compiler.ir import loops, tiles
from lumora.compiler.ir.buffers import Panel
from lumora.compiler.ir.plan import Plan
from lumora.compiler.ir.region import Region
from lumora.compiler.target import Target
from lumora.compiler.tuning import Tuning
from lumora.graph.dtypes import Array, DType
from lumora.graph.index import Var
from lumora.graph.node import AnyArray, Node
from lumora.storage import code_version, digest

if TYPE_CHECKING:
    from lumora.compiler.policy.interface import Policy


class CpuBackend:
    """Tiling, costs and lowering are imported on first use: a warm start needs none of them."""

    name = "cpu"
    has_own_memory = False

    def __init__(self, threads: int | None = None, other: Toolchain | None = None) -> None:
        """With `other`, a cross compiler, kernels are for its processor and for typical caches."""
        self._toolchain, self.threads = other or toolchain(), threads or machine.usable_cores()
        instructions, vector_bytes, registers, dots = instruction_set(self._toolchain.has)
        caches = Target.near_cache, Target.far_cache
        if other is None:
            caches = machine.cache_bytes(1, caches[0]), machine.cache_bytes(2, caches[1])
        target = Target(vector_bytes, registers, self.threads, *caches, dots, has_masks=True)
        self.target = replace(target, **streaming(self._toolchain.has))
        self.description = f"{machine.processor_name()}, {instructions}, {self.threads} threads"
        versions = self._toolchain.fingerprint, code_version("backends/cpu")
        self.fingerprint = digest(self.description, self.target, versions)
        self._background = BackgroundBuilder(self._toolchain)

    @property
    def prior(self) -> Mapping[str, float]:
        return FITTED

    @property
    def policy(self) -> "Policy":
        from lumora.backends.cpu.features import operations_per_element, products_per_element
        from lumora.backends.cpu.policy import CpuPolicy

        rates = Tuning(
            operations_per_element=operations_per_element(self.prior, self.target),
            products_per_element=products_per_element(self.prior, self.target),
        )
        return CpuPolicy(self.target, rates)

    def tile(self, region: Region, choose: Chooser) -> tiles.TileProgram:
        from lumora.compiler.tiling.tiler import tile_region
        from lumora.compiler.tiling.vectorise import VectorTileBuilder

        return tile_region(region, VectorTileBuilder(choose, self.target, self.policy))

    def features(self, program: Any, sizes: Mapping[Var, int], cold: bool) -> Mapping[str, float]:
        from lumora.backends.cpu.features import features

        return features(program, sizes, self.target, cold)

    def lower(self, program: tiles.TileProgram) -> loops.Kernel:
        from lumora.compiler.lowering.lower import lower

        return lower(program)

    def print(self, kernel: loops.Kernel) -> str:
        return printer.print_kernel(kernel)

    def build(self, sources: Sequence[str]) -> tuple[BuiltKernel, ...]:
        """If it raises an error for one source, the others are in the cache all the same."""
        self._background.finish(sources, self.threads)
        return build_kernels(self._toolchain, sources, self.threads)

    def build_ahead(self, sources: Iterable[str]) -> None:
        """Starts on kernels that `build` will be asked for, if there is a core to spare."""
        # A subclass that overrides `build` may not print C.
        if self.threads > 1 and type(self).build is CpuBackend.build:
            self._background.add(sources)

    def load(
        self, plan: Plan, binaries: Any, scratch_bytes: int, memory: Slots, rehearse: bool = False
    ) -> CpuLauncher:
        pool = partial(thread_pool, self._toolchain, self.threads)
        return CpuLauncher(pool, plan, binaries, scratch_bytes, memory)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return zero_bytes(prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    def hold(self, array: AnyArray) -> Array:
        return on_host(array)

    def weights(self, panels: Mapping[Node, Panel | None]) -> dict[Node, Array]:
        return packed(panels)

    def seconds(self, launches: Callable[[], object]) -> float:
        start = time.perf_counter()
        launches()
        return time.perf_counter() - start

    def limits(self) -> Limits:
        from lumora.backends.cpu.limits import measure_limits

        def load(plan: Plan, source: str, memory: Slots) -> CpuLauncher:
            return self.load(plan, self.build([source]), 0, memory)

        return measure_limits(self.target, load, self.seconds)
