"""The weights file, and where each weight and state lies in an open model."""

import hashlib
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

import numpy as np

from lumora.compiler.fusion.weight_layout import pack
from lumora.compiler.ir.expr import Buffer, Panel
from lumora.compiler.planning.arena import ALIGNMENT
from lumora.graph import index as ix
from lumora.graph.dtypes import Array
from lumora.graph.node import Node

ZEROS = -1


class Place(NamedTuple):
    memory: str  # A constant of `tables.h`.
    start: int


class State(NamedTuple):
    start: int
    nbytes: int
    initial: int  # Where its first value lies among the weights, or `ZEROS`.


class Memory:
    """Writes the weights in their kernels' layouts. Equal ones are written once."""

    def __init__(self, file: BinaryIO, held: Iterable[tuple[Node, Panel | None]]) -> None:
        self._file, self._whole = file, hashlib.sha256()
        self.places: dict[tuple[Node, Panel | None], Place] = {}
        self._starts: dict[bytes, int] = {}
        self.states: list[State] = []
        self.weight_bytes = self.state_bytes = 0
        for node, panel in dict.fromkeys(held):
            is_state = node.op == "state"
            self.places[node, panel] = self._state(node) if is_state else self._weight(node, panel)
        self.digest = self._whole.digest()  # It ends the file, and the library holds it too.
        file.write(self.digest)

    def _weight(self, node: Node, panel: Panel | None) -> Place:
        shape = Buffer("", node.dtype, node.shape, panel=panel).stored_shape
        packed = np.zeros(ix.concrete(shape, {}), node.dtype)
        pack(node.attr.array, panel, packed)
        return Place("IN_WEIGHTS", self._write(packed))

    def _state(self, node: Node) -> Place:
        data, start = _bytes(node.attr.array), self.state_bytes
        self.states.append(State(start, len(data), self._write(data) if data.any() else ZEROS))
        self.state_bytes += len(data) + -len(data) % ALIGNMENT
        return Place("IN_STATES", start)

    def _write(self, array: Array) -> int:
        data = _bytes(array).data
        content = hashlib.sha256(data).digest()
        if content not in self._starts:
            self._starts[content] = self.weight_bytes
            self._whole.update(content)
            self.weight_bytes += self._file.write(data)
            self.weight_bytes += self._file.write(bytes(-len(data) % ALIGNMENT))
        return self._starts[content]


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
