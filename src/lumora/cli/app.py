"""The table of commands, and the one place where an error becomes a line of text."""

import errno
import io
import sys
import warnings
from collections.abc import Sequence

import typer

from lumora.cli import (
    bench,
    build,
    cache,
    chat,
    classify,
    deployments,
    devices,
    embed,
    explain,
    export,
    finetune,
    generate,
    keys,
    run,
    serve,
    tune,
    usage,
)
from lumora.cli.output import complain, note
from lumora.errors import LumoraError

app = typer.Typer(
    help="Compile and run machine-learning models.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(generate.generate)
app.command()(chat.chat)
app.command()(embed.embed)
app.command()(classify.classify)
app.command()(finetune.finetune)
app.command()(build.build)
app.command(cls=export.Command)(export.export)
app.command()(run.run)
app.command()(bench.bench)
app.command()(tune.tune)
app.command()(explain.explain)
app.command()(devices.devices)
app.command()(serve.serve)
app.command()(deployments.deploy)
app.command()(usage.usage)
app.add_typer(deployments.app, name="deployments")
app.add_typer(keys.app, name="keys")
app.add_typer(cache.app, name="cache")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and give its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model may write what the locale cannot show.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"[{message}]")
            # Typer itself ends quietly on Ctrl-C and on a closed pipe.
            given = list(arguments) or ["--help"]
            status = app(given, prog_name="lumora", standalone_mode=False, obj=tuple(given))
        return status or 0
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "lumora"
        complain(f"{error.format_message().removesuffix('.')} (see `{command} --help`)")
        return 2
    except (LumoraError, OSError, MemoryError) as error:
        is_full = isinstance(error, MemoryError) or getattr(error, "errno", 0) == errno.ENOMEM
        complain("out of memory: choose a smaller model or --context" if is_full else error)
    return 1
