"""The result of `compiled.report(*args)`: what was built, and why."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from lumora.compiler.backend import Limits
from lumora.graph.node import Graph
from lumora.runtime.reports.kernel_report import KernelReport, describe, duration


@dataclass(frozen=True)
class Report:
    """`scratch_bytes` is all memory except inputs, outputs, weights and states."""

    device: str
    graph: Graph = field(repr=False)
    kernels: Sequence[KernelReport] = ()
    scratch_bytes: int = 0
    search_seconds: float = 0.0
    limits: Callable[[], Limits] | None = field(default=None, repr=False)

    @property
    def rules(self) -> list[str]:
        """The algebraic rewrite rules that shaped any kernel."""
        return sorted({rule for kernel in self.kernels for rule in kernel.rules})

    @property
    def seconds(self) -> float:
        """The time of one call."""
        return sum(kernel.seconds * kernel.runs for kernel in self.kernels)

    def html(self, title: str = "Lumora report") -> str:
        """One self-contained page: the graph before and after, the search, and the time."""
        return html_page(title, {"": self})

    def __str__(self) -> str:
        if not self.kernels:
            return f"{self.device}: no kernels"
        return f"{describe(self.kernels, self._roofline_limits())}\n\n{self._summary()}"

    def _summary(self) -> str:
        time = duration(self.seconds, all(kernel.measured for kernel in self.kernels))
        scratch = f"{self.scratch_bytes:,} bytes of scratch"
        return f"{self.device}: {time} a call, {scratch}, {self.search_seconds:.3g} s of search"

    def _roofline_limits(self) -> Limits | None:
        """Measuring the limits takes a second, which is not worth it for estimated times."""
        return self.limits() if self.limits and any(k.measured for k in self.kernels) else None


def html_page(title: str, reports: Mapping[str, Report]) -> str:
    """One self-contained page, with a section for each of `reports` under its name."""
    from lumora.runtime.reports.page import render  # It imports Jinja.

    sections = [
        vars(report) | dict(name=name, summary=report._summary(), limits=report._roofline_limits())
        for name, report in reports.items()
    ]
    return render(title, sections)
