"""One training run: its compiled step, its loop, and its measure of held-out examples."""

import math
from collections.abc import Callable, Sequence
from itertools import islice
from time import monotonic
from typing import Any, NamedTuple

import lumora as lm
from lumora import train
from lumora.errors import LumoraError
from lumora.models.finetuning import batches
from lumora.models.finetuning.examples import Example
from lumora.models.finetuning.objective import Objective
from lumora.models.finetuning.run_folder import RunFolder, deferred_signals


class Recipe(NamedTuple):
    """All that decides the result, and so must not change when a run resumes."""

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


class Run:
    def __init__(
        self, objective: Objective, recipe: Recipe, folder: RunFolder, **options: Any
    ) -> None:
        self._recipe, self._folder = recipe, folder
        warmup = recipe.steps // 20
        self._schedule = train.cosine_schedule(recipe.learning_rate, recipe.steps, warmup=warmup)
        # The rate is set from outside, so that another rate or number of steps compiles nothing.
        self._rate = lm.State.zeros((), lm.float32)
        optimizer = train.AdamW(lambda _: self._rate.value, weight_decay=0.0, max_norm=1.0)
        options["dynamic"] = objective.dynamic(recipe.batch_size)
        factors = objective.initial(recipe.seed)
        self.trainer = train.Trainer(objective.loss, factors, optimizer, **options)
        self._loss = lm.compile(objective.loss, **options)

    def measure(self, examples: Sequence[Example]) -> float:
        """The mean loss over all of the learned tokens."""
        factors, size, nats, tokens = self.trainer.params, self._recipe.batch_size, 0.0, 0
        for group in batches.by_length(examples, size):
            batch = batches.batch_of(group, size)
            nats += float(self._loss(factors, *batch)) * len(batch.targets)
            tokens += len(batch.targets)
        self._check_finite("the held-out loss", nats, self.trainer.steps)
        return nats / tokens

    def train(
        self,
        examples: Sequence[Example],
        checkpoint_seconds: float,
        note: Callable[[str], object],
        progress: Callable[[int, int, float], object],
    ) -> None:
        recipe, size = self._recipe, self._recipe.batch_size
        if self.trainer.steps < recipe.steps:
            note("compiling the training step")
            # Compiled here, Ctrl-C need not wait for it, and the search times a typical batch.
            groups = batches.by_length(examples, size)
            self.trainer.report(*batches.batch_of(groups[len(groups) // 2], size))
        else:
            self._save()  # The stop may have come between the checkpoint and the adapter.
        while self.trainer.steps < recipe.steps:
            with deferred_signals() as received:
                self._steps(examples, checkpoint_seconds, progress, received)
                if received:
                    note(f"stopped, and saved step {self.trainer.steps:,}: resume to go on")

    def _steps(
        self,
        examples: Sequence[Example],
        checkpoint_seconds: float,
        progress: Callable[[int, int, float], object],
        signals: list[int],
    ) -> None:
        """Step until the end or a signal, and save."""
        recipe, done, saved = self._recipe, self.trainer.steps, monotonic()
        groups = batches.shuffled(examples, recipe.batch_size, recipe.seed)
        for step, group in enumerate(islice(groups, done, recipe.steps), done + 1):
            self._rate.value = self._schedule(step - 1)
            loss = float(self.trainer.step(*batches.batch_of(group, recipe.batch_size)))
            self._check_finite(f"the loss of step {step}", loss, step - 1)
            progress(step, recipe.steps, loss)
            if signals:
                break
            if step < recipe.steps and monotonic() - saved >= checkpoint_seconds:
                self._save()
                saved = monotonic()
        self._save()

    def _save(self) -> None:
        self._folder.save(self.trainer, self._recipe._asdict())

    def _check_finite(self, name: str, loss: float, updates: int) -> None:
        if math.isfinite(loss):
            return
        if not updates:
            raise LumoraError(f"{name} is {loss} before any training: check the model's weights")
        raise self._folder.diverged(f"{name} is {loss}")
