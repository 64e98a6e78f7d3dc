"""Runs each token through the experts that it chose, with a prompt's tokens grouped by expert.

The pairs of a token and an expert are sorted by expert, and each expert's run is padded to whole
blocks of rows. A block is then an ordinary product with one expert's matrices. There are enough
blocks for any routing, so shapes do not depend on it and no token is ever dropped.
"""

from collections.abc import Callable
from typing import Any

import lumora as lm
from lumora.graph import high, least

# Padding adds under a block to each expert's run, so a block is this many times shorter than a run.
_BLOCKS_PER_EXPERT = 4
_REGISTER_ROWS = 6  # A CPU's usual register tile. Fewer rows do too little for each weight loaded.

Expert = Callable[[lm.Tensor, lm.Tensor], lm.Tensor]  # From `[rows, inputs]` and an expert's index.


def apply_experts(expert: Expert, x: lm.Tensor, chosen: lm.Tensor, count: int) -> lm.Tensor:
    """`[tokens, top_k, outputs]`, for `chosen` of `[tokens, top_k]` among `count` experts.

    `x` is `[tokens, top_k, inputs]`, or `[tokens, 1, inputs]` if a token's experts share their row.
    """
    # The remainders in this file change nothing, but prove that the indices are in range.
    chosen = chosen.astype(lm.int32) % count
    tokens, top_k = chosen.shape
    rows = _block_rows(tokens * top_k, count)
    if high(tokens) == 1 or high(rows) == 1:
        is_shared = x.shape[1] == 1
        each_pair = lm.vmap(lambda row, i: expert(row[None], i)[0], (None if is_shared else 0, 0))
        return _materialised(lm.vmap(each_pair)(x[:, 0] if is_shared else x, chosen))
    pairs = tokens * top_k
    experts, block, row = _sort_into_blocks(chosen.reshape(pairs), count, rows)
    blocks = experts.shape[0]
    block, row = block % blocks, row % rows
    # A row of padding repeats the first pair, and its result is never read.
    sources = (
        lm.zeros((blocks, rows), lm.int32).at[block, row].set(lm.arange(pairs, dtype=lm.int32))
    )
    y = lm.vmap(expert)(x[sources // top_k % tokens, sources % x.shape[1]], experts)
    return _materialised(y)[block, row].reshape(tokens, top_k, y.shape[-1])


def _materialised(y: lm.Tensor) -> lm.Tensor:
    """`y`, behind a fusion boundary: a product that is padded is materialised.

    Fused into a gather, it would read the weights once for each row. Fused into the sum over a
    token's experts, a quantised one would materialise the dot product of every block.
    """
    return lm.pad(y, ((0, 1), (0, 0), (0, 0)))[: y.shape[0]]


def _block_rows(pairs: Any, count: int) -> Any:
    """While most experts have one pair or none, it is 1, and only the chosen ones are read."""
    register_tiles = max(high(pairs) // (_BLOCKS_PER_EXPERT * count * _REGISTER_ROWS), 1)
    return least(pairs // (2 * count) + 1, register_tiles * _REGISTER_ROWS)


def _sort_into_blocks(chosen: lm.Tensor, count: int, rows: Any) -> tuple[lm.Tensor, ...]:
    """The expert of each block, and the block and the row of each pair."""
    (pairs,) = chosen.shape
    is_own = chosen[:, None] == lm.arange(count, dtype=lm.int32)
    running = lm.cumulative_sum(is_own.astype(lm.int32), axis=0, dtype=lm.int32)
    run_blocks = (lm.sum(is_own, axis=0, dtype=lm.int32) + (rows - 1)) // rows
    ends = lm.cumulative_sum(run_blocks, dtype=lm.int32)
    place = lm.sum(lm.where(is_own, running - 1, 0), axis=1, dtype=lm.int32)
    numbers = lm.arange(_most_blocks(pairs, count, rows), dtype=lm.int32)
    # Blocks after the last run take its expert, whose weights are in the cache.
    is_past = ends <= lm.minimum(numbers, ends[-1] - 1)[:, None]
    experts = lm.sum(is_past, axis=1, dtype=lm.int32) % count
    return experts, (ends - run_blocks)[chosen] + place // rows, place % rows


def _most_blocks(pairs: Any, count: int, rows: Any) -> Any:
    """At worst, each expert's last block has one pair."""
    # Ranges alone would allow the most pairs with the fewest rows, and memory follows the range.
    with_most_rows = (high(pairs) + count * (high(rows) - 1)) // high(rows)
    return least((pairs - 1 + (count - 1) * (rows - 1)) // rows + 1, max(with_most_rows, 3 * count))
