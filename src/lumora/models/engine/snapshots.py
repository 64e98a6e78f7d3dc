"""The slots of a pool that cannot hold every position: sliding windows, or recurrent states.

A slot of the page tree stands for one prefix of one owner, so it is the key to that position's
entry here: its keys and values in the sliding layers, or the state after it. A sequence can
continue from a position only if the last few positions all have entries. Those are a snapshot.
"""

from heapq import heappop, heappush

import numpy as np
from numpy.typing import NDArray

Slots = NDArray[np.int32]
NO_SLOTS = np.zeros(0, np.int32)

# Eviction is LRU. A low-priority entry counts as older than the last four normal ones, so that a
# long prompt cannot flush those.
_EPOCH = 1 << 32
_LOW_PRIORITY_AGE = 4 * _EPOCH
_ENTRIES_PER_EVICTED = 64  # A large pool evicts several at once, since each search takes time.


class SnapshotPool:
    """`count` slots, for a page tree that has `keys` slots. Slot 0 stands for no entry.

    A step reads the entries of the `lookback` positions before it. An entry is held while a
    sequence needs it. Then it is freed, unless `keep` has marked it to stay until it is evicted.
    """

    def __init__(self, count: int, keys: int, lookback: int) -> None:
        self.count, self._num_keys, self.lookback = count, keys, lookback
        self.clear()

    def clear(self) -> None:
        """Whatever was held must not be released afterwards."""
        self._entries = np.zeros(self._num_keys, np.int32)
        self._keys = np.full(self.count, -1, np.int32)
        self._holders = np.zeros(self.count, np.int32)
        self._kept_at = np.zeros(self.count, np.int64)  # 0 for an entry that is not kept.
        self._empty, self._clock = list(range(1, self.count)), _LOW_PRIORITY_AGE

    @property
    def free(self) -> int:
        """The slots that nobody holds."""
        return self.count - 1 - int(np.count_nonzero(self._holders))

    def resumable(self, keys: Slots) -> NDArray[np.bool_]:
        """For each length from 0 to all of `keys`, whether there is a snapshot at that length."""
        missing = np.concatenate([[0], np.cumsum(self._entries[keys] == 0)])
        starts = np.maximum(np.arange(len(missing)) - self.lookback, 0)
        return np.asarray(missing == missing[starts])

    def hold(self, keys: Slots) -> Slots:
        """The slots for these keys. One that has no entry gets an empty slot, for a step to fill.

        That many slots must be `free`.
        """
        slots = self._entries[keys]
        self._holders[slots[slots != 0]] += 1
        if len(new := np.flatnonzero(slots == 0)):
            slots[new] = taken = self._allocate(len(new))
            self._entries[keys[new]], self._keys[taken], self._holders[taken] = taken, keys[new], 1
        return slots

    def release(self, slots: Slots) -> None:
        self._holders[slots] -= 1
        self._free(slots[(self._holders[slots] == 0) & (self._kept_at[slots] == 0)])

    def keep(self, slots: Slots, *, is_low_priority: bool = False) -> None:
        """Marks these held entries to stay cached after they are released."""
        self._clock += 1 if is_low_priority else _EPOCH
        time = self._clock - _LOW_PRIORITY_AGE if is_low_priority else self._clock
        self._kept_at[slots] = np.maximum(self._kept_at[slots], time)

    def forget(self, start: int, stop: int) -> None:
        """Drops the entries of this range of keys, which are about to stand for other prefixes."""
        slots = self._entries[start:stop]
        slots = slots[slots != 0]
        self._entries[start:stop], self._keys[slots], self._kept_at[slots] = 0, -1, 0
        self._free(slots[self._holders[slots] == 0])

    def _allocate(self, count: int) -> Slots:
        """The lowest slots first, so that memory which has never been touched stays so."""
        if (lacking := count - len(self._empty)) > 0:
            kept = np.flatnonzero((self._holders == 0) & (self._kept_at != 0))
            oldest = kept[np.argsort(self._kept_at[kept], kind="stable")]
            self._free(oldest[: max(lacking, self.count // _ENTRIES_PER_EVICTED)])
        return np.array([heappop(self._empty) for _ in range(count)], np.int32)

    def _free(self, slots: NDArray[np.integer]) -> None:
        if len(slots):
            keys = self._keys[slots]
            self._entries[keys[keys >= 0]], self._keys[slots], self._kept_at[slots] = 0, -1, 0
            for slot in slots.tolist():
                heappush(self._empty, slot)
