"""Walks a plan for a device that runs one kernel at a time, and so can ignore its waits."""

from collections.abc import Callable, Iterator, Sequence

from lumora.compiler.ir.plan import KernelRun, Plan, PlanLoop
from lumora.errors import LumoraError

# A launcher that cannot read a loop's condition runs every iteration. A loop with no real bound
# would then seem to hang, so it is refused.
MAX_UNCHECKED_ITERATIONS = 1 << 16


def runs_in_order(
    plan: Plan, sizes: Sequence[int], goes_on: Callable[[int, int, int], bool] | None = None
) -> Iterator[tuple[KernelRun, list[int]]]:
    """Yields each kernel run, with loops unrolled, and the values of that kernel's sizes.

    `goes_on(slot, offset, iteration)` is called before each iteration of a loop that may end early.
    It should return False if the byte there is zero after the runs so far, or if one of them met
    an index out of range. Returning False a few iterations late does not change any result.
    """
    values = [*sizes, *[0] * (plan.size_count - len(sizes))]

    def visit(steps: Sequence[KernelRun | PlanLoop]) -> Iterator[tuple[KernelRun, list[int]]]:
        for step in steps:
            if isinstance(step, KernelRun):
                yield step, [values[i] for i in step.sizes]
                continue
            if step.condition and not goes_on and values[step.length] > MAX_UNCHECKED_ITERATIONS:
                raise LumoraError(
                    "this device cannot leave a loop early, and one may take over "
                    f"{MAX_UNCHECKED_ITERATIONS:,} iterations: "
                    "its launcher must give runs_in_order a goes_on"
                )
            for iteration in range(values[step.length]):
                if step.condition and goes_on and not goes_on(*step.condition, iteration):
                    break
                values[step.counter] = iteration
                yield from visit(step.body)

    return visit(plan.steps)
