"""Batching: padding, grouping by length, and a shuffle that depends only on the seed."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lumora.models.finetuning.examples import TokenizedExample

# Examples are sorted by length in pools of this many batches. More would mean less padding,
# but a less random order.
_BATCHES_PER_POOL = 8


class TokenBatch(NamedTuple):
    """`tokens` is `[examples, length]`. The logits at `[rows, positions]` predict the `targets`."""

    tokens: NDArray[np.int32]
    rows: NDArray[np.int32]
    positions: NDArray[np.int32]
    targets: NDArray[np.int32]


def batch_of(examples: Sequence[TokenizedExample], size: int) -> TokenBatch:
    """The examples padded to one length, and to `size` rows."""
    # Padding comes last, where causal attention hides it from every real token.
    tokens = np.zeros((size, max(len(x.ids) for x in examples)), np.int32)
    is_learned = np.zeros(tokens.shape, bool)
    for row, example in enumerate(examples):
        tokens[row, : len(example.ids)] = example.ids
        is_learned[row, : len(example.ids)] = example.is_learned
    rows, positions = (x.astype(np.int32) for x in np.nonzero(is_learned[:, 1:]))
    return TokenBatch(tokens[:, :-1].copy(), rows, positions, tokens[rows, positions + 1])


def by_length(examples: Sequence[TokenizedExample], size: int) -> list[Sequence[TokenizedExample]]:
    """Groups of up to `size` examples of similar length."""
    return _chunks(sorted(examples, key=lambda x: len(x.ids)), size)


def shuffled(
    examples: Sequence[TokenizedExample], size: int, seed: int
) -> Iterator[Sequence[TokenizedExample]]:
    """Groups of up to `size`, epoch after epoch. An epoch has each example once."""
    for epoch in count():
        random = np.random.default_rng([seed, epoch, 1])
        permuted = [examples[i] for i in random.permutation(len(examples))]
        pools = _chunks(permuted, _BATCHES_PER_POOL * size)
        groups = [group for pool in pools for group in by_length(pool, size)]
        yield from (groups[i] for i in random.permutation(len(groups)))


def hold_out(
    examples: Sequence[TokenizedExample], fraction: float, seed: int
) -> tuple[list[TokenizedExample], list[TokenizedExample]]:
    """The examples to train on, of which there is at least one, and those that are held out."""
    size = min(round(fraction * len(examples)), len(examples) - 1)
    order = np.random.default_rng(seed).permutation(len(examples))
    return [examples[i] for i in order[size:]], [examples[i] for i in order[:size]]


def _chunks(examples: Sequence[TokenizedExample], size: int) -> list[Sequence[TokenizedExample]]:
    return [examples[start : start + size] for start in range(0, len(examples), size)]
