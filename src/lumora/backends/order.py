"""A plan for a device that runs one kernel after another, and so needs none of its waits."""

from collections.abc import Iterator, Sequence

from lumora.plan.plan import Plan, Repeat, Run


def runs_in_order(plan: Plan, sizes: Sequence[int]) -> Iterator[tuple[Run, list[int]]]:
    """Each run, with its loops written out, and the values of its kernel's sizes."""
    values = [*sizes, *[0] * (plan.size_count - len(sizes))]

    def visit(steps: Sequence[Run | Repeat]) -> Iterator[tuple[Run, list[int]]]:
        for step in steps:
            if isinstance(step, Run):
                yield step, [values[i] for i in step.sizes]
                continue
            for turn in range(values[step.length]):
                values[step.turn] = turn
                yield from visit(step.body)

    return visit(plan.steps)
