"""The output folder of a run: the adapter, and the checkpoint and settings for resuming it."""

import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lumora import train
from lumora.errors import LumoraError
from lumora.models import adapter
from lumora.models.checkpoints.settings import Settings
from lumora.storage import atomic_write, write_errors_explained

_SETTINGS, _CHECKPOINT = "training.json", "checkpoint.safetensors"
_VERSION = 2  # Version 1, whose record has no such key, read its data as in first_release.py.


class RunSettings(NamedTuple):
    """Everything that decides the result, and so must not change when a run resumes."""

    model: str
    rank: int
    alpha: float
    targets: list[str]
    learning_rate: float
    batch_size: int
    max_length: int
    seed: int
    steps: int
    examples: str  # A digest.


class RunFolder:
    """`saved_step` is the step that the folder holds, and 0 while it holds none."""

    def __init__(self, path: Path, resume: bool) -> None:
        self.path, self.saved_step = path, 0
        self.loss_before: float | None = None
        self.version = _VERSION
        if not resume:
            self._check_unused()
        elif not (path / _CHECKPOINT).is_file():
            raise LumoraError(
                f"{path} holds no checkpoint to resume: name the output folder of the run "
                "that stopped, or start without resume"
            )
        else:
            self.version = Settings.read(path / _SETTINGS).size("version", 1)
            if self.version > _VERSION:
                raise LumoraError(f"a newer Lumora made the run in {path}: upgrade to resume it")

    def check_writable(self) -> None:
        with write_errors_explained(self.path / _SETTINGS):
            tempfile.TemporaryFile(dir=self.path).close()

    def restore(self, trainer: train.Trainer, settings: RunSettings) -> None:
        record = Settings.read(self.path / _SETTINGS)
        for name, value in settings._asdict().items():
            old = record.get(name)
            if old != value:
                change = "other examples" if name == "examples" else f"{name} = {old}, not {value}"
                raise LumoraError(
                    f"the run in {self.path} began with {change}: resume it with the same data "
                    "and settings, or start again in another folder"
                )
        trainer.restore(self.path / _CHECKPOINT)
        self.saved_step, self.loss_before = trainer.steps, record.get("loss_before")

    def save(self, trainer: train.Trainer, settings: RunSettings) -> None:
        factors = {name: np.asarray(x) for name, x in trainer.params.items()}
        if not all(np.isfinite(x).all() for x in factors.values()):
            raise self.diverged_error(f"the adapter is not finite after step {trainer.steps}")
        if not self.saved_step:
            self._check_unused()  # Another run may have taken the folder since this one began.
            record = settings._asdict() | {"loss_before": self.loss_before, "version": self.version}
            with atomic_write(self.path / _SETTINGS) as new:
                new.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
        trainer.save(self.path / _CHECKPOINT)
        described = settings.model, settings.rank, settings.alpha, settings.targets
        adapter.write_adapter(self.path, factors, *described)
        self.saved_step = trainer.steps

    def diverged_error(self, symptom: str) -> LumoraError:
        step = self.saved_step
        kept = f"{self.path} keeps step {step}" if step else "nothing was saved"
        return LumoraError(f"{symptom} ({kept}): start again with a lower learning rate")

    def _check_unused(self) -> None:
        for name in (_CHECKPOINT, adapter.CONFIG, adapter.WEIGHTS, adapter.PICKLED):
            if (self.path / name).exists():
                resume = "continue it with --resume, " if name == _CHECKPOINT else ""
                raise LumoraError(
                    f"{self.path} already holds an adapter: {resume}choose another output "
                    "folder, or delete this one"
                )
