"""The folder of one training run: its adapter, and what it needs to go on after a stop."""

import json
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from lumora import train
from lumora.errors import LumoraError
from lumora.models.checkpoints import adapter
from lumora.models.checkpoints.settings import Settings
from lumora.storage import atomic_write, write_errors_explained

_RECORD, _CHECKPOINT = "training.json", "checkpoint.safetensors"
_VERSION = 2  # Version 1, whose record has no such key, read its data as in first_release.py.


class RunFolder:
    """`saved_step` is the step that the folder holds, and 0 while it holds none."""

    def __init__(self, path: Path, resume: bool) -> None:
        self.path, self.saved_step = path, 0
        self.loss_before: float | None = None
        self.version = _VERSION
        if not resume:
            self._check_free()
        elif not (path / _CHECKPOINT).is_file():
            raise LumoraError(
                f"{path} holds no checkpoint to resume: name the output folder of the run "
                "that stopped, or start without resume"
            )
        else:
            self.version = Settings.read(path / _RECORD).size("version", 1)
            if self.version > _VERSION:
                raise LumoraError(f"a newer Lumora made the run in {path}: upgrade to resume it")

    def check_writable(self) -> None:
        with write_errors_explained(self.path / _RECORD):
            tempfile.TemporaryFile(dir=self.path).close()

    def restore(self, trainer: train.Trainer, settings: dict[str, Any]) -> None:
        record = Settings.read(self.path / _RECORD)
        for name, value in settings.items():
            if (old := record.get(name)) != value:
                change = "other examples" if name == "examples" else f"{name} = {old}, not {value}"
                raise LumoraError(
                    f"the run in {self.path} began with {change}: resume it with the same data "
                    "and settings, or start again in another folder"
                )
        trainer.restore(self.path / _CHECKPOINT)
        self.saved_step, self.loss_before = trainer.steps, record.get("loss_before")

    def save(self, trainer: train.Trainer, settings: dict[str, Any]) -> None:
        factors = {name: np.asarray(x) for name, x in trainer.params.items()}
        if not all(np.isfinite(x).all() for x in factors.values()):
            raise self.diverged(f"the adapter is not finite after step {trainer.steps}")
        if not self.saved_step:
            self._check_free()  # Another run may have taken the folder since this one began.
            with atomic_write(self.path / _RECORD) as new:
                record = settings | {"loss_before": self.loss_before, "version": self.version}
                new.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
        trainer.save(self.path / _CHECKPOINT)
        described = (settings[name] for name in ("model", "rank", "alpha", "targets"))
        adapter.write_adapter(self.path, factors, *described)
        self.saved_step = trainer.steps

    def diverged(self, symptom: str) -> LumoraError:
        kept = (
            f"{self.path} keeps step {self.saved_step}" if self.saved_step else "nothing was saved"
        )
        return LumoraError(f"{symptom} ({kept}): start again with a lower learning rate")

    def _check_free(self) -> None:
        for name in (_CHECKPOINT, adapter.CONFIG, adapter.WEIGHTS, adapter.PICKLED):
            if (self.path / name).exists():
                resume = "resume that run, " if name == _CHECKPOINT else ""
                raise LumoraError(
                    f"{self.path} already holds an adapter: {resume}choose another output "
                    "folder, or delete this one"
                )


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM are listed, and take effect when the block ends. A second does at once."""
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if is_main}
    previous = {n: h for n, h in handlers.items() if h not in (None, signal.SIG_IGN)}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def receive(number: int, frame: object) -> None:
        received.append(number)
        restore()

    for number in previous:
        signal.signal(number, receive)
    try:
        yield received
    finally:
        restore()
    if received:
        signal.raise_signal(received[0])
