"""A report as plain text."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lumora.runtime.reports.report import KernelReport, Report

HEADS = ("kernel", "runs", "time", "of call", "roofline", "tried", "error", "as written")
_WIDTH = 100


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:,.2f} ms"


def summary(report: Report) -> str:
    mark = "" if all(kernel.measured for kernel in report.kernels) else "~"
    return (
        f"{report.device}: {mark}{duration(report.seconds)} a call, "
        f"{report.scratch_bytes:,} bytes of scratch, {report.search_seconds:.3g} s of search"
    )


def figures(report: Report) -> list[tuple[str, ...]]:
    """A row under `HEADS` for each kernel."""
    # The limits take a second to measure, which predicted times are not worth.
    limits = report.limits() if report.limits and any(k.measured for k in report.kernels) else None
    return [
        (
            k.name,
            f"{k.runs:,}",
            ("" if k.measured else "~") + duration(k.seconds),
            f"{k.seconds * k.runs / report.seconds:.0%}",
            f"{k.roofline(limits):.0%}" if limits and k.measured else "-",
            str(len(k.tried)),
            *(f"{x:.1e}" if x is not None else "-" for x in (k.error, k.error_as_written)),
        )
        for k in report.kernels
    ]


def choices(kernel: KernelReport) -> dict[str, str]:
    return {
        "lines": ", ".join(kernel.lines) or "none",
        "rules": ", ".join(kernel.rules) or "none",
        "schedule": ", ".join(f"{name}={x}" for name, x in kernel.schedule.items()) or "no choices",
    }


def listings(kernel: KernelReport) -> dict[str, str]:
    return {"region": kernel.region, "tile program": kernel.tiles, "source": kernel.source}


def _wrapped(head: str, text: str) -> list[str]:
    """Lines break only at commas."""
    lines = [head[:-1]]
    for item in text.replace(", ", ",\n").splitlines():
        if len(lines[-1]) + len(item) >= _WIDTH:
            lines.append(" " * (len(head) - 1))
        lines[-1] += f" {item}"
    return lines


def describe(report: Report) -> str:
    """The table, then where each kernel comes from and what was chosen for it."""
    if not report.kernels:
        return f"{report.device}: no kernels"
    rows = [HEADS, *figures(report)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    ]
    if not all(kernel.measured for kernel in report.kernels):
        lines.append("~ marks the cost model's estimate: the search has not measured that kernel.")
    for kernel in report.kernels:
        lines += ["", kernel.name]
        for label, text in choices(kernel).items():
            lines += _wrapped(f"  {label:<10}", text)
    return "\n".join([*lines, "", summary(report)])
