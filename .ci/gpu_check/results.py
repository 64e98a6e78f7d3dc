"""The check's files. They are complete after every job, so the check may be killed at any time."""

import json
import threading
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

FAILURES = ("failed", "crashed", "hung")
# A job is unfinished from when it starts, so a job that takes the whole machine down is named.
UNFINISHED, NOT_RUN = "unfinished", "not run"


class Results:
    def __init__(self, folder: Path, start: float) -> None:
        self.folder, self.start = folder, start
        self.machines: dict[str, str] = {}  # What each suite runs on.
        self.jobs: dict[tuple[str, str], dict[str, Any]] = {}
        self._lock = threading.RLock()
        folder.mkdir(parents=True, exist_ok=True)
        self.save_summary()

    def expect(self, suite: str, names: Iterable[str], machine: str) -> None:
        with self._lock:
            self.machines[suite] = machine
            self.jobs |= {(suite, name): {"outcome": NOT_RUN} for name in names}
            self.save_summary()

    def begin(self, suite: str, name: str) -> None:
        with self._lock:
            self.jobs[suite, name] = {"outcome": UNFINISHED}
            self.save_summary()

    def withdraw(self, suite: str, name: str) -> None:
        """Forget a job that has begun and has no result to show."""
        with self._lock:
            if not self.has_failed(suite, name):
                del self.jobs[suite, name]

    def has_failed(self, suite: str, name: str) -> bool:
        return self.jobs.get((suite, name), {}).get("outcome") in FAILURES

    def add(self, suite: str, name: str, result: dict[str, Any]) -> None:
        """`result` has an `outcome`, and may have a one-line `reason`, a `log`, and `rows`."""
        with self._lock:
            self.jobs[suite, name] = result
            line = json.dumps({"name": name, **result, "machine": self.machines.get(suite)})
            self._append(f"{suite}.jsonl", line)
            if result["outcome"] in FAILURES:
                self._append("failures.txt", f"==== {_line(name, result)}\n{result.get('log', '')}")
            print(_line(name, result), flush=True)
            self.save_summary()

    def _append(self, name: str, text: str) -> None:
        with (self.folder / name).open("a", encoding="utf-8", errors="replace") as file:
            print(text, file=file)

    def is_success(self) -> bool:
        outcomes = {result["outcome"] for result in self.jobs.values()}
        return "passed" in outcomes and outcomes <= {"passed", "skipped"}

    def save_summary(self) -> str:
        """Replace summary.txt. Gives its text without the long list of what was not run."""
        with self._lock:
            lines = [f"{time.monotonic() - self.start:.0f} s so far."]
            for suite in dict.fromkeys(suite for suite, _ in self.jobs):
                counts = Counter(x["outcome"] for key, x in self.jobs.items() if key[0] == suite)
                lines.append(f"{suite}: " + ", ".join(f"{n} {x}" for x, n in counts.items()))
                lines.append(f"  on {self.machines.get(suite, 'no device')}")
            if not self.jobs:
                lines.append("No job was found.")
            lines += self._named(*FAILURES, UNFINISHED, "skipped")
            lines += _tables(row for x in self.jobs.values() for row in x.get("rows", ()))
            partial = self.folder / "summary.txt.partial"
            partial.write_text("\n".join([*lines, *self._named(NOT_RUN), ""]), "utf-8", "replace")
            partial.replace(self.folder / "summary.txt")
            return "\n".join(lines)

    def _named(self, *outcomes: str) -> list[str]:
        return [
            _line(name, result)
            for outcome in outcomes
            for (_, name), result in self.jobs.items()
            if result["outcome"] == outcome
        ]


def _tables(rows: Iterable[dict[str, Any]]) -> list[str]:
    """Each table's title, and then a line for each of its rows."""
    tables: dict[str, list[str]] = {}
    for row in rows:
        cells = [
            f"{name} {float(f'{x:.4g}'):g}" if isinstance(x, float) else f"{name} {x}"
            for name, x in row.items()
            if name not in ("table", "case")
        ]
        tables.setdefault(row["table"], []).append(f"  {row['case']}: {'; '.join(cells)}")
    return [line for title, own in tables.items() for line in (title, *own)]


def _line(name: str, result: dict[str, Any]) -> str:
    reason = f": {result['reason']}" if result.get("reason") else ""
    return f"{result['outcome'].upper()} {name}{reason}"
