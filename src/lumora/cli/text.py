"""A user's text, from a file or from standard input: UTF-8, with any line ends."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

from lumora.errors import LumoraError

MOST_CHARACTERS = 4_000_000  # In a prompt or a line: about a million tokens.


def name_of(path: Path | None) -> str:
    return "standard input" if path is None else str(path)


def pieces(path: Path | None, take: Callable[[TextIO], str]) -> Iterator[str]:
    """What `take` reads, again and again. With no path it reads standard input."""
    name = name_of(path)
    try:
        with ExitStack() as stack:
            raw = sys.stdin.buffer if path is None else stack.enter_context(path.open("rb"))
            file = io.TextIOWrapper(raw, "utf-8-sig")
            stack.callback(file.detach)  # Standard input stays open.
            while piece := take(file):
                if "\0" in piece:  # UTF-16 and some binary files decode without an error.
                    raise LumoraError(
                        f"{name} holds NUL bytes, so it is not UTF-8 text: convert it"
                    )
                if len(piece) > MOST_CHARACTERS:
                    raise LumoraError(
                        f"{name} has a text of over {MOST_CHARACTERS:,} characters: shorten it"
                    )
                yield piece
    except UnicodeDecodeError as error:
        raise LumoraError(f"{name} is not valid UTF-8: convert it, as with iconv") from error
    except OSError as error:
        raise LumoraError(f"cannot read {name} ({error.strerror}): check the path") from error


def lines(path: Path | None) -> Iterator[str]:
    for line in pieces(path, lambda file: file.readline(MOST_CHARACTERS + 1)):
        yield line.removesuffix("\n")


def whole(path: Path | None) -> str:
    """The last newline ends the file, and is no part of its text."""
    return "".join(pieces(path, lambda file: file.read(MOST_CHARACTERS + 1))).removesuffix("\n")
