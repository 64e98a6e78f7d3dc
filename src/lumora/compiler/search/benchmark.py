"""Runs one region's candidates on random inputs, to check their results and to time them."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

from lumora.compiler.backend import Launch, open_backend
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Buffer
from lumora.compiler.ir.expr import LoadedIndex
from lumora.compiler.ir.packing import pack
from lumora.compiler.ir.plan import KernelRun, Plan, Wait
from lumora.compiler.ir.region import Region
from lumora.compiler.search.reference import Reference
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.dtypes import Array
from lumora.graph.index import Sizes
from lumora.graph.node import AnyArray

EXTREME_SCALE = 100.0  # Products of such inputs overflow any exponential that is not guarded.
COLD_BYTES = 96 << 20  # Read between two uses of a weight, this pushes it out of every cache.
MAX_COPY_BYTES, MAX_COPIES = 384 << 20, 512
# Of a larger buffer whose rows are only looked up, such as a KV cache, only so many get values.
# The rest is never touched, so that measuring takes no longer for rows that may never be used.
LARGE_BYTES, TABLE_ROWS = 32 << 20, 8192
# A sample repeats a kernel for this long, to hide the cost of the launch, which is higher on a GPU.
SAMPLE_SECONDS, GPU_SAMPLE_SECONDS = 1e-3, 1e-2
MAX_REPEATS, MIN_SAMPLES, MAX_SAMPLES = 200, 3, 15
# A challenger has lost once a run takes this many times as long, plus what losing a core may add.
HOPELESS_RATIO, DISTURBANCE_SECONDS = 2, 0.01


class Trial(NamedTuple):
    """A candidate, built. Slot `i + 1` of its plan is the region's buffer `i`."""

    code: str  # A hash, which trials with the same source share.
    plan: Plan
    binaries: Any
    scratch_bytes: int
    truncation: float = 0.0  # The extra error allowed for instructions that round towards zero.
    share: float = 1.0  # Of the kernel's time. It is less if only the first tiles are run.


class Accuracy(NamedTuple):
    """Relative errors against float64, on ordinary inputs."""

    error: float
    as_written: float


class _TestCase:
    """Random inputs. Their float64 results are computed only once a candidate is to be checked."""

    def __init__(self, region: Region, sizes: Sizes, arrays: dict[Buffer, Array]) -> None:
        self.region, self.sizes, self.arrays = region, sizes, arrays
        self.stored = [_in_layout(buffer, array, sizes) for buffer, array in arrays.items()]

    @cached_property
    def references(self) -> list[Reference]:
        results = range(len(self.region.targets))
        return [Reference(self.region, self.arrays, self.sizes, i) for i in results]


