"""Writes `weights.bin`, and decides where each weight and state is in an open model's memory."""

import hashlib
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np

from lumora.built.c_source import struct
from lumora.compiler.ir.buffers import Buffer, Panel
from lumora.compiler.ir.packing import pack
from lumora.compiler.ir.plan import ALIGNMENT
from lumora.graph import index as ix
from lumora.graph.dtypes import Array, raw_bytes
from lumora.graph.node import Node

_ZEROS = -1  # The `initial` offset of a state that starts as zeros, which are not stored.


class WeightsFile:
    """Weights in their kernels' layouts, the states' initial values, and a digest of both.

    Equal arrays are written once. `places` and `states` hold the structs of `tables.h`, as C.
    """

    def __init__(self, file: BinaryIO, arrays: Iterable[tuple[Node, Panel | None]]) -> None:
        self._file = file
        self._offsets: dict[bytes, int] = {}  # By the digest of each array's content.
        self.states: list[str] = []
        self.weight_bytes = self.state_bytes = 0
        self.places = {
            (node, panel): self._state(node) if node.op == "state" else self._weight(node, panel)
            for node, panel in dict.fromkeys(arrays)
        }
        # The library holds this too, and so can refuse the weights of another build.
        self.digest = hashlib.sha256(b"".join(self._offsets)).digest()
        file.write(self.digest)

    def _weight(self, node: Node, panel: Panel | None) -> str:
        shape = Buffer("", node.dtype, node.shape, panel=panel).stored_shape
        packed = np.zeros(ix.concrete(shape, {}), node.dtype)
        pack(node.attr.array, panel, packed)
        return struct(memory="IN_WEIGHTS", start=self._write(packed))

    def _state(self, node: Node) -> str:
        array, start = node.attr.array, self.state_bytes
        initial = self._write(array) if np.asarray(raw_bytes(array)).any() else _ZEROS
        self.states.append(struct(start=start, bytes=array.nbytes, initial=initial))
        self.state_bytes += array.nbytes + -array.nbytes % ALIGNMENT
        return struct(memory="IN_STATES", start=start)

    def _write(self, array: Array) -> int:
        data = raw_bytes(array)
        digest = hashlib.sha256(data).digest()
        if digest not in self._offsets:
            self._offsets[digest] = self.weight_bytes
            self.weight_bytes += self._file.write(data)
            self.weight_bytes += self._file.write(bytes(-len(data) % ALIGNMENT))
        return self._offsets[digest]
