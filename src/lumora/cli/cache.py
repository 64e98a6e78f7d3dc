"""`lumora cache`: what compiling has left on disk."""

from pathlib import Path
from typing import Annotated

import typer

from lumora.cli import options
from lumora.cli.output import write, write_json, write_table
from lumora.storage import ownership

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def show(invocation: typer.Context, as_json: options.Json = False) -> None:
    """Show the compile cache's folder and size, or clear it."""
    from lumora.storage import cache_folder, cache_usage

    if invocation.invoked_subcommand:
        return
    folder, usage = cache_folder(), cache_usage()
    if as_json:
        write_json({"folder": str(folder), "bytes": usage})
    else:
        write(f"{folder}\n")
        rows = [*usage.items(), ("total", sum(usage.values()))]
        write_table([[kind, _megabytes(size)] for kind, size in rows], "<>")


@app.command()
def clear(
    records: Annotated[
        bool, typer.Option("--records", help="Also delete the tuning records.")
    ] = False,
) -> None:
    """Delete kernels, plans, and packed and quantised weights. Downloaded models stay."""
    from lumora.storage import cache_folder, cache_usage, clear_cache

    before = cache_usage()
    clear_cache(records=records)
    after = cache_usage()
    removed = sum(before.values()) - sum(after.values())
    write(f"Removed {_megabytes(removed)} from {cache_folder()}\n")
    if after["records"]:
        write("Kept the tuning records: --records deletes them too\n")
    for kind in ("weights", "quantized"):
        _mention_old_weights(cache_folder() / kind)


def _mention_old_weights(folder: Path) -> None:
    """Nothing proves that an earlier release wrote these, so the user has to decide."""
    files = ownership.regular_files(folder)
    if sizes := [files[x].st_size for x in files if ownership.has_old_name(x)]:
        write(
            f"Kept {_megabytes(sum(sizes))} in {folder}, in files named by 32 hex digits. An "
            "earlier Lumora may have written them: unless they are yours, delete them\n"
        )


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
