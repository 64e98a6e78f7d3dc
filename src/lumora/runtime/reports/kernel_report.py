"""What a report says about each kernel, and how that is formatted as text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lumora.compiler.backend import Limits

_HEADINGS = ("kernel", "runs", "time", "of call", "roofline", "tried", "error", "as written")
_LINE_WIDTH = 100


@dataclass(frozen=True)
class KernelReport:
    """One distinct kernel. Figures are for one run, at the sizes that the search used."""

    name: str
    runs: int  # How often one call runs it.
    lines: Sequence[str]  # The user's source lines that it computes.
    reads: Sequence[str]  # The names of the kernels whose results it reads.
    rules: Sequence[str]
    schedule: Mapping[str, Any]
    tried: Sequence[float | None]  # Each candidate's seconds in order, or None if it was dropped.
    seconds: float
    measured: bool  # If not, `seconds` is the cost model's estimate, and the errors are None.
    error: float | None  # Relative, against float64.
    error_as_written: float | None  # The error to expect without algebraic rewrites.
    flops: int
    bytes: int
    region: str  # The fused expression, before algebraic rewrites.
    tiles: str
    source: str
    phases: int  # How many of the plan's kernels it stands for: two with split-K, and else one.

    def roofline(self, limits: Limits) -> float:
        """The time that peak arithmetic or bandwidth would need, as a share of its own time."""
        bound = max(self.flops / limits.flops_per_second, self.bytes / limits.bytes_per_second)
        return bound / self.seconds

    def __str__(self) -> str:
        lines = [f"{label}: {text}\n" for label, text in choices(self).items()]
        lines += [f"\n-- {label}\n{code}\n" for label, code in listings(self).items()]
        return "".join(lines)


def duration(seconds: float, measured: bool = True) -> str:
    """A time with its unit. `~` marks an estimate."""
    text = f"{seconds * 1e6:,.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:,.2f} ms"
    return text if measured else f"~{text}"


def table(kernels: Sequence[KernelReport], limits: Limits | None) -> list[tuple[str, ...]]:
    """A row of headings, and then one of figures for each kernel."""
    total = sum(k.seconds * k.runs for k in kernels)
    rows: list[tuple[str, ...]] = [_HEADINGS]
    for k in kernels:
        time, share = duration(k.seconds, k.measured), f"{k.seconds * k.runs / total:.0%}"
        roofline = f"{k.roofline(limits):.0%}" if limits and k.measured else "-"
        errors = ("-" if x is None else f"{x:.1e}" for x in (k.error, k.error_as_written))
        rows.append((k.name, f"{k.runs:,}", time, share, roofline, str(len(k.tried)), *errors))
    return rows


def choices(kernel: KernelReport) -> dict[str, str]:
    """Where a kernel comes from, and what was chosen for it."""
    return {
        "lines": ", ".join(kernel.lines) or "none",
        "rules": ", ".join(kernel.rules) or "none",
        "schedule": ", ".join(f"{name}={x}" for name, x in kernel.schedule.items()) or "no choices",
    }


def listings(kernel: KernelReport) -> dict[str, str]:
    """A kernel's code at each stage of lowering."""
    return {"region": kernel.region, "tile program": kernel.tiles, "source": kernel.source}


def describe(kernels: Sequence[KernelReport], limits: Limits | None) -> str:
    """The table as aligned text, followed by each kernel's choices."""
    rows = table(kernels, limits)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    ]
    if not all(kernel.measured for kernel in kernels):
        lines.append("~ marks the cost model's estimate: the search has not measured that kernel.")
    for kernel in kernels:
        lines += ["", kernel.name]
        for label, text in choices(kernel).items():
            lines += _wrap_at_commas(f"  {label:<9}", text)
    return "\n".join(lines)


def _wrap_at_commas(label: str, text: str) -> list[str]:
    lines = [label]
    for item in text.replace(", ", ",\n").splitlines():
        if len(lines[-1]) + len(item) >= _LINE_WIDTH:
            lines.append(" " * len(label))
        lines[-1] += f" {item}"
    return lines
