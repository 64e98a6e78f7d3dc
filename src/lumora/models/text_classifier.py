"""A loaded text classifier or reranker: from texts, or pairs of them, to labels and scores."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

import lumora as lm
from lumora.errors import LumoraError
from lumora.models.architecture_choice import family_of
from lumora.models.checks import length_within, whole_number
from lumora.models.kinds import TEXT_CLASSIFIER, SingleProgramModel
from lumora.models.labels import (
    Prediction,
    check_finite,
    likeliest,
    probabilities,
    read_labels,
)
from lumora.models.padded_batches import PaddedBatches, batches_by_length, checked_integers, padded
from lumora.models.sentence_transformers import CrossEncoderSettings
from lumora.models.source import Source
from lumora.models.text.encoder_tokenizer import Tokens, as_list, checked_text, length_error

TextOrPair: TypeAlias = str | tuple[str, str]


class Ranked(NamedTuple):
    index: int  # type: ignore[assignment]  # Its place among the documents that were given.
    score: float
    document: str


class TextScores(NamedTuple):
    """Each is `[inputs, labels]`. `relevance` is the score that a `CrossEncoder` gives."""

    logits: NDArray[np.float32]
    probabilities: NDArray[np.float32]
    relevance: NDArray[np.float32]

    def order(self) -> list[int]:
        """The inputs' indices, the most relevant first."""
        # A sigmoid rounds all large logits to 1, so the logits break its ties.
        logits, relevance = (check_finite(x[:, 0]) for x in (self.logits, self.relevance))
        return np.lexsort((-logits, -relevance)).tolist()


