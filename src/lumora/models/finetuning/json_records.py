"""Reading records from JSON Lines, a JSON array, or a sequence of pretty-printed objects."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from lumora.errors import LumoraError
from lumora.models.finetuning.dataset import MAX_RECORD_CHARACTERS, TOO_LONG, errors_at, excerpt

_MAX_NESTING = 32  # Far above any real record, and far below Python's recursion limit.
_TOO_DEEP = f"it is nested more than {_MAX_NESTING} deep: flatten it"
# Files that were concatenated keep the byte order mark of each.
_SPACE = re.compile(r"[\s\ufeff]*")


def json_lines(path: Path, lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
    """The value on each line that is not blank, with the line's number."""
    for number, line in enumerate(lines, 1):
        with errors_at(path, number):
            if len(line.removesuffix("\n")) > MAX_RECORD_CHARACTERS:
                raise LumoraError(TOO_LONG)
            text = line.lstrip("\ufeff").strip()
            if not text:
                continue
            value = parse_json(text, "write one whole object on each line, or one JSON array")
        yield number, value


def json_items(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each item of an array or of a sequence, with its number. An error names its item."""
    position = _skip_space(text, 0)
    is_array = text.startswith("[", position)
    if is_array:
        position = _skip_space(text, position + 1)
    for number in count(1):
        with errors_at(path, number, "item"), _explain_json_errors("correct it", with_line=True):
            if is_array and text.startswith("]", position):
                position = _skip_space(text, position + 1)
                if position < len(text):
                    raise json.JSONDecodeError("More follows the array's end", text, position)
                return
            if not is_array and position == len(text):
                return
            if is_array and number > 1:
                if not text.startswith(",", position):
                    raise json.JSONDecodeError("Expecting ',' or ']'", text, position)
                position = _skip_space(text, position + 1)
            value, end = _DECODER.raw_decode(text, position)
            if end - position > MAX_RECORD_CHARACTERS:
                raise LumoraError(TOO_LONG)
            _check_nesting(value)
            position = _skip_space(text, end)
        yield number, value


def parse_json(text: str, remedy: str) -> Any:
    with _explain_json_errors(remedy, with_line=False):
        value = _DECODER.decode(text)
    _check_nesting(value)
    return value


def _skip_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


@contextmanager
def _explain_json_errors(remedy: str, *, with_line: bool) -> Iterator[None]:
    try:
        yield
    except LumoraError:
        raise
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if with_line else ""
        cause = f"{error.msg.removesuffix(' at')} at {line}column {error.colno}"
        raise LumoraError(f"it is not valid JSON ({cause}): {remedy}") from error
    except RecursionError as error:
        raise LumoraError(_TOO_DEEP) from error
    except ValueError as error:
        raise LumoraError("it holds a number with too many digits: put it in quotes") from error


def _object_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = {}
    for key, value in pairs:
        if key in values:
            raise LumoraError(f"the key {excerpt(key)} comes twice in one object: keep one")
        values[key] = value
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_object_without_repeats)


def _check_nesting(value: Any, depth: int = 1) -> None:
    if isinstance(value, dict | list):
        if depth > _MAX_NESTING:
            raise LumoraError(_TOO_DEEP)
        for inner in value.values() if isinstance(value, dict) else value:
            _check_nesting(inner, depth + 1)
