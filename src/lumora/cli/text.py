"""Reads a user's text from a file or from standard input, as UTF-8 with any line endings."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

from lumora.errors import LumoraError

_MAX_CHARACTERS = 4_000_000  # In a prompt or a line. That is about a million tokens.


def read_chunks(path: Path | None, read: Callable[[TextIO], str]) -> Iterator[str]:
    """Call `read` until the file ends. A `path` of None means standard input."""
    name = path or "standard input"
    try:
        with ExitStack() as stack:
            raw = sys.stdin.buffer if path is None else stack.enter_context(path.open("rb"))
            file = io.TextIOWrapper(raw, "utf-8-sig")
            stack.callback(file.detach)  # This keeps standard input open.
            while chunk := read(file):
                if "\0" in chunk:  # UTF-16 and some binary files decode without an error.
                    raise LumoraError(f"{name} has NUL bytes, so it is not UTF-8 text: convert it")
                if len(chunk) > _MAX_CHARACTERS:
                    raise LumoraError(f"{name} has a text of over {_MAX_CHARACTERS:,} characters")
                yield chunk
    except UnicodeDecodeError as error:
        raise LumoraError(f"{name} is not valid UTF-8: convert it, as with iconv") from error
    except OSError as error:
        raise LumoraError(f"cannot read {name} ({error.strerror}): check the path") from error


def read_lines(path: Path | None) -> Iterator[str]:
    for line in read_chunks(path, lambda file: file.readline(_MAX_CHARACTERS + 1)):
        yield line.removesuffix("\n")


def read_stdin() -> str:
    """All of standard input, without its final newline."""
    chunks = read_chunks(None, lambda file: file.read(_MAX_CHARACTERS + 1))
    return "".join(chunks).removesuffix("\n")
