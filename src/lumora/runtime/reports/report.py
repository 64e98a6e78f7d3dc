"""The result of `compiled.report(*args)`: what was built, and why."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from lumora.compiler.backend import Limits
from lumora.errors import LumoraError
from lumora.graph.node import Graph
from lumora.runtime.reports.kernel_report import KernelReport, amount, describe, duration

if TYPE_CHECKING:
    from lumora.compiler.laws.apply import AppliedLaw


@dataclass(frozen=True)
class Report:
    """`scratch_bytes` is all memory except inputs, outputs, weights and states."""

    device: str
    graph: Graph = field(repr=False)
    kernels: Sequence[KernelReport] = ()
    scratch_bytes: int = 0
    search_seconds: float = 0.0
    limits: Callable[[], Limits] | None = field(default=None, repr=False)
    laws: Sequence["AppliedLaw"] = ()  # Each place where a law gave a cheaper algorithm.

    @property
    def rules(self) -> list[str]:
        """The laws that shaped the graph, and the rewrite rules that shaped any kernel."""
        in_kernels = {rule for kernel in self.kernels for rule in kernel.rules}
        return sorted(in_kernels | {x.law for x in self.laws})

    @property
    def seconds(self) -> float:
        """The time of one call."""
        return sum(kernel.seconds * kernel.runs for kernel in self.kernels)

    def timed(self) -> "Report":
        """This report with each kernel's measured time, `bound` and `nearness`, as it is shown.

        The kernels run on made-up operands, so no state changes. Where they cannot be timed, as on
        an emulator, they keep their estimates.
        """
        return self._timed

    @cached_property
    def _timed(self) -> "Report":
        if not self.limits or all(kernel.bound for kernel in self.kernels):
            return self
        # A warm start needs neither of these.
        from lumora.runtime.reports.harness import Harness
        from lumora.runtime.reports.roofline import with_timings

        if "emulator" in Harness.from_json(self.kernels[0].harness).device:
            return self
        try:
            return replace(self, kernels=with_timings(self.kernels, self.limits()))
        except (LumoraError, MemoryError) as error:
            message = f"lumora: the kernels cannot be timed: {str(error) or 'memory ran out'}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return self

    def html(self, title: str = "Lumora report") -> str:
        """One self-contained page: the graph before and after, the search, and the time."""
        return html_page(title, {"": self})

    def __str__(self) -> str:
        if not self.kernels:
            return f"{self.device}: no kernels"
        parts = describe(self.timed().kernels), "\n".join(self._savings()), self.timed()._summary()
        return "\n\n".join(filter(None, parts))

    def _savings(self) -> list[str]:
        """A sentence for each use of a law. Repeated layers share one."""
        return [
            f"{x.line}: {x.law} ({x.algorithm}) saves "
            f"{amount(x.operations_before - x.operations_after)} of {amount(x.operations_before)} "
            f"operations{f', {count} times' if count > 1 else ''}"
            for x, count in Counter(self.laws).items()
        ]

    def _summary(self) -> str:
        time = duration(self.seconds, all(kernel.measured for kernel in self.kernels))
        scratch = f"{self.scratch_bytes:,} bytes of scratch"
        search = f"{self.search_seconds:.3g} s of search"
        return f"{self.device}: {time} in kernels for each call, {scratch}, {search}"


def html_page(title: str, reports: Mapping[str, Report]) -> str:
    """One self-contained page, with a section for each of `reports` under its name."""
    from lumora.runtime.reports.page import render  # It imports Jinja.

    timed = {name: report.timed() for name, report in reports.items()}
    sections = [
        vars(x) | {"name": name, "summary": x._summary(), "savings": x._savings()}
        for name, x in timed.items()
    ]
    return render(title, sections)
