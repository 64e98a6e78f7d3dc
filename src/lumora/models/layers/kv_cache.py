"""The KV cache as a network sees it: where a step's tokens are, and their keys and values.

With paged attention, keys and values are stored in the slots of one `KVPool`, and each step is told
the slot of every position. The engine decides which sequence has which slots.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from itertools import chain
from math import nan, prod
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora.models.layers.config import KVShape

Size = Any  # An integer, or a size that is known only at run time.
_FLOAT16_MAX = 65504.0


class KVPool:
    """The keys and values of all sequences: `[kv_heads, slots, head_dim]` of each, in each layer.

    A layer with a sliding window keeps every position too, so that any prefix can be continued.
    """

    def __init__(self, layers: Sequence[KVShape], slots: int, dtype: Any) -> None:
        shapes = [[(heads, slots, dim) for dim in dims] for heads, *dims in layers]
        self.num_slots, self._dtype = slots, dtype
        self.nbytes = sum(map(prod, chain(*shapes))) * dtype.itemsize
        self._states: list[list[Any]] = [[lm.State.zeros(x, dtype) for x in kv] for kv in shapes]

    @property
    def arrays(self) -> list[lm.Tensor]:
        return [state.value for layer in self._states for state in layer]

    @arrays.setter
    def arrays(self, arrays: list[lm.Tensor]) -> None:
        for state, array in zip(chain(*self._states), arrays, strict=True):
            state.value = array

    def holding(self, arrays: list[lm.Tensor]) -> "KVPool":
        """A pool of plain tensors, for the body of a loop, which may not assign a state."""
        pool = copy(self)
        pool._states = [[SimpleNamespace() for _ in layer] for layer in self._states]
        pool.arrays = arrays
        return pool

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
        """Releases the memory now, since the compiler's caches may keep the states alive."""
        for layer in self._states:
            for state in layer:
                state.array = np.empty(0, self._dtype)


class SourceKV(NamedTuple):
    """The encoder's keys and values for a step. `read` is as that of `KVCache`."""

    read: Callable[[int], list[lm.Tensor]]
    lengths: lm.Tensor | None = None  # In a batch, how many of each row's keys are not padding.


class KVCache(ABC):
    """One step's view of the cache. By default the step's tokens end a sequence of `length`."""

    length: Size
    source: "SourceKV | None" = None  # What cross-attention reads, in a model with an encoder.

    def positions(self, count: Size) -> lm.Tensor:
        """The positions of the step's last `count` tokens."""
        return lm.arange(self.length - count, self.length)

    def at_positions(self, table: lm.Tensor | NDArray[Any], count: Size) -> lm.Tensor:
        """`table[self.positions(count)]`, as a slice where that is possible."""
        return lm.asarray(table)[self.length - count : self.length]

    @abstractmethod
    def write(self, layer: int, k: lm.Tensor, v: lm.Tensor) -> None:
        """Adds the step's keys and values, each `[kv_heads, tokens, head_dim]`."""

    @abstractmethod
    def read(self, layer: int) -> list[lm.Tensor]:
        """The keys and the values so far, each `[kv_heads, 1, length, head_dim]`.

        If each token belongs to its own sequence, an axis of tokens comes before the length.
        """


class Uncached(KVCache):
    """For a whole sequence at once. Keys and values are only rounded, as a `dtype` cache would."""

    def __init__(self, length: Size, dtype: Any = lm.float32) -> None:
        self.length, self._dtype = length, dtype

    def write(self, layer: int, k: lm.Tensor, v: lm.Tensor) -> None:
        self._latest = [self._rounded(x[:, None]) for x in (k, v)]

    def read(self, layer: int) -> list[lm.Tensor]:
        return self._latest

    def _rounded(self, x: lm.Tensor) -> lm.Tensor:
        """A number that float16 cannot hold stays as it is."""
        if self._dtype != lm.float16:
            return x
        return lm.where(lm.abs(x) > _FLOAT16_MAX, x, x.astype(lm.float16).astype(lm.float32))


class SequenceCache(KVCache):
    """For some tokens of one sequence. `slots` has the slot of each of its positions."""

    def __init__(self, pool: KVPool, slots: lm.Tensor) -> None:
        self._pool, self._slots, self.length = pool, slots, slots.shape[0]

    def write(self, layer: int, k: lm.Tensor, v: lm.Tensor) -> None:
        self._pool.write(layer, self.at_positions(self._slots, k.shape[1]), k, v)

    def read(self, layer: int) -> list[lm.Tensor]:
        return self._pool.read(layer, self._slots)


class BatchCache(KVCache):
    """For one token of each of many sequences. `slots` has a padded row for each sequence.

    `new_slots` has the slot of each row's position.
    """

    def __init__(
        self, pool: KVPool, slots: lm.Tensor, positions: lm.Tensor, new_slots: lm.Tensor
    ) -> None:
        self._pool, self._slots, self._positions = pool, slots, positions
        self._new_slots = new_slots

    def positions(self, count: Size) -> lm.Tensor:
        return self._positions

    def at_positions(self, table: lm.Tensor | NDArray[Any], count: Size) -> lm.Tensor:
        return lm.asarray(table)[self._positions]

    def write(self, layer: int, k: lm.Tensor, v: lm.Tensor) -> None:
        self._pool.write(layer, self._new_slots, k, v)

    def read(self, layer: int) -> list[lm.Tensor]:
        return self._pool.read(layer, self._slots)


def padded_slots(rows: Sequence[NDArray[np.int32]]) -> NDArray[np.int32]:
    """The `slots` of a `BatchCache`, from those of each sequence."""
    slots = np.empty((len(rows), max(map(len, rows))), np.int32)
    for padded, row in zip(slots, rows, strict=True):
        # A row is padded with its own slot. A masked value is still multiplied by 0, and another
        # sequence's might be infinite.
        padded[: len(row)], padded[len(row) :] = row, row[-1]
    return slots
