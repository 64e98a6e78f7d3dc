"""`lumora build`: compiles a `.lumora` file ahead of time, for machines with no compiler."""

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
        str | None, Option(metavar="NAME", help="The target CPU, such as x86-64-v3 or znver3.")
    ] = None,
    threads: options.Threads = None,
    search: options.Search = None,
) -> None:
    """Build a library, its weights and a C header, for machines with no compiler."""
    from lumora import built

    manifest = built.build(path, folder, processor=processor, threads=threads, search=search)
    needs = ", ".join(manifest["features"]) or "no extensions"
    note(f"[for {manifest['processor']} on {manifest['architecture']}, which needs {needs}]")
    write(f"{folder}\n")
