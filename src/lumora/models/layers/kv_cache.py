"""The cache as a network sees it: where a step's tokens are, their keys and values, and its state.

With paged attention, keys and values are stored in the slots of one `KVPool`, and each step is told
the slot of every position. Layers with a sliding window have fewer slots, numbered apart, and are
told only those of the window. A recurrent state is read from one slot of a `StatePool` and written
to another. The engine decides which sequence has which slots.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from copy import copy
from itertools import chain
from math import nan, prod
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora.models.layers.config import KVShape, StateShapes
from lumora.models.layers.quantized import SMALLEST_NORMAL

Size = Any  # An integer, or a size that is known only at run time.
KV_CACHE_TYPES = "float32", "float16", "int8"
_FLOAT16_MAX = 65504.0
_INT8_MAX = 127


class Pool:
    """Some arrays for each layer, by shape and type. They take memory only where written."""

    def __init__(self, layers: Sequence[Sequence[tuple[tuple[int, ...], Any]]]) -> None:
        self._states: list[list[Any]] = [[lm.State.zeros(*x) for x in xs] for xs in layers]
        self._dtypes = [dtype for _, dtype in chain(*layers)]
        self.nbytes: int = sum(prod(shape) * dtype.itemsize for shape, dtype in chain(*layers))

    def free(self) -> None:
        """Releases the memory now, since the compiler's caches may keep the states alive."""
        for state, dtype in zip(chain(*self._states), self._dtypes, strict=True):
            state.array = np.empty(0, dtype)


class KVPool(Pool):
    """The keys and values of all sequences: `[kv_heads, slots, head_dim]` of each, in each layer.

    The layers in `sliding` have `window_slots` slots instead. In int8 those arrays hold codes, and
    two more hold a float32 scale for each head and slot.
    """

    def __init__(
        self,
        layers: Sequence[KVShape],
        slots: int,
        dtype: Any,
        sliding: Collection[int] = (),
        window_slots: int = 0,
    ) -> None:
        self.num_slots, self.sliding, self.window_slots = slots, sliding, window_slots
        self._dtype, arrays = dtype, []
        for layer, (heads, *dims) in enumerate(layers):
            rows = heads, window_slots if layer in sliding else slots
            scales = [(rows, lm.float32)] * 2 if dtype == lm.int8 else []
            arrays.append([((*rows, dim), dtype) for dim in dims] + scales if heads else [])
        super().__init__(arrays)

    @property
    def arrays(self) -> list[lm.Tensor]:
        return [state.value for layer in self._states for state in layer]

    @arrays.setter
    def arrays(self, arrays: list[lm.Tensor]) -> None:
        for state, array in zip(chain(*self._states), arrays, strict=True):
            state.value = array

    def with_arrays(self, arrays: list[lm.Tensor]) -> "KVPool":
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
        if self._dtype == lm.int8:
            (k, k_scales), (v, v_scales) = _to_int8(k), _to_int8(v)
            arrays = [k, v, k_scales, v_scales]
        else:
            arrays = [k.astype(self._dtype), v.astype(self._dtype)]
        for state, new in zip(self._states[layer], arrays, strict=True):
            state.value = state.value.at[:, slots].set(new)

    def read(self, layer: int, slots: lm.Tensor) -> list[lm.Tensor]:
        k, v, *scales = (x.value[:, slots][:, None].astype(lm.float32) for x in self._states[layer])
        return [k * scales[0][..., None], v * scales[1][..., None]] if scales else [k, v]


def position_bytes(shape: KVShape, dtype: Any) -> int:
    """What one position takes in a layer of a `KVPool`."""
    scales = 2 * lm.float32.itemsize if dtype == lm.int8 else 0
    return int(shape.kv_heads * ((shape.key_dim + shape.value_dim) * dtype.itemsize + scales))


