"""`finetune`: from a model and a file of examples to a LoRA adapter."""

import hashlib
import math
import os
import warnings
from collections.abc import Callable, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from lumora.errors import LumoraError
from lumora.models.architectures import families
from lumora.models.checks import length_within, non_negative, one_of, positive, whole_number
from lumora.models.finetuning import batches, first_release
from lumora.models.finetuning.examples import ExampleEncoder, TokenizedExample
from lumora.models.finetuning.objective import Objective
from lumora.models.finetuning.reading import read_dataset
from lumora.models.finetuning.run_folder import RunFolder, RunSettings
from lumora.models.finetuning.training_loop import TrainingLoop
from lumora.models.source import Source

_PathLike = str | os.PathLike[str]
_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
_DEFAULT_MAX_LENGTH = 512
_LENGTH_MULTIPLE = 64  # The length bound is rounded up, so that similar data reuses programs.


class Finetuned(NamedTuple):
    """The losses are in nats per learned held-out token, and None if nothing was held out."""

    adapter: Path
    steps: int
    examples: int
    held_out: int
    cut: int
    skipped: int
    loss_before: float | None
    loss_after: float | None


def finetune(
    name_or_path: _PathLike,
    data: _PathLike,
    output: _PathLike = "adapter",
    *,
    rank: int = 8,
    alpha: float | None = None,
    targets: str | Sequence[str] | None = None,
    learning_rate: float = 2e-4,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int = 4,
    max_length: int | None = None,
    held_out: float | _PathLike = 0.1,
    seed: int = 0,
    resume: bool = False,
    checkpoint_seconds: float = 120,
    device: str = "cpu",
    threads: int | None = None,
    search: float | None = None,
    note: Callable[[str], object] | None = None,
    progress: Callable[[int, int, float], object] = lambda step, steps, loss: None,
) -> Finetuned:
    """Train a LoRA adapter on the file `data`, and write it to the folder `output`.

    `data` is JSON Lines, a JSON array, CSV, TSV or plain text. `held_out` is a fraction of it, or
    another file. `note` gets each status line; without it, what is cut or left out of the data is
    a warning. `progress` gets the step, the number of steps and the loss. With `resume`, and the
    same settings, a run that was stopped resumes from its last checkpoint.
    """
    rank, seed = whole_number("rank", rank, 1), whole_number("seed", seed, 0)
    alpha = positive("alpha", 2 * rank if alpha is None else alpha)
    learning_rate = positive("learning_rate", learning_rate)
    batch_size, targets = whole_number("batch_size", batch_size, 1), _check_targets(targets)
    if epochs is not None and steps is not None:
        raise LumoraError("epochs and steps both say how long to train: give one of them")
    epochs = whole_number("epochs", 1 if epochs is None else epochs, 1)
    steps = None if steps is None else whole_number("steps", steps, 1)
    checkpoint_seconds = non_negative("checkpoint_seconds", checkpoint_seconds)
    fraction, held_out_paths = _check_held_out(held_out)
    warn, note = note or warnings.warn, note or (lambda text: None)

    # The data is read first, so that a mistake in it shows before any download.
    folder = RunFolder(Path(output).expanduser(), resume)
    read = first_release.read_dataset if folder.version == 1 else read_dataset
    datasets = [read(path) for path in (Path(data).expanduser(), *held_out_paths)]
    source = Source(name_or_path)
    config = families.configure(source)
    limit = config.max_position_embeddings
    max_length = min(_DEFAULT_MAX_LENGTH, limit) if max_length is None else max_length
    max_length = length_within("max_length", max_length, 2, limit, source.name)
    encoder_class = first_release.FirstReleaseEncoder if folder.version == 1 else ExampleEncoder
    encoder = encoder_class(source.folder, config.vocab_size, max_length)
    if source.has_adapter_files:
        warn(f"the adapter in {source.name} is left out: the new one is trained to take its place")
    files = [encoder.encode_dataset(dataset, warn) for dataset in datasets]
    training, holdout = batches.hold_out(files[0].kept, fraction, seed)
    holdout += [example for file in files[1:] for example in file.kept]
    batch_size = min(batch_size, len(training))
    steps = steps or epochs * math.ceil(len(training) / batch_size)
    folder.check_writable()

    modules = [name for name in config.projections() if name.rpartition(".")[2] in targets]
    longest = max(len(example.ids) for example in training + holdout)
    length = math.ceil(longest / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE
    objective = Objective(config, source.tensors(config), modules, rank, alpha, length)
    model = source.name if source.is_remote else os.path.abspath(source.folder)
    digest = _digest(training, holdout)
    settings = RunSettings(
        model, rank, alpha, targets, learning_rate, batch_size, max_length, seed, steps, digest
    )
    loop = TrainingLoop(objective, settings, folder, device=device, threads=threads, search=search)
    if resume:
        folder.restore(loop.trainer, settings)

    note(
        f"{len(training):,} examples to train on in {steps:,} steps, and {len(holdout):,} held out"
    )
    if resume:
        note(f"resuming after step {folder.saved_step:,}")
    elif holdout:
        folder.loss_before = loop.evaluate(holdout)
        note(f"held-out loss before: {folder.loss_before:.4f}")
    loop.train(training, checkpoint_seconds, note, progress)
    losses = folder.loss_before, loop.evaluate(holdout) if holdout else None
    cut, skipped = sum(len(x.cut) for x in files), sum(len(x.skipped) for x in files)
    return Finetuned(folder.path, steps, len(training), len(holdout), cut, skipped, *losses)


def _check_targets(given: str | Sequence[str] | None) -> list[str]:
    if given is None:
        return list(_TARGETS)
    names = given.replace(",", " ").split() if isinstance(given, str) else list(given)
    for name in names or [""]:
        one_of("each of the targets", name, _TARGETS)
    return [name for name in _TARGETS if name in names]


def _check_held_out(held_out: Any) -> tuple[float, list[Path]]:
    """The fraction of the data to hold out, and any file that is held out instead."""
    if isinstance(held_out, str | os.PathLike):
        return 0.0, [Path(held_out).expanduser()]
    if not isinstance(held_out, Real) or not 0 <= float(held_out) < 1:
        expected = "a file, or a share from 0 to under 1"
        raise LumoraError(f"held_out must be {expected}, not {held_out!r}")
    return float(held_out), []


def _digest(training: list[TokenizedExample], holdout: list[TokenizedExample]) -> str:
    digest = hashlib.sha256(str(len(training)).encode())
    for example in training + holdout:
        digest.update(example.ids.tobytes() + example.is_learned.tobytes())
    return digest.hexdigest()
