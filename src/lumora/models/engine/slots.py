"""Which slots of each pool a sequence has, and where it leaves snapshots for later prompts.

Pages hold every position, so plain attention can continue any cached prefix. Sliding windows and
recurrent states can continue one only from a snapshot. A step goes through `room`, `extend`, and
once it has run, `commit`.
"""

from collections.abc import Hashable, Sequence

import numpy as np

from lumora.models.engine.pages import PageTable, PageTree
from lumora.models.engine.sizes import SPARE_STATES, CacheSizes
from lumora.models.engine.snapshots import NO_SLOTS, Slots, SnapshotPool

# A chat's next turn often diverges this close to the end of the prompt, where the template opened
# the answer or its thinking. A repeated prompt also resumes there, since its last token must run.
PROMPT_TAIL = 8
_STATE_INTERVAL = 256  # Positions between the states that are kept along a long answer.


class SlotTable(PageTable):
    """A sequence's pages, and the slots that it holds beside them."""

    def __init__(self, context: int, owner: Hashable = None, prompt_length: int = 0) -> None:
        super().__init__(context, owner)
        self.window = NO_SLOTS  # The sliding-window slots of its last positions, up to `length`.
        self.states = NO_SLOTS  # Its state's slot, once it has run, and any that a step writes.
        self.committed = 0  # The length before the step that is under way.
        self.tail = prompt_length - PROMPT_TAIL  # A snapshot is kept at this length.
        self.branch_point = 0  # Where it diverged from the cache, if no snapshot was there.

    def state_slots(self) -> Slots:
        """The slot that a step reads its state from, and the one that it writes."""
        return self.chained_states(1)[0, :2]

    def chained_states(self, count: int) -> Slots:
        """One row per token, for a step that stores the state after each of its `count` tokens.

        A row has the slot of the state before the step, the token's own slot, and its offset.
        """
        before = self.states[-count - 1] if len(self.states) > count else 0
        return np.array([(before, x, i) for i, x in enumerate(self.states[-count:])], np.int32)


