"""Training data in JSON Lines, checked line by line before any model is touched."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from lumora.errors import LumoraError

MOST_CHARACTERS = 1_000_000
MOST_NESTING = 32
_ROLES = ("system", "user", "assistant", "tool", "developer")
_FORMS = 'give an object with "messages", with "prompt" and "completion", or with "text"'
_TOO_DEEP = f"it is nested more than {MOST_NESTING} deep: flatten it"
_NO_TOOLS = "is not implemented: write the tools and their calls into the messages as text"


class Message(NamedTuple):
    role: str
    content: str
    is_learned: bool


class Chat(NamedTuple):
    messages: list[Message]


class Text(NamedTuple):
    """Only the completion is learned. Plain text is all completion."""

    prompt: str
    completion: str


def read_records(path: Path) -> dict[int, Chat | Text]:
    """Each line that is not blank, by its number."""
    records = {}
    for number, line in _lines(path):
        with naming_line(path, number):
            if len(line.removesuffix("\n")) > MOST_CHARACTERS:
                raise LumoraError(f"it is longer than {MOST_CHARACTERS:,} characters: split it")
            # Files that were joined keep the byte order mark of each.
            if line := line.lstrip("\ufeff").strip():
                records[number] = _record(_parse(line))
    if not records:
        raise LumoraError(f"{path} is empty: on each line, {_FORMS}")
    return records


@contextmanager
def naming_line(path: Path, number: int) -> Iterator[None]:
    try:
        yield
    except LumoraError as error:
        raise LumoraError(f"{path}, line {number}: {error}") from error


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])
            # Bad bytes are let through as surrogates, so that their line can be named.
            with io.TextIOWrapper(raw, encoding, "surrogateescape") as file:
                yield from enumerate(iter(lambda: file.readline(MOST_CHARACTERS + 1), ""), 1)
    except OSError as error:
        raise LumoraError(f"cannot read {path} ({error.strerror}): give a JSONL file") from error
    except UnicodeError as error:
        raise LumoraError(f"{path} is not valid {encoding}: save it as UTF-8") from error


def _parse(line: str) -> Any:
    if not _is_unicode(line):
        raise LumoraError("it is not valid UTF-8: convert the file, as with iconv")
    if line.startswith("["):
        raise LumoraError(f"it starts a JSON array: on each line, {_FORMS} (try jq -c '.[]')")
    try:
        value = json.loads(line, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        raise LumoraError(
            f"it is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}): "
            "write one whole object on each line"
        ) from error
    except RecursionError as error:
        raise LumoraError(_TOO_DEEP) from error
    except ValueError as error:
        raise LumoraError("it holds a number with too many digits: put it in quotes") from error
    _check_nesting(value, 1)
    return value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = {}
    for key, value in pairs:
        if key in values:
            raise LumoraError(f"the key {_shown(key)} comes twice in one object: keep one")
        values[key] = value
    return values


def _check_nesting(value: Any, depth: int) -> None:
    if isinstance(value, dict | list):
        if depth > MOST_NESTING:
            raise LumoraError(_TOO_DEEP)
        for inner in value.values() if isinstance(value, dict) else value:
            _check_nesting(inner, depth + 1)


def _record(value: Any) -> Chat | Text:
    if not isinstance(value, dict):
        raise LumoraError(f"it is {_shown(value)}: {_FORMS}")
    # Tables that mix the forms are exported with null in the columns that a row does not use.
    given = {key: x for key, x in value.items() if x is not None}
    for key in ("tools", "functions"):
        if given.get(key):
            raise LumoraError(f'"{key}" {_NO_TOOLS}')
    if "messages" in given:
        return Chat(_messages(given, "messages"))
    if "prompt" in given and "completion" in given:
        if isinstance(given["prompt"], list):
            prompt = [m._replace(is_learned=False) for m in _messages(given, "prompt")]
            return Chat(prompt + _messages(given, "completion"))
        return Text(_text(given["prompt"], '"prompt"'), _text(given["completion"], '"completion"'))
    if "text" in value:
        return Text("", _text(value["text"], '"text"'))
    raise LumoraError(f"the keys that have a value are {_shown(list(given))}: {_FORMS}")


def _messages(record: dict[str, Any], key: str) -> list[Message]:
    if not isinstance(messages := record[key], list):
        raise LumoraError(f'"{key}" is {_shown(messages)}: give a list of messages')
    return [_message(message, f"message {place}") for place, message in enumerate(messages, 1)]


def _message(value: Any, name: str) -> Message:
    if not isinstance(value, dict) or "role" not in value:
        raise LumoraError(f'{name} is {_shown(value)}: give an object with "role" and "content"')
    if (role := value["role"]) not in _ROLES:
        raise LumoraError(f"the role of {name} is {_shown(role)}: use {', '.join(_ROLES)}")
    for key in ("tool_calls", "function_call"):
        if value.get(key):
            raise LumoraError(f'"{key}" in {name} {_NO_TOOLS}')
    if (weight := value.get("weight")) not in (None, 0, 1):
        raise LumoraError(f"the weight of {name} is {_shown(weight)}: use 0 or 1")
    content = value.get("content")
    parts = [_part(x, name) for x in content] if isinstance(content, list) else [content]
    text = "".join(_text(part, f"the content of {name}") for part in parts)
    return Message(role, text, role == "assistant" and weight != 0)


def _part(part: Any, name: str) -> Any:
    if not isinstance(part, dict):
        return part
    if (kind := part.get("type", "text")) not in ("text", "input_text", "output_text"):
        raise LumoraError(f"{name} has a part of the type {_shown(kind)}: keep only text")
    return part.get("text")


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        found = "missing or null" if value is None else _shown(value)
        raise LumoraError(f"{name} is {found}: give a string")
    if not _is_unicode(value):
        raise LumoraError(f"{name} has half of a surrogate pair: remove the broken character")
    return value


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
