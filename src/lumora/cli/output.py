"""Prints results to standard output, and progress and errors to standard error, as plain text."""

import json
import sys
from collections.abc import Sequence
from typing import Any

ERROR_PREFIX = "lumora: "
is_muted = False  # Set on every MPI rank but the first. A muted process prints only errors.


def write(text: str) -> None:
    # Flushing lets text stream, and finds a closed pipe before the interpreter's exit does.
    print("" if is_muted else text, end="", flush=True)


def write_json(value: Any) -> None:
    write(json.dumps(value) + "\n")


def write_table(rows: Sequence[Sequence[str]], align: str) -> None:
    """`align` has a `<` (left) or a `>` (right) for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, align, widths, strict=True)
        write("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip() + "\n")


def note(text: str) -> None:
    if not is_muted:
        print(text, file=sys.stderr, flush=True)


def report_error(problem: object) -> None:
    """Print one line, with a single write, so that several ranks' errors do not interleave."""
    message = " ".join(line.strip() for line in str(problem).splitlines())
    print(f"{ERROR_PREFIX}{message}\n", end="", file=sys.stderr, flush=True)
