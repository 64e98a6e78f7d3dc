"""An answer's text, as it comes, taken apart into reasoning, content and calls of tools."""

from collections.abc import Callable, Generator, Sequence
from typing import Literal, NamedTuple

from lumora.models.text.streaming import Until
from lumora.serve.worker.openai.calls import Dialect

THINK, END_THINK = "<think>", "</think>"
_Characters = Generator[None, str, None]


class Piece(NamedTuple):
    """A `call` has its function's name, and the `arguments` after it belong to it."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str


class Reader:
    """`begin_calls` is shown the start of what looks like calls, and says whether it is.

    From there on a grammar holds the text to the dialect, so it needs no checking here.
    """

    def __init__(
        self,
        stops: Sequence[str],
        *,
        may_reason: bool = False,
        is_reasoning: bool = False,
        dialect: Dialect | None = None,
        calls_come_first: bool = False,
        begin_calls: Callable[[str], bool] = lambda text: True,
    ) -> None:
        self.is_reasoning, self.is_stopped, self.calls = is_reasoning, False, 0
        self._dialect, self._begin_calls, self._stops = dialect, begin_calls, Until(stops)
        tag = None if calls_come_first or not dialect else dialect.tag
        self._tag, self._end_think = Until([tag] if tag else []), Until([END_THINK])
        self._openings = [THINK] * may_reason + ([dialect.tag or dialect.before] if dialect else [])
        self._state = self._reasoning if is_reasoning else self._opening
        self._held, self._has_reasoned = "", is_reasoning
        self._pieces: list[Piece] = []

    def add(self, text: str) -> list[Piece]:
        self._state(text)
        return self._taken()

    def end(self) -> list[Piece]:
        self._put("reasoning", self._end_think.flush())
        self._show(self._held + self._tag.flush())
        self._put("content", self._stops.flush())
        return self._taken()

    def _taken(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces

    def _put(self, kind: str, text: str) -> None:
        if kind == "arguments" and self._pieces and self._pieces[-1].kind == kind:
            text = self._pieces.pop().text + text
        if text:
            self._pieces.append(Piece(kind, text))  # type: ignore[arg-type]

    def _opening(self, text: str) -> None:
        """Text is held for as long as it could be the start of reasoning or of calls."""
        self._held += text
        start = self._held.lstrip()
        if self._has_reasoned:
            self._held = start
        opening = next((x for x in self._openings if start[: len(x)] == x[: len(start)]), None)
        if (opening and len(start) < len(opening)) or not self._held:
            return
        text, self._held = self._held, ""
        if opening == THINK:
            self.is_reasoning = self._has_reasoned = True
            self._state = self._reasoning
            self._reasoning(start[len(THINK) :])
        elif not (opening and self._start_calls(start)):
            self._state = self._content
            self._content(text)

    def _reasoning(self, text: str) -> None:
        self._put("reasoning", self._end_think.add(text))
        if (rest := self._end_think.take_rest()) is not None:
            self.is_reasoning, self._state = False, self._opening
            self._openings = [x for x in self._openings if x != THINK]
            self._opening(rest[len(END_THINK) :])

    def _content(self, text: str) -> None:
        self._show(self._tag.add(text))
        rest = self._tag.take_rest()
        if rest is not None and not self.is_stopped and not self._start_calls(rest):
            self._show(rest)

    def _show(self, text: str) -> None:
        if not self.is_stopped:
            self._put("content", self._stops.add(text))
            self.is_stopped = self._stops.take_rest() is not None

    def _start_calls(self, text: str) -> bool:
        if not (self._dialect and self._begin_calls(text)):
            return False
        self._put("content", self._stops.flush())
        next(reader := self._read_calls(self._dialect))

        def feed(text: str) -> None:
            for character in text:
                reader.send(character)

        self._state = feed
        feed(text)
        return True

    def _read_calls(self, dialect: Dialect) -> _Characters:
        yield from _skip(len(dialect.before))
        while True:
            name = ""
            while (character := (yield)) != dialect.between[0]:
                name += character
            self.calls += 1
            self._put("call", name)
            yield from _skip(len(dialect.between) - 1)
            yield from self._read_object()
            yield from _skip(len(dialect.separator) or 1 << 60)

    def _read_object(self) -> _Characters:
        depth, is_quoted, is_escaped = 0, False, False
        while True:
            self._put("arguments", character := (yield))
            is_quoted ^= character == '"' and not is_escaped
            is_escaped = character == "\\" and not is_escaped
            depth += 0 if is_quoted else (character == "{") - (character == "}")
            if not depth:
                return


def _skip(count: int) -> _Characters:
    for _ in range(count):
        yield