class SlotAllocator:
    """The page tree, and the pools of windows and of states if the model has them."""

    def __init__(self, sizes: CacheSizes) -> None:
        self._windows = self._states = None
        if sizes.window:
            self._windows = SnapshotPool(sizes.window_slots, sizes.slots, sizes.window - 1)
        if sizes.states:
            self._states = SnapshotPool(sizes.states, sizes.slots, lookback=1)
        self._pools = [x for x in (self._windows, self._states) if x]
        self.pages = PageTree(sizes.pages, sizes.page_size, self._forget)

    def clear(self) -> None:
        self.pages.clear()
        for pool in self._pools:
            pool.clear()

    def needs(self, pending: int, source: int = 0) -> tuple[int, int, int]:
        """The pages, window slots and states for `pending` more tokens and an uncached source."""
        size = self.pages.size
        window = min(pending, self._windows.lookback + 1) + 1 if self._windows else 0
        states = min(pending, 2) if self._states else 0
        return pending // size + 1 - (-source // size), window, states

    def has_room(self, needs: Sequence[tuple[int, int, int]]) -> bool:
        pages, window, states = map(sum, zip(*needs, strict=True))
        return (
            pages <= self.pages.free
            and (not self._windows or window <= self._windows.free)
            and (not self._states or states + SPARE_STATES <= self._states.free)
        )

    def resume(self, table: SlotTable, tokens: Sequence[Hashable]) -> None:
        """Skips as many tokens as are cached. The last one always runs, for its logits."""
        start = table.length
        while table.length < len(tokens) - 1 and self.pages.follow(table, tokens[table.length]):
            pass
        if self._pools and table.length > start:
            matched = table.length
            is_resumable = [pool.resumable(table.slots[:matched]) for pool in self._pools]
            self.pages.truncate(table, int(np.flatnonzero(np.all(is_resumable, axis=0))[-1]))
            if table.length + PROMPT_TAIL < matched < table.tail:
                table.branch_point = matched
            if table.length > start:
                self._hold_snapshot(table)
                if not start:  # Otherwise it is only following another sequence's prefill.
                    self._keep_snapshot(table)
        table.committed = table.length

    def room(self, table: SlotTable, limit: int) -> int:
        """How many positions the next step may take, up to `limit`, if there are pages for them."""
        if self._states:
            # Only the state after a step is stored, so a step ends where a snapshot is wanted.
            stops = (x - table.length for x in (table.branch_point, table.tail) if x > table.length)
            limit = min([limit, *stops]) if self._states.free else 0
        return min(limit, self._windows.free) if self._windows else limit

    def extend(self, table: SlotTable, count: int) -> None:
        """Takes the slots that go with the last `count` positions of the table's pages."""
        self._hold_last(table, count, min(count, 1))

    def reserve(self, table: SlotTable, limit: int) -> int:
        """Adds up to `limit` positions whose tokens are not known yet. Returns how many.

        Each gets a state of its own, since any of them may turn out to be the last.
        """
        if self._states:
            limit = min(limit, self._states.free - SPARE_STATES)
        count = self.pages.reserve(table, self.room(table, limit))
        self._hold_last(table, count, count)
        return count

    def assign(self, table: SlotTable, reserved: int, tokens: list[int]) -> None:
        """The first of the table's `reserved` positions got these tokens. The others are freed."""
        if self._windows:
            used = len(table.window) - (reserved - len(tokens))
            self._windows.release(table.window[used:])
            table.window = table.window[:used]
        if self._states:
            used = len(table.states) - (reserved - len(tokens))
            self._states.release(table.states[used:])
            table.states = table.states[:used]
        self.pages.assign(table, reserved, tokens)

    def commit(self, table: SlotTable) -> None:
        """After a step has run, keeps the snapshots that are due, and frees the other slots."""
        start, end = table.committed, table.length
        table.committed = end
        stops = [x for x in (table.branch_point, table.tail) if start < x <= end]
        if pool := self._windows:
            first = end - len(table.window)
            pool.keep(table.window[start - first :], is_low_priority=True)
            for stop in stops:
                pool.keep(table.window[max(stop - first - pool.lookback, 0) : stop - first])
            past = max(len(table.window) - pool.lookback, 0)
            pool.release(table.window[:past])
            table.window = table.window[past:]
        if pool := self._states:
            is_chunk = end - start > 1 and len(table.states) <= 1 + bool(start)
            pool.release(table.states[:-1])
            table.states = table.states[-1:]
            if stops or is_chunk or end // _STATE_INTERVAL > start // _STATE_INTERVAL:
                pool.keep(table.states, is_low_priority=not stops)

    def release(self, table: SlotTable) -> None:
        """Empties the table. It leaves a snapshot at its end, if its last step has run."""
        if table.length and table.committed == table.length:
            self._keep_snapshot(table)
        self._replace_held(table, NO_SLOTS, NO_SLOTS)
        self.pages.release(table)
        table.committed = table.branch_point = 0

    def _hold_last(self, table: SlotTable, positions: int, states: int) -> None:
        if self._windows and positions:
            new = self._windows.hold(table.slots[table.length - positions : table.length])
            table.window = np.concatenate([table.window, new])
        if self._states and states:
            new = self._states.hold(table.slots[table.length - states : table.length])
            table.states = np.concatenate([table.states, new])

    def _hold_snapshot(self, table: SlotTable) -> None:
        window, states = (
            pool.hold(table.slots[max(table.length - pool.lookback, 0) : table.length])
            if pool
            else NO_SLOTS
            for pool in (self._windows, self._states)
        )
        self._replace_held(table, window, states)

    def _keep_snapshot(self, table: SlotTable) -> None:
        for pool, slots in ((self._windows, table.window), (self._states, table.states)):
            if pool:
                pool.keep(slots)

    def _replace_held(self, table: SlotTable, window: Slots, states: Slots) -> None:
        for pool, slots in ((self._windows, table.window), (self._states, table.states)):
            if pool:
                pool.release(slots)
        table.window, table.states = window, states

    def _forget(self, start: int, stop: int) -> None:
        for pool in self._pools:
            pool.forget(start, stop)
