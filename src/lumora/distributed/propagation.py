"""Sharding propagation: from a few marks to a strategy for every node, along one mesh axis.

Shardings first flow forward from the marks. Then, going backward, a value that is still replicated
but is read in only one sharding is computed in that sharding, as far as the weights and inputs.
"""

import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from lumora.distributed import sharding_rules as rules
from lumora.distributed.comm_ops import FREE_VIEWS, max_bytes, strip_views
from lumora.distributed.marks import ShardingHint, mark_of
from lumora.distributed.sharding import PARTIAL, REPLICATED, MeshAxis, Sharded, Sharding
from lumora.distributed.sharding_rules import Strategy
from lumora.errors import ShapeError
from lumora.graph import Node, walk

# When replicated, these cost so little that each reader gets a copy in the sharding it wants.
_CHEAP_OPS = ("weight", "arange", "slice", "pad", "cast")


class Propagation:
    """The constructor runs the forward pass, and `backward` then fills in `strategies`.

    `fixed` has the inputs and states whose shardings are already decided. A node has several
    strategies if it is rematerialised in several shardings. `bodies` propagates in each scan.
    """

    def __init__(
        self, roots: Sequence[Node], fixed: Mapping[Node, Sharding], axis: MeshAxis
    ) -> None:
        self.roots, self.axis, self._order, self._fixed = roots, axis, walk(roots), fixed
        self.strategies: dict[Node, list[Strategy]] = {}
        self.bodies: dict[Node, Propagation] = {}
        self.root_shardings: Sequence[Sharding | None] = ()
        self._readers = Counter([*roots, *(x for node in self._order for x in set(node.inputs))])
        self._forward: dict[Node, Strategy] = {}
        for node in self._order:
            self._forward[node] = self._forward_strategy(node)

    def inferred(self, node: Node) -> Sharding:
        """The node's sharding after the forward pass."""
        return self._forward[node].result

    def chosen(self, leaf: Node) -> Sharding:
        """The final sharding of an input or a state."""
        if leaf in self.strategies:
            return self.strategies[leaf][0].result
        return self._fixed.get(leaf, REPLICATED)

    def hint(self, node: Node) -> ShardingHint | None:
        mark = mark_of(node)
        return mark if mark and mark.mesh_axis == self.axis.name else None

    def backward(self, root_shardings: Sequence[Sharding | None]) -> None:
        """Choose every node's strategies, for these shardings of the roots. None accepts any."""
        self.root_shardings = root_shardings
        demands = defaultdict[Node, dict[Sharding, None]](dict)
        hinted: dict[Node, Sharding] = {}
        for root, sharding in zip(self.roots, root_shardings, strict=True):
            if sharding is not None:
                demands[root][sharding] = None
        for node in reversed(self._order):
            wanted = list(demands.pop(node, ())) or [self.inferred(node)]
            if node in hinted and node.op in ("input", "state"):
                wanted = [hinted[node]]
            found = [self._backward_strategy(node, x, len(wanted) == 1) for x in wanted]
            self.strategies[node] = list(dict.fromkeys(found))
            for strategy in found:
                for x, sharding in zip(node.inputs, strategy.operands, strict=True):
                    demands[x][sharding] = None
            if self.hint(node):
                hinted[node.inputs[0]] = self.inferred(node)

    def _forward_strategy(self, node: Node) -> Strategy:
        if node.op == "scan":
            return self._scan_strategy(node)
        if not node.inputs:
            return Strategy(self._fixed.get(node, REPLICATED), ())
        if hint := self.hint(node):
            return rules.uniform(node, self._resolve_hint(node, hint))
        if node.op == "result":
            scan = node.inputs[0]
            sharding = self.bodies[scan].root_shardings[node.attr] or REPLICATED
            is_stacked = node.attr >= scan.attr.carries
            return Strategy(_shift_axis(sharding, 1) if is_stacked else sharding, (REPLICATED,))

        candidates = [
            rules.sharded_strategy(node, position, sharding, self.axis.ranks)
            for position, sharding in enumerate(map(self.inferred, node.inputs))
            if isinstance(sharding, Sharded)
        ]
        if any(candidates):
            return min(filter(None, candidates), key=lambda x: self._resharding_bytes(node, x))
        # A partial sum with a second reader is all-reduced now, or it would be all-reduced twice.
        is_partial = [self.inferred(x) is PARTIAL and self._readers[x] == 1 for x in node.inputs]
        deferred = rules.partial_strategy(node, is_partial) if any(is_partial) else None
        return deferred or rules.uniform(node, REPLICATED)

    def _resharding_bytes(self, node: Node, strategy: Strategy) -> int:
        pairs = zip(node.inputs, strategy.operands, strict=True)
        moved = [x for x, needed in pairs if self.inferred(x) not in (needed, REPLICATED)]
        return sum(max_bytes(strip_views(x)) for x in moved)

    def _backward_strategy(self, node: Node, wanted: Sharding, is_only_demand: bool) -> Strategy:
        """Compute the node directly as `wanted`, unless that would repeat expensive work."""
        forward, replicated = self._forward[node], rules.uniform(node, REPLICATED)
        is_pinned = self.hint(node) or node in self._fixed or node.op in ("scan", "result")
        is_free = node.op in (*FREE_VIEWS, "call")
        can_shard = forward == replicated and (is_only_demand or node.op in _CHEAP_OPS)
        if is_pinned or wanted == forward.result or not (is_free or can_shard):
            return forward
        if isinstance(wanted, Sharded):
            return rules.sharded_strategy(node, rules.RESULT, wanted, self.axis.ranks) or replicated
        return replicated

    def _resolve_hint(self, node: Node, hint: ShardingHint) -> Sharding:
        if hint.axes is None:
            return REPLICATED
        axes, ranks = [axis % len(node.shape) for axis in hint.axes], self.axis.ranks
        current = self.inferred(node.inputs[0])
        if isinstance(current, Sharded) and current.axis in axes:
            return current
        sizes = {axis: size for axis in axes if isinstance(size := node.shape[axis], int)}
        for axis, size in sizes.items():
            if size and size % ranks == 0:
                return Sharded(axis, size // ranks)
        problem = f"{hint.name} cannot be split among {ranks} {hint.mesh_axis} ranks"
        remedy = _describe_divisors(list(sizes.values()))
        if not hint.optional:
            raise ShapeError(f"{problem}: {remedy} ({node.line})")
        warnings.warn(f"{problem}, so it is replicated: {remedy}", stacklevel=1)
        return REPLICATED

    def _scan_strategy(self, scan: Node) -> Strategy:
        """A carry needs the same sharding in every iteration, which is found as a fixed point."""
        loop, body = scan.attr, scan.attr.body
        carries, rows = body.inputs[: loop.carries], body.inputs[loop.carries :][: loop.sequences]
        fixed: dict[Node, Sharding] = {}
        for inner, outer in zip(body.inputs, scan.inputs, strict=True):
            sharding = REPLICATED if self.inferred(outer) is PARTIAL else self.inferred(outer)
            sharding = _shift_axis(sharding, -1) if inner in rows else sharding
            if inner in carries:
                # Zeros may start a partial sum, which is then all-reduced once, after the loop.
                fixed[inner] = PARTIAL if rules.is_zeros(outer) else sharding
            elif sharding is not REPLICATED:
                fixed[inner] = sharding
        while True:
            inside = Propagation(body.outputs, fixed, self.axis)
            ends = [inside.inferred(x) for x in body.outputs]
            pairs = zip(carries, ends, strict=False)
            changed = {carry: end for carry, end in pairs if _may_become(fixed[carry], end)}
            if not changed:
                break
            fixed |= changed
        inside.backward([fixed[x] for x in carries] + ends[loop.carries :])
        self.bodies[scan] = inside
        operands = (_shift_axis(inside.chosen(x), 1 if x in rows else 0) for x in body.inputs)
        return Strategy(REPLICATED, tuple(operands))


def _may_become(old: Sharding, new: Sharding) -> bool:
    """A carry only goes from partial to replicated to sharded, so the iteration terminates."""
    return old != new and (old is PARTIAL or (old is REPLICATED and isinstance(new, Sharded)))


def _shift_axis(sharding: Sharding, by: int) -> Sharding:
    """The sharding once a leading axis is added (1) or removed (-1)."""
    if not isinstance(sharding, Sharded):
        return sharding
    return sharding._replace(axis=sharding.axis + by) if sharding.axis + by >= 0 else REPLICATED


def _describe_divisors(sizes: Sequence[int]) -> str:
    if not sizes:
        return "the size of its axis is known only at run time"
    named = " or ".join(map(str, dict.fromkeys(sizes)))
    divisors = [n for n in range(2, 65) if any(size % n == 0 for size in sizes)][:8]
    remedy = f"these numbers of ranks would work: {', '.join(map(str, divisors))}"
    return f"its size is {named}; {remedy if divisors else 'no small number of ranks divides that'}"
