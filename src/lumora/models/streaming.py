"""Tokens into text as they arrive: whole characters, and nothing from a stop string on."""

from collections.abc import Callable, Iterable, Iterator, Sequence

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


def whole_characters(
    decode: Callable[[list[int]], str], tokens: Iterable[int], after: Sequence[int]
) -> Iterator[str]:
    """The text that each token adds. A character that is never finished is left out."""
    # A token's text depends on its neighbours (a leading space, a character's other bytes), so
    # new tokens are decoded behind the ones that were shown last.
    shown = list(after)
    skip = len(decode(shown))
    waiting: list[int] = []
    text = ""
    for token in tokens:
        waiting.append(token)
        text = decode(shown + waiting)[skip:]
        if text and not text.endswith(_UNFINISHED):
            yield text
            shown, waiting, text = waiting, [], ""
            skip = len(decode(shown))
    if text := text.rstrip(_UNFINISHED):
        yield text


def until_stop(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """The text before the first stop string. What may yet become one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        found = [held.index(stop) for stop in stops if stop in held]
        if found:
            held = held[: min(found)]
            break
        open_ends = (i for i in range(len(held)) if any(s.startswith(held[i:]) for s in stops))
        if safe := next(open_ends, len(held)):
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held
