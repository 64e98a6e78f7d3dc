"""A user's texts: from arguments, a file or standard input, as UTF-8 with any line endings."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, TextIO

from typer import Option

from lumora.cli.output import note
from lumora.errors import LumoraError

_MAX_CHARACTERS = 4_000_000  # In a prompt or a line. That is about a million tokens.
_SHOWN_CHARACTERS = 80  # How much of a text is printed beside its result.

MaxLength = Annotated[
    int | None, Option(min=1, help="Token limit, instead of the model's. Implies --truncate.")
]
Truncate = Annotated[bool | None, Option(help="Cut a long text, or reject it.")]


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


def read_texts(texts: list[str], file: Path | None) -> tuple[list[str], str]:
    """Return a command's texts, and what an error message should call one of them."""
    if (len(texts) > 1 and "-" in texts) or (texts and file is not None):
        raise LumoraError("give texts as arguments, in --file or on standard input: only one way")
    if texts and texts != ["-"]:
        return texts, "text"
    if not texts and file is None and sys.stdin.isatty():
        raise LumoraError("there is no text: give some, name a --file, or pipe lines in")
    path = None if file is None or str(file) == "-" else file.expanduser()
    lines = list(read_lines(path))  # Blank lines are kept, so that row n is line n.
    if not any(map(str.strip, lines)):
        raise LumoraError(f"{path or 'standard input'} is empty: give one text on each line")
    return lines, "line"


def should_truncate(truncate: bool | None, max_length: int | None) -> bool:
    """`--max-length` implies `--truncate`, unless `--no-truncate` is given."""
    return max_length is not None if truncate is None else truncate


def check_lengths(
    texts: list[str], noun: str, counts: list[int], limit: int, truncate: bool
) -> None:
    """Reject texts whose token `counts` are over the limit, or warn that they are truncated."""
    from lumora.models import too_long

    if not (long_rows := [row for row, count in enumerate(counts) if count > limit]):
        return
    if truncate:
        cut = f"cut {len(long_rows)} of {len(texts)} texts"
        return note(f"[{cut} to {limit} tokens: see --max-length]")
    first = long_rows[0]
    problem = too_long(f"{noun} {first + 1}", texts[first], f"{counts[first]:,}", limit)
    others = f" ({len(long_rows):,} texts are over it)" if len(long_rows) > 1 else ""
    raise LumoraError(f"{problem}{others}: split it, or add --truncate to cut it")


def one_line(text: str) -> str:
    """The start of a text, to show beside its result."""
    line = " ".join(text.split())
    return line if len(line) <= _SHOWN_CHARACTERS else f"{line[: _SHOWN_CHARACTERS - 3]}..."
