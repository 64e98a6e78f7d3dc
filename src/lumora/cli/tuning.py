"""`lumora tune` searches for faster kernels, and `lumora explain` shows those that were built."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from lumora.cli import options
from lumora.cli.output import note, write
from lumora.cli.run import load_function
from lumora.errors import LumoraError
from lumora.storage import atomic_write

_DEFAULT_SECONDS = 60.0


def tune(
    name: Annotated[
        str | None, Argument(metavar="[MODEL]", help="Leave it out to only import or export.")
    ] = None,
    search: Annotated[
        float | None,
        Option(min=0, metavar="SECONDS", help="More time to search. Default: 60; 0 with --import."),
    ] = None,
    source: Annotated[
        Path | None, Option("--import", metavar="FILE", help="First import these tuning records.")
    ] = None,
    target: Annotated[
        Path | None,
        Option("--export", metavar="FILE", dir_okay=False, help="Then save all tuning records."),
    ] = None,
    device: options.Device = "cpu",
    threads: options.Threads = None,
    *,
    loading: options.ModelOptions,
) -> None:
    """Search for faster kernels, and print the best configuration for this machine."""
    from lumora import records

    if name is None and (search is not None or not (source or target)):
        raise BadParameter("give a MODEL to tune, or only --import or --export.")
    if target:
        options.check_folder_exists(target, "--export")
    if source:
        winners, trials = records.import_(source)
        note(f"[imported {winners:,} winners and {trials:,} trials]")
    if name is not None:
        model = _load_tunable(name, loading, device=device, threads=threads, search=0)
        if search is None:
            search = 0 if source else _DEFAULT_SECONDS
        before = {name: x.timed() for name, x in model.reports().items()} if search else {}
        if search:
            model.tune(search)
        after = {name: report.timed() for name, report in model.reports().items()}
        _print_reports(after)
        for program, old in before.items():
            write(f"{program}: {_describe_change(old, after[program])}\n")
    if target:
        winners, trials = records.export(target)
        note(f"[exported {winners:,} winners and {trials:,} trials to {target}]")


def explain(
    name: options.ModelName,
    compiling: options.CompileOptions,
    loading: options.ModelOptions,
    kernel: Annotated[
        str | None, Option(metavar="NAME", help="Show one kernel's code, such as decode/kernel2.")
    ] = None,
    html: Annotated[
        Path | None, Option(metavar="FILE", dir_okay=False, help="Write the report as a web page.")
    ] = None,
    trace: Annotated[
        Path | None, Option(metavar="FILE", dir_okay=False, help="Write a trace for Perfetto.")
    ] = None,
) -> None:
    """Show a model's kernels: their source lines, schedules, times and what bounds them."""
    from lumora.formats import html_page

    model = _load_tunable(name, loading, **vars(compiling))
    reports = model.reports()
    if kernel is not None:
        _print_kernel(reports, kernel)
    elif html is None and trace is None:
        _print_reports(reports)
    if html is not None:
        with atomic_write(html.absolute()) as temporary:
            temporary.write_text(html_page(name, reports), encoding="utf-8", errors="replace")
        note(f"[wrote {html}]")
    if trace is not None:
        _write_trace(model, reports, trace)


def _print_reports(reports: Mapping[str, Any]) -> None:
    write("\n".join(f"== {program}\n{report}\n" for program, report in reports.items()))


def _describe_change(old: Any, new: Any) -> str:
    """Equal kernels are not compared, since only noise could tell their times apart."""
    changed = {x.source for x in new.kernels} - {x.source for x in old.kernels}
    if not changed:
        return "the search found nothing faster"
    times = f"{1e3 * old.seconds:.3g} ms before, {1e3 * new.seconds:.3g} ms now"
    return f"{len(changed)} of {len(new.kernels)} kernels changed; {times}"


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
    matches = [
        (f"{program}/{kernel.name}", report, position)
        for program, report in reports.items()
        for position, kernel in enumerate(report.kernels)
        if wanted in (f"{program}/{kernel.name}", kernel.name)
    ]
    if not matches:
        raise LumoraError(f"there is no kernel {wanted!r}: leave out --kernel to list them")
    for name, report, position in matches:
        (kernel,) = replace(report, kernels=[report.kernels[position]]).timed().kernels
        write(f"== {name}\n{kernel}")


class _TunableFunction:
    """Gives a function the `tune`, `reports` and `timelines` methods of a language model."""

    def __init__(self, function: Any) -> None:
        self._compiled, self.tune = function.compiled, function.tune
        self._samples = {}  # Arguments for each of its graphs, by a name such as `batch=16`.
        for arguments in function.samples():
            sizes: dict[Any, int] = {}
            for port, value in zip(function.inputs.values(), arguments, strict=True):
                if port.size:  # This input is itself the value of a dimension.
                    sizes[port.size] = value
                else:
                    sizes.update(zip(port.shape, value.shape, strict=True))
            name = ",".join(f"{dim}={sizes[dim]}" for dim in function.dims)
            self._samples[name or "main"] = arguments

    def reports(self) -> dict[str, Any]:
        return {name: self._compiled.report(*sample) for name, sample in self._samples.items()}

    def timelines(self) -> dict[str, Any]:
        return {name: self._compiled.timeline(*sample) for name, sample in self._samples.items()}


def _load_tunable(name: str, loading: options.ModelOptions, **compiling: Any) -> Any:
    """Load a language model or an exported function, for `explain` and `tune`."""
    if (function := load_function(name, **compiling)) is None:
        from lumora import models

        return models.load_language_model(name, **vars(loading), **compiling)
    if given := [f"--{name.replace('_', '-')}" for name, x in vars(loading).items() if x]:
        raise BadParameter(f"{' and '.join(given)} can be used only with language models.")
    return _TunableFunction(function)
