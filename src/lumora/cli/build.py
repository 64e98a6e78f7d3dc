"""`lumora build`: a folder that runs a `.lumora` file where there is no compiler."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lumora.cli import options
from lumora.cli.output import note, write


def build(
    path: Annotated[Path, Argument(metavar="FILE", help="A .lumora file.")],
    folder: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="A new folder, or an earlier build.")
    ],
    processor: Annotated[
        str | None,
        Option(metavar="NAME", help="The C compiler's name for it, such as x86-64-v3 or znver3."),
    ] = None,
    threads: options.Threads = None,
    search: options.Search = None,
) -> None:
    """Build a library, its weights and a C header, for machines with no compiler."""
    from lumora import built

    made = built.build(path, folder, processor=processor, threads=threads, search=search)
    needs = ", ".join(made["features"]) or "no extensions"
    note(f"[for {made['processor']} on {made['architecture']}, which needs {needs}]")
    write(f"{folder}\n")
