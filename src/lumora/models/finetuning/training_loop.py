"""The training loop of one run: steps, periodic checkpoints, and the held-out loss."""

import math
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from time import monotonic
from typing import Any

import lumora as lm
from lumora import train
from lumora.errors import LumoraError
from lumora.models.finetuning import batches
from lumora.models.finetuning.examples import TokenizedExample
from lumora.models.finetuning.objective import Objective
from lumora.models.finetuning.run_folder import RunFolder, RunSettings

_WARMUP_DIVISOR = 20  # The learning rate warms up over the first 5% of the steps.


class TrainingLoop:
    """The `options` are those of `lm.compile`."""

    def __init__(
        self, objective: Objective, settings: RunSettings, folder: RunFolder, **options: Any
    ) -> None:
        self._settings, self._folder = settings, folder
        warmup = settings.steps // _WARMUP_DIVISOR
        self._schedule = train.cosine_schedule(
            settings.learning_rate, settings.steps, warmup=warmup
        )
        # The rate is a state, so that another rate or number of steps reuses the compiled step.
        self._rate = lm.State.zeros((), lm.float32)
        optimizer = train.AdamW(lambda _: self._rate.value, weight_decay=0.0, max_norm=1.0)
        options["dynamic"] = objective.dynamic(settings.batch_size)
        factors = objective.initial(settings.seed)
        self.trainer = train.Trainer(objective.loss, factors, optimizer, **options)
        self._loss = lm.compile(objective.loss, **options)

    def evaluate(self, examples: Sequence[TokenizedExample]) -> float:
        """The mean loss over all of the learned tokens."""
        factors, size = self.trainer.params, self._settings.batch_size
        total, tokens = 0.0, 0
        for group in batches.by_length(examples, size):
            batch = batches.batch_of(group, size)
            total += float(self._loss(factors, *batch)) * len(batch.targets)
            tokens += len(batch.targets)
        self._check_finite("the held-out loss", total, self.trainer.steps)
        return total / tokens

    def train(
        self,
        examples: Sequence[TokenizedExample],
        checkpoint_seconds: float,
        note: Callable[[str], object],
        progress: Callable[[int, int, float], object],
    ) -> None:
        """Take the remaining steps. Ctrl-C and SIGTERM take effect after a step and a save."""
        trainer, settings, size = self.trainer, self._settings, self._settings.batch_size
        if trainer.steps == settings.steps:  # It may have stopped between checkpoint and adapter.
            self._folder.save(trainer, settings)
            return
        note("compiling the training step")
        # Compiling first lets Ctrl-C interrupt it, and lets the autotuner time a typical batch.
        groups = batches.by_length(examples, size)
        trainer.report(*batches.batch_of(groups[len(groups) // 2], size))
        remaining = islice(batches.shuffled(examples, size, settings.seed), trainer.steps, None)
        while trainer.steps < settings.steps:  # The program's own handler may let it continue.
            with _deferred_signals() as signals:
                saved_at = monotonic()
                for step in range(trainer.steps + 1, settings.steps + 1):
                    self._rate.value = self._schedule(step - 1)
                    loss = float(trainer.step(*batches.batch_of(next(remaining), size)))
                    self._check_finite(f"the loss of step {step}", loss, step - 1)
                    progress(step, settings.steps, loss)
                    if signals or step == settings.steps:
                        break
                    if monotonic() - saved_at >= checkpoint_seconds:
                        self._folder.save(trainer, settings)
                        saved_at = monotonic()
                self._folder.save(trainer, settings)
                if signals:
                    note(f"stopped, and saved step {trainer.steps:,}: use --resume to go on")

    def _check_finite(self, name: str, loss: float, steps_taken: int) -> None:
        if math.isfinite(loss):
            return
        if not steps_taken:
            raise LumoraError(f"{name} is {loss} before any training: check the model's weights")
        raise self._folder.diverged_error(f"{name} is {loss}")


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collect SIGINT or SIGTERM, and raise it when the block ends. A second one acts at once."""
    received: list[int] = []
    previous = {}
    if threading.current_thread() is threading.main_thread():  # No other may set handlers.
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        previous = {number: x for number, x in handlers.items() if x not in (None, signal.SIG_IGN)}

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
