"""Enforces an encoder's token limit on a request's texts, by truncating or rejecting them."""

from collections.abc import Callable
from functools import cache

from lumora.models import Encoder, TextClassifier, too_long
from lumora.serve.errors import ApiError
from lumora.serve.worker.openai.requests import TruncatingRequest

# A longer text is at first tokenised only this far, so that a huge one does not block the worker.
_INITIAL_CHARACTERS = 1 << 16


class Truncation:
    """`limit` is the most tokens of an input, and `side` is where a longer one is cut."""

    def __init__(
        self, model: Encoder | TextClassifier, params: TruncatingRequest, field: str
    ) -> None:
        self._model, self._field, given = model, field, params.truncate_prompt_tokens
        if given not in (None, -1) and not model.min_length <= given <= model.max_length:
            message = f"truncate_prompt_tokens must be -1 or {model.min_length} to"
            raise ApiError(400, f"{message} {model.max_length}", param="truncate_prompt_tokens")
        self.limit = model.max_length if given is None or given == -1 else given
        self._truncates = params.truncate or given is not None
        side = params.truncation_side or model.truncation_side
        self.side = side if self._truncates else "right"
        # If truncation is off, asking for one token too many shows whether an input fits.
        self.length = self.limit + (not self._truncates)
        self.shortened = cache(self._shortened)  # A reranker repeats the query in every pair.

    def check(
        self, name: str, text: str, length: int, count: Callable[[], int], is_whole: bool
    ) -> None:
        """Reject an input whose `length`, once truncated to `self.length`, is over the limit."""
        if length > self.limit:
            tokens = f"{count():,}" if is_whole else f"over {count():,}"
            raise self._error(too_long(name, text, tokens, self.limit))

    def ids(self, name: str, ids: list[int]) -> list[int]:
        """Validate an input that came as token ids, and truncate it."""
        if not ids:
            raise ApiError(400, f"{name} has no tokens: give at least one", param=self._field)
        if len(ids) > self.limit and not self._truncates:
            raise self._error(f"{name} has {len(ids):,} tokens, but the limit is {self.limit:,}")
        if not 0 <= min(ids) <= max(ids) < self._model.vocab_size:
            message = f"{name} has ids from another model's tokenizer: send the text itself"
            raise ApiError(400, message, param=self._field)
        return ids[-self.limit :] if self.side == "left" else ids[: self.limit]

    def _shortened(self, text: str) -> str:
        """A part of the text that is itself far over the token limit, or else the whole text."""
        size = _INITIAL_CHARACTERS
        while size < len(text):
            part = text[-size:] if self.side == "left" else text[:size]
            # With this margin, the word that was cut in two is not among those that are kept.
            if self._model.count_tokens(part) > 2 * self._model.max_length:
                return part
            size *= 4
        return text

    def _error(self, problem: str) -> ApiError:
        message = f'{problem}: split it, or send "truncate": true to cut it'
        return ApiError(400, message, param=self._field, code="context_length_exceeded")
