"""The facts about a device that decide what is legal on it, and what that costs."""

from dataclasses import dataclass
from typing import NamedTuple

from lumora.graph.dtypes import DType

CACHE_LINE_BYTES = 64
MIN_LANES = 4  # The narrowest vector registers have 128 bits, which is four lanes of float32.


class Dot(NamedTuple):
    """An instruction that adds a group of `weight * shared` products to each lane of a total.

    With a `limit`, each half of a lane sums half of the products, and must stay within it;
    the instruction `{name}_finish` then adds the halves.
    """

    name: str
    weight: DType
    shared: DType
    total: DType
    limit: int = 0

    @property
    def group(self) -> int:
        return self.total.itemsize // self.shared.itemsize


@dataclass(frozen=True)
class Target:
    """What lowering and the cost model need to know about a device."""

    vector_bytes: int
    registers: int
    workers: int
    near_cache: int = 32 << 10
    far_cache: int = 512 << 10  # The largest that a worker has to itself.
    dots: tuple[Dot, ...] = ()
    has_masks: bool = False  # Whether its printer knows `Place.lanes` and `shuffle_two`.
    has_panels: bool = True  # If not, weights stay as they are stored.
    streams: int = 4  # A core reads main memory fastest as this many sequential streams.
    has_fast_non_temporal: bool = False  # Whether such prefetches reach its full rate.

    @property
    def panel(self) -> int:
        """The rows in a panel of weights: two vectors of float32."""
        return self.vector_bytes // 2
