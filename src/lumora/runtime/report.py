"""What was built, and why: `compiled.report(*args)`."""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lumora.plan.backend import Limits


@dataclass(frozen=True)
class KernelReport:
    """One distinct kernel. Figures are for one run, at the sizes that the search used."""

    name: str
    runs: int  # In one call.
    lines: Sequence[str]  # The user's.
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

    def roofline(self, limits: Limits) -> float:
        """The share of its time that the machine's limits alone would take."""
        least = max(self.flops / limits.flops_per_second, self.bytes / limits.bytes_per_second)
        return least / self.seconds


@dataclass(frozen=True)
class Report:
    """`scratch_bytes` is all memory but inputs, outputs, weights and states."""

    device: str
    kernels: Sequence[KernelReport] = ()
    scratch_bytes: int = 0
    search_seconds: float = 0.0
    graph: Callable[[], str] = field(default=str, repr=False)
    limits: Callable[[], Limits] | None = field(default=None, repr=False)

    @property
    def rules(self) -> list[str]:
        return sorted({rule for kernel in self.kernels for rule in kernel.rules})

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds * kernel.runs for kernel in self.kernels)

    def __str__(self) -> str:
        from rich import box, console, table

        heads = (
            "kernel",
            "runs",
            "time",
            "roofline",
            "tried",
            "error (as written)",
            "lines",
            "rules",
        )
        rows = table.Table(*heads, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        limits = self.limits() if self.limits and any(k.measured for k in self.kernels) else None
        for k in self.kernels:
            rows.add_row(
                k.name,
                str(k.runs),
                f"{'' if k.measured else '~'}{k.seconds * 1e6:,.1f} us",
                f"{k.roofline(limits):.0%}" if limits and k.measured else "",
                str(len(k.tried)),
                f"{k.error:.0e} ({k.error_as_written:.0e})" if k.measured else "",
                " ".join(k.lines),
                " ".join(k.rules),
            )
        text = io.StringIO()
        console.Console(file=text, width=140, markup=False, emoji=False, color_system=None).print(
            rows
        )
        summary = f"{self.seconds * 1e3:,.3f} ms a call, {self.scratch_bytes:,} bytes of scratch"
        return f"{text.getvalue()}{self.device}: {summary}, {self.search_seconds:g} s of search"
