"""Weights that are computed from other weights, and only when their values are needed."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from lumora.errors import LumoraError
from lumora.graph.dtypes import Array
from lumora.graph.interpreter import interpret
from lumora.graph.node import Graph, Node, Weight, structure, walk
from lumora.storage import SourceArray, cache_entry, code_version, digest, is_from_file
from lumora.storage.cache import read_cached_json, write_cached_json
from lumora.storage.mapping import mapped_file


class DerivedWeight(Weight):
    """The value of `recipe`, a node of static shape that depends on no input or state.

    Back ends make their own copies, so it keeps none: each read of `array` computes it. A back end
    that caches its copies identifies them by `origin_in_files`, and need not read it again.
    """

    def __init__(self, recipe: Node) -> None:
        # Its sources may change before another compile, so it equals no other weight.
        self.recipe, self._key = recipe, object()

    @property
    def data(self) -> Array:  # type: ignore[override]
        return self.array

    @property
    def array(self) -> Array:
        return np.array(interpret([self.recipe], {}, {})[0], order="C")

    @property
    def sources(self) -> list[Array]:
        """The arrays that it is computed from."""
        return [node.attr.array for node in walk([self.recipe]) if node.op == "weight"]

    @property
    def key(self) -> str:
        """Equal keys and equal sources give equal values."""
        return digest(structure(Graph((), (self.recipe,))), code_version("graph"))

    def largest_magnitude(self) -> float:
        """NaN if it holds one. The answer for a mapped file is cached, so that it is read once."""
        if not any(mapped_file(x) is not None for x in self.sources):
            return self._read_largest_magnitude()
        key = digest("magnitude", self.key, [SourceArray(x).key for x in self.sources])
        path = cache_entry("checksums", key, ".json")
        if (cached := read_cached_json(path)) is not None:
            return float(cached)
        found = self._read_largest_magnitude()
        for file in filter(None, map(mapped_file, self.sources)):
            file.check_unmodified()
        with suppress(LumoraError):  # A cache that cannot be written only costs time.
            write_cached_json(path, repr(found))
        return found

    def _read_largest_magnitude(self) -> float:
        (values,) = interpret([self.recipe], {}, {})
        return float(np.maximum(values.max(), -values.min()))


def is_host_weight(node: Node) -> bool:
    """Whether its values can be read while compiling. An array on a GPU is left there."""
    if node.op != "weight":
        return False
    return isinstance(node.attr, DerivedWeight) or isinstance(node.attr.data, np.ndarray)


class Origin(NamedTuple):
    """What a weight is made from. Equal `key`s mean equal weights."""

    key: Any
    sources: list[SourceArray]


def origin_in_files(weight: Weight) -> Origin | None:
    """None unless `weight`, or an array that it is derived from, is mapped from a file."""
    derived = weight if isinstance(weight, DerivedWeight) else None
    arrays = derived.sources if derived else [weight.array]
    if not any(x.size and is_from_file(x) for x in arrays):
        return None
    sources = [SourceArray(x) for x in arrays]
    return Origin((derived and derived.key, [x.key for x in sources]), sources)
