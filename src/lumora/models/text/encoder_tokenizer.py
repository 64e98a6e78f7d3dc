"""Turns a text, or a pair of them, into the ids that an encoder reads, cut to a limit if asked."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import normalizers

from lumora.errors import LumoraError
from lumora.models.checkpoints.settings import Settings
from lumora.models.checks import check_unicode
from lumora.models.text.control_tokens import ControlTokens
from lumora.models.text.tokenizer_files import gives_token_types, read_tokenizer_files

_SHOWN_CHARACTERS = 40  # How much of a text an error quotes.
_TEXTS_AT_ONCE = 4096  # This bounds memory: a tokenizer's output is far larger than a vector.


class Prompt(NamedTuple):
    """What goes before a text: its control tokens as `ids`, and what follows the last as `text`."""

    text: str = ""
    ids: tuple[int, ...] = ()


class Tokens(NamedTuple):
    ids: Sequence[int]
    token_types: Sequence[int]


class _Slot(NamedTuple):
    """A place in the tokenizer's template: for the text of that number, or else a special token."""

    text: int | None
    token_id: int
    token_type: int


class EncoderTokenizer:
    """Control tokens in a text stay text. Only the checkpoint's own `prompts` may hold them."""

    def __init__(self, folder: Path, prompts: Mapping[str, str], *, lowers_case: bool) -> None:
        files = read_tokenizer_files(folder)
        self._tokenizer, control = files.tokenizer, ControlTokens(files)
        if lowers_case:
            steps = [normalizers.Lowercase(), self._tokenizer.normalizer]
            self._tokenizer.normalizer = normalizers.Sequence([x for x in steps if x is not None])
        self.prompts = {name: self._prompt(text, control) for name, text in prompts.items()}
        control.disable()
        settings = Settings.read(folder / "tokenizer_config.json", optional=True)
        self.truncation_side: str = settings.only("truncation_side", "right", "left")
        self.model_max_length = settings.number("model_max_length", 1e30)
        has_types = gives_token_types(settings)
        self._templates = {count: self._template(count, has_types) for count in (1, 2)}

    def encode(self, texts: Sequence[str]) -> Iterator[list[int]]:
        """The ids of each text, with no special tokens around them."""
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some = texts[start : start + _TEXTS_AT_ONCE]
            encodings = self._tokenizer.encode_batch_fast(some, add_special_tokens=False)
            yield from (encoding.ids for encoding in encodings)

    def count(self, texts: Sequence[Sequence[int]], prompt: Sequence[int] = ()) -> int:
        """The length of these encoded texts when they are joined, and nothing is cut."""
        return len(self._templates[len(texts)]) + len(prompt) + sum(len(x) - 1 for x in texts)

    def join(
        self, texts: Sequence[list[int]], limit: int, side: str, prompt: Sequence[int] = ()
    ) -> Tokens:
        """One or two encoded texts among the special tokens. Only the texts are cut, on `side`."""
        special = self.count([()] * len(texts), prompt)
        if limit < special + len(texts):
            problem = f"a limit of {limit} tokens leaves no room beside {special} special ones"
            raise LumoraError(f"{problem}: raise it to {special + len(texts)} or more")
        if not self.count(texts, prompt):
            raise LumoraError("a text has no tokens, and this model adds none: leave it out")
        sizes = _truncated_lengths([*map(len, texts)], limit - special)
        kept = [
            text[len(text) - size :] if side == "left" else text[:size]
            for text, size in zip(texts, sizes, strict=True)
        ]
        kept[0] = [*prompt, *kept[0]]
        ids, token_types = array("i"), array("b")  # Arrays take far less memory than lists.
        for slot in self._templates[len(texts)]:
            part = [slot.token_id] if slot.text is None else kept[slot.text]
            ids.extend(part)
            token_types.extend([slot.token_type] * len(part))
        return Tokens(ids, token_types)

    def prompt_length(self, prompt: Prompt) -> int:
        """The tokens at the start of a row that sentence-transformers counts as the prompt's."""
        if prompt == Prompt():
            return 0
        closes = self._templates[1][-1].text is None
        return self.count([*self.encode([prompt.text])], prompt.ids) - closes

    def _prompt(self, text: str, control: ControlTokens) -> Prompt:
        end = max((found.end() for found in control.pattern.finditer(text)), default=0)
        return Prompt(text[end:], tuple(*self.encode([text[:end]])))

    def _template(self, count: int, has_types: bool) -> list[_Slot]:
        """Learns where the special tokens go around `count` texts, from an example."""
        (example,) = self.encode(["a"])
        found = self._tokenizer.encode("a", "a" if count == 2 else None)
        slots, seen = [], 0
        tokens = zip(found.ids, found.type_ids, found.special_tokens_mask, strict=True)
        for token_id, token_type, is_special in tokens:
            if is_special or seen % len(example) == 0:
                text = None if is_special else seen // len(example)
                slots.append(_Slot(text, token_id, token_type if has_types else 0))
            seen += not is_special
        return slots


def _truncated_lengths(lengths: list[int], room: int) -> list[int]:
    """Truncates the longer of a pair first. If both are cut, the longer keeps any odd token."""
    if sum(lengths) <= room:
        return lengths
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]


def too_long(name: str, text: str, tokens: str, limit: int) -> str:
    """The start of the error for a text that is over the limit."""
    shown = text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."
    return f"{name} ({shown!r}) has {tokens} tokens, but the limit is {limit:,}"


def length_error(name: str, text: str, tokens: int, limit: int) -> LumoraError:
    problem = too_long(name, text, f"{tokens:,}", limit)
    return LumoraError(f"{problem}: split it, or pass truncate=True to cut it")


def as_list(given: Any) -> list[Any]:
    is_many = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    return list(given) if is_many else [given]


def checked_text(text: Any, name: str = "a text") -> str:
    if not isinstance(text, str):
        raise LumoraError(f"{name} must be a string, not {type(text).__name__}: convert it")
    check_unicode(name, text)
    return text
