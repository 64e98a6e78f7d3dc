"""`lumora explain`: shows the kernels that the compiler built for a model, and why."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from lumora.cli import options
from lumora.cli.exported import load_tunable
from lumora.cli.output import note, write
from lumora.errors import LumoraError
from lumora.storage import atomic_write


def explain(
    name: options.ModelName,
    compiling: options.CompileOptions,
    kernel: Annotated[
        str | None, Option(metavar="NAME", help="Show one kernel's code, such as decode/kernel2.")
    ] = None,
    html: Annotated[
        Path | None, Option(metavar="FILE", dir_okay=False, help="Write the report as a web page.")
    ] = None,
    trace: Annotated[
        Path | None, Option(metavar="FILE", dir_okay=False, help="Write a trace for Perfetto.")
    ] = None,
    quantize: options.Quantize = None,
    context: options.ContextLength = None,
) -> None:
    """Show a model's kernels: their source lines, rewrites, schedules, times and errors."""
    from lumora.formats import html_page

    model = load_tunable(name, quantize, context, **vars(compiling))
    reports = model.reports()
    if kernel is not None:
        _print_kernel(reports, kernel)
    elif html is None and trace is None:
        print_reports(reports)
    if html is not None:
        with atomic_write(html.absolute()) as temporary:
            temporary.write_text(html_page(name, reports), encoding="utf-8", errors="replace")
        note(f"[wrote {html}]")
    if trace is not None:
        _write_trace(model, reports, trace)


def print_reports(reports: Mapping[str, Any]) -> None:
    write("\n".join(f"== {program}\n{report}\n" for program, report in reports.items()))


def _write_trace(model: Any, reports: Mapping[str, Any], path: Path) -> None:
    from lumora.formats import chrome_trace, idle_share

    # The interpreter has no kernels, and running it would only show, slowly, that it has no trace.
    report = list(reports.values())[-1]
    timelines = model.timelines() if report.kernels else {}
    if not timelines or not all(timelines.values()):
        raise LumoraError(f"{report.device} has no timeline: use --trace with --device cpu")
    with atomic_write(path.absolute()) as temporary:
        temporary.write_text(chrome_trace(timelines, reports), encoding="utf-8")
    shares = (f"{idle_share(spans):.1%} of {program}" for program, spans in timelines.items())
    note(f"[wrote {path}; workers were idle for {' and '.join(shares)}]")


def _print_kernel(reports: Mapping[str, Any], wanted: str) -> None:
    """A name without a program, such as `kernel2`, means that kernel of every program."""
    kernels = {f"{name}/{k.name}": k for name, report in reports.items() for k in report.kernels}
    matches = {name: kernel for name, kernel in kernels.items() if wanted in (name, kernel.name)}
    if not matches:
        raise LumoraError(f"there is no kernel {wanted!r}: leave out --kernel to list them")
    for name, kernel in matches.items():
        write(f"== {name}\n{kernel}")