class Benchmark:
    """Candidates are timed at `sizes`, and checked there and at `other_sizes`.

    If `cold`, each run gets another copy of the weights, as if they were in no cache.
    """

    def __init__(
        self, device: tuple[str, int], region: Region, sizes: Sizes, other_sizes: Sizes, cold: bool
    ) -> None:
        self.backend, self.region, self.cold = open_backend(*device), region, cold
        self.next_copy = 0
        self.other_sizes, self.ordinary = other_sizes, self._case(sizes, 1.0)

    @cached_property
    def extreme(self) -> _TestCase:
        return self._case(self.other_sizes, EXTREME_SCALE)

    def _case(self, sizes: Sizes, scale: float) -> _TestCase:
        rng = np.random.default_rng(1)
        limits = {buffer: self._index_limit(buffer, sizes) for buffer in self.region.buffers}
        shapes = {buffer: self._filled_shape(buffer, sizes) for buffer in limits}
        if any(shape != ix.concrete(b.shape, sizes) for b, shape in shapes.items()):
            limits = {buffer: limit and min(limit, TABLE_ROWS) for buffer, limit in limits.items()}
        arrays = {b: _random(b, shapes[b], scale, limit, rng) for b, limit in limits.items()}
        return _TestCase(self.region, sizes, arrays)

    def _filled_shape(self, buffer: Buffer, sizes: Sizes) -> tuple[int, ...]:
        """The corner of a buffer that gets values. It is all of it, unless it is a large table."""
        shape = ix.concrete(buffer.shape, sizes)
        if buffer.scope == "weight" or buffer.panel or buffer.nbytes < LARGE_BYTES:
            return shape
        loads = (x.attr for x in self.region.exprs if x.op == "load")
        by_axis = zip(*(access.at for access in loads if access.buffer == buffer), strict=True)
        looked_up = {axis for axis, at in enumerate(by_axis) if all(map(_is_looked_up, at))}
        return tuple(min(n, TABLE_ROWS) if i in looked_up else n for i, n in enumerate(shape))

    def _index_limit(self, buffer: Buffer, sizes: Sizes) -> int | None:
        """A bound for values that are indices, or 1 if indices are computed from them."""
        atoms = [a for x in self.region.exprs for i in x.indices for a in ix.atoms(i)]
        limits = [
            ix.concrete((atom.extent,), sizes)[0]
            if len(ex.walk([atom.value], into=lambda x: x.op != "load")) <= 2
            else 1
            for atom in atoms
            if isinstance(atom, LoadedIndex)
            if any(x.op == "load" and x.attr.buffer == buffer for x in ex.walk([atom.value]))
        ]
        return min(limits, default=None)

    def _load(self, trial: Trial, plan: Plan) -> Launch:
        arena = self.backend.empty((plan.arena_bytes,), dtypes.uint8)
        memory = [arena, *[None] * len(self.region.buffers)]
        return self.backend.load(plan, trial.binaries, trial.scratch_bytes, memory)

    def check(self, trial: Trial) -> Accuracy | None:
        """None if the candidate is much less accurate than the region as written."""
        launch, errors = self._load(trial, trial.plan), []
        for case in (self.ordinary, self.extreme):
            sizes, stored, references = case.sizes, case.stored, case.references
            starts = [*case.arrays.items()][: len(references)]
            outs = [self.backend.hold(_in_layout(*start, sizes)) for start in starts]
            is_valid = launch([*outs, *stored[len(outs) :]], [sizes[x] for x in self.region.sizes])
            for out, wanted in zip(outs, references, strict=True):
                errors.append(wanted.error(np.asarray(out)))
                has_false_alarm = wanted.is_valid and not is_valid
                if has_false_alarm or not wanted.accepts(errors[-1] - trial.truncation):
                    return None
        return Accuracy(errors[0], self.ordinary.references[0].expected)

    @cached_property
    def _copies(self) -> list[AnyArray]:
        """For each buffer, rows that hold a copy each: many if it is to be cold, or else one."""
        sizes, stored = self.ordinary.sizes, self.ordinary.stored
        touched = {
            x.attr.buffer: prod(ix.concrete(tuple(a.extent for a in ex.axes_of(x)), sizes))
            * x.dtype.itemsize
            for x in self.region.exprs
            if x.op == "load" and x.attr.buffer.scope != "data" and self.cold
        }
        read = sum(min(nbytes, buffer.nbytes) for buffer, nbytes in touched.items())
        whole = sum(buffer.nbytes for buffer in touched)
        copies = min(COLD_BYTES // (read + 1) + 1, MAX_COPY_BYTES // (whole + 1), MAX_COPIES)
        buffers = []
        for buffer, array in zip(self.region.buffers, stored, strict=True):
            rows = max(copies, 1) if buffer in touched else 1
            if rows == 1 and array.shape != self.ordinary.arrays[buffer].shape and not buffer.panel:
                table = _in_layout(buffer, self.ordinary.arrays[buffer], sizes)
                buffers.append(self.backend.hold(table.reshape(1, -1).view(np.uint8)))
                continue
            row = np.pad(array.reshape(-1).view(np.uint8), (0, -array.nbytes % 128))
            buffers.append(self.backend.empty((rows, len(row)), dtypes.uint8))
            buffers[-1][...] = row
        return buffers

    def _sampler(self, trial: Trial, repeats: int) -> Launch:
        """A launch that repeats the trial, each time on the next copy of its buffers."""
        runs = [run for run in trial.plan.steps if isinstance(run, KernelRun)]
        steps: list[KernelRun] = []
        for i in range(repeats):
            # Slot 0, the arena, stays where it is.
            shifts = [0, *(i % len(rows) * rows.shape[1] for rows in self._copies)]
            for run in runs:
                operands = [(slot, offset + shifts[slot]) for slot, offset in run.operands]
                # Each repeat waits for the one before, so that they do not overlap.
                waits = run.waits or ([Wait(back=1)] if steps else [])
                steps.append(run._replace(operands=operands, waits=waits))
        return self._load(trial, trial.plan._replace(steps=steps))

    def _sample(self, launch: Launch, repeats: int) -> float:
        copies = max(map(len, self._copies))
        self.next_copy = self.next_copy if self.next_copy + repeats <= copies else 0
        arrays = [rows[self.next_copy % len(rows) :] for rows in self._copies]
        sizes = [self.ordinary.sizes[var] for var in self.region.sizes]
        self.next_copy += repeats
        return self.backend.seconds(lambda: launch(arrays, sizes)) / repeats

    def time(self, trials: Sequence[Trial], seconds: float) -> list[list[float]]:
        """Samples of each trial's whole time, taken in turns for about that long."""
        launch = cache(lambda i, repeats: self._sampler(trials[i], repeats))

        def sample(i: int, repeats: int) -> float:
            return self._sample(launch(i, repeats), repeats)

        samplers = [partial(sample, i) for i in range(len(trials))]
        is_gpu = getattr(self.backend, "has_own_memory", False)
        each = GPU_SAMPLE_SECONDS if is_gpu else SAMPLE_SECONDS
        return in_turns(samplers, seconds, [trial.share for trial in trials], each)


def in_turns(
    samplers: Sequence[Callable[[int], float]],
    seconds: float,
    shares: Sequence[float] = (),
    sample_seconds: float = SAMPLE_SECONDS,
) -> list[list[float]]:
    """Samples from each, for about that long. It stops early if the last is far behind the first.

    A sampler is given a number of repeats, and answers with the seconds for one. They are divided
    by its `share` of the work.
    """
    shares = shares or [1.0] * len(samplers)
    quickest = [inf] * len(samplers)
    for _ in range(2):  # A first run also has to touch its pages.
        quickest = [min(x, sample(1)) for x, sample in zip(quickest, samplers, strict=True)]
        undisturbed = (quickest[-1] - DISTURBANCE_SECONDS) / shares[-1]
        if undisturbed > HOPELESS_RATIO * quickest[0] / shares[0]:
            return [[x / share] for x, share in zip(quickest, shares, strict=True)]
        if min(quickest) > seconds:  # One run is enough to warm up anything so long.
            break
    repeats = min(int(sample_seconds / max(quickest)) + 1, MAX_REPEATS)
    count = min(max(round(seconds / (sum(quickest) * repeats)), MIN_SAMPLES), MAX_SAMPLES)
    samples: list[list[float]] = [[] for _ in samplers]
    order = list(range(len(samplers)))
    for _ in range(count):
        for i in order:
            samples[i].append(samplers[i](repeats) / shares[i])
        order.reverse()  # Neither always runs on what the other has left in the caches.
    return samples


def _in_layout(buffer: Buffer, array: Array, sizes: Sizes) -> Array:
    stored = np.zeros(ix.concrete(buffer.stored_shape, sizes), buffer.dtype)
    corner: Any = ..., *map(slice, array.shape)
    pack(array, buffer.panel, stored if buffer.panel else stored[corner])
    return stored


def _is_looked_up(index: ix.Index) -> bool:
    return any(isinstance(x, LoadedIndex) and x.index == index for x in ix.atoms(index))


def _random(
    buffer: Buffer,
    shape: tuple[int, ...],
    scale: float,
    limit: int | None,
    rng: np.random.Generator,
) -> Array:
    count = min(prod(shape), 50_021)  # Repeating a prime number of values is quicker than more.
    values: Array
    if buffer.dtype == dtypes.bool_:
        values = rng.random(count) < 0.7
    elif buffer.dtype in dtypes.INTEGERS:
        values = rng.integers(limit or 256, size=count)
    else:
        values = (
            rng.standard_normal(count, np.float32) * scale if limit is None else np.zeros(count)
        )
    return np.resize(values.astype(buffer.dtype), shape)
