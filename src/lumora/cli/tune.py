"""`lumora tune`: search for longer, and carry the results to other machines."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from lumora.cli import options
from lumora.cli.explain import show_reports
from lumora.cli.exported import explained
from lumora.cli.output import note

_DEFAULT_SECONDS = 60.0


def tune(
    name: Annotated[
        str | None,
        Argument(metavar="[MODEL]", help="A folder or Hub name. Leave out to only move records."),
    ] = None,
    search: Annotated[
        float | None,
        Option(min=0, metavar="SECONDS", help="How much longer to search: 60, or 0 with --import."),
    ] = None,
    source: Annotated[
        Path | None, Option("--import", metavar="FILE", help="First take in these records.")
    ] = None,
    target: Annotated[
        Path | None,
        Option("--export", metavar="FILE", dir_okay=False, help="At the end, write all records."),
    ] = None,
    quantize: options.Quantize = None,
    device: options.Device = "cpu",
    threads: options.Threads = None,
    context: options.Context = None,
) -> None:
    """Search for faster kernels, and print the best configuration for this machine."""
    from lumora import records

    if name is None and (search is not None or not (source or target)):
        raise BadParameter("give a MODEL to tune, or only --import or --export.")
    if target and not target.absolute().parent.is_dir():  # Better now than after the search.
        raise BadParameter(f"there is no folder {target.parent}.", param_hint="'--export'")
    if source:
        winners, trials = records.import_(source)
        note(f"[imported {winners:,} winners and {trials:,} trials]")
    if name is not None:
        model = explained(
            name, quantize=quantize, device=device, threads=threads, search=0, context=context
        )
        if search is None:
            search = 0 if source else _DEFAULT_SECONDS
        if search:
            model.tune(search)
        show_reports(model.reports())
    if target:
        winners, trials = records.export(target)
        note(f"[exported {winners:,} winners and {trials:,} trials to {target}]")
