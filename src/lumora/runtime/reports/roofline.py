"""Roofline analysis: whether arithmetic, memory, a cache or launch overhead bounds a kernel."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

from lumora.compiler.backend import Backend, Limits, open_backend
from lumora.compiler.choices import Choices, FusionChoices
from lumora.compiler.compilation import Compilation
from lumora.compiler.pipeline import Pipeline
from lumora.graph import dtypes, primitives
from lumora.graph.index import Var
from lumora.graph.node import Graph
from lumora.runtime.reports.harness import Harness, harness_for
from lumora.runtime.reports.kernel_report import KernelReport
from lumora.runtime.reports.timing import COLD_BYTES, MAX_COPIES, time_kernel
from lumora.storage import cache_entry, digest
from lumora.storage.cache import read_cached_json, write_cached_json

ARITHMETIC, MEMORY, CACHE, LAUNCH = "arithmetic", "main memory", "cache", "launch overhead"
# Two timings of one thing differ by this factor, so a smaller gap between them means nothing.
NOISE = 1.25
PEAK_NOISE = 1.05  # The limits of arithmetic and main memory are steadier.
_ROW = 1024  # The floats in a row of a probe's operand.
_ROW_BYTES = 4 * _ROW
_ROWS = Var("rows", 1, COLD_BYTES // _ROW_BYTES)


class Roofs(Protocol):
    limits: Limits

    def empty_run_seconds(self) -> float:
        """The launch overhead: the time of a kernel that does almost nothing."""

    def streaming_rate(self, nbytes: int) -> float:
        """Bytes a second, when the same `nbytes` are streamed again and again."""


def with_timings(kernels: Sequence[KernelReport], limits: Limits) -> list[KernelReport]:
    """`kernels` with their bounds. Those that the search has not measured are timed now."""
    harnesses = [Harness.from_json(kernel.harness) for kernel in kernels]
    backend = open_backend(harnesses[0].device, harnesses[0].threads)
    sources = [x for k, own in zip(kernels, harnesses, strict=True) for x in own.sources(k.source)]
    binaries, roofs = backend.build(sources), _MeasuredRoofs(backend, limits)
    timed, first_kernel = [], 0
    for kernel, harness in zip(kernels, harnesses, strict=True):
        seconds = kernel.seconds
        if not kernel.measured:
            seconds = time_kernel(backend, harness, binaries, first_kernel)
        timed.append((replace(kernel, seconds=seconds, measured=True), harness.cold_bytes))
        first_kernel += kernel.phases
    # Limits that were measured on a busy machine are too low, and would flatter every kernel.
    if any(_exceeds(roofs.limits, kernel, cold_bytes) for kernel, cold_bytes in timed):
        roofs.measure_limits_again()
    return [with_bound(kernel, cold_bytes, roofs) for kernel, cold_bytes in timed]


def _exceeds(limits: Limits, kernel: KernelReport, cold_bytes: int) -> bool:
    is_plain = kernel.peak_multiple == 1 and not kernel.skips_by_data
    arithmetic = kernel.flops / limits.flops_per_second if is_plain else 0.0
    # Fewer bytes than this stay in a cache, however many copies of them the timing goes through.
    is_cold = cold_bytes * MAX_COPIES >= COLD_BYTES
    return kernel.seconds < max(arithmetic, cold_bytes * is_cold / limits.bytes_per_second)


def _peak(limits: Limits, group: int) -> float:
    """Operations a second, for an instruction that does `group` multiply-adds in each lane."""
    types = {2: ("int16", "bfloat16"), 4: ("int8",)}.get(group, ())
    measured = [limits.dot_rates[name] for name in types if name in limits.dot_rates]
    return max(measured, default=group * limits.flops_per_second)


def with_bound(kernel: KernelReport, cold_bytes: int, roofs: Roofs) -> KernelReport:
    """The bound is the resource that would take longest at its peak rate."""
    limits, seconds = roofs.limits, kernel.seconds
    from_memory, cached_bytes = cold_bytes / limits.bytes_per_second, kernel.bytes - cold_bytes
    if from_memory > seconds * NOISE:  # Then its weights did stay in a cache.
        from_memory, cached_bytes = 0.0, kernel.bytes
    cache_rate = roofs.streaming_rate(cached_bytes) if 0 < cached_bytes < COLD_BYTES else 0.0
    fits_in_cache = cache_rate > limits.bytes_per_second * NOISE
    if not fits_in_cache and kernel.bytes / limits.bytes_per_second <= seconds * NOISE:
        from_memory, cached_bytes = kernel.bytes / limits.bytes_per_second, 0
    times = {
        ARITHMETIC: kernel.flops / _peak(limits, kernel.peak_multiple or 1),
        MEMORY: from_memory,
        CACHE: cached_bytes / max(cache_rate, limits.bytes_per_second),
        LAUNCH: roofs.empty_run_seconds() * kernel.phases,
    }
    bound = max(times, key=times.__getitem__)
    # If a kernel is clearly faster than a roof allows, that roof does not apply to it.
    is_unknown = (
        times[bound] > seconds * (NOISE if bound == CACHE else PEAK_NOISE) and bound != LAUNCH
    )
    is_unknown |= bound == ARITHMETIC and kernel.peak_multiple is None
    nearness = None if is_unknown else min(times[bound] / seconds, 1.0)
    return replace(kernel, bound=bound, nearness=nearness)


class _MeasuredRoofs:
    """Times two simple kernels on the device, and caches each figure."""

    def __init__(self, backend: Backend, limits: Limits) -> None:
        self.backend = backend
        self.limits = Limits(*read_cached_json(self._path("best")) or limits)

    def measure_limits_again(self) -> None:
        self.limits = self.limits.best_with(self.backend.limits())
        write_cached_json(self._path("best"), self.limits)

    def empty_run_seconds(self) -> float:
        return self._cached("empty", lambda: self._probe(0, rows=1))

    def streaming_rate(self, nbytes: int) -> float:
        rows = 1 << max((nbytes // _ROW_BYTES).bit_length() - 1, 1)  # Rounded down: a higher roof.

        def measure() -> float:
            seconds = min(self._probe(0, rows), self._probe(1, rows // 2))
            # Launch overhead has its own roof, so it is subtracted, but never more than 3/4.
            return rows * _ROW_BYTES / max(seconds - self.empty_run_seconds(), seconds / 4)

        return self._cached(f"stream{rows}", measure)

    def _path(self, name: str) -> Path:
        return cache_entry("plans", digest(self.backend.fingerprint, "roof", name), ".json")

    def _cached(self, name: str, measure: Callable[[], float]) -> float:
        path = self._path(name)
        (figure,) = read_cached_json(path) or write_cached_json(path, [measure()])
        return figure

    @cached_property
    def _probes(self) -> list[Compilation]:
        """A sum of each row, which only reads, and a doubling, which writes as much as it reads."""
        x = primitives.placeholder(dtypes.float32, (_ROWS.index, _ROW))
        results = primitives.reduce("sum", x, [1]), primitives.elementwise("add", x, x)
        pipelines = (Pipeline(Graph((x,), (y,)), {_ROWS: 1}, self.backend) for y in results)
        defaults = Choices(FusionChoices(), defaultdict(dict))
        return [pipeline.compile(defaults) for pipeline in pipelines]

    def _probe(self, which: int, rows: int) -> float:
        executable, (tiled,) = self._probes[which].executable, self._probes[which].tiled
        harness = harness_for(
            self.backend, executable, tiled, executable.sources, {_ROWS: rows}, {}
        )
        return time_kernel(self.backend, harness, self.backend.build(executable.sources), 0)
