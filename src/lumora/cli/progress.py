"""Shows training progress on standard error: a bar on a terminal, and plain lines in a log."""

from collections import deque
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from lumora.cli.output import note

_LOG_LINES = 50  # About this many lines are logged for a whole run.
_RECENT_STEPS = 10  # The loss is averaged over these, since one batch's is noisy.


class TrainingProgress:
    def __init__(self) -> None:
        self._losses: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._bar = Progress(
            "step",
            MofNCompleteColumn(),
            BarColumn(),
            "{task.description}",
            TimeRemainingColumn(elapsed_when_finished=True),
            console=Console(stderr=True),
            auto_refresh=False,
            redirect_stdout=False,
            speed_estimate_period=600,
        )

    def note(self, text: str) -> None:
        self.close()
        note(f"[{text}]")

    def step(self, step: int, steps: int, loss: float) -> None:
        self._losses.append(loss)
        label = f"recent mean loss {fmean(self._losses):.4f}"
        if self._bar.console.is_interactive:
            if not self._bar.tasks:
                self._bar.add_task(label, total=steps, completed=step)
                self._bar.start()
            self._bar.update(self._bar.task_ids[0], completed=step, description=label, refresh=True)
        elif step == steps or (step - 1) % max(steps // _LOG_LINES, 1) == 0:
            note(f"step {step}/{steps} {label}")

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
