"""The progress bar of a compile, and of its search."""

import sys
import threading
import time
from typing import Self

# A quicker compile shows no bar. Redrawing no more often than this hardly disturbs a timing.
REDRAW_SECONDS = 0.5


class ProgressBar:
    """Shown on a terminal while it is entered. A thread draws it, so it moves during any pass."""

    def __init__(self) -> None:
        self._steps = 0
        self._search: tuple[float, float] | None = None  # Its start, and its length in seconds.
        self.stage = "Compiling"
        self.trials = 0
        self.speedup = 1.0  # Of a call, since the search began.
        self._is_done = threading.Event()
        self._drawing = threading.Thread(target=self._draw, daemon=True)

    def __enter__(self) -> Self:
        if sys.stderr and sys.stderr.isatty():
            self._drawing.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_done.set()
        if self._drawing.is_alive():
            self._drawing.join()

    def tick(self) -> None:
        """One more kernel has its schedule."""
        self._steps += 1

    def start_search(self, seconds: float) -> None:
        self._search = time.monotonic(), seconds

    def start_building(self, kernels: int) -> None:
        self._search, self._steps, self.stage = None, kernels, "Building"

    def __str__(self) -> str:
        if self._search:
            found = f"{self.speedup:.2f}x faster after {self.trials} trials"
            return f"Searching: {found} (Ctrl-C keeps what is found)"
        return f"{self.stage}: {self._steps} kernels" if self._steps else self.stage

    def _draw(self) -> None:
        start = time.monotonic()
        if self._is_done.wait(REDRAW_SECONDS):
            return
        # Rich is slow to import, and most compiles never show a bar.
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[time]}")
        bar = Progress(
            *columns,
            console=Console(stderr=True),
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        with bar:
            while True:
                now = time.monotonic()
                began, total = self._search or (now, None)
                # The task is replaced, because one that has a total cannot go back to having none.
                task = bar.add_task(
                    str(self), total=total, completed=int(now - began), time=f"{now - start:.0f} s"
                )
                bar.refresh()
                if self._is_done.wait(REDRAW_SECONDS):
                    return
                bar.remove_task(task)