def _to_int8(x: lm.Tensor) -> tuple[lm.Tensor, lm.Tensor]:
    """The codes, and a scale for each vector along the last axis, which keeps any NaN."""
    scales = lm.max(lm.abs(x), axis=-1) / _INT8_MAX
    # A subnormal scale is too coarse to keep the quotients in range, so its codes are zeros.
    divisors = lm.where(scales < SMALLEST_NORMAL, 1.0, scales)
    return lm.round(x / divisors[..., None]).astype(lm.int8), scales


class StatePool(Pool):
    """Recurrent states: `[slots, ...]` for each array of each layer.

    They are always float32, since a rounding error would be carried to every later token.
    """

    def __init__(self, layers: Sequence[StateShapes], slots: int) -> None:
        super().__init__([[((slots, *shape), lm.float32) for shape in x] for x in layers])

    def read(self, layer: int, slots: lm.Tensor) -> list[lm.Tensor]:
        """Slot 0 reads as zeros, the state before a first token, whatever was written to it."""
        rows = (state.value[slots] for state in self._states[layer])
        return [lm.where((slots == 0).reshape(-1, *[1] * (x.ndim - 1)), 0, x) for x in rows]

    def write(self, layer: int, slots: lm.Tensor, arrays: Sequence[lm.Tensor]) -> None:
        for state, new in zip(self._states[layer], arrays, strict=True):
            state.value = state.value.at[slots].set(new)


class SourceKV(NamedTuple):
    """The encoder's keys and values for a step. `read` is as that of `KVCache`."""

    read: Callable[[int], list[lm.Tensor]]
    lengths: lm.Tensor | None = None  # In a batch, how many of each row's keys are not padding.


class StateSlots(NamedTuple):
    """Where each of a step's sequences has its recurrent state, before and after the step.

    With `offsets`, which count each token's predecessors in the step and in its own sequence, the
    state after every token is kept. `before` then has a slot for each token, or one for all.
    """

    pool: StatePool
    before: lm.Tensor
    after: lm.Tensor
    offsets: lm.Tensor | None = None


class KVCache(ABC):
    """One step's view of the cache. By default the step's tokens end a sequence of `length`."""

    length: Size
    source: SourceKV | None = None  # What cross-attention reads, in a model with an encoder.
    states: StateSlots | None = None  # Without these, a recurrent layer starts from zeros.

    def positions(self, count: Size) -> lm.Tensor:
        """The positions of the step's last `count` tokens."""
        return lm.arange(self.length - count, self.length)

    def at_positions(self, table: lm.Tensor | NDArray[Any], count: Size) -> lm.Tensor:
        """`table[self.positions(count)]`, as a slice where that is possible."""
        return lm.asarray(table)[self.length - count : self.length]

    def key_indices(self, layer: int, count: Size) -> lm.Tensor:
        """Where the step's last `count` tokens are among the keys of `read(layer)`."""
        return self.positions(count)

    @abstractmethod
    def write(self, layer: int, k: lm.Tensor, v: lm.Tensor) -> None:
        """Adds the step's keys and values, each `[kv_heads, tokens, head_dim]`."""

    @abstractmethod
    def read(self, layer: int) -> list[lm.Tensor]:
        """The keys and the values so far, each `[kv_heads, 1, length, head_dim]`.

        If each token belongs to its own sequence, an axis of tokens comes before the length.
        A layer with a sliding window may be given only those that the step's tokens can see.
        """

    def by_sequence(self, x: lm.Tensor) -> lm.Tensor:
        """From `[tokens, ...]` to `[time, sequences, ...]`. One of those two sizes is 1."""
        return x[:, None]

    def read_state(self, layer: int, shapes: StateShapes) -> list[lm.Tensor]:
        """A recurrent layer's state before the step: `[sequences, *shape]` for each shape."""
        if self.states is None:
            return [lm.zeros((1, *shape), dtype=lm.float32) for shape in shapes]
        return self.states.pool.read(layer, self.states.before)

    def write_state(self, layer: int, *arrays: lm.Tensor) -> None:
        """Stores its state after the step. The state before the step stays as it was."""
        if self.states is not None:
            self.states.pool.write(layer, self.states.after, arrays)


