"""Prompt lookup: where the end of a text has occurred before, and what followed it there."""

from collections.abc import Hashable, Iterable, Iterator


class TextLookup:
    """A suffix automaton (Blumer et al., 1985), which takes amortised constant time a token.

    A state stands for the substrings that end at the same positions. Its link is the state of the
    longest suffix of those that ends elsewhere too.
    """

    def __init__(self, tokens: Iterable[Hashable] = ()) -> None:
        self._tokens: list[Hashable] = []
        self._edges: list[dict[Hashable, int]] = [{}]
        self._links, self._lengths = [-1], [0]
        self._ends = [0]  # Where each state's substrings have been seen to end.
        self._last = 0
        for token in tokens:
            self.add(token)

    @property
    def match_length(self) -> int:
        """Of the longest suffix that occurs earlier too."""
        return self._lengths[self._links[self._last]] if self._last else 0

    def continuation(self) -> Iterator[Hashable]:
        """What followed that suffix. Past the end of the text it repeats, as the text would."""
        if self.match_length:
            start, end = self._ends[self._links[self._last]], len(self._tokens)
            while True:
                for position in range(start, end):
                    yield self._tokens[position]

    def add(self, token: Hashable) -> None:
        edges, links, lengths = self._edges, self._links, self._lengths
        if self._last:  # The latest occurrence is the likeliest to be continued alike.
            self._ends[links[self._last]] = len(self._tokens)
        self._tokens.append(token)
        state, new = self._last, self._add_state({}, 0, len(self._tokens), len(self._tokens))
        self._last = new
        while state >= 0 and token not in edges[state]:
            edges[state][token] = new
            state = links[state]
        if state < 0:
            return
        old = edges[state][token]
        if lengths[old] == lengths[state] + 1:
            links[new] = old
            return
        shorter = self._add_state(dict(edges[old]), links[old], lengths[state] + 1, self._ends[old])
        links[old] = links[new] = shorter
        while state >= 0 and edges[state].get(token) == old:
            edges[state][token] = shorter
            state = links[state]

    def _add_state(self, edges: dict[Hashable, int], link: int, length: int, end: int) -> int:
        self._edges.append(edges)
        self._links.append(link)
        self._lengths.append(length)
        self._ends.append(end)
        return len(self._edges) - 1
