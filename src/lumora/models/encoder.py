"""A loaded text encoder: from texts to vectors, in batches of similar length."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import lumora as lm
from lumora import formats
from lumora.errors import LumoraError
from lumora.models.architecture_choice import family_of
from lumora.models.checks import length_within, whole_number
from lumora.models.kinds import ENCODER, SingleProgramModel
from lumora.models.padded_batches import PaddedBatches, batches_by_length, padded, per_row_integers
from lumora.models.pooling import SMALLEST_NORM
from lumora.models.sentence_transformers import SentenceTransformerSettings
from lumora.models.source import Source
from lumora.models.text.encoder_tokenizer import Prompt, as_list, checked_text, length_error


class Encoder(SingleProgramModel):
    """A text encoder, as `load` returns it. One program serves every batch size and length.

    A method that takes a text also takes `prompt_name`, which is a key of `prompts`, or the text
    of a `prompt`. That goes before the text, in place of the checkpoint's default prompt.
    """

    kind = ENCODER

    def __init__(self, source: Source, max_length: int | None = None, **options: Any) -> None:
        family = family_of(source, self.kind)
        config = family.config(source.config)
        positions = config.max_position_embeddings
        pipeline = SentenceTransformerSettings(source, positions, config.hidden_size)
        self._pipeline = pipeline
        self._tokenizer, self._truncates = pipeline.tokenizer, max_length is not None
        self.vocab_size: int = config.vocab_size
        self.dimensions: int = pipeline.dimensions
        self.prompts: dict[str, str] = dict(pipeline.prompts)
        self.truncation_side: str = self._tokenizer.truncation_side
        self.min_length: int = self._tokenizer.count([[]], pipeline.default_prompt.ids) + 1
        if max_length is None:
            max_length = source.defaults.size("max_length", pipeline.max_length)
        shortest = self.min_length
        self.max_length = length_within("max_length", max_length, shortest, positions, source.name)
        self._default_start = self.count_prompt_tokens()
        weights = source.weights()
        network = family.network(config, weights)
        pipeline.load(weights)

        def encode(ids: lm.Tensor, lengths: lm.Tensor) -> lm.Tensor:
            start = 0 if pipeline.pooling.include_prompt else self._default_start
            starts = lm.full(lengths.shape, start, lm.int32) if start else None
            return pipeline.embed(network(ids, lengths), lengths, starts)

        def encode_skipping_prompt(
            ids: lm.Tensor, lengths: lm.Tensor, starts: lm.Tensor
        ) -> lm.Tensor:
            return pipeline.embed(network(ids, lengths), lengths, starts)

        self._batches = batches = PaddedBatches(self.vocab_size, positions)
        dynamic = {"ids": batches.token_axes, "lengths": batches.row_axes}
        example: tuple[Any, ...] = batches.example
        if pipeline.pooling.include_prompt:
            self._encode = exported = lm.compile(encode, dynamic=dynamic, **options)
        else:  # The exported graph has no `starts` input, so it assumes the default prompt.
            exported = lm.compile(encode, dynamic=dynamic, device="reference")
            dynamic = dynamic | {"starts": batches.row_axes}
            self._encode = lm.compile(encode_skipping_prompt, dynamic=dynamic, **options)
            example = *example, np.zeros_like(example[1])
        inputs = {"ids": ("batch", "length"), "lengths": ("batch",)}
        signature = {**inputs, "embeddings": ("batch", self.dimensions)}
        stored = {"exported": exported, "defaults": {"max_length": self.max_length}}
        super().__init__(source, weights, self._encode, example, signature, **stored)

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        truncate: bool | None = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
    ) -> NDArray[np.float32]:
        """`[len(texts), dimensions]`, or one vector for one string.

        A text of more than `max_length` tokens is cut if `truncate` is true, and else refused.
        By default it is cut only if the encoder was loaded with a `max_length`.
        `dimensions` makes the vectors shorter, as `shorten` does.
        """
        self.check_dimensions(dimensions)
        chosen = self._pipeline.prompt(prompt_name, prompt)
        rows = list(self._tokenize(texts, truncate, chosen))  # All are checked before any is run.
        vectors = self.embed_tokens(rows, prompt_tokens=self._tokenizer.prompt_length(chosen))
        vectors = self.shorten(vectors, dimensions)
        return vectors[0] if isinstance(texts, str) else vectors

    def shorten(self, vectors: NDArray[np.float32], dimensions: int | None) -> NDArray[np.float32]:
        """The first `dimensions` of each vector, normalised again if the model normalises."""
        self.check_dimensions(dimensions)
        if dimensions is None:
            return vectors
        kept = vectors[..., :dimensions].copy()
        if self._pipeline.is_normalised:
            kept /= np.maximum(np.sqrt(np.square(kept).sum(axis=-1, keepdims=True)), SMALLEST_NORM)
        return kept

    def check_dimensions(self, dimensions: int | None) -> None:
        """Raises unless the vectors can be shortened to this many."""
        if dimensions is not None and whole_number("dimensions", dimensions, 1) > self.dimensions:
            problem = f"dimensions is {dimensions}, but this model's vectors have {self.dimensions}"
            raise LumoraError(f"{problem}: ask for that many or fewer")

    def tokenize(self, text: str, *, truncate: bool | None = None, **prompt: Any) -> list[int]:
        """The token ids that `embed` uses for a text."""
        return list(next(self._tokenize(checked_text(text), truncate, self._prompt(**prompt))))

    def tokenize_cut(self, text: str, length: int, side: str, **prompt: Any) -> list[int]:
        """The ids of a text, cut to at most `length` on its `"left"` or `"right"` side."""
        chosen = self._prompt(**prompt)
        return list(self._tokenizer.join(self._encoded(text, chosen), length, side, chosen.ids).ids)

    def count_tokens(self, text: str, **prompt: Any) -> int:
        """The length of the whole text as `max_length` counts it, special tokens included."""
        chosen = self._prompt(**prompt)
        return self._tokenizer.count(self._encoded(text, chosen), chosen.ids)

    def count_prompt_tokens(self, **prompt: Any) -> int:
        """How many of the first ids of each text are its prompt's."""
        return self._tokenizer.prompt_length(self._prompt(**prompt))

    def is_cut(self, text: str, **prompt: Any) -> bool:
        """Whether this text is too long for `embed` to take whole."""
        return self.count_tokens(text, **prompt) > self.max_length

    def embed_tokens(
        self, texts: Sequence[Sequence[int]], *, prompt_tokens: ArrayLike | None = None
    ) -> NDArray[np.float32]:
        """As `embed`, from the ids of each text. `prompt_tokens` is as in `embed_ids`."""
        vectors = np.empty((len(texts), self.dimensions), np.float32)
        lengths = np.array([len(x) for x in texts], np.int64)
        starts = self._starts(prompt_tokens, len(texts)) if len(texts) else lengths
        for rows in batches_by_length(lengths):
            ids = padded([texts[row] for row in rows])
            vectors[rows] = self.embed_ids(ids, lengths[rows], prompt_tokens=starts[rows])
        return vectors

    def embed_ids(
        self,
        ids: ArrayLike,
        lengths: ArrayLike | None = None,
        *,
        prompt_tokens: ArrayLike | None = None,
    ) -> NDArray[np.float32]:
        """One batch of up to 64 rows of token ids, each padded after its length, if it has one.

        A model that pools without its prompt skips `prompt_tokens` ids, which is a number or one
        for each row. By default it is the length of the default prompt.
        """
        ids, lengths = self._batches.checked(ids, lengths)
        if self._pipeline.pooling.include_prompt:
            return self._batches.run(self._encode, ids, lengths)
        return self._batches.run(self._encode, ids, lengths, self._starts(prompt_tokens, len(ids)))

    def main_graph(self) -> formats.Exportable:
        inputs, example = ["ids", "lengths"], self._batches.example
        return formats.Exportable(self._exported, example, "batch", inputs, ["embeddings"])

    def _prompt(self, prompt_name: str | None = None, prompt: str | None = None) -> Prompt:
        return self._pipeline.prompt(prompt_name, prompt)

    def _starts(self, prompt_tokens: ArrayLike | None, rows: int) -> NDArray[np.int32]:
        given = self._default_start if prompt_tokens is None else prompt_tokens
        return per_row_integers("prompt_tokens", given, rows, 0, np.iinfo(np.int32).max)

    def _encoded(self, text: str, prompt: Prompt) -> list[list[int]]:
        return list(self._tokenizer.encode([prompt.text + checked_text(text)]))

    def _tokenize(
        self, texts: Any, truncate: bool | None, prompt: Prompt
    ) -> Iterator[Sequence[int]]:
        truncate = self._truncates if truncate is None else truncate
        listed, tokenizer = [checked_text(text) for text in as_list(texts)], self._tokenizer
        for index, ids in enumerate(tokenizer.encode([prompt.text + text for text in listed])):
            if (count := tokenizer.count([ids], prompt.ids)) > self.max_length and not truncate:
                name = "the text" if isinstance(texts, str) else f"texts[{index}]"
                raise length_error(name, listed[index], count, self.max_length)
            yield tokenizer.join([ids], self.max_length, self.truncation_side, prompt.ids).ids
