"""The search's progress bar."""

import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn


class ProgressBar:
    """Appears on a terminal, once compiling has taken long enough to wonder about."""

    def __init__(self) -> None:
        columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
        console = Console(stderr=True)
        self.progress = Progress(
            *columns,
            console=console,
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            disable=not console.is_terminal,
        )
        self.task, self.start = self.progress.add_task("Compiling", total=None), time.monotonic()
        self.shown_from = self.start + 0.5

    def begin(self, seconds: float) -> None:
        self.start = time.monotonic()
        self.progress.update(
            self.task, description="Searching (Ctrl-C keeps what is found)", total=seconds
        )

    def tick(self) -> None:
        if time.monotonic() > self.shown_from:
            self.progress.start()
            self.progress.update(self.task, completed=time.monotonic() - self.start, refresh=True)

    def close(self) -> None:
        if self.progress.live.is_started:
            self.progress.stop()
