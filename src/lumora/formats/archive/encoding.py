"""Encoding graphs as JSON. A node is `[op, inputs, dtype, shape, attribute, line]`.

`decoding.py` is the inverse.
"""

import hashlib
from collections.abc import Mapping
from itertools import count
from typing import Any

import numpy as np

from lumora.graph import index as ix
from lumora.graph.dtypes import Array, raw_bytes
from lumora.graph.index import Index, NonlinearAtom
from lumora.graph.node import Graph, Node, Weight
from lumora.graph.tensor import State


def _encode_size(x: Index) -> Any:
    """A number, a dimension's name, or `[operator, *operands]`."""
    terms, constant = ix.parts(x)
    addends = [_encode_atom(x) if n == 1 else ["*", n, _encode_atom(x)] for x, n in terms]
    if constant or not addends:
        addends.append(constant)
    return addends[0] if len(addends) == 1 else ["+", *addends]


def _encode_atom(x: Any) -> Any:
    if isinstance(x, NonlinearAtom):
        return [x.op, _encode_size(x.left), _encode_size(x.right)]
    return x.name


class GraphEncoder:
    """Collects the weights and states of all the graphs that it encodes, for a file to store."""

    def __init__(self) -> None:
        self.tensors: dict[str, Array] = {}
        self.states: list[dict[str, Any]] = []
        self._state_numbers: dict[State, int] = {}
        self._weight_names: dict[Weight, str] = {}

    def encode(self, graph: Graph) -> dict[str, Any]:
        self._name_weights([node.attr for node in graph.leaves("weight")])
        numbers = {node: i for i, node in enumerate(graph.nodes())}
        sizes = [[size.name, size.high, numbers[node]] for size, node in graph.data_sizes]
        return ({"data_sizes": sizes} if sizes else {}) | {
            "nodes": [self._node(node, numbers) for node in numbers],
            "outputs": [numbers[node] for node in graph.outputs],
            "updates": [[numbers[state], numbers[new]] for state, new in graph.updates],
            "conditions": [[_encode_size(margin), text] for margin, text in graph.conditions],
        }

    def _state_number(self, state: State) -> int:
        """A state's initial value is stored too, unless it is all zeros, as a KV cache is."""
        if state not in self._state_numbers:
            number, array = len(self.states), state.array
            self._state_numbers[state] = number
            self.states.append({"dtype": array.dtype.name, "shape": array.shape})
            if np.asarray(raw_bytes(array)).any():
                self.tensors[f"states/{number}"] = array
        return self._state_numbers[state]

    def add_weights(self, arrays: Mapping[str, Array]) -> dict[str, str]:
        """Store arrays, and return each one's tensor name. Graphs that use one share it."""
        weights = {name: Weight(array) for name, array in arrays.items()}
        self._name_weights([*weights.values()])
        return {name: self._weight_names[weight] for name, weight in weights.items()}

    def _name_weights(self, weights: list[Weight]) -> None:
        """Each trace may make its own copy of a weight, so weights are named by their values.

        Equal weights within one graph stay apart, or it would not match its tuning records.
        """
        names = self._weight_names
        taken = {names[weight] for weight in weights if weight in names}
        for weight in (weight for weight in weights if weight not in names):
            digest = hashlib.sha256(repr((weight.array.dtype, weight.array.shape)).encode())
            digest.update(raw_bytes(weight.array))
            stem = f"weights/{digest.hexdigest()[:24]}"
            names[weight] = next(name for i in count() if (name := f"{stem}.{i}") not in taken)
            taken.add(names[weight])
            self.tensors.setdefault(names[weight], weight.array)

    def _node(self, node: Node, numbers: dict[Node, int]) -> list[Any]:
        inputs, shape = [numbers[x] for x in node.inputs], [*map(_encode_size, node.shape)]
        return [node.op, inputs, node.dtype.name, shape, self._attribute(node), node.line]

    def _attribute(self, node: Node) -> Any:
        attr = node.attr
        match node.op:
            case "input":
                return None
            case "weight":
                return self._weight_names[attr]
            case "state":
                return self._state_number(attr)
            case "const":
                return attr.hex()
            case "arange":
                return _encode_size(attr)
            case "slice":
                return [[*map(_encode_size, attr[0])], attr[1]]
            case "pad":
                return [[*map(_encode_size, attr[0])], attr[1].hex()]
            case "scan":
                body, length = self.encode(attr.body), _encode_size(attr.length)
                fields = [body, attr.carries, attr.sequences, length, attr.reverse]
                return [*fields, True] if attr.ends_early else fields
        return attr
