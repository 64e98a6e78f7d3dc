"""Where the tokens of one step stand, and where attention keeps their keys and values."""

from math import nan, prod
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

import lumora as lm

Size = Any  # A whole number, or one that is known only at run time.
_FLOAT16_MAX = 65504.0


class KVCache(Protocol):
    """Each method is about the step's last `count` tokens, or all that it is given."""

    def positions(self, count: Size) -> lm.Tensor: ...

    def rows_of(self, table: lm.Tensor | NDArray[Any], count: Size) -> lm.Tensor:
        """`table[positions]`."""

    def store(self, k: lm.Tensor, v: lm.Tensor, layer: int) -> None:
        """Each is `[kv_heads, tokens, d]`."""

    def recall(self, layer: int) -> list[lm.Tensor]:
        """The keys and the values so far: `[kv_heads, 1, length, d]`.

        If each token has its own, there is an axis of tokens before the length.
        """


class Cache:
    """A row of keys and of values in each slot. The engine says which positions have which.

    A layer with a window keeps every position too, so that any prefix can be continued.
    """

    def __init__(self, layers: int, heads: int, slots: int, width: int, dtype: Any) -> None:
        shape, self._dtype = (heads, slots, width), dtype
        self.nbytes = 2 * layers * prod(shape) * dtype.itemsize
        self._states = [[lm.State.zeros(shape, dtype) for _ in "kv"] for _ in range(layers)]

    def write(self, layer: int, slots: lm.Tensor, k: lm.Tensor, v: lm.Tensor) -> None:
        if self._dtype == lm.float16:
            # An overflow must reach the logits, where the engine looks for it. An infinite value
            # does, but an infinite key can score minus infinity, which the softmax would hide.
            k = lm.where(lm.abs(k) > _FLOAT16_MAX, nan, k)
        for state, new in zip(self._states[layer], (k, v), strict=True):
            state.value = state.value.at[:, slots].set(new.astype(self._dtype))

    def read(self, layer: int, slots: lm.Tensor) -> list[lm.Tensor]:
        return [x.value[:, slots][:, None].astype(lm.float32) for x in self._states[layer]]

    def free(self) -> None:
        """Give its memory back now. The compiler's caches may refer to the states for long."""
        for layer in self._states:
            for state in layer:
                state.array = np.empty(0, self._dtype)


class _InOrder:
    """The tokens are the last ones of a sequence of this length."""

    _length: Size

    def positions(self, count: Size) -> lm.Tensor:
        return lm.arange(self._length - count, self._length)

    def rows_of(self, table: lm.Tensor | NDArray[Any], count: Size) -> lm.Tensor:
        return lm.asarray(table)[self._length - count : self._length]


class Uncached(_InOrder):
    """A whole sequence. Keys and values go straight to attention, rounded as a cache would."""

    def __init__(self, length: Size, dtype: Any = lm.float32) -> None:
        self._length, self._dtype = length, dtype

    def store(self, k: lm.Tensor, v: lm.Tensor, layer: int) -> None:
        self._latest = [self._rounded(x[:, None]) for x in (k, v)]

    def recall(self, layer: int) -> list[lm.Tensor]:
        return self._latest

    def _rounded(self, x: lm.Tensor) -> lm.Tensor:
        """A number that float16 cannot hold stays as it is."""
        if self._dtype != lm.float16:
            return x
        return lm.where(lm.abs(x) > _FLOAT16_MAX, x, x.astype(lm.float16).astype(lm.float32))


class OneSequence(_InOrder):
    """`slots` has the slot of each of its positions."""

    def __init__(self, cache: Cache, slots: lm.Tensor) -> None:
        self._cache, self._slots, self._length = cache, slots, slots.shape[0]

    def store(self, k: lm.Tensor, v: lm.Tensor, layer: int) -> None:
        self._cache.write(layer, self.rows_of(self._slots, k.shape[1]), k, v)

    def recall(self, layer: int) -> list[lm.Tensor]:
        return self._cache.read(layer, self._slots)


class ManySequences:
    """One token of each. `slots` has a row for each, which is padded after its position."""

    def __init__(self, cache: Cache, slots: lm.Tensor, positions: lm.Tensor) -> None:
        self._cache, self._slots, self._positions = cache, slots, positions
        self._newest = slots[lm.arange(slots.shape[0]), positions]

    def positions(self, count: Size) -> lm.Tensor:
        return self._positions

    def rows_of(self, table: lm.Tensor | NDArray[Any], count: Size) -> lm.Tensor:
        return lm.asarray(table)[self._positions]

    def store(self, k: lm.Tensor, v: lm.Tensor, layer: int) -> None:
        self._cache.write(layer, self._newest, k, v)

    def recall(self, layer: int) -> list[lm.Tensor]:
        return self._cache.read(layer, self._slots)
