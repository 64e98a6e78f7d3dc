"""`lumora finetune`: trains a LoRA adapter."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lumora.cli import options
from lumora.cli.output import write, write_json
from lumora.errors import LumoraError


@dataclass
class _TrainingOptions:
    """The options that `models.finetune` takes unchanged."""

    rank: Annotated[int, Option(min=1, help="The LoRA rank.")] = 8
    alpha: Annotated[float | None, Option(help="LoRA's alpha. Default: twice the rank.")] = None
    learning_rate: Annotated[float, Option(help="The peak learning rate.")] = 2e-4
    epochs: Annotated[int | None, Option(min=1, help="Passes over the data. Default: 1.")] = None
    steps: Annotated[int | None, Option(min=1, help="Steps to train, instead of --epochs.")] = None
    batch_size: Annotated[int, Option(min=1, help="Examples in a step.")] = 4
    max_length: Annotated[int | None, Option(min=2, help="Tokens per example. Default: 512.")] = (
        None
    )
    seed: Annotated[int, Option(min=0, help="Seeds the initial weights, split and order.")] = 0
    resume: Annotated[bool, Option("--resume", help="Continue the run in --output.")] = False


def finetune(
    name: options.ModelName,
    data: Annotated[Path, Argument(metavar="DATA", help="JSON Lines, JSON, CSV, TSV or text.")],
    training: _TrainingOptions,
    compiling: options.CompileOptions,
    output: Annotated[Path, Option(metavar="DIR", help="The adapter's folder.")] = Path("adapter"),
    targets: Annotated[
        list[str] | None,
        Option(metavar="NAMES", help="Matrices to adapt, such as q_proj,v_proj. Default: all."),
    ] = None,
    held_out: Annotated[str, Option(metavar="FRACTION|FILE", help="Validation examples.")] = "0.1",
    as_json: options.Json = False,
) -> None:
    """Train a LoRA adapter on conversations or on plain text."""
    from lumora import models
    from lumora.cli.progress import TrainingProgress

    values = vars(training) | vars(compiling)
    values["targets"] = ",".join(targets) if targets else None
    try:
        values["held_out"] = float(held_out)
    except ValueError:
        values["held_out"] = Path(held_out)
    try:
        with closing(TrainingProgress()) as bar:
            result = models.finetune(name, data, output, note=bar.note, progress=bar.step, **values)
    except MemoryError as error:
        raise LumoraError("out of memory: lower --batch-size or --max-length") from error
    if as_json:
        return write_json(result._asdict() | {"adapter": str(result.adapter)})
    if result.held_out:
        write(f"held-out loss: {result.loss_before:.4f} before, {result.loss_after:.4f} after\n")
    write(f"adapter: {result.adapter}\n")
