"""Examples in padded batches, in an order that depends only on the seed and the step."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lumora.models.finetuning.examples import Example

_POOL = 8  # Batches whose examples are sorted by length together, so that little is padding.


class Batch(NamedTuple):
    """`tokens` is `[examples, length]`. The rest have an entry for each token that is learned."""

    tokens: NDArray[np.int32]
    rows: NDArray[np.int32]
    places: NDArray[np.int32]
    targets: NDArray[np.int32]


def batch_of(examples: Sequence[Example], size: int) -> Batch:
    # Padding comes last, where causal attention hides it from every real token.
    tokens = np.zeros((size, max(len(x.ids) for x in examples)), np.int32)
    is_learned = np.zeros(tokens.shape, bool)
    for row, example in enumerate(examples):
        tokens[row, : len(example.ids)], is_learned[row, : len(example.ids)] = example
    rows, places = (x.astype(np.int32) for x in np.nonzero(is_learned[:, 1:]))
    return Batch(tokens[:, :-1].copy(), rows, places, tokens[rows, places + 1])


def by_length(examples: Sequence[Example], size: int) -> list[Sequence[Example]]:
    return _pieces(sorted(examples, key=lambda x: len(x.ids)), size)


def shuffled(examples: Sequence[Example], size: int, seed: int) -> Iterator[Sequence[Example]]:
    """Groups of up to `size`, epoch after epoch. An epoch has each example once."""
    for epoch in count():
        random = np.random.default_rng([seed, epoch, 1])
        pools = _pieces([examples[i] for i in random.permutation(len(examples))], _POOL * size)
        groups = [group for pool in pools for group in by_length(pool, size)]
        yield from (groups[i] for i in random.permutation(len(groups)))


def split(
    examples: Sequence[Example], share: float, seed: int
) -> tuple[list[Example], list[Example]]:
    """Those to train on, at least one, and those that are held out."""
    held = min(round(share * len(examples)), len(examples) - 1)
    order = np.random.default_rng(seed).permutation(len(examples))
    return [examples[i] for i in order[held:]], [examples[i] for i in order[:held]]


def _pieces(examples: Sequence[Example], size: int) -> list[Sequence[Example]]:
    return [examples[start : start + size] for start in range(0, len(examples), size)]
