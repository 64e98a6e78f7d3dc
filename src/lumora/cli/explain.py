"""`lumora explain`: what the compiler built for a model, and why."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from lumora.cli import options
from lumora.cli.exported import explained
from lumora.cli.output import note, write
from lumora.errors import LumoraError
from lumora.runtime.reports import text
from lumora.storage import atomic_write


def explain(
    name: options.ModelName,
    kernel: Annotated[
        str | None,
        Option(metavar="NAME", help="Show the region, tiles and source of, say, decode/kernel2."),
    ] = None,
    html: Annotated[
        Path | None, Option(metavar="FILE", dir_okay=False, help="Write one self-contained page.")
    ] = None,
    trace: Annotated[
        Path | None,
        Option(metavar="FILE", dir_okay=False, help="Write the workers' timelines, for Perfetto."),
    ] = None,
    quantize: options.Quantize = None,
    device: options.Device = "cpu",
    threads: options.Threads = None,
    search: options.Search = None,
    context: options.Context = None,
) -> None:
    """Show a model's kernels: their lines, rules, schedules, times and errors."""
    from lumora.runtime.reports.page import page

    model = explained(
        name, quantize=quantize, device=device, threads=threads, search=search, context=context
    )
    reports = model.reports()
    if kernel is not None:
        _show_kernel(reports, kernel)
    elif html is None and trace is None:
        show_reports(reports)
    if html is not None:
        with atomic_write(html.absolute()) as new:
            new.write_text(page(name, reports), encoding="utf-8", errors="replace")
        note(f"[wrote {html}]")
    if trace is not None:
        _write_trace(model, reports, trace)


def show_reports(reports: Mapping[str, Any]) -> None:
    write("\n".join(f"== {program}\n{report}\n" for program, report in reports.items()))


def _write_trace(model: Any, reports: Mapping[str, Any], path: Path) -> None:
    from lumora.runtime.reports.trace import idle_share, trace

    # The interpreter has no kernels, and would take long to show that it has no workers.
    last = [*reports.values()][-1]
    timelines = model.timelines() if last.kernels else {}
    if not timelines or not all(timelines.values()):
        device = last.device
        raise LumoraError(f"{device} has no timeline of workers: use --trace with --device cpu")
    with atomic_write(path.absolute()) as new:
        new.write_text(trace(timelines, reports), encoding="utf-8")
    shares = (f"{idle_share(spans):.1%} of {program}" for program, spans in timelines.items())
    note(f"[wrote {path}; workers were idle for {' and '.join(shares)}]")


def _show_kernel(reports: Mapping[str, Any], wanted: str) -> None:
    """A name without its program stands for that kernel of each."""
    kernels = {f"{name}/{k.name}": k for name, report in reports.items() for k in report.kernels}
    found = {name: k for name, k in kernels.items() if wanted in (name, k.name)}
    if not found:
        raise LumoraError(
            f"there is no kernel {wanted!r}: leave out --kernel to list them, "
            "then name one as in decode/kernel0"
        )
    for name, kernel in found.items():
        write(f"== {name}\n")
        for label, value in text.choices(kernel).items():
            write(f"{label}: {value}\n")
        for label, code in text.listings(kernel).items():
            write(f"\n-- {label}\n{code}\n")
