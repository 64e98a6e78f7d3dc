"""Builds a region's candidates as programs of their own, many in one run of the compiler."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from math import ceil, prod
from typing import Any

from lumora.compiler.compilation import TiledRegion
from lumora.compiler.executable import Executable
from lumora.compiler.planning.steps import KernelCall, Storage
from lumora.compiler.search.benchmark import Trial
from lumora.compiler.search.candidates import KernelCandidate, ScheduleSpace
from lumora.compiler.search.context import SearchContext
from lumora.graph import index as ix
from lumora.storage import digest

EXCERPT_SECONDS = 3e-3  # Tiles that take this long meet the caches much as the whole kernel does.
MAX_EXCERPT_SHARE = 0.3  # A longer excerpt would not repay building a winner a second time.
MAX_UNEVENNESS = 0.1  # How far the excerpt's predicted time may be from that of average tiles.


class TrialBuilder:
    def __init__(self, space: ScheduleSpace, context: SearchContext) -> None:
        self.space, self.context = space, context
        # By candidate and the share of its tiles that is run. None if it does not build.
        self._built: dict[tuple[str, float], Trial | None] = {}
        # Some devices link all kernels into one, where each candidate would slow the others.
        self._has_a_binary_per_kernel = False

    def whole(self, candidates: Iterable[KernelCandidate]) -> list[Trial | None]:
        return self._trials([(x.key, 1.0, x.tiled) for x in candidates])

    def excerpts(self, candidates: Iterable[KernelCandidate], seconds: float) -> list[Trial | None]:
        """Trials that run only their first tiles, if a kernel of `seconds` is long enough."""
        return self._trials([(x.key, *self._excerpt(x, seconds)) for x in candidates])

    def _excerpt(self, candidate: KernelCandidate, seconds: float) -> tuple[float, TiledRegion]:
        """The share of the kernel's time that the excerpt takes, and the excerpt."""
        backend, model, sizes = self.context.backend, self.context.model, self.space.sizes
        program, *merges = candidate.tiled.programs
        if merges or MAX_EXCERPT_SHARE * seconds < EXCERPT_SECONDS:
            return 1.0, candidate.tiled
        counts = ix.concrete(tuple(count for _, count in program.grid), sizes)
        workers, total = backend.target.workers, prod(counts)
        wanted = workers * ceil(total * EXCERPT_SECONDS / seconds / workers)
        kept: list[int] = []
        for count in reversed(counts):  # The fastest coordinates stay whole, to reuse as much data.
            kept.insert(0, min(count, ceil(wanted / max(prod(kept), 1))))
        if (
            not total
            or (share := ceil(prod(kept) / workers) / ceil(total / workers)) > MAX_EXCERPT_SHARE
        ):
            return 1.0, candidate.tiled
        grid = tuple((var, count) for (var, _), count in zip(program.grid, kept, strict=True))
        excerpt = replace(program, grid=grid)
        # Under a causal mask, for example, the first tiles say little about the others.
        part, full = (model.predict(backend.features(x, sizes, False)) for x in (excerpt, program))
        if abs(part / (share * full) - 1) > MAX_UNEVENNESS:
            return 1.0, candidate.tiled
        return share, replace(candidate.tiled, programs=[excerpt])

    def _trials(self, wanted: list[tuple[str, float, TiledRegion]]) -> list[Trial | None]:
        region = self.space.region
        call = KernelCall(region, [Storage(x.nbytes, i) for i, x in enumerate(region.buffers, 1)])
        new = {
            (key, share): tiled for key, share, tiled in wanted if (key, share) not in self._built
        }
        executables = [self.context.pipeline.generate([call], tiled) for tiled in new.values()]
        for (key, share), executable, binaries in zip(
            new, executables, self._build(executables), strict=True
        ):
            plan, scratch_bytes = executable.plan, executable.scratch_bytes
            truncation = sum(program.truncation for program in new[key, share].programs)
            trial = Trial(
                digest(executable.sources), plan, binaries, scratch_bytes, truncation, share
            )
            self._built[key, share] = None if binaries is None else trial
        return [self._built[key, share] for key, share, _ in wanted]

    def _build(self, executables: Sequence[Executable]) -> list[Any]:
        """The binaries of each, or None. If a batch fails, they are built apart to find why."""
        if self._has_a_binary_per_kernel and len(executables) > 1:
            sources = [source for x in executables for source in x.sources]
            if binaries := self.context.try_to_build(sources):
                remaining = iter(binaries)
                return [tuple(islice(remaining, len(x.sources))) for x in executables]
        with ThreadPoolExecutor(self.context.backend.threads) as pool:
            built = list(pool.map(self.context.try_to_build, (x.sources for x in executables)))
        self._has_a_binary_per_kernel |= any(type(binaries) is tuple for binaries in built)
        return built
