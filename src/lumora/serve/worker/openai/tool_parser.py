"""An incremental parser for the tool calls in a model's output.

It is a recursive-descent parser made of generators: each `yield` waits for the next character.
"""

from collections.abc import Collection, Generator
from typing import Literal, NamedTuple, TypeVar

from lumora.serve.worker.openai.tool_formats import CallKeys, ToolCallFormat

_Result = TypeVar("_Result")
_Parsing = Generator[None, str, _Result]
DeltaKind = Literal["reasoning", "content", "call", "arguments"]


class TextDelta(NamedTuple):
    """A piece of output. A `call` holds a function's name, and is followed by its `arguments`."""

    kind: DeltaKind
    text: str


class _NotToolCallError(Exception):
    pass


class ToolCallParser:
    """Turns a text that may be calls to the functions in `names` into `deltas`.

    `has_failed` is set at the first character that no such calls could have. A call is reported
    only once it has both a function's name and a key for arguments, since other JSON has names
    too. The arguments are passed on as written, and are not validated here.
    """

    def __init__(self, call_format: ToolCallFormat, names: Collection[str]) -> None:
        self.has_failed = self.is_complete = False
        self.deltas: list[TextDelta] = []
        self._format, self._names, keys = call_format, names, call_format.keys
        self._parsing = self._json_calls(keys) if keys else self._infix_calls()
        next(self._parsing)

    def feed(self, text: str) -> None:
        if self.has_failed:
            return
        try:
            for character in text:
                self._parsing.send(character)
        except _NotToolCallError:
            self.has_failed, self.is_complete = True, False

    def _infix_calls(self) -> _Parsing[None]:
        """A grammar enforces this format from its start, so the delimiters need no checks."""
        infix, separator = self._format.infix, self._format.separator
        yield from _skip(len(self._format.prefix))
        while True:
            name = ""
            while (character := (yield)) != infix[0]:
                name += character
            self.deltas.append(TextDelta("call", name))
            yield from _skip(len(infix) - 1)
            yield from _expect("{")
            yield from _arguments(self.deltas)
            while separator is None:  # No other call can follow, so the rest is ignored.
                yield
            yield from _skip(len(separator))

    def _json_calls(self, keys: CallKeys) -> _Parsing[None]:
        suffix, separator = _without_spaces(self._format.suffix), self._format.separator
        next_call = "" if separator is None else _without_spaces(separator) + "{"
        yield from _expect(_without_spaces(self._format.prefix) + "{")
        while True:
            yield from self._call_object(keys)
            following = ""  # It must become either the suffix, or the start of the next call.
            while not (next_call and following == next_call):
                self.is_complete = following == suffix
                following += yield from _next_non_space()
                _require(next_call.startswith(following) or suffix.startswith(following))
            self.is_complete = False

    def _call_object(self, keys: CallKeys, may_nest: bool = True) -> _Parsing[None]:
        """Parse the members of one call, in any order. Its opening brace has been read."""
        name, has_arguments = "", False
        early_arguments: list[TextDelta] = []  # They are held back until the name is known.
        while True:
            yield from _expect('"')
            missing = (() if name else keys.name) + (() if has_arguments else keys.arguments)
            key = yield from _string_among((*missing, *keys.ids, "type"))
            if key in keys.arguments and name:
                self.deltas.append(TextDelta("call", name))
            yield from _expect(":")
            first = yield from _next_non_space()
            if key in keys.arguments:
                _require(first == "{")
                has_arguments = True
                yield from _arguments(self.deltas if name else early_arguments)
            elif first == "{" and key == "function" and may_nest and not has_arguments:
                yield from self._call_object(keys, may_nest=False)  # {"function": {"name": ...}}
                name, has_arguments = key, True
            elif first == '"' and key in keys.name:
                name = yield from _string_among(self._names)
                if has_arguments:
                    self.deltas += [TextDelta("call", name), *early_arguments]
            else:
                _require(first == '"')
                yield from _string_among(["function"]) if key == "type" else _call_id()
            delimiter = yield from _next_non_space()
            if delimiter == "}":
                return _require(bool(name) and has_arguments)
            _require(delimiter == ",")


def _arguments(deltas: list[TextDelta]) -> _Parsing[None]:
    """Copy a JSON object into `deltas`. Its opening brace has been read."""
    character, depth, in_string, is_escaped = "{", 0, False, False
    while True:
        deltas.append(TextDelta("arguments", character))
        if character == '"' and not is_escaped:
            in_string = not in_string
        elif character in "{}" and not in_string:
            depth += 1 if character == "{" else -1
        is_escaped = character == "\\" and not is_escaped
        if depth == 0:
            return
        character = yield


def _require(condition: bool) -> None:
    if not condition:
        raise _NotToolCallError


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _skip(count: int) -> _Parsing[None]:
    for _ in range(count):
        yield


def _next_non_space() -> _Parsing[str]:
    while (character := (yield)).isspace():
        pass
    return character


def _expect(characters: str) -> _Parsing[None]:
    """Read these characters, with any white space before each."""
    for character in characters:
        _require((yield from _next_non_space()) == character)


def _string_among(options: Collection[str]) -> _Parsing[str]:
    """Read the rest of a JSON string, which must be one of the options."""
    text = ""
    while (character := (yield)) != '"':
        text += character
        _require(any(option.startswith(text) for option in options))
    _require(text in options)
    return text


def _call_id() -> _Parsing[None]:
    """Read the rest of a JSON string that holds a call's id."""
    while (character := (yield)) != '"':
        _require(character.isalnum() or character in "_-")
