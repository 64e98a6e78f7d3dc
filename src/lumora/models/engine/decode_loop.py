"""Decoding and sampling in a loop on the device, so that one launch draws several tokens.

Every index is clipped, which changes no value but proves that it is in range. A call that could
fail would have to preserve the old KV cache, and so copy it.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora.models.device_sampling import GREEDY, Words, sample
from lumora.models.engine.sizes import MAX_TOKENS_PER_LAUNCH
from lumora.models.layers.decoder import Decoder
from lumora.models.layers.kv_cache import BatchCache, KVPool, SlotRows, padded_slots
from lumora.models.layers.loops import while_loop

_NOT_DRAWN = -(2**31)
# The columns of a row of `requests`. The slots are those of the tokens that it may run.
_TOKEN, _POSITION, _LIMIT, _STOPS, _SETTINGS = range(5)
_SLOTS = _SETTINGS + len(GREEDY)
_WINDOW_SLOTS = _SLOTS + MAX_TOKENS_PER_LAUNCH  # Only a model with sliding layers has these.


class Request(NamedTuple):
    """What one sequence asks of a launch."""

    token: int  # Its newest token, which has yet to be run.
    position: int
    slots: NDArray[np.int32]  # Up to `position`, and one more for each further token to draw.
    settings: Words = GREEDY
    stops_at_end: bool = False


def arguments(
    requests: Sequence[Request], windows: Sequence[NDArray[np.int32]] = ()
) -> tuple[Words, Words, Words | None]:
    """The `requests`, `slots` and `window` of `DecodeLoop`.

    `windows` has each request's slots in the sliding layers, from the first that its token sees.
    """
    width = _WINDOW_SLOTS + (MAX_TOKENS_PER_LAUNCH if windows else 0)
    rows = np.zeros((len(requests), width), np.int32)
    for row, (token, position, slots, settings, stops_at_end) in zip(rows, requests, strict=True):
        limit = len(slots) - position
        row[:_SETTINGS] = token, position, limit, stops_at_end
        row[_SETTINGS:_SLOTS], row[_SLOTS : _SLOTS + limit] = settings, slots[position:]
    for row, window in zip(rows, windows, strict=False):
        row[_WINDOW_SLOTS : _WINDOW_SLOTS + row[_LIMIT]] = window[-row[_LIMIT] :]
    return (
        rows,
        padded_slots([x.slots for x in requests]),
        padded_slots(windows) if windows else None,
    )


def drawn_tokens(results: Sequence[lm.Tensor]) -> list[list[int]]:
    """The tokens of each request. Its last may be one of `NOT_FINITE`."""
    return [[x for x in row if x != _NOT_DRAWN] for row in np.asarray(results[0]).tolist()]


class _Carry(NamedTuple):
    """A sequence that has finished keeps its token, so it only repeats its last step."""

    tokens: lm.Tensor
    steps: lm.Tensor  # How many tokens each sequence has moved on.
    drawn: lm.Tensor
    cache: list[lm.Tensor]


class DecodeLoop:
    """The function to compile. It ends when every sequence has its tokens, or an end token."""

    def __init__(
        self, network: Decoder, pool: KVPool, window: int, end_ids: Collection[int]
    ) -> None:
        self._window = window
        self._network, self._pool, self._end_ids = network, pool, sorted(end_ids)

    def run(
        self, requests: lm.Tensor, slots: lm.Tensor, window: Any, has_loops: bool
    ) -> list[lm.Tensor]:
        """Without `has_loops` it takes one step, and applies neither top-k nor top-p."""
        rows = requests.shape[0]
        drawn = lm.full((rows, MAX_TOKENS_PER_LAUNCH), _NOT_DRAWN, dtype=lm.int32)
        carry = _Carry(
            requests[:, _TOKEN], lm.zeros(rows, dtype=lm.int32), drawn, self._pool.arrays
        )

        def step(carry: _Carry) -> tuple[lm.Tensor, _Carry]:
            return self._step(carry, requests, slots, window, may_search=True)[:2]

        if has_loops:
            carry, kept = while_loop(step, lm.asarray(True), carry, MAX_TOKENS_PER_LAUNCH), []
        else:
            _, carry, logits = self._step(carry, requests, slots, window, may_search=False)
            # As results, these get kernels of their own. Fused into the draw, one block would
            # compute all of the logits.
            kept = [logits, lm.max(logits, axis=1)]
        self._pool.arrays = carry.cache
        return [carry.drawn, *kept]

    def _step(
        self, old: _Carry, requests: lm.Tensor, slots: lm.Tensor, window: Any, may_search: bool
    ) -> tuple[lm.Tensor, _Carry, lm.Tensor]:
        """Whether any sequence goes on, the new carry, and the logits."""
        network, pool = self._network, self._pool.with_arrays(old.cache)
        positions = lm.clip(requests[:, _POSITION] + old.steps, 0, network.context - 1)
        step = lm.clip(old.steps, 0, MAX_TOKENS_PER_LAUNCH - 1)[:, None]
        new_slots = lm.take_along_axis(requests, _SLOTS + step, axis=1)[:, 0]
        rows = _written(slots, positions, new_slots, pool.num_slots)
        if window is not None:
            indices = lm.minimum(requests[:, _POSITION], self._window - 1) + old.steps
            new_slots = lm.take_along_axis(requests, _WINDOW_SLOTS + step, axis=1)[:, 0]
            window = _written(window, indices, new_slots, pool.window_slots)
        tokens = lm.clip(old.tokens, 0, network.config.vocab_size - 1)
        logits = network.logits(tokens, BatchCache(pool, rows, window))
        new = sample(logits, requests[:, _SETTINGS:_SLOTS], positions, may_search=may_search)

        steps = positions - requests[:, _POSITION]  # Not the carry, which is overwritten in place.
        goes_on = (new >= 0) & (steps + 1 < requests[:, _LIMIT])
        for end in self._end_ids:
            goes_on = goes_on & ((new != end) | (requests[:, _STOPS] == 0))
        is_current = lm.arange(MAX_TOKENS_PER_LAUNCH) == steps[:, None]
        drawn = lm.where(is_current, new[:, None], old.drawn)
        tokens, steps = lm.where(goes_on, new, old.tokens), old.steps + goes_on.astype(lm.int32)
        return lm.any(goes_on), _Carry(tokens, steps, drawn, pool.arrays), logits


def _written(slots: lm.Tensor, indices: lm.Tensor, new_slots: lm.Tensor, count: int) -> SlotRows:
    """Slots that are not written yet may hold NaN, which a masked weight of 0 would not hide."""
    written = lm.where(lm.arange(slots.shape[1]) <= indices[:, None], slots, slots[:, :1])
    return SlotRows(lm.clip(written, 0, count - 1), indices, lm.clip(new_slots, 0, count - 1))
