"""A loaded text encoder: from texts to vectors, in batches of similar length."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from tokenizers import Encoding

import lumora as lm
from lumora.errors import LumoraError
from lumora.models.architectures import families
from lumora.models.checks import check_unicode, length_within
from lumora.models.kinds import ENCODER, SingleProgramModel
from lumora.models.sentence_transformers import SentenceTransformerSettings, truncated
from lumora.models.source import Source

_MAX_BATCH = 64
_TYPICAL_BATCH, _TYPICAL_LENGTH = 8, 128  # The sizes that the kernels are chosen for.
_SHOWN_CHARACTERS = 40  # How much of a text an error quotes.
_TEXTS_AT_ONCE = 4096  # This bounds memory: a tokenizer's output is far larger than a vector.


class Encoder(SingleProgramModel):
    """A text encoder, as `load` returns it. One program serves every batch size and length."""

    kind = ENCODER

    def __init__(self, source: Source, max_length: int | None = None, **options: Any) -> None:
        family = families.of(source, self.kind)
        config = family.config(source.config)
        self._positions = positions = config.max_position_embeddings
        self._recipe = recipe = SentenceTransformerSettings(source, positions)
        self._tokenizer, self._truncates = recipe.tokenizer, max_length is not None
        self.vocab_size: int = config.vocab_size
        self.dimensions: int = config.hidden_size * len(recipe.poolings)
        self.truncation_side: str = recipe.truncation_side
        self.min_length: int = self._tokenizer.num_special_tokens_to_add(False) + 1
        if max_length is None:
            max_length = source.defaults.size("max_length", recipe.max_length)
        shortest = self.min_length
        self.max_length = length_within("max_length", max_length, shortest, positions, source.name)
        weights = source.weights()
        network = family.network(config, weights)

        def encode(ids: lm.Tensor, lengths: lm.Tensor) -> lm.Tensor:
            return recipe.pool(network(ids, lengths), lengths)

        batch = lm.Dim("batch", max=_MAX_BATCH, buckets=())
        length = lm.Dim("length", max=positions, buckets=())
        dynamic = {"ids": {0: batch, 1: length}, "lengths": {0: batch}}
        self._encode = lm.compile(encode, dynamic=dynamic, **options)
        ids = np.zeros((_TYPICAL_BATCH, min(_TYPICAL_LENGTH, positions)), np.int32)
        example = ids, np.full(len(ids), ids.shape[1], np.int32)
        inputs = {"ids": ("batch", "length"), "lengths": ("batch",)}
        signature = {**inputs, "embeddings": ("batch", self.dimensions)}
        defaults = {"max_length": self.max_length}
        super().__init__(source, weights, self._encode, example, signature, defaults=defaults)

    def embed(
        self, texts: str | Iterable[str], *, truncate: bool | None = None
    ) -> NDArray[np.float32]:
        """`[len(texts), dimensions]`, or one vector for one string.

        A text of more than `max_length` tokens is cut if `truncate` is true, and else refused.
        By default it is cut only if the encoder was loaded with a `max_length`.
        """
        # All texts are checked before any is run. Arrays take far less memory than lists.
        vectors = self.embed_tokens([array("i", ids) for ids in self._tokenize(texts, truncate)])
        return vectors[0] if isinstance(texts, str) else vectors

    def tokenize(self, text: str, *, truncate: bool | None = None) -> list[int]:
        """The ids that `embed` reads of a text."""
        return next(self._tokenize(text, truncate))

    def tokenize_cut(self, text: str, length: int, side: str) -> list[int]:
        """The ids of a text, cut to at most `length` on its `"left"` or `"right"` side."""
        return truncated(self._encoding(text), length, side)

    def count_tokens(self, text: str) -> int:
        """The length of the whole text as `max_length` counts it, special tokens included."""
        return len(self._encoding(text))

    def embed_tokens(self, texts: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        """As `embed`, from the ids of each text."""
        vectors = np.empty((len(texts), self.dimensions), np.float32)
        lengths = np.array([len(x) for x in texts], np.int64)
        for rows in _batches_by_length(lengths):
            ids = np.zeros((len(rows), lengths[rows[0]]), np.int64)
            for padded, row in zip(ids, rows, strict=True):
                padded[: lengths[row]] = texts[row]
            vectors[rows] = self.embed_ids(ids, lengths[rows])
        return vectors

    def embed_ids(self, ids: ArrayLike, lengths: ArrayLike | None = None) -> NDArray[np.float32]:
        """One batch of up to 64 rows of token ids, each padded after its length, if it has one."""
        ids = _checked_integers("ids", ids, rank=2, low=0, high=self.vocab_size - 1)
        rows, length = ids.shape
        if rows > _MAX_BATCH or length > self._positions:
            limit = _MAX_BATCH, self._positions
            raise LumoraError(f"ids has the shape {ids.shape}, but the limit is {limit}: split it")
        lengths = [length] * rows if lengths is None else lengths
        lengths = _checked_integers("lengths", lengths, rank=1, low=1, high=length)
        if len(lengths) != rows:
            raise LumoraError(f"ids has {rows} rows, but lengths {len(lengths)}: give one for each")
        return np.asarray(self._encode(ids, lengths))

    def is_cut(self, text: str) -> bool:
        """Whether this text is too long for `embed` to take whole."""
        return self.count_tokens(text) > self.max_length

    def _encoding(self, text: str) -> Encoding:
        return self._tokenizer.encode(self._recipe.prompt + _checked_strings(text)[0])

    def _tokenize(self, texts: Any, truncate: bool | None) -> Iterator[list[int]]:
        truncate = self._truncates if truncate is None else truncate
        listed, prompt = _checked_strings(texts), self._recipe.prompt
        for start in range(0, len(listed), _TEXTS_AT_ONCE):
            prompted = [prompt + text for text in listed[start : start + _TEXTS_AT_ONCE]]
            for index, encoding in enumerate(self._tokenizer.encode_batch_fast(prompted), start):
                if len(encoding) > self.max_length and not truncate:
                    name = "the text" if isinstance(texts, str) else f"texts[{index}]"
                    problem = too_long(name, listed[index], f"{len(encoding):,}", self.max_length)
                    raise LumoraError(f"{problem}: split it, or pass truncate=True to cut it")
                yield truncated(encoding, self.max_length, self.truncation_side)


def too_long(name: str, text: str, tokens: str, limit: int) -> str:
    """The start of the error for a text that is over the limit."""
    shown = text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."
    return f"{name} ({shown!r}) has {tokens} tokens, but the limit is {limit:,}"


def _checked_strings(texts: Any) -> list[str]:
    is_many = isinstance(texts, Iterable) and not isinstance(texts, str | bytes)
    listed = list(texts) if is_many else [texts]
    for text in listed:
        if not isinstance(text, str):
            raise LumoraError(f"a text must be a string, not {type(text).__name__}: convert it")
        check_unicode("a text", text)
    return listed


def _batches_by_length(lengths: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """The indices of each batch, longest rows first. No row is more than a quarter padding."""
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        count = np.sum(4 * lengths[order[:_MAX_BATCH]] >= 3 * lengths[order[0]])
        yield order[:count]
        order = order[count:]


def _checked_integers(name: str, given: Any, rank: int, low: int, high: int) -> NDArray[np.int32]:
    try:
        values = np.asarray(given)
    except ValueError as error:
        raise LumoraError(f"the rows of {name} differ in length: pad them") from error
    if values.ndim != rank or values.dtype.kind not in "iu" or not values.size:
        found = f"{values.dtype}{list(values.shape)}"
        raise LumoraError(f"{name} must be whole numbers of rank {rank}, and not {found}")
    if values.min() < low or values.max() > high:
        found = f"{values.min()} to {values.max()}"
        raise LumoraError(f"{name} must be from {low} to {high}, not from {found}")
    return values.astype(np.int32)
