"""`lumora tune`: autotunes a model further, and imports or exports tuning records."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from lumora.cli import options
from lumora.cli.explain import print_reports
from lumora.cli.exported import load_tunable
from lumora.cli.output import note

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
        Path | None, Option("--export", metavar="FILE", dir_okay=False, help="Then export all.")
    ] = None,
    quantize: options.Quantize = None,
    device: options.Device = "cpu",
    threads: options.Threads = None,
    context: options.ContextLength = None,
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
        model = load_tunable(name, quantize, context, device=device, threads=threads, search=0)
        if search is None:
            search = 0 if source else _DEFAULT_SECONDS
        if search:
            model.tune(search)
        print_reports(model.reports())
    if target:
        winners, trials = records.export(target)
        note(f"[exported {winners:,} winners and {trials:,} trials to {target}]")