class TextClassifier(SingleProgramModel):
    """A text classifier or a reranker, as `load` returns it. One program serves every batch.

    An input of more than `max_length` tokens is cut if `truncate` is true, and else refused. By
    default it is cut only if the model was loaded with a `max_length`. A pair's longer text is cut
    first.
    """

    kind = TEXT_CLASSIFIER

    def __init__(self, source: Source, max_length: int | None = None, **options: Any) -> None:
        family = family_of(source, self.kind)
        config = family.config(source.config)
        positions = config.max_position_embeddings
        settings = CrossEncoderSettings(source, positions)
        self._tokenizer, self._truncates = settings.tokenizer, max_length is not None
        # Pairs that come one at a time often share a query, which is then tokenised once.
        self._encode = lru_cache(maxsize=2)(lambda text: next(settings.tokenizer.encode([text])))
        self.labels: list[str] = read_labels(source.config)
        self.vocab_size: int = config.vocab_size
        self.truncation_side: str = self._tokenizer.truncation_side
        self.min_length: int = self._tokenizer.count([[]]) + 1
        if max_length is None:
            max_length = source.defaults.size("max_length", settings.max_length)
        shortest = self.min_length
        self.max_length = length_within("max_length", max_length, shortest, positions, source.name)
        weights = source.weights()
        network = family.network(config, weights)

        def score(ids: lm.Tensor, lengths: lm.Tensor, token_types: lm.Tensor) -> Any:
            logits = network(ids, lengths, token_types)
            return logits, probabilities(source.config, logits), settings.activation(logits)

        self._batches = batches = PaddedBatches(self.vocab_size, positions)
        tokens, rows = batches.token_axes, batches.row_axes
        dynamic = {"ids": tokens, "lengths": rows, "token_types": tokens}
        self._score = lm.compile(score, dynamic=dynamic, **options)
        example = *batches.example, np.zeros_like(batches.example[0])
        shape = "batch", "length"
        signature: dict[str, Any] = {"ids": shape, "lengths": ("batch",), "token_types": shape}
        signature |= dict.fromkeys(TextScores._fields, ("batch", len(self.labels)))
        defaults = {"max_length": self.max_length}
        super().__init__(source, weights, self._score, example, signature, defaults=defaults)

    @overload
    def classify(  # type: ignore[overload-overlap]
        self, texts: TextOrPair, *, top: int = 5, truncate: bool | None = None
    ) -> list[Prediction]: ...

    @overload
    def classify(
        self, texts: Iterable[TextOrPair], *, top: int = 5, truncate: bool | None = None
    ) -> list[list[Prediction]]: ...

    def classify(self, texts: Any, *, top: int = 5, truncate: bool | None = None) -> Any:
        """The `top` likeliest labels, the likeliest first, of a text or of a tuple of two.

        A list of texts and pairs gives a list of such results.
        """
        top = whole_number("top", top, 1)
        is_pair = isinstance(texts, tuple) and bool(texts) and isinstance(texts[0], str)
        is_single = is_pair or isinstance(texts, str)
        inputs = [_checked_input(x) for x in ([texts] if is_single else as_list(texts))]
        name = ("the pair" if is_pair else "the text") if is_single else "texts[{}]"
        scores = self.score_tokens(self._tokenize(inputs, truncate, name))
        found = [likeliest(self.labels, row, top) for row in scores.probabilities]
        return found[0] if is_single else found

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        truncate: bool | None = None,
    ) -> list[Ranked]:
        """The documents, or the `top_n` of them, with the most relevant to the query first."""
        if len(self.labels) != 1:
            raise LumoraError(
                f"{self._source.name} has {len(self.labels)} labels, and a reranker has one: "
                "choose a cross-encoder that was trained to rank, or classify pairs with this one"
            )
        top_n = None if top_n is None else whole_number("top_n", top_n, 1)
        query = checked_text(query, "the query")
        listed = [checked_text(x, "a document") for x in as_list(documents)]
        pairs = [(query, document) for document in listed]
        rows = self._tokenize(pairs, truncate, "the query with documents[{}]")
        scores = self.score_tokens(rows)
        return [Ranked(i, float(scores.relevance[i, 0]), listed[i]) for i in scores.order()[:top_n]]

    def tokenize(self, text: TextOrPair, *, truncate: bool | None = None) -> Tokens:
        """The `ids` and `token_types` that the model is given for a text or a pair."""
        name = "the text" if isinstance(text, str) else "the pair"
        return self._tokenize([_checked_input(text)], truncate, name)[0]

    def tokenize_cut(self, text: TextOrPair, length: int, side: str) -> Tokens:
        """The same, cut to at most `length` on the `"left"` or `"right"` side."""
        return self._tokenizer.join([*map(self._encode, _checked_input(text))], length, side)

    def count_tokens(self, text: TextOrPair) -> int:
        """The length of a whole text or pair as `max_length` counts it, special tokens included."""
        return self._tokenizer.count([*map(self._encode, _checked_input(text))])

    def score_tokens(self, rows: Sequence[Tokens]) -> TextScores:
        """The scores of any number of results of `tokenize`."""
        scores = np.empty((len(TextScores._fields), len(rows), len(self.labels)), np.float32)
        lengths = np.array([len(row.ids) for row in rows], np.int64)
        for batch in batches_by_length(lengths):
            ids, token_types = map(padded, zip(*(rows[row] for row in batch), strict=True))
            scores[:, batch] = self.score_ids(ids, lengths[batch], token_types)
        return TextScores(*scores)

    def score_ids(
        self, ids: ArrayLike, lengths: ArrayLike | None = None, token_types: ArrayLike | None = None
    ) -> TextScores:
        """One batch of up to 64 rows of token ids, each padded after its length, if it has one."""
        ids, lengths = self._batches.checked(ids, lengths)
        token_types = np.zeros_like(ids) if token_types is None else token_types
        token_types = checked_integers("token_types", token_types, rank=2, low=0, high=1)
        if token_types.shape != ids.shape:
            raise LumoraError(f"token_types has the shape {token_types.shape}, not {ids.shape}")
        return TextScores(*self._batches.run(self._score, ids, lengths, token_types))

    def _tokenize(
        self, inputs: Sequence[Sequence[str]], truncate: bool | None, name: str
    ) -> list[Tokens]:
        """`name` is what an error calls an input, with a placeholder for its index."""
        truncate = self._truncates if truncate is None else truncate
        encoded, rows = self._tokenizer.encode([text for texts in inputs for text in texts]), []
        for index, texts in enumerate(inputs):
            parts = [next(encoded) for _ in texts]
            if (count := self._tokenizer.count(parts)) > self.max_length and not truncate:
                raise length_error(name.format(index), texts[-1], count, self.max_length)
            rows.append(self._tokenizer.join(parts, self.max_length, self.truncation_side))
        return rows


def _checked_input(given: Any) -> list[str]:
    """The one text of an input, or its two."""
    if not isinstance(given, tuple | list):
        return [checked_text(given)]
    if len(given) != 2:
        raise LumoraError(f"a pair has two texts, not {len(given)}: give several texts in a list")
    return [checked_text(text) for text in given]
