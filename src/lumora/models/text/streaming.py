"""Tokens into text as they arrive: whole characters, and nothing from a stop string on."""

from collections.abc import Callable, Iterable, Iterator, Sequence

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Characters:
    """The text that each token adds. A character that is never finished is left out."""

    def __init__(self, decode: Callable[[list[int]], str], after: Sequence[int]) -> None:
        # A token's text depends on its neighbours (a leading space, a character's other bytes),
        # so new tokens are decoded behind the ones that were shown last.
        self._decode, self._shown, self._waiting = decode, list(after), list[int]()
        self._skip, self._held = len(decode(self._shown)), ""

    def add(self, token: int) -> str:
        self._waiting.append(token)
        text = self._held = self._decode(self._shown + self._waiting)[self._skip :]
        if not text or text.endswith(_UNFINISHED):
            return ""
        self._shown, self._waiting, self._held = self._waiting, [], ""
        self._skip = len(self._decode(self._shown))
        return text

    def flush(self) -> str:
        return self._held.rstrip(_UNFINISHED)


class Until:
    """The text before the first of some marks. What may yet become one is held back."""

    def __init__(self, marks: Sequence[str]) -> None:
        self._marks, self._held = marks, ""
        self._rest: str | None = None

    def add(self, text: str) -> str:
        held, marks = self._held + text, self._marks
        if found := [held.index(mark) for mark in marks if mark in held]:
            self._held, self._rest = "", held[min(found) :]
            return held[: min(found)]
        open_ends = (i for i in range(len(held)) if any(x.startswith(held[i:]) for x in marks))
        safe = next(open_ends, len(held))
        self._held = held[safe:]
        return held[:safe]

    def take_rest(self) -> str | None:
        """The text from the mark on, if `add` has just found one."""
        rest, self._rest = self._rest, None
        return rest

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def stream(characters: Characters, tokens: Iterable[int], stops: Sequence[str]) -> Iterator[str]:
    def texts() -> Iterator[str]:
        yield from map(characters.add, tokens)
        yield characters.flush()

    until = Until(stops)
    for text in texts():
        if shown := until.add(text):
            yield shown
        if until.take_rest() is not None:
            return
    if held := until.flush():
        yield held
