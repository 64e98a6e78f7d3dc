"""What a report says about each kernel, and how that is formatted as text."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from textwrap import wrap
from typing import Any

from lumora.compiler.backend import Limits

_HEADINGS = ("kernel", "runs", "time", "of call", "FLOPs", "bytes", "bound by", "roofline")
_SEARCH_HEADINGS = ("tried", "error", "as written")
_LINE_WIDTH = 100


@dataclass(frozen=True)
class KernelReport:
    """One distinct kernel. Figures are for one run, at the sizes that the search used."""

    name: str
    runs: int  # How often one call runs it.
    lines: Sequence[str]  # The user's source lines that it computes.
    reads: Sequence[str]  # The names of the kernels whose results it reads.
    find_rules: Callable[[], list[str]] = field(repr=False, compare=False)
    schedule: Mapping[str, Any]
    tried: Sequence[float | None]  # Each candidate's seconds in order, or None if it was dropped.
    seconds: float
    measured: bool  # If not, `seconds` is the cost model's estimate.
    error: float | None  # Relative, against float64. None if the search has not checked it.
    error_as_written: float | None  # The error to expect without algebraic rewrites.
    flops: int
    bytes: int
    region: str  # The fused expression, before algebraic rewrites.
    tiles: str
    source: str
    phases: int  # How many of the plan's kernels it stands for: two with split-K, and else one.
    buffers: str  # The types of its results and operands.
    schedule_in_words: str
    # How many times the float32 peak its instructions can reach. None for tensor cores.
    peak_multiple: int | None
    skips_by_data: bool  # Then its work and its time depend on its operands' values.
    harness: Sequence[Any] = field(repr=False)  # A `Harness`, as JSON.
    # `Report.timed` fills in these two.
    bound: str | None = None  # The resource that limits it, such as arithmetic or main memory.
    nearness: float | None = None  # The fraction of that resource's peak rate that it reaches.

    @property
    def rules(self) -> list[str]:
        """The rewrite rules that shaped it. They are found when they are first asked for."""
        return self.find_rules()

    def roofline(self, limits: Limits) -> float:
        """Its `nearness`, if known. Otherwise the same for arithmetic and main memory alone."""
        if self.nearness is not None:
            return self.nearness
        least = max(self.flops / limits.flops_per_second, self.bytes / limits.bytes_per_second)
        return min(least / self.seconds, 1.0)

    def __str__(self) -> str:
        lines = [f"{label}: {text}\n" for label, text in choices(self).items()]
        lines += [f"\n-- {label}\n{code}\n" for label, code in listings(self).items()]
        return "".join(lines)


def duration(seconds: float, measured: bool = True) -> str:
    """A time with its unit. `~` marks an estimate."""
    text = f"{seconds * 1e6:,.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:,.2f} ms"
    return text if measured else f"~{text}"


def amount(value: float, unit: str = "") -> str:
    """Three significant digits and a decimal prefix, as in `1.25 MB`."""
    for prefix in ("", "k", "M", "G", "T"):
        if value < 999.5 or prefix == "T":
            break
        value /= 1000
    return f"{value:.3g} {prefix}{unit}".rstrip()


def table(kernels: Sequence[KernelReport]) -> list[tuple[str, ...]]:
    """A row of headings, and then one of figures for each kernel."""
    total = sum(k.seconds * k.runs for k in kernels) or 1.0
    was_searched = any(k.tried or k.error is not None for k in kernels)
    rows: list[tuple[str, ...]] = [_HEADINGS + _SEARCH_HEADINGS * was_searched]
    for k in kernels:
        time = duration(k.seconds, k.measured), f"{k.seconds * k.runs / total:.0%}"
        work = amount(k.flops), amount(k.bytes, "B")
        bound = k.bound or "-", "-" if k.nearness is None else f"{k.nearness:.0%}"
        errors = ("-" if x is None else f"{x:.1e}" for x in (k.error, k.error_as_written))
        search = (str(len(k.tried)), *errors) if was_searched else ()
        rows.append((k.name, f"{k.runs:,}", *time, *work, *bound, *search))
    return rows


def notes(kernels: Sequence[KernelReport]) -> list[str]:
    """What a reader needs to know about the table, a sentence at a time."""
    lines = ["Times, FLOPs and bytes are for one run."]
    if not all(kernel.measured for kernel in kernels):
        lines.append("~ marks the cost model's estimate, for a kernel that could not be timed.")
    seconds = defaultdict[str, float](float)
    for kernel in kernels:
        seconds[kernel.bound or ""] += kernel.seconds * kernel.runs
    if kernels and "" not in seconds:
        total, largest_first = sum(seconds.values()), sorted(seconds, key=lambda x: -seconds[x])
        shares = (f"{bound} {seconds[bound] / total:.0%}" for bound in largest_first)
        lines.append("roofline is the share of its bound's limit that a kernel reaches.")
        lines.append(f"A call's time by bound: {', '.join(shares)}.")
    return lines


def speed(kernel: KernelReport) -> str:
    """Why a kernel takes the time that it does."""
    time, nbytes = duration(kernel.seconds, kernel.measured), amount(kernel.bytes, "B")
    rates = amount(kernel.bytes / kernel.seconds, "B/s")
    words = f"no float arithmetic, and {nbytes} in {time}"
    if kernel.flops:
        rates = f"{amount(kernel.flops / kernel.seconds, 'FLOP/s')}, {rates}"
        words = f"{amount(kernel.flops, 'FLOP')} and {nbytes} in {time}"
    if kernel.bound is None:
        return words
    words += f" ({rates}); bound by {kernel.bound}"
    if kernel.nearness is None:
        words += ", whose limit for this kernel is not known"
    else:
        words += f", at {kernel.nearness:.0%} of that limit"
    return words + "; a mask in your data may skip more or less" * kernel.skips_by_data


def choices(kernel: KernelReport) -> dict[str, str]:
    """Where a kernel comes from, what it costs, and what was chosen for it."""
    rows = {
        "lines": ", ".join(kernel.lines) or "none",
        "computes": kernel.buffers,
        "speed": speed(kernel),
        "schedule": kernel.schedule_in_words,
    }
    return rows | ({"rules": ", ".join(kernel.rules)} if kernel.rules else {})


def listings(kernel: KernelReport) -> dict[str, str]:
    """A kernel's code at each stage of lowering, and the decisions that a tuning record keeps."""
    decisions = "\n".join(f"{name}={x}" for name, x in kernel.schedule.items()) or "none"
    code = {"tile program": kernel.tiles, "source": kernel.source}
    return {"region": kernel.region, "decisions": decisions, **code}


def describe(kernels: Sequence[KernelReport]) -> str:
    """The table as aligned text, followed by each kernel's choices."""
    rows = table(kernels)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    ]
    lines += ["", *wrap(" ".join(notes(kernels)), _LINE_WIDTH)]
    for kernel in kernels:
        lines += ["", kernel.name]
        for label, text in choices(kernel).items():
            lines += _wrap_at_clauses(f"  {label:<9}", text)
    return "\n".join(lines)


def _wrap_at_clauses(label: str, text: str) -> list[str]:
    lines, separator = [label], ";" if "; " in text else ","
    for item in text.replace(f"{separator} ", f"{separator}\n").splitlines():
        if len(lines[-1]) + len(item) >= _LINE_WIDTH and len(lines[-1]) > len(label):
            lines.append(" " * len(label))
        lines[-1] += f" {item}"
    return lines
