"""Training data once it is read (conversations and texts), and how errors refer to its records."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from lumora.errors import LumoraError

MAX_RECORD_CHARACTERS = 1_000_000  # A tokenizer needs many times its input's size in memory.
TOO_LONG = f"it is longer than {MAX_RECORD_CHARACTERS:,} characters: split it"
SURROGATE = re.compile(r"[\ud800-\udfff]")  # In a Python string, one is never valid Unicode.


class ChatTurn(NamedTuple):
    role: str
    content: str
    is_learned: bool


class ChatExample(NamedTuple):
    messages: list[ChatTurn]


class Text(NamedTuple):
    """Only the completion is learned. Plain text is all completion."""

    prompt: str
    completion: str


class Dataset(NamedTuple):
    path: Path
    records: dict[int, ChatExample | Text]
    unit: str  # What the records' numbers count: "line", or "item" in a JSON array.
    warnings: list[str]  # About the parts of the file that are ignored or changed.
    is_document: bool = False  # A plain text file, which is split into chunks and never truncated.

    def report(self, numbers: Sequence[int], description: str) -> list[str]:
        """A warning like "data: 2 lines cut to 512 tokens (lines 3, 7)", or none for no numbers."""
        units = self.unit if len(numbers) == 1 else f"{self.unit}s"
        warning = f"{len(numbers):,} {units} {description} ({units} {list_first(numbers, 5)})"
        return [f"{self.path}: {warning}"] if numbers else []


@contextmanager
def errors_at(path: Path, number: int, unit: str = "line") -> Iterator[None]:
    """Prefix any `LumoraError` with the file and the record."""
    try:
        yield
    except LumoraError as error:
        raise LumoraError(f"{path}, {unit} {number}: {error}") from error


def list_first(values: Sequence[object], limit: int) -> str:
    return ", ".join(map(str, values[:limit])) + (", ..." if len(values) > limit else "")


def excerpt(value: Any) -> str:
    """The value as JSON, shortened to fit in a message."""
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
