"""Incremental detokenization: yields only whole characters, and stops before a stop string."""

from collections.abc import Callable, Iterable, Iterator, Sequence

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"  # What an incomplete UTF-8 sequence decodes to.
_MAX_UTF8_BYTES = 4


class IncrementalDetokenizer:
    """The text that each token adds. A character that is never finished is left out."""

    def __init__(self, decode: Callable[[list[int]], str], after: Sequence[int]) -> None:
        # A token's text depends on its neighbours (a leading space, a character's other bytes),
        # so new tokens are decoded after a context: the tokens that were emitted last.
        self._decode, self._context, self._new_tokens = decode, list(after), list[int]()
        # `_complete_text` leaves out a trailing character whose bytes are incomplete.
        self._context_text = self._complete_text = decode(self._context)
        self._pending = ""
        if _REPLACEMENT in (self._context_text[:1], self._context_text[-1:]):
            self._align()

    def add(self, token: int) -> str:
        self._new_tokens.append(token)
        text = self._decode(self._context + self._new_tokens)
        # They differ if these tokens finish a character that the prompt began.
        is_appended = text.startswith(self._context_text)
        emitted = self._context_text if is_appended else self._complete_text
        text = self._pending = text[len(emitted) :]
        if not text or text.endswith(_REPLACEMENT):
            return ""
        self._context = self._new_tokens if is_appended else self._context + self._new_tokens
        self._context_text = self._complete_text = self._decode(self._context)
        self._new_tokens, self._pending = [], ""
        return text

    def flush(self) -> str:
        return self._pending.rstrip(_REPLACEMENT)

    def _align(self) -> None:
        """Trims the context to begin at a character, and finds where its last whole one ends.

        SentencePiece decodes a run of byte tokens as one, so a stray byte spoils all the others.
        """
        ids, trims = self._context, range(min(len(self._context), _MAX_UTF8_BYTES))
        windows = [(i, len(ids) - j) for i in trims for j in trims if i + j <= len(ids)]
        start, end = min(windows, key=lambda x: self._decode(ids[x[0] : x[1]]).count(_REPLACEMENT))
        self._context, self._context_text = ids[start:], self._decode(ids[start:])
        # With byte-level BPE, one token may hold both whole characters and the start of another.
        whole = self._decode(ids[start:end]), self._context_text.rstrip(_REPLACEMENT)
        self._complete_text = max(whole, key=len)


class StopStringMatcher:
    """Passes on the text before the first stop string, and holds back what may yet become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._pending = stops, ""
        self._rest: str | None = None

    def add(self, text: str) -> str:
        pending, stops = self._pending + text, self._stops
        if found := [pending.index(stop) for stop in stops if stop in pending]:
            self._pending, self._rest = "", pending[min(found) :]
            return pending[: min(found)]
        starts = (i for i in range(len(pending)) if any(x.startswith(pending[i:]) for x in stops))
        safe = next(starts, len(pending))
        self._pending = pending[safe:]
        return pending[:safe]

    def take_rest(self) -> str | None:
        """The text from the stop string on, if `add` has just found one."""
        rest, self._rest = self._rest, None
        return rest

    def flush(self) -> str:
        pending, self._pending = self._pending, ""
        return pending


def stream(
    detokenizer: IncrementalDetokenizer, tokens: Iterable[int], stops: Sequence[str]
) -> Iterator[str]:
    def texts() -> Iterator[str]:
        yield from map(detokenizer.add, tokens)
        yield detokenizer.flush()

    matcher = StopStringMatcher(stops)
    for text in texts():
        if shown := matcher.add(text):
            yield shown
        if matcher.take_rest() is not None:
            return
    if pending := matcher.flush():
        yield pending
