"""What was built, and why: `compiled.report(*args)`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lumora.compiler.backend import Limits
from lumora.graph.node import Graph


@dataclass(frozen=True)
class KernelReport:
    """One distinct kernel. Figures are for one run, at the sizes that the search used."""

    name: str
    runs: int  # In one call.
    lines: Sequence[str]  # The user's.
    reads: Sequence[str]  # The kernels whose results it takes.
    rules: Sequence[str]
    schedule: Mapping[str, Any]
    tried: Sequence[float | None]  # Each candidate's seconds in turn; None if it was dropped.
    seconds: float
    measured: bool  # If not, `seconds` is the cost model's, and there are no errors.
    error: float | None  # Relative, against float64.
    error_as_written: float | None
    flops: int
    bytes: int
    region: str  # As written.
    tiles: str
    source: str
    phases: int  # The plan's kernels that it stands for: two if a reduction is split.

    def roofline(self, limits: Limits) -> float:
        """The share of its time that the machine's limits alone would take."""
        least = max(self.flops / limits.flops_per_second, self.bytes / limits.bytes_per_second)
        return least / self.seconds

    def __str__(self) -> str:
        from lumora.runtime.reports.text import choices, listings

        heads = [f"{label}: {value}\n" for label, value in choices(self).items()]
        return "".join(heads + [f"\n-- {label}\n{x}\n" for label, x in listings(self).items()])


@dataclass(frozen=True)
class Report:
    """`scratch_bytes` is all memory but inputs, outputs, weights and states."""

    device: str
    graph: Graph = field(repr=False)
    kernels: Sequence[KernelReport] = ()
    scratch_bytes: int = 0
    search_seconds: float = 0.0
    limits: Callable[[], Limits] | None = field(default=None, repr=False)

    @property
    def rules(self) -> list[str]:
        return sorted({rule for kernel in self.kernels for rule in kernel.rules})

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds * kernel.runs for kernel in self.kernels)

    def html(self, title: str = "Lumora report") -> str:
        """One self-contained page: the graph before and after, the search, and the time."""
        from lumora.runtime.reports.page import page

        return page(title, {"": self})

    def __str__(self) -> str:
        from lumora.runtime.reports.text import describe

        return describe(self)


def html_page(title: str, reports: Mapping[str, Report]) -> str:
    """One self-contained page, with a section for each of `reports` under its name."""
    from lumora.runtime.reports.page import page

    return page(title, reports)
