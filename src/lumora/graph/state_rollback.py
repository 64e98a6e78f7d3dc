"""Makes a call's state updates atomic: if any index is out of bounds, no state changes.

Each write to a state is made conditional on one boolean, `in_range`, so no state is copied:

- A whole update becomes `select(in_range, new, old)`, which is still computed in place.
- A scatter is given an out-of-bounds index of its own, at which kernels write nothing.
- A scatter cannot wait for the boolean if an index is computed from its result. It then saves the
  elements that it overwrites, and a second scatter rolls them back if the call has failed.
"""

from dataclasses import replace

from lumora.graph import dtypes, interval, primitives, rewriting
from lumora.graph import index as ix
from lumora.graph.index_checks import check_indices, distinct_elements, full, widened
from lumora.graph.node import ELEMENTWISE, SNAPSHOT, VIEWS, Graph, Node, indices_of, make, walk
from lumora.graph.primitives import elementwise


def guard_state_updates(graph: Graph) -> Graph:
    """`graph` with guarded state updates. It is unchanged if it has none, or no index can fail."""
    if not graph.updates:
        return graph
    states, new_values = zip(*graph.updates, strict=True)
    roots, in_range = check_indices([*graph.outputs, *new_values, *graph.checks])
    if in_range is None:
        return graph
    outputs = roots[: len(graph.outputs)]
    updates = dict(zip(states, roots[len(outputs) :], strict=False))
    chains = {state: scatters_into(state, new) for state, new in updates.items()}
    before_check = set(walk([in_range]))  # The check depends on these, so they cannot wait for it.
    scatters = {x for chain in chains.values() for x in chain} - before_check
    if not any(map(_raises_when_guarded, scatters)):
        in_range = raising_unless(in_range)
    # Whatever reads a new value reads the guarded one. Otherwise both would be computed, and the
    # old value would have to outlive its update.
    guarded_in_place = {
        new: state
        for state, new in updates.items()
        if new.inputs and new not in before_check and new not in scatters
    }

    def guard(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node in scatters:
            return _guarded_scatter(node.with_inputs(inputs), in_range)
        if node in guarded_in_place:
            return _select(in_range, node.with_inputs(inputs), guarded_in_place[node])
        return None

    guarded = rewriting.rewrite(roots, guard)
    written, restored = [], []
    for state, new in updates.items():
        value = guarded[new]
        if unguarded := [x for x in chains[state] if x in before_check]:
            for scatter in reversed(unguarded):
                value = _rolled_back(value, scatter, in_range)
            restored.append((state, value))
        elif chains[state] or guarded_in_place.get(new) is state:
            written.append((state, value))
        else:
            written.append((state, _select(in_range, value, state)))
    # Rollbacks come last, when nothing is left to read the state that they overwrite. The graph's
    # checks are a part of `in_range` now.
    outputs = tuple(guarded[x] for x in outputs)
    return replace(graph, outputs=outputs, updates=(*written, *restored), checks=())


def scatters_into(state: Node, new: Node) -> list[Node]:
    """The scatters that turn `state` into `new`, in order, or none if it is made another way."""
    chain = []
    while new.op == "scatter":
        chain.append(new)
        new = new.inputs[0]
    return chain[::-1] if new is state else []


def raising_unless(in_range: Node) -> Node:
    """The same boolean, but computing it ends the call with `IndexError` if it is false.

    Kernels check only the indices that they read, which may be fewer than `in_range` covers.
    """
    zero, inside, outside = (primitives.constant(value, dtypes.int64) for value in range(3))
    one = primitives.gather(primitives.arange(2), [_select(in_range, inside, outside)])
    return elementwise("bitand", in_range, elementwise("less", zero, one))


def _select(condition: Node, if_true: Node, if_false: Node) -> Node:
    return elementwise("select", primitives.broadcast(condition, if_true.shape), if_true, if_false)


def _snapshot(x: Node, scatter: Node) -> Node:
    """The elements of `x` at the places that `scatter` writes."""
    inputs = (x, *indices_of(scatter))
    return make("gather", inputs, x.dtype, scatter.inputs[1].shape, SNAPSHOT, scatter.line)


def _rolled_back(x: Node, scatter: Node, in_range: Node) -> Node:
    """`x`, but with the elements that `scatter` overwrote put back if the call has failed."""
    values = _select(in_range, _snapshot(x, scatter), _snapshot(scatter.inputs[0], scatter))
    return make("scatter", (x, values, *indices_of(scatter)), x.dtype, x.shape, "set", scatter.line)


def _guarded_scatter(scatter: Node, in_range: Node) -> Node:
    """A scatter that changes nothing unless `in_range` is true."""
    base, values, *indices = scatter.inputs
    axis = _axis_to_poison(scatter)
    if axis is not None:
        indices[axis] = _poisoned(indices[axis], base.shape[axis], in_range)
    elif scatter.attr == "add":  # Adding -0 changes no number, not even -0.
        values = _select(in_range, values, full(values.shape, -0.0, values.dtype))
    else:
        values = _select(in_range, values, _snapshot(base, scatter))
    return scatter.with_inputs((base, values, *indices))


def _raises_when_guarded(scatter: Node) -> bool:
    """Whether a failed call is sure to meet this scatter's poisoned index, and so to raise."""
    return _axis_to_poison(scatter) is not None and ix.low(ix.count(scatter.inputs[1].shape)) > 0


def _axis_to_poison(scatter: Node) -> int | None:
    """An axis whose index already depends on data, or is a single position.

    An index that comes from `arange` alone is left as it is, so that its writes stay parallel.
    """
    for axis, index in enumerate(map(distinct_elements, indices_of(scatter))):
        sources = walk([index], stop=lambda x: x.op not in (*ELEMENTWISE, *VIEWS))
        is_data = any(x.op not in (*ELEMENTWISE, *VIEWS, "arange", "const") for x in sources)
        if is_data or ix.count(index.shape) == 1:
            return axis
    return None


def _poisoned(index: Node, size: ix.Index, in_range: Node) -> Node:
    """`index` if `in_range` is true, and otherwise an index that is out of bounds."""
    if index is not distinct_elements(index):  # Select under the views, where there is least to do.
        inner = _poisoned(index.inputs[0], size, in_range)
        return make(index.op, (inner,), inner.dtype, index.shape, index.attr, index.line)
    index = widened(index, size)
    largest = interval.integer_limits(index.dtype).high
    return _select(in_range, index, full(index.shape, largest, index.dtype))
