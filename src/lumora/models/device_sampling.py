"""`Sampler`'s distribution as tensor code, so that the logits need not leave their device.

Each token's scaled logit gets Gumbel noise, and the best score among the tokens that the filters
keep is a draw from them. The noise depends only on the key, the position and the token, so neither
batching nor the number of iterations below can change the result.

Top-k and top-p keep the likeliest tokens, so nothing is sorted. The best-scoring token is tested
against the count and the probability mass of the likelier tokens. If it is rejected, so are all
less likely ones, and the next candidate is the best-scoring of the rest. That usually takes one
iteration, and on average about `1 - log(mass kept)`. Top-p is a fraction of the mass that top-k
keeps, so each iteration also narrows bounds on the k-th logit, with many pivots at once, until the
bounds accept or reject the candidate.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora.models.layers.loops import while_loop

# If the largest logit is not finite, a negative code is drawn. This maps the code to that logit.
NOT_FINITE = {-1: math.nan, -2: math.inf, -3: -math.inf}
_PIVOTS = 32  # Per iteration, so each finds nearly five more bits of the k-th logit.
_MAX_NARROWINGS = 12  # The first pivots, and then ample iterations to find all 32 bits.
_INT32_MAX = 2**31 - 1
_INFINITY_BITS = 0x7F800000

# A row of settings is a random key of two words, three floats and an integer.
_INVERSE_TEMPERATURE, _LOG_MIN_P, _TOP_P, _TOP_K = range(2, 6)
Words = NDArray[np.int32]


def pack_settings(
    key: Sequence[int], temperature: float, top_k: int = 0, top_p: float = 1, min_p: float = 0
) -> Words:
    """One row of the `settings` that `sample` takes. A `temperature` of 0 is greedy."""
    # An inverse of 0 stands for greedy, so a huge temperature must not round to that.
    inverse = temperature and max(1 / temperature, float(np.finfo(np.float32).tiny))
    floats = np.array([inverse, math.log(min_p) if min_p else -math.inf, top_p], np.float32)
    return np.array([*key, *floats.view(np.int32), min(top_k or _INT32_MAX, _INT32_MAX)], np.int32)


GREEDY = pack_settings((0, 0), 0)


def needs_search(settings: Words) -> bool:
    """Whether this row of settings has a top-k or a top-p."""
    return bool(settings[_TOP_K] != GREEDY[_TOP_K] or settings[_TOP_P] != GREEDY[_TOP_P])


def sample(
    logits: lm.Tensor,
    settings: lm.Tensor,
    positions: lm.Tensor,
    masks: lm.Tensor | None = None,
    *,
    may_search: bool = True,
) -> lm.Tensor:
    """A token for each row of `logits`, or else one of `NOT_FINITE`.

    `masks` has a bit for each token, in bytes from the lowest bit up, and 0 rules a token out.
    Without `may_search` there is no loop, and top-k and top-p are not applied.
    """
    count = cast(int, logits.shape[1])
    if masks is not None:
        bits = masks[:, :, None] & np.array([1 << i for i in range(8)], np.uint8)
        logits = lm.where(bits.reshape(masks.shape[0], -1)[:, :count] > 0, logits, -math.inf)
    # Threefry's streams are independent even for keys that differ by 1.
    keys = lm.bitcast(
        settings[:, :2] + positions[:, None] * lm.arange(2, dtype=lm.int32), lm.uint32
    )
    noise = lm.where(_floats(settings, _INVERSE_TEMPERATURE) == 0, 0, _gumbel(keys, count))
    rows = _Rows(logits, lm.max(logits, axis=1, keepdims=True), noise, settings)
    best = lm.max(_with_ids(rows.ranks), axis=1, keepdims=True)
    if may_search:
        best = _search(rows, best)
    codes = lm.where(lm.isnan(rows.largest), -1, lm.where(rows.largest > 0, -2, -3))
    return lm.where(lm.isfinite(rows.largest), _id_of(best), codes).astype(lm.int32)[:, 0]


class _Rows(NamedTuple):
    """What a draw reads. Here and below, a value for each row has the shape `[rows, 1]`."""

    logits: lm.Tensor
    largest: lm.Tensor
    noise: lm.Tensor
    settings: lm.Tensor

    @property
    def scaled(self) -> lm.Tensor:
        inverse = _floats(self.settings, _INVERSE_TEMPERATURE)
        return (self.logits - self.largest) * lm.where(inverse == 0, 1, inverse)

    @property
    def ranks(self) -> lm.Tensor:
        """The `_ordered` scores. A token that min-p drops scores minus infinity."""
        is_dropped = self.scaled < _floats(self.settings, _LOG_MIN_P)
        return _ordered(lm.where(is_dropped, -math.inf, self.scaled + self.noise))


def _floats(settings: lm.Tensor, column: int) -> lm.Tensor:
    return lm.bitcast(settings[:, column, None], lm.float32)


def _gumbel(keys: lm.Tensor, count: int) -> lm.Tensor:
    bits = lm.vmap(lambda key: lm.random.bits(key, (count,)))(keys)
    # Small fractions give the large values, which win, so those keep all of their bits.
    fractions = (bits.astype(lm.float32) + 0.5) * 2.0**-32
    return -lm.log(-lm.log1p(-lm.minimum(fractions, 1 - 2.0**-24)))


def _ordered(x: lm.Tensor) -> lm.Tensor:
    """Integers in the order of these floats. Neighbouring floats are 1 apart, and zeros equal."""
    bits = lm.bitcast(x, lm.int32)
    return lm.where(bits < 0, -(bits & _INT32_MAX), bits)


def _packed(ordered: lm.Tensor, ids: lm.Tensor | int = _INT32_MAX) -> lm.Tensor:
    """One integer that compares by `ordered`, and then puts the lower id first."""
    return ordered.astype(lm.int64) * 2**32 + (_INT32_MAX - ids)


def _with_ids(ordered: lm.Tensor) -> lm.Tensor:
    return _packed(ordered, lm.arange(ordered.shape[1]))


def _id_of(packed: lm.Tensor) -> lm.Tensor:
    return _INT32_MAX - (packed & _INT32_MAX)


def _columns(*values: lm.Tensor) -> lm.Tensor:
    """Like `stack` along axis 1, where each value has a size of 1. This always fuses."""
    column = lm.arange(len(values)).reshape(-1, *[1] * (values[0].ndim - 2))
    result = values[-1]
    for i, value in enumerate(values[:-1]):
        result = lm.where(column == i, value, result)
    return result


class _Search(NamedTuple):
    """The carry. It has few arrays, as each costs a kernel."""

    # A candidate's packed rank is the least of this and the first one's. So the loop's first
    # values do not wait for the logits.
    ceiling: lm.Tensor
    is_open: lm.Tensor  # Whether the candidate has yet to be accepted.
    # `[rows, 4]`, `_ordered`: a lower and an upper bound on the k-th logit, and then on the weight
    # of all that top-k keeps. Upper bounds are negated, so that one maximum narrows all four.
    bounds: lm.Tensor


def _search(rows: _Rows, first: lm.Tensor) -> lm.Tensor:
    """The packed rank of the best token that top-k and top-p keep. `first` is the best of all."""
    count = cast(int, rows.logits.shape[1])
    top_k, top_p = rows.settings[:, _TOP_K, None], _floats(rows.settings, _TOP_P)
    k = lm.minimum(top_k, count).astype(lm.float32)

    def step(old: _Search) -> tuple[lm.Tensor, _Search]:
        candidate = lm.minimum(first, old.ceiling)
        order, pivots = _with_ids(_ordered(rows.logits)), _pivots(rows, old.bounds, candidate)
        terms = _columns(
            lm.ones((1, 1, 1, 1), dtype=lm.float32), lm.exp(rows.scaled)[:, None, None]
        )
        reaches = order[:, None, None] >= pivots[:, None, :, None]
        sums = lm.sum(lm.where(reaches, terms, 0), axis=-1)
        counts, masses = sums[:, 0], sums[:, 1]
        narrowed = _bounds(pivots[:, 2:], counts[:, 2:], masses[:, 2:], k)
        bounds = lm.where(old.is_open, lm.maximum(old.bounds, narrowed), old.bounds)

        low, high, least, most = (bounds[:, i, None] * (-1) ** i for i in range(4))
        least = lm.where(low + 1 >= high, most, least)  # The k-th logit is known, with its ties.
        least, most = (lm.bitcast(x, lm.float32) for x in (least, most))
        likelier, before = counts[:, :1], masses[:, 1:2]
        is_in_nucleus = (top_p >= 1) | (before <= 0) | (before < top_p * least)
        is_open = old.is_open & ~((likelier < k) & is_in_nucleus) & lm.isfinite(rows.largest)
        is_rejected = is_open & ((likelier >= k) | (before >= top_p * most))

        # The next candidate does not depend on the sums above, so they can run concurrently.
        is_eligible = order >= lm.maximum(pivots[:, 1:2], _packed(old.bounds[:, :1]))
        ranks = lm.where(is_eligible, rows.ranks, -_INT32_MAX)
        next_candidate = lm.max(_with_ids(ranks), axis=1, keepdims=True)
        ceiling = lm.where(is_rejected, next_candidate, old.ceiling)
        return lm.any(is_open), _Search(ceiling, is_open, bounds)

    is_open = (k < count) | (top_p < 1)
    ceiling = lm.full(is_open.shape, 2**63 - 1, dtype=lm.int64)
    widest = lm.where(lm.arange(4) == 2, 0, -_INFINITY_BITS).astype(lm.int32)
    start = _Search(ceiling, is_open, lm.broadcast_to(widest, (is_open.shape[0], 4)))
    # Each iteration rejects a token, or narrows the bounds.
    final = while_loop(step, lm.any(is_open), start, count + _MAX_NARROWINGS, (*rows, first))
    return lm.minimum(first, final.ceiling)


def _pivots(rows: _Rows, bounds: lm.Tensor, candidate: lm.Tensor) -> lm.Tensor:
    """`[rows, _PIVOTS]` packed logits. The search sums the count and mass at or above each.

    The first is just above the candidate's logit, as top-k keeps all ties. The second is just above
    the candidate itself, as top-p keeps the fewest tokens. The rest divide the bits between the
    bounds evenly. With no bounds yet, they are the two ends of the range, and then lie where
    logits usually do, from 0.25 to 27 below the largest.
    """
    token = lm.clip(_id_of(candidate), 0, rows.logits.shape[1] - 1)
    own = _ordered(lm.take_along_axis(rows.logits, token, axis=1))
    low, high = bounds[:, :1], -bounds[:, 1:2]
    steps = lm.arange(_PIVOTS, dtype=lm.int32) - 2
    even = low + (steps + 1) * lm.maximum(high // (_PIVOTS - 2) - low // (_PIVOTS - 2), 1)
    usual = _ordered(rows.largest - lm.exp((steps.astype(lm.float32) - 10) * (math.log(2) / 4)))
    ends = lm.where(steps == 0, -_INFINITY_BITS, _ordered(rows.largest) + 1)
    spread = lm.where(high < _INFINITY_BITS, even, lm.where(steps < 2, ends, usual))
    above = lm.where(steps == -2, _packed(own + 1), _packed(own, token) + 1)
    return lm.where(steps < 0, above, _packed(spread))


def _bounds(pivots: lm.Tensor, counts: lm.Tensor, masses: lm.Tensor, k: lm.Tensor) -> lm.Tensor:
    """The `_Search.bounds` that follow from the number and the weight of tokens at each pivot."""
    logits, weights = (pivots >> 32).astype(lm.int32), lm.bitcast(masses, lm.int32)
    cases = [(counts >= k, logits), (counts < k, -logits)]
    cases += [(counts <= k, weights), (counts >= k, -weights)]
    each = (lm.where(holds, bound, -_INFINITY_BITS)[:, None] for holds, bound in cases)
    return lm.max(_columns(*each), axis=-1)
