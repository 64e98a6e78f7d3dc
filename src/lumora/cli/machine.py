"""`lumora devices` and `lumora cache`: what this machine can run on, and what it has compiled."""

from typing import Annotated

import typer

import lumora as lm
from lumora import storage
from lumora.cli import options
from lumora.cli.output import write, write_json, write_table

cache_app = typer.Typer(rich_markup_mode=None)


def devices(as_json: options.Json = False) -> None:
    """List the devices, and whether each can be used here."""
    found = lm.devices().items()
    if as_json:
        write_json({name: status._asdict() for name, status in found})
    else:
        rows = [[name, "ready" if s.usable else "unusable", s.description] for name, s in found]
        write_table(rows, "<<<")


@cache_app.callback(invoke_without_command=True)
def show(invocation: typer.Context, as_json: options.Json = False) -> None:
    """Show the compile cache's folder and size, or clear it."""
    if invocation.invoked_subcommand:
        return
    folder, usage = storage.cache_folder(), storage.cache_usage()
    if as_json:
        write_json({"folder": str(folder), "bytes": usage})
    else:
        write(f"{folder}\n")
        rows = [*usage.items(), ("total", sum(usage.values()))]
        write_table([[kind, _megabytes(size)] for kind, size in rows], "<>")


@cache_app.command()
def clear(
    records: Annotated[bool, typer.Option("--records", help="Delete tuning records too.")] = False,
) -> None:
    """Delete kernels, plans, and packed and quantised weights. Downloaded models stay."""
    before = storage.cache_usage()
    storage.clear_cache(records=records)
    after = storage.cache_usage()
    removed = sum(before.values()) - sum(after.values())
    write(f"Removed {_megabytes(removed)} from {storage.cache_folder()}\n")
    if after["records"]:
        write("Kept the tuning records: --records deletes them too\n")
    for folder, size in storage.unproven_weights().items():
        write(
            f"Kept {_megabytes(size)} in {folder}, in files named by 32 hex digits. An earlier "
            "version of Lumora may have written them: unless they are yours, delete them\n"
        )


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
