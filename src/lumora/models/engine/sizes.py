"""How many slots each of the engine's pools has, for a model and a number of positions."""

from math import ceil, prod
from typing import Any, NamedTuple

from lumora.models.layers.config import DecoderConfig, KVShape
from lumora.models.layers.kv_cache import position_bytes

MAX_BATCH = 32  # Sequences in one decode step.
TYPICAL_BATCH = 8  # The batch size that the kernels are chosen for, and the pools sized for.
# Enough to make the host's work for a launch negligible, and few enough that a new request or a
# cancellation waits only briefly.
MAX_TOKENS_PER_LAUNCH = 16
# Drafted tokens for one sequence in a step. With its newest token they make 8 rows, which cost
# little more than one, since each weight is still read once.
MAX_DRAFT = 7
SPARE_STATES = 4  # Withheld from running sequences, so that some snapshots survive under load.
_PAGE_SIZE = 64  # Positions. One head's part of a page then fills a few pages of virtual memory.
_MIN_PAGES_PER_CONTEXT = 16  # A short context gets smaller pages, so that it can still be shared.
_SPARE_PAGES = 2  # For the ends of pages that are left unused where sequences diverge.
# The sliding-window pool holds a typical batch of windows, but no more positions than this.
_MAX_WINDOW_POSITIONS = 8192
_MIN_WINDOWS = 2  # However long they are: one that runs, and one that a later turn resumes from.
# A running sequence needs two states. Between these bounds, states get a quarter as many
# elements as the KV cache.
_MIN_STATES, _MAX_STATES, _KV_PER_STATE = 2 * TYPICAL_BATCH + SPARE_STATES, 3 * MAX_BATCH, 4


class CacheSizes(NamedTuple):
    """The counts of window slots and of states include slot 0, which no sequence is given."""

    pages: int
    page_size: int
    sliding: frozenset[int]  # The layers whose window is shorter than the context.
    window: int  # The longest of those windows, or 0.
    window_slots: int
    states: int

    @property
    def slots(self) -> int:
        return self.pages * self.page_size

    def nbytes(self, config: DecoderConfig, dtype: Any) -> int:
        """Of all pools when they are full, with keys and values of that type."""
        kv_bytes = sum(
            position_bytes(shape, dtype) * (self.window_slots if i in self.sliding else self.slots)
            for i, shape in enumerate(_kv_shapes(config))
        )
        return kv_bytes + 4 * _state_elements(config) * self.states


def cache_sizes(config: DecoderConfig, context: int, cache_tokens: int, chunk: int) -> CacheSizes:
    """`chunk` is the most tokens in one step."""
    contexts, page_size = cache_tokens // context, ceil(context / _MIN_PAGES_PER_CONTEXT)
    page_size = min(_PAGE_SIZE, page_size)
    pages = ceil(cache_tokens / page_size) + _SPARE_PAGES
    if config.encoder:  # There is room for a source with each context.
        pages += ceil(config.encoder.positions / page_size) * contexts
    windows = {layer: x for layer, x in enumerate(config.windows) if x and x < context}
    sliding, window = frozenset(windows), max(windows.values(), default=0)
    window_slots = states = 0
    if window:
        each = window + MAX_TOKENS_PER_LAUNCH
        batch = max(min(TYPICAL_BATCH * each, _MAX_WINDOW_POSITIONS), _MIN_WINDOWS * each)
        window_slots = 1 + min(batch * cache_tokens // context + chunk, pages * page_size)
    if elements := _state_elements(config):
        share = _position_elements(config, sliding) * cache_tokens // _KV_PER_STATE // elements
        states = 1 + min(max(share, _MIN_STATES * contexts), _MAX_STATES)
    return CacheSizes(pages, page_size, sliding, window, window_slots, states)


def _position_elements(config: DecoderConfig, sliding: frozenset[int]) -> int:
    """The elements that one position takes in the layers with full attention."""
    shapes = (x for layer, x in enumerate(_kv_shapes(config)) if layer not in sliding)
    return sum(x.kv_heads * (x.key_dim + x.value_dim) for x in shapes)


def _kv_shapes(config: DecoderConfig) -> list[KVShape]:
    return config.kv_shapes() + (config.encoder.kv_shapes if config.encoder else [])


def _state_elements(config: DecoderConfig) -> int:
    return sum(prod(shape) for layer in config.state_shapes() for shape in layer)
