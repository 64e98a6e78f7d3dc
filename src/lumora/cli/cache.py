"""`lumora cache`: what compiling has left on disk."""

import typer

from lumora.cli import options
from lumora.cli.output import write, write_json, write_table

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def show(invocation: typer.Context, as_json: options.Json = False) -> None:
    """Show the compile cache's folder and size, or clear it."""
    from lumora import cache

    if invocation.invoked_subcommand:
        return
    folder, usage = cache.folder(), cache.usage()
    if as_json:
        write_json({"folder": str(folder), "bytes": usage})
    else:
        write(f"{folder}\n")
        rows = [*usage.items(), ("total", sum(usage.values()))]
        write_table([[kind, _megabytes(size)] for kind, size in rows], "<>")


@app.command()
def clear() -> None:
    """Delete kernels, search results, and packed and quantised weights. Downloaded models stay."""
    from lumora import cache

    size = sum(cache.usage().values())
    cache.clear()
    write(f"Removed {_megabytes(size)} from {cache.folder()}\n")


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
