"""Registers the commands with Typer, and turns an error into one line and an exit status."""

import errno
import io
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import typer

from lumora.cli import client, export, generation, machine, server, tuning
from lumora.cli.bench import bench
from lumora.cli.classify import classify
from lumora.cli.embed import embed
from lumora.cli.finetune import finetune
from lumora.cli.options import expand_groups
from lumora.cli.output import note, report_error
from lumora.cli.rerank import rerank
from lumora.cli.run import run
from lumora.cli.transcribe import transcribe
from lumora.errors import LumoraError
from lumora.serve.errors import without_pydantic_wording

_COMMANDS: list[Any] = [generation.generate, generation.chat, embed, rerank, classify, transcribe]
_COMMANDS += [finetune]
_COMMANDS += [export.build, export.export, run, bench, tuning.tune, tuning.explain, machine.devices]
_COMMANDS += [server.serve, client.deploy, client.usage]

app = typer.Typer(
    help="Compile and run machine-learning models.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in _COMMANDS:
    _parser = export.OptionalBatchName if _command is export.export else None
    app.command(cls=_parser)(expand_groups(_command))
app.add_typer(client.deployments_app, name="deployments")
app.add_typer(server.keys_app, name="keys")
app.add_typer(machine.cache_app, name="cache")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model may write what the locale cannot show.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"[{message}]")
            # Typer itself exits quietly on Ctrl-C and on a closed pipe.
            status = app(arguments, prog_name="lumora", standalone_mode=False, obj=tuple(arguments))
        return status or 0
    except typer.TyperException as error:
        if isinstance(error, typer.BadParameter):
            error.message = without_pydantic_wording(error.message)
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "lumora"
        report_error(f"{error.format_message().removesuffix('.')} (see `{command} --help`)")
        return 2
    except (LumoraError, OSError, MemoryError) as error:
        is_memory = isinstance(error, MemoryError) or getattr(error, "errno", 0) == errno.ENOMEM
        report_error("out of memory: choose a smaller model or --context" if is_memory else error)
    return 1
