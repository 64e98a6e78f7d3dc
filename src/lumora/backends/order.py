"""A plan for a device that runs one kernel after another, and so needs none of its waits."""

from collections.abc import Callable, Iterator, Sequence

from lumora.compiler.ir.plan import KernelRun, Plan, PlanLoop
from lumora.errors import LumoraError

MOST_UNTESTED = 1 << 16  # Iterations that are run in full where a condition cannot be read.


def runs_in_order(
    plan: Plan, sizes: Sequence[int], goes_on: Callable[[int, int, int], bool] | None = None
) -> Iterator[tuple[KernelRun, list[int]]]:
    """Each run, with its loops written out, and the values of its kernel's sizes.

    `goes_on(slot, offset, iteration)` is asked before each iteration of a loop that may end early.
    It should say no if that byte is zero after the runs so far, or if one of them met a bad index.
    Saying so some iterations late changes no result.
    """
    values = [*sizes, *[0] * (plan.size_count - len(sizes))]

    def visit(steps: Sequence[KernelRun | PlanLoop]) -> Iterator[tuple[KernelRun, list[int]]]:
        for step in steps:
            if isinstance(step, KernelRun):
                yield step, [values[i] for i in step.sizes]
                continue
            if step.condition and not goes_on and values[step.length] > MOST_UNTESTED:
                raise LumoraError(
                    f"this device cannot leave a loop early, and one may take over "
                    f"{MOST_UNTESTED:,} iterations: its launcher must give runs_in_order a goes_on"
                )
            for iteration in range(values[step.length]):
                if step.condition and goes_on and not goes_on(*step.condition, iteration):
                    break
                values[step.counter] = iteration
                yield from visit(step.body)

    return visit(plan.steps)