class Uncached(KVCache):
    """For a whole sequence at once. Keys and values are only rounded, as a `dtype` cache would."""

    def __init__(self, length: Size, dtype: Any = lm.float32) -> None:
        self.length, self._dtype = length, dtype

    def write(self, layer: int, k: lm.Tensor, v: lm.Tensor) -> None:
        self._latest = [self.rounded(x[:, None]) for x in (k, v)]

    def read(self, layer: int) -> list[lm.Tensor]:
        return self._latest

    def rounded(self, x: lm.Tensor) -> lm.Tensor:
        """`x` as a cache would return it. A value too large for float16 is left unrounded."""
        if self._dtype == lm.int8:
            codes, scales = _to_int8(x)
            return codes.astype(lm.float32) * scales[..., None]
        if self._dtype != lm.float16:
            return x
        return lm.where(lm.abs(x) > _FLOAT16_MAX, x, x.astype(lm.float16).astype(lm.float32))


class SequenceCache(KVCache):
    """For some tokens of one sequence. `slots` has the slot of each of its positions.

    `window` has those of its last positions in the sliding layers.
    """

    def __init__(self, pool: KVPool, slots: lm.Tensor, window: Any = None) -> None:
        self._pool, self._slots, self._window, self.length = pool, slots, window, slots.shape[0]

    def key_indices(self, layer: int, count: Size) -> lm.Tensor:
        keys: Size = self._slots_of(layer).shape[0]
        return lm.arange(keys - count, keys)

    def write(self, layer: int, k: lm.Tensor, v: lm.Tensor) -> None:
        slots = self._slots_of(layer)
        keys: Size = slots.shape[0]
        self._pool.write(layer, slots[keys - k.shape[1] : keys], k, v)

    def read(self, layer: int) -> list[lm.Tensor]:
        return self._pool.read(layer, self._slots_of(layer))

    def _slots_of(self, layer: int) -> lm.Tensor:
        return self._window if layer in self._pool.sliding else self._slots


class SlotRows(NamedTuple):
    """The slots of a batch, in a padded row for each sequence."""

    slots: lm.Tensor
    indices: lm.Tensor  # Where each row has its new token.
    new_slots: lm.Tensor  # The slots at those indices.

    @classmethod
    def at(cls, slots: lm.Tensor, indices: lm.Tensor) -> "SlotRows":
        return cls(slots, indices, slots[lm.arange(slots.shape[0]), indices])


class BatchCache(KVCache):
    """For one token of each of many sequences. `rows` start at position 0, and `window` later."""

    def __init__(self, pool: KVPool, rows: SlotRows, window: Any = None) -> None:
        self._pool, self._rows, self._window = pool, rows, window

    def positions(self, count: Size) -> lm.Tensor:
        return self._rows.indices

    def at_positions(self, table: lm.Tensor | NDArray[Any], count: Size) -> lm.Tensor:
        return lm.asarray(table)[self._rows.indices]

    def key_indices(self, layer: int, count: Size) -> lm.Tensor:
        return self._rows_of(layer).indices

    def write(self, layer: int, k: lm.Tensor, v: lm.Tensor) -> None:
        self._pool.write(layer, self._rows_of(layer).new_slots, k, v)

    def read(self, layer: int) -> list[lm.Tensor]:
        return self._pool.read(layer, self._rows_of(layer).slots)

    def by_sequence(self, x: lm.Tensor) -> lm.Tensor:
        return x[None]

    def _rows_of(self, layer: int) -> SlotRows:
        return self._window if layer in self._pool.sliding else self._rows


def padded_slots(rows: Sequence[NDArray[np.int32]]) -> NDArray[np.int32]:
    """The `slots` of `SlotRows`, from those of each sequence."""
    slots = np.empty((len(rows), max(map(len, rows))), np.int32)
    for padded, row in zip(slots, rows, strict=True):
        # A row is padded with its own slot. A masked value is still multiplied by 0, and another
        # sequence's might be infinite.
        padded[: len(row)], padded[len(row) :] = row, row[-1]
    return slots
