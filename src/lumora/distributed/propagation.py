"""From a few marks to a way for every node, along one axis of the mesh.

Splits first flow forward from the marks. What is then still whole, but is only read in one split,
is computed in that split; this flows backward, as far as the weights, states and inputs.
"""

import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from lumora.distributed import rules
from lumora.distributed.layouts import (
    PARTIAL,
    REARRANGING,
    WHOLE,
    Axis,
    Layout,
    Split,
    base,
    most_bytes,
)
from lumora.distributed.marks import Wish, mark_of
from lumora.distributed.rules import RESULT, Way
from lumora.errors import ShapeError
from lumora.graph import Node, walk

# Whole, these cost so little that each reader gets them in the layout that it wants.
_CHEAP = ("weight", "arange", "slice", "pad", "cast")


class Propagation:
    """`given` has the inputs and states whose layouts are settled."""

    def __init__(self, roots: Sequence[Node], given: Mapping[Node, Layout], axis: Axis) -> None:
        self.roots, self.order, self._given, self._axis = roots, walk(roots), given, axis
        self.ways: dict[Node, list[Way]] = {}
        self.bodies: dict[Node, Propagation] = {}
        self.wanted: Sequence[Layout | None] = ()
        self._readers = Counter([x for node in self.order for x in set(node.inputs)] + [*roots])
        self._natural: dict[Node, Way] = {}
        for node in self.order:
            self._natural[node] = self._forward(node)

    def natural(self, node: Node) -> Layout:
        return self._natural[node].result

    def settled(self, leaf: Node) -> Layout:
        return self.ways[leaf][0].result if leaf in self.ways else self._given.get(leaf, WHOLE)

    def wish(self, node: Node) -> Wish | None:
        mark = mark_of(node)
        return mark if mark and mark.mesh_axis == self._axis.name else None

    def demand(self, wanted: Sequence[Layout | None]) -> None:
        """Settle every node's ways, for these layouts of the roots. None takes what comes."""
        self.wanted, demands = wanted, defaultdict[Node, dict[Layout, None]](dict)
        marked: dict[Node, Layout] = {}
        for root, layout in zip(self.roots, wanted, strict=True):
            if layout is not None:
                demands[root][layout] = None
        for node in reversed(self.order):
            layouts = list(demands.pop(node, ())) or [self.natural(node)]
            if node in marked and node.op in ("input", "state"):
                layouts = [marked[node]]
            self.ways[node] = list(dict.fromkeys(self._backward(node, x, layouts) for x in layouts))
            for way in self.ways[node]:
                for x, layout in zip(node.inputs, way.operands, strict=True):
                    demands[x][layout] = None
            if self.wish(node):
                marked[node.inputs[0]] = self.natural(node)

    def _forward(self, node: Node) -> Way:
        if not node.inputs and node.op != "scan":
            return Way(self._given.get(node, WHOLE), ())
        if wish := self.wish(node):
            return rules.uniformly(node, self._granted(node, wish))
        if node.op == "scan":
            return self._scan(node)
        if node.op == "result":
            inside = self.bodies[node.inputs[0]]
            layout = inside.wanted[node.attr] or WHOLE
            is_stack = node.attr >= node.inputs[0].attr.carries
            return Way(_shifted(layout, 1) if is_stack else layout, (WHOLE,))
        layouts = [self.natural(x) for x in node.inputs]
        splits = ((i, x) for i, x in enumerate(layouts) if isinstance(x, Split))
        if ways := [x for pair in splits if (x := rules.splitting(node, *pair, self._axis.ranks))]:
            return min(ways, key=lambda way: self._traffic(node, way))
        # With a second reader, the parts would be summed twice.
        partial = [self.natural(x) is PARTIAL and self._readers[x] == 1 for x in node.inputs]
        later = rules.summing_later(node, partial) if any(partial) else None
        return later or rules.uniformly(node, WHOLE)

    def _traffic(self, node: Node, way: Way) -> int:
        pairs = zip(node.inputs, way.operands, strict=True)
        return sum(most_bytes(base(x)) for x, to in pairs if self.natural(x) not in (to, WHOLE))

    def _backward(self, node: Node, wanted: Layout, all_wanted: list[Layout]) -> Way:
        natural = self._natural[node]
        if self.wish(node) or node in self._given or node.op in ("scan", "result"):
            return natural
        is_whole = natural == rules.uniformly(node, WHOLE)
        is_remade = node.op in (*REARRANGING, "call") or (is_whole and node.op in _CHEAP)
        if wanted == natural.result or not (is_remade or (is_whole and len(all_wanted) == 1)):
            return natural
        if isinstance(wanted, Split):
            found = rules.splitting(node, RESULT, wanted, self._axis.ranks)
            return found or rules.uniformly(node, WHOLE)
        return rules.uniformly(node, WHOLE)

    def _granted(self, node: Node, wish: Wish) -> Layout:
        if wish.choices is None:
            return WHOLE
        axes, ranks = [axis % len(node.shape) for axis in wish.choices], self._axis.ranks
        if isinstance(found := self.natural(node.inputs[0]), Split) and found.axis in axes:
            return found
        sizes = [size for axis in axes if isinstance(size := node.shape[axis], int)]
        for axis in axes:
            if isinstance(size := node.shape[axis], int) and size and size % ranks == 0:
                return Split(axis, size // ranks)
        problem = f"{wish.name} cannot be split among {ranks} {wish.mesh_axis} ranks"
        if not wish.optional:
            raise ShapeError(f"{problem}: {_remedy(sizes)} ({node.line})")
        warnings.warn(f"{problem}, so each has all of it: {_remedy(sizes)}", stacklevel=1)
        return WHOLE

    def _scan(self, node: Node) -> Way:
        """A carry has one layout in every turn. Zeros are tried as the start of a partial sum."""
        loop, body = node.attr, node.attr.body
        carries, rows = body.inputs[: loop.carries], body.inputs[loop.carries :][: loop.sequences]
        given: dict[Node, Layout] = {}
        for inner, outer in zip(body.inputs, node.inputs, strict=True):
            layout = WHOLE if self.natural(outer) is PARTIAL else self.natural(outer)
            layout = _shifted(layout, -1) if inner in rows else layout
            if inner in carries:
                given[inner] = PARTIAL if rules.is_zeros(outer) else layout
            elif layout is not WHOLE:
                given[inner] = layout
        while True:
            inside = Propagation(body.outputs, given, self._axis)
            ends = [inside.natural(x) for x in body.outputs]
            pairs = zip(carries, ends, strict=False)
            if not (changed := {x: end for x, end in pairs if _gives_way(given[x], end)}):
                break
            given = given | changed
        inside.demand([given[x] for x in carries] + ends[loop.carries :])
        self.bodies[node] = inside
        return Way(WHOLE, tuple(_shifted(inside.settled(x), x in rows) for x in body.inputs))


def _gives_way(start: Layout, end: Layout) -> bool:
    """A layout only ever goes from partial to whole to split, so the search for one ends."""
    return start != end and (start is PARTIAL or (start is WHOLE and isinstance(end, Split)))


def _shifted(layout: Layout, by: int) -> Layout:
    if not isinstance(layout, Split):
        return layout
    return layout._replace(axis=layout.axis + by) if layout.axis + by >= 0 else WHOLE


def _remedy(sizes: Sequence[int]) -> str:
    if not sizes:
        return "the size of its axis is known only at run time"
    named = " or ".join(map(str, dict.fromkeys(sizes)))
    counts = [n for n in range(2, 65) if any(size % n == 0 for size in sizes)][:8]
    return f"a size of {named} is divided by {', '.join(map(str, counts)) or 'no small number'}"
