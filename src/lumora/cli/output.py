"""Results go to standard output, and everything else to standard error. Both are plain text."""

import json
import sys
from collections.abc import Sequence
from typing import Any

PREFIX = "lumora: "
is_muted = False  # Of several ranks, all but the first only complain.


def write(text: str) -> None:
    # Flushing here lets text stream, and finds a closed pipe before the interpreter's exit does.
    print("" if is_muted else text, end="", flush=True)


def write_json(value: Any) -> None:
    write(json.dumps(value) + "\n")


def write_table(rows: Sequence[Sequence[str]], align: str) -> None:
    """Columns of text. `align` has a `<` or a `>` for each."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, align, widths, strict=True)
        write("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip() + "\n")


def note(text: str) -> None:
    if not is_muted:
        print(text, file=sys.stderr, flush=True)


def complain(problem: object) -> None:
    line = PREFIX + " ".join(x.strip() for x in str(problem).splitlines())
    print(line + "\n", end="", file=sys.stderr, flush=True)
