"""A schedule is data: named decisions. Lowering asks for each one as it meets it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

from lumora.graph.dtypes import DType

T = TypeVar("T")
Schedule: TypeAlias = Mapping[str, Any]


class Dot(NamedTuple):
    """An instruction that adds a group of `weight * shared` products to each lane of a total.

    With a `limit`, each half of a lane sums half of the products, and must stay within it;
    `name_finish` then adds the halves.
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
    part_sizes: tuple[int, ...] = (128, 256, 1024, 4096, 65536)  # Of a split reduction.
    light: int = 0  # Elements that a tile reduces in less time than it takes to wait for them.
    has_panels: bool = True  # If not, weights stay as they are stored.

    @property
    def panel(self) -> int:
        """The rows in a panel of weights: two vectors of float32."""
        return self.vector_bytes // 2


@dataclass
class Chooser:
    """Answers from `schedule` where that is one of the options, and else with the first option.

    So any schedule is valid for any region, and decisions left out adapt to those before them.
    """

    schedule: Schedule
    prefix: str = ""
    options: dict[str, Sequence[Any]] = field(default_factory=dict)
    taken: dict[str, Any] = field(default_factory=dict)

    def __call__(self, name: str, options: Sequence[T]) -> T:
        name, options = self.prefix + name, list(dict.fromkeys(options))
        if len(options) == 1:
            return options[0]
        choice = next((x for x in options if x == self.schedule.get(name)), options[0])
        self.options[name], self.taken[name] = options, choice
        return choice
