"""Where a graph is cut into regions: which nodes are stored, and which are computed in place.

Everything is inlined into its consumers unless that would repeat costly work. Consumers are
decided first, so each node knows every index map through which it is read.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from lumora.compiler.fusion.index_maps import output_axes, reads, reduced_axes, selected
from lumora.compiler.ir.expr import Axis, volume
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.index import Atom, Index, Shape, Term, Var
from lumora.graph.node import ARGUMENTS, VIEWS, Node

TILE_SPAN = 256  # A tile can cover this many consumers of one value, and so compute it once.
ROW_SPAN = 1 << 16  # Or a whole row, when the value is a statistic of a row as long.
CHEAP = 16  # Operations that are sooner repeated than stored.
CACHED = 1 << 18  # Elements that are sooner stored than recomputed.
LONG_SUM = 128
DEEPEST = 48  # Bounds the size of a region, and recursion over it.
MOST_USES = 8
THRIFTY = "thrifty"  # A decision for all kinds: what needs no reduction is computed again.
_OPERATIONS = {"exp2": 8, "log2": 8, "sin": 8, "gather": CHEAP + 1}


class Facts(NamedTuple):
    """What lies upstream of a node."""

    size: int
    epilogue: int  # The length of a reduction that only this node's value comes from, or 0.
    operations: int  # Since the last reduction or stored value.
    support: int  # The size of the largest array that the value is computed from.
    nearest: int  # The size of the largest reduction result that it is computed from directly.
    beneath: int  # The same for the operands of those reductions.
    is_held: bool = False  # It comes mostly from a weight or a state.
    is_light: bool = False  # It comes from a reduction so small that every tile may repeat it.


class Use(NamedTuple):
    """How a region reads a node."""

    scope: frozenset[Var]  # The axes that the reader runs over.
    depth: int = 0
    nested: bool = False  # Inside a reduction that is itself inside one.
    padded: bool = False  # Perhaps outside its bounds.
    compared: bool = False  # Tested against another reduction, which must see the same bits.
    singly: bool = False  # One element at a time: as an index, or for places that may repeat.
    spread: bool = False  # Within an operand that many tiles of a product compute.
    dotted: bool = False  # As a factor of integers, beside a weight.


class Cuts(NamedTuple):
    stored: set[Node]
    open: list[Node]  # Where the opposite decision may be the faster one.


def kind_of(node: Node) -> str:
    """Names a decision to store or recompute, for all of the layers that repeat it."""
    return f"{node.op} {node.dtype.name}{list(node.shape)}"


def cut(nodes: list[Node], roots: Iterable[Node], flipped: Collection[str], light: int) -> Cuts:
    """Up to `light` elements are sooner reduced by each reader than waited for."""
    readers = Counter(x for node in nodes for x in set(node.inputs))
    facts = _facts(nodes, readers, light)
    # A product that is only summed is never stored: it is cut at its factors, if at all.
    reduced = (node.inputs[0] for node in nodes if node.op == "reduce")
    products = {x for x in reduced if x.op == "mul" and readers[x] == 1}
    cuts = Cuts(set(roots), [])
    uses: dict[Node, dict[tuple[Node, Shape], Use]] = defaultdict(dict)
    for node in reversed(nodes):
        mine = uses.pop(node, {})
        if node.op in (*ARGUMENTS, "scan", "result", "scatter"):
            cuts.stored.add(node)
            cuts.stored.update(node.inputs[: 1 if node.op == "scatter" else None])
        elif node not in cuts.stored and node.inputs and node not in products:
            store, is_open = _decide(node, facts[node], mine)
            cuts.open.extend([node] * is_open)
            store = store and not (is_open and THRIFTY in flipped and not facts[node].epilogue)
            if store != (is_open and kind_of(node) in flipped):
                cuts.stored.add(node)
        if node in cuts.stored:
            axes = output_axes(node.inputs[1].shape if node.op == "scatter" else node.shape)
            mine = {(node, tuple(axis.index for axis in axes)): Use(frozenset(axes))}
        for (root, at), use in mine.items() if node.op not in ("scan", "result") else ():
            for x, x_at, x_use in _pass_on(node, at, use, facts):
                known = uses[x].get((root, x_at), x_use)
                merged = map(max, known[1:], x_use[1:])
                uses[x][root, x_at] = Use(known.scope | x_use.scope, *merged)  # type: ignore[arg-type]
    return cuts


def _facts(nodes: list[Node], readers: Counter[Node], light: int) -> dict[Node, Facts]:
    facts: dict[Node, Facts] = {}
    for node in nodes:
        size = ix.high(ix.count(node.shape))
        if not node.inputs or node.op in ("scan", "result", "scatter"):
            support = 0 if node.op in ("const", "arange") else size
            is_held = node.op in ("weight", "state", "scatter")
            facts[node] = Facts(size, 0, 0, support, 0, 0, is_held)
            continue
        inputs = [facts[x] for x in node.inputs]
        largest = max(inputs, key=lambda x: x.support)
        is_looked_up = node.op == "gather" and inputs[1].support
        support = largest.support if size >= 2 * largest.support and not is_looked_up else size
        nearest, beneath = max(x.nearest for x in inputs), max(x.beneath for x in inputs)
        if node.op == "slice":  # A row needs no more of what it is computed from than a row.
            nearest, beneath = min(nearest, size), min(beneath, size)
        if node.op == "reduce":
            length, is_small = max(largest.size // max(size, 1), 1), 0 < largest.size <= light
            # A long sum, or one over weights, is repeated only if its results dwarf its operands.
            is_dear = length > LONG_SUM or any(facts[x].is_held for x in node.inputs[0].inputs)
            # A second layer grows from the first one's results, not from the first one's operands.
            support = max(support, min(size, nearest))
            support = size if is_dear and size < 8 * support else support
            facts[node] = Facts(size, length, 0, support, size, nearest, False, is_small)
            continue
        epilogue = max(facts[x].epilogue * (readers[x] == 1) for x in node.inputs)
        before = sum(facts[x].operations for x in set(node.inputs) if not facts[x].epilogue)
        operations = min(before + _OPERATIONS.get(node.op, node.op not in VIEWS), 99)
        is_held = largest.is_held and not nearest
        fused = [facts[x] for x in node.inputs if facts[x].epilogue and readers[x] == 1]
        is_light = all(x.is_light for x in fused) and any(x.is_light for x in inputs)
        counts = size, epilogue, operations, support, nearest, beneath
        facts[node] = Facts(*counts, is_held, is_light and support <= light)
    return facts


def _axes(at: Shape) -> set[Var]:
    return {var for position in at for var in ix.free(position) if isinstance(var, Axis)}


def _is_reduced(axis: Var) -> bool:
    return axis.name.startswith("r")


def _decide(node: Node, facts: Facts, uses: dict[tuple[Node, Shape], Use]) -> tuple[bool, bool]:
    """Whether to store `node`, and whether the search may overrule that."""
    # Rules see no integers, and a value that is made from positions alone is cheap to repeat.
    deepest = DEEPEST * (4 if node.dtype in dtypes.INTEGERS or not facts.support else 1)
    if any(use.depth > deepest for use in uses.values()) and (facts.support or facts.operations):
        return True, False
    if node.op in ("reshape", "gather") and any(ix.length(at) > ix.LONGEST_INDEX for _, at in uses):
        return True, False
    widens = node.op == "cast" and node.dtype.itemsize > node.inputs[0].dtype.itemsize
    # Dot instructions read narrow integers from memory, side by side.
    is_dotted = node.dtype.itemsize <= 2 and any(use.dotted for use in uses.values())
    moved = node.inputs[0] if node.op == "reshape" else node
    if is_dotted and not facts.is_light and moved.op not in ("broadcast", "slice", *ARGUMENTS):
        return moved is node or moved.op in VIEWS, False
    # Windows that overlap would each compute and pad their elements again.
    is_slid = any(volume(_axes(at)) >= 2 * facts.size for _, at in uses) and facts.support
    if is_slid and (node.op == "pad" or (node.op not in VIEWS and facts.operations > 1)):
        return True, facts.size >= CACHED // 4
    # A product that is only read transposed is best written so.
    turns = node.op == "permute" and node.attr[-1] != len(node.attr) - 1 and facts.epilogue
    if (node.op in VIEWS and not (turns and len(uses) > 1)) or widens:
        return False, False
    if not facts.support and facts.operations <= CHEAP:
        return False, False
    if node.op == "gather" and any(use.padded for use in uses.values()):
        return True, False  # Padding must not look up, and then refuse, an index of its own.
    if facts.is_light and all(_is_repeated(at, use) for (_, at), use in uses.items()):
        return False, False
    if facts.epilogue and not all(_can_fuse(facts, at, use) for (_, at), use in uses.items()):
        return True, False
    volumes = [volume(_axes(at)) for _, at in uses]
    is_dear = facts.operations > CHEAP and len(uses) > 1 and facts.size <= CACHED
    expands = facts.size >= 4 * facts.support and not is_dear
    # Within one region a row's statistic is computed once, however often the row is read.
    follows_statistic = facts.size >= 8 * facts.nearest and len({root for root, _ in uses}) == 1
    if not facts.epilogue or (follows_statistic and not expands and facts.operations <= CHEAP):
        # An operand that many tiles of a product would each compute. Weights are left narrow.
        spread = any(_is_spread(at, use) for (_, at), use in uses.items())
        if spread and facts.operations > 1 and not (expands or facts.is_held):
            return True, facts.size >= CACHED // 4
        # Two values of a hash need each other's rounds: storing one round would store them all.
        is_single = len(uses) < 2 + (node.dtype.kind == "u")
        if is_single or (facts.operations <= CHEAP and len(uses) <= MOST_USES) or expands:
            is_open = len(uses) > 1 and facts.operations >= 8 and facts.size >= CACHED // 4
            return len(uses) > 8 * MOST_USES and facts.operations > CHEAP, is_open and not expands
        return True, facts.size >= CACHED // 4 and len(uses) <= MOST_USES
    # A second reader may pick out a few elements; two may each take a half.
    is_halved = sum(volumes) <= facts.size <= 2 * min(volumes, default=0)
    if len(uses) <= 2 and (is_halved or sum(volumes) <= 1.25 * max(volumes, default=0)):
        return False, False
    if len(uses) > MOST_USES or any(use.compared for use in uses.values()):
        return True, False
    is_open = facts.size >= max(facts.support, CACHED // 4) and facts.size <= 8 * CACHED
    return not (expands and facts.size >= CACHED), is_open or (facts.size >= CACHED and not expands)


def _is_spread(at: Shape, use: Use) -> bool:
    axes = _axes(at)
    sharers = volume(axis for axis in use.scope - axes if not _is_reduced(axis))
    return any(map(_is_reduced, axes)) and sharers > TILE_SPAN // 2 and not use.padded


def _is_repeated(at: Shape, use: Use) -> bool:
    return (use.spread or _is_spread(at, use)) and not (use.singly or use.padded)


def _can_fuse(facts: Facts, at: Shape, use: Use) -> bool:
    """Whether a tile of the reader can compute a reduction's results without repeating them."""
    axes = _axes(at)
    regrouped = any(isinstance(a, Term) and _axes((a.index,)) for i in at for a in ix.atoms(i))
    if regrouped or use.singly or use.padded or volume(axes) > facts.size:
        return False
    if not any(map(_is_reduced, axes)):
        sharers = volume(axis for axis in use.scope - axes if not _is_reduced(axis))
        return sharers <= max(TILE_SPAN, min(facts.epilogue, ROW_SPAN))
    # Reductions nest two deep. Of three, the smaller intermediate result is stored.
    too_deep = use.nested or facts.beneath > 8 * facts.size
    return not (too_deep or use.compared) and volume(use.scope - axes) <= TILE_SPAN


