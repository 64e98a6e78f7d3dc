"""Paged attention with prefix caching: which slots of the KV cache hold which tokens.

The pages form a tree, in which each path spells a sequence that has been computed. A step looks up
every position's slot, so a sequence may use just the start of a page and continue in another.
Prefixes are thus shared to the token, and nothing is ever copied. Each owner has its own branches
from the root, so sequences with different owners share nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import islice
from typing import NamedTuple

import numpy as np

# Pages are evicted a few at a time, so that they are reused in the order of their addresses.
_MAX_EVICTED = 8
_PAGES_PER_EVICTED = 32  # A small cache evicts fewer at once, to keep more of its prefixes.


@dataclass(eq=False)
class _Page:
    number: int
    parent: _Page | None = None
    fork: tuple[int, Hashable] = (0, None)  # Its key in its parent's `branches`.
    tokens: list[Hashable] = field(default_factory=list)
    # The pages that continue this one, by how many of its tokens they follow and their first token.
    branches: dict[tuple[int, Hashable], _Page] = field(default_factory=dict)
    references: int = 0


class PageTable:
    """One sequence's path through the tree. `slots[:length]` has the slot of each position."""

    def __init__(self, context: int, owner: Hashable = None) -> None:
        self.owner = owner
        self.slots, self.length = np.empty(context, np.int32), 0
        self.pages: list[_Page] = []
        self.used = 0  # How many tokens of its last page it uses.

    def fork(self, token: Hashable) -> tuple[int, Hashable]:
        """The key of the branch that continues from here with `token`."""
        return self.used, (token if self.pages else (self.owner, token))


class PageCounts(NamedTuple):
    """No sequence uses the `cached` pages. They keep a prefix until they are evicted."""

    used: int
    cached: int
    empty: int


class PageTree:
    """`count` pages of `size` positions each.

    `on_free` is told the start and the end of each range of slots that loses its tokens.
    """

    def __init__(
        self, count: int, size: int, on_free: Callable[[int, int], None] = lambda *_: None
    ) -> None:
        self.count, self.size, self._on_free = count, size, on_free
        self.clear()

    def clear(self) -> None:
        """Every table must have been released."""
        self._root, self._empty = _Page(-1), list[int]()
        self._first_untouched = 0  # This page and those after it are empty too, and are not listed.
        # Least recently used first. A page is released after its branches, so the first is a leaf.
        self._cached: dict[_Page, None] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + self.count - self._first_untouched + len(self._cached)

    def counts(self) -> PageCounts:
        return PageCounts(self.count - self.free, len(self._cached), self.free - len(self._cached))

    def follow(self, table: PageTable, token: Hashable) -> bool:
        """Add a position to `table` if the tree has it already."""
        page = table.pages[-1] if table.pages else self._root
        # After `assign`, a page and its branch may both continue with `token`. The branch is newer.
        if page.branches and (branch := page.branches.get(table.fork(token))):
            page, table.used = branch, 0
            page.references += 1
            self._cached.pop(page, None)
            table.pages.append(page)
        elif table.used >= len(page.tokens) or page.tokens[table.used] != token:
            return False
        table.slots[table.length] = page.number * self.size + table.used
        table.length, table.used = table.length + 1, table.used + 1
        return True

    def extend(self, table: PageTable, token: Hashable) -> bool:
        """Add a position, which the next step must compute. False if no page is free."""
        if self.follow(table, token):
            return True
        page = table.pages[-1] if table.pages else self._root
        if table.pages and table.used == len(page.tokens) < self.size:
            page.tokens.append(token)
        elif self.free:
            fork = table.fork(token)
            page.branches[fork] = _Page(self._allocate(), page, fork, [token])
        return self.follow(table, token)

    def reserve(self, table: PageTable, limit: int) -> int:
        """Add up to `limit` positions whose tokens are not known yet. Returns how many it added."""
        count = 0
        while count < limit and self.extend(table, object()):
            count += 1
        return count

    def assign(self, table: PageTable, reserved: int, tokens: list[int]) -> None:
        """The first of the table's `reserved` positions got these tokens. The others are freed."""
        for _ in range(reserved - len(tokens)):
            page = table.pages[-1]
            page.tokens.pop()
            table.length, table.used = table.length - 1, table.used - 1
            self._on_free(slot := int(table.slots[table.length]), slot + 1)
            if not page.tokens:
                self._cached[table.pages.pop()] = None
                table.used = page.fork[0]
                self.discard(page)
        page, end, left = table.pages[-1], table.used, len(tokens)
        while left:
            count = min(left, end)
            page.tokens[end - count : end] = tokens[left - count : left]
            left -= count
            if count == end:
                assert page.parent
                end = page.fork[0]
                self._rename_branch(page, (end, page.tokens[0]))
                page = page.parent

    def _rename_branch(self, page: _Page, fork: tuple[int, Hashable]) -> None:
        """If another branch began with the same token, that older one can no longer be found."""
        assert page.parent
        branches = page.parent.branches
        del branches[page.fork]
        if (older := branches.get(fork)) is not None:
            older.fork = page.fork
            branches[older.fork] = older
        page.fork, branches[fork] = fork, page

    def release(self, table: PageTable) -> None:
        """Empty the table. Its pages stay in the tree, as cached ones, until they are evicted."""
        self.truncate(table, 0)

    def truncate(self, table: PageTable, length: int) -> None:
        """Release the table's positions from `length` on."""
        while table.pages and table.length - table.used >= length:
            page = table.pages.pop()
            table.length, table.used = table.length - table.used, page.fork[0]
            page.references -= 1
            if not page.references:
                self._cached[page] = None
        table.length, table.used = length, table.used - (table.length - length)

    def discard(self, first: _Page) -> None:
        """Forget a page and all that follow it. Their tables must have been released."""
        assert first.parent
        del first.parent.branches[first.fork]
        pages = [first]
        while pages:
            page = pages.pop()
            pages += page.branches.values()
            del self._cached[page]
            heappush(self._empty, page.number)
            self._on_free(page.number * self.size, (page.number + 1) * self.size)

    def _allocate(self) -> int:
        if not self._empty and self._first_untouched < self.count:
            self._first_untouched += 1
            return self._first_untouched - 1
        if not self._empty:
            limit = min(_MAX_EVICTED, self.count // _PAGES_PER_EVICTED + 1)
            for page in list(islice(self._cached, limit)):
                self.discard(page)
        return heappop(self._empty)
