"""The encoder of an encoder-decoder: one program, which fills the cache of cross-attention."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora.models.layers.decoder import Decoder
from lumora.models.layers.kv_cache import KVPool, SourceKV

_TYPICAL_LENGTH = 128  # The source length that the kernels are chosen for.


@dataclass(unsafe_hash=True)
class EncoderInput:
    """Token ids or audio features. Equal ones share their pages, so they are encoded once."""

    array: NDArray[Any] = field(compare=False)
    length: int = field(compare=False)  # The positions of the encoder's output.
    digest: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.digest = hashlib.sha256(np.ascontiguousarray(self.array).data).digest()


class EncoderStep:
    """`program(source, slots)` encodes a source into those slots of a pool of its own."""

    def __init__(self, network: Decoder, num_slots: int, **options: Any) -> None:
        assert network.config.encoder
        kv_shapes, positions, features = network.config.encoder
        self._network, self.pool = network, KVPool(kv_shapes, num_slots, network.cache_dtype)
        # The axis of source positions, as `dynamic` takes it. Features always fill all of them.
        self._length = None if features else lm.Dim("source", max=positions, buckets=())
        self._typical = positions if features else min(positions, _TYPICAL_LENGTH)
        source = np.zeros(features, np.float32) if features else np.zeros(self._typical, np.int32)
        self.example = source, self.example_slots()
        dynamic = {"source": self.dynamic(0), "slots": self.dynamic(0)}
        self.program = lm.compile(self._encode, dynamic=dynamic, **options)

    def dynamic(self, axis: int) -> dict[int, lm.Dim]:
        """The `dynamic` entry for an argument that has the source's positions along `axis`."""
        return {axis: self._length} if self._length else {}

    def example_slots(self) -> NDArray[np.int32]:
        return np.arange(self._typical, dtype=np.int32)

    def view(self, slots: lm.Tensor, lengths: lm.Tensor | None = None) -> SourceKV:
        return SourceKV(
            lambda layer: self.pool.read(layer, slots), lengths if self._length else None
        )

    def _encode(self, source: lm.Tensor, slots: lm.Tensor) -> None:
        for layer, (k, v) in enumerate(self._network.encode(source)):
            self.pool.write(layer, slots, k, v)