def _pass_on(
    node: Node, at: Shape, use: Use, facts: dict[Node, Facts]
) -> list[tuple[Node, Shape, Use]]:
    use = use._replace(depth=use.depth + (node.op not in VIEWS or node.op == "pad"))
    use = use._replace(spread=facts[node].is_light and _is_repeated(at, use))
    if node.op == "reduce":
        scope = frozenset(_axes(at)).union(reduced_axes(node, at))
        use = use._replace(scope=scope, nested=any(map(_is_reduced, _axes(at))))
    elif node.op == "pad":
        use = use._replace(padded=True)
    elif node.op == "less" and all(facts[x].nearest for x in node.inputs):
        use = use._replace(compared=True)
    found = []

    def lookup(indices: Node, where: Shape, size: Index) -> Index:
        found.append((indices, where, use._replace(singly=True)))
        key = f"@{id(indices)}{[*map(ix.key, where)]}"
        atom = Atom(key, 0, max(ix.high(size) - 1, 1), frozenset(_axes(where)))
        atom.length += ix.length(where)
        return atom.index

    if node.op == "scatter":
        selected(node.inputs[0], node.inputs[2:], at, lookup)
        may_repeat = any(facts[indices].support > 1 for indices in node.inputs[2:])
        return [*found, (node.inputs[1], at, use._replace(singly=may_repeat))]
    is_product = node.op == "mul" and node.dtype == dtypes.int32 and volume(use.scope) > TILE_SPAN
    is_product = is_product and sum(facts[x].is_held for x in node.inputs) == 1
    dotted = is_product or (use.dotted and node.op in (*VIEWS, "cast"))
    uses = {x: use._replace(dotted=dotted and not facts[x].is_held) for x in node.inputs}
    return [(x, x_at, uses[x]) for x, x_at in reads(node, at, lookup)] + found
