"""Times a plan's kernels one at a time, on made-up operands, for a report that is being shown.

No argument, weight or state of the program is read or written. The kernels' binaries come from the
cache, since the program has been loaded.
"""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np

from lumora.compiler.backend import Backend
from lumora.compiler.ir.plan import ALIGNMENT, KernelRun, Plan, Wait
from lumora.graph import dtypes
from lumora.graph.node import AnyArray
from lumora.runtime.reports.harness import Harness, Operand

COLD_BYTES = 96 << 20  # Read between two uses of a weight, this pushes it out of every cache.
MAX_COPY_BYTES, MAX_COPIES = 384 << 20, 512  # Limits on the copies that keep a weight cold.
SAMPLE_SECONDS = 1e-3  # A sample repeats a kernel for this long, to hide the cost of the launch.
MAX_REPEATS, MIN_SAMPLES, MAX_SAMPLES = 256, 2, 9
SECONDS_PER_KERNEL = 0.05  # Sampling stops after this long, so that a report stays quick.
_DISTINCT_VALUES = 10_007  # Repeating a prime number of values is quicker than drawing more.


def time_kernel(backend: Backend, harness: Harness, binaries: Any, first_kernel: int) -> float:
    """The best time of one run, in seconds. Its phases are `binaries` from `first_kernel` on."""
    whole = sum(operand.nbytes for operand in harness.operands if operand.cold_bytes)
    needed = COLD_BYTES // (harness.cold_bytes + 1) + 1
    copies = max(min(needed, MAX_COPY_BYTES // (whole + 1), MAX_COPIES), 1)
    arrays = [_dummy_operand(backend, x, copies if x.cold_bytes else 1) for x in harness.operands]
    sizes = [size for phase in harness.phases for size in phase.sizes]
    next_copy = 0

    def sampler(repeats: int) -> Callable[[], float]:
        plan = Plan(_repeated(harness, arrays, first_kernel, repeats), 0, len(sizes))
        memory = [backend.empty((0,), dtypes.uint8), *[None] * len(arrays)]
        launch = backend.load(plan, binaries, harness.scratch_bytes, memory)

        def sample() -> float:
            nonlocal next_copy
            start = next_copy if next_copy + repeats <= copies else 0
            next_copy = start + repeats
            given = [rows[start % len(rows) :] for rows in arrays]
            return backend.seconds(lambda: launch(given, sizes))

        return sample

    once = sampler(1)
    single = min(once(), once())  # The first run meets page faults, and wakes the threads.
    repeats = min(int(SAMPLE_SECONDS / single) + 1, MAX_REPEATS)
    if repeats > 1:  # Much of `single` may have been the launch, so it is estimated again.
        repeats = min(int(SAMPLE_SECONDS * repeats / sampler(repeats)()) + 1, MAX_REPEATS)
    sample = sampler(repeats)
    samples = [sample()]
    while len(samples) < MIN_SAMPLES or (
        len(samples) < MAX_SAMPLES and sum(samples) < SECONDS_PER_KERNEL
    ):
        samples.append(sample())
    return min(samples) / repeats


def _repeated(
    harness: Harness, arrays: Sequence[AnyArray], first_kernel: int, repeats: int
) -> list[KernelRun]:
    """Each repeat waits for the one before, and reads the next copy of the cold operands."""
    runs: list[KernelRun] = []
    for repeat in range(repeats):
        places = [(i, repeat % len(x) * x.shape[1]) for i, x in enumerate(arrays, 1)]
        size_positions = count()
        for kernel, phase in enumerate(harness.phases, first_kernel):
            operands = [places[i] for i in phase.operands]
            sizes = [next(size_positions) for _ in phase.sizes]
            waits = [Wait(back=1)] if runs else []
            runs.append(KernelRun(kernel, operands, sizes, waits, written=phase.written))
    return runs


def _dummy_operand(backend: Backend, operand: Operand, copies: int) -> AnyArray:
    """Rows of bytes, with a copy in each. Floats are near 1, so that no result is subnormal."""
    dtype, rng = next(x for x in dtypes.ALL if x.name == operand.dtype), np.random.default_rng(0)
    values: dtypes.Array
    if dtype in dtypes.INTEGERS:
        values = rng.integers(operand.limit or 128, size=_DISTINCT_VALUES)
    else:  # As booleans, these are all true.
        values = rng.uniform(0.5, 1, _DISTINCT_VALUES) * (not operand.limit)
    row_bytes = (operand.nbytes // ALIGNMENT + 1) * ALIGNMENT
    rows = backend.empty((copies, row_bytes), dtypes.uint8)
    rows[...] = np.resize(values.astype(dtype).view(np.uint8), row_bytes)
    return rows
