"""Choices are data. A pass that has options asks for a decision by name, as it meets it.

Tuning records hold these names, so they must not change. STAGE is a name such as `sum1` or `out0`.

    merge axes              whether contiguous axes become one
    form                    the algebra: "fewest passes", "least work", "as written", "one pass"
    crossed                 whether one sweep sums a matrix along its rows and along its columns
    split                   the length of a part under split-K, or 0
    tile shape              the tile sizes to start from
    tile AXIS               the tile's size along an output axis
    last axis slowest       the order of the tiles
    row kept                whether a row that is reduced and written is computed once
    row summed as it is stored
                            whether one pass does both
    results prefetched      whether the stage that computes that row prefetches the results
    blockN size             the block size of a reduction loop
    dot instruction         which one, of those that can compute a sum
    STAGE vector            the axis to vectorise
    STAGE registers         the register tile, as rows x vectors
    STAGE operandN packed   whether an operand is copied first
    STAGE operands prefetched
                            whether it prefetches what the next block or tile will copy
    STAGE streams prefetched
                            the same, for large operands that it reads in place
    STAGE merges a short axis
                            whether a map joins its innermost axis to the next one out
    STAGE partitioned       whether a map is split where its conditions change
    joined                  whether the epilogue is computed from the reduction's registers

A device adds its own: see `backends/gpu/pipeline.py` for a GPU's. Those of split-K's second kernel
begin with "merge ".
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")
Schedule: TypeAlias = Mapping[str, Any]  # One region's decisions, such as {"tile a0": 64}.

NO_DOTS = "no dot instructions"  # If flipped, weights are laid out to be widened and multiplied.
NO_SHARING = "no shared device"  # If flipped, each kernel is tiled for the whole device.


class FusionChoices(NamedTuple):
    flipped: frozenset[str] = frozenset()  # The tunable decisions that go against the policy.
    save_memory: bool = False  # Whether the policy should prefer to rematerialise.
    layouts: frozenset[tuple[str, str]] = frozenset()  # Of intermediates: decisions and answers.
    algorithms: frozenset[tuple[str, str]] = frozenset()  # Likewise, in place of the policy's.


class Choices(NamedTuple):
    """Everything that the pipeline leaves open."""

    fusion: FusionChoices
    schedules: Mapping[str, Schedule]  # By the key of each region.
    rehearse: bool = False  # Whether a device may time its ways to launch, and keep the fastest.
    is_cold: bool = False  # As in `Chooser`.


class Kind(Enum):
    """What the autotuner needs to know about a decision."""

    PLAIN = auto()
    SIZE = auto()  # Its options are numbers, and near ones behave alike.
    STRUCTURE = auto()  # It changes what suits the later decisions.
    VECTOR_AXIS = auto()
    UNPRICED = auto()  # The cost model cannot tell its options apart, so only a search tries them.


@dataclass
class Chooser:
    """Answers from `schedule` if its answer is one of the options, and else with the first option.

    So any schedule is valid for any region, and decisions left out adapt to those before them.
    `is_cold` says that weights will come from main memory, which may change the options' order.
    """

    schedule: Schedule
    prefix: str = ""
    is_cold: bool = False
    options: dict[str, Sequence[Any]] = field(default_factory=dict)
    taken: dict[str, Any] = field(default_factory=dict)
    kinds: dict[str, Kind] = field(default_factory=dict)

    def __call__(self, name: str, options: Sequence[T], kind: Kind = Kind.PLAIN) -> T:
        name, options = self.prefix + name, list(dict.fromkeys(options))
        if len(options) == 1:
            return options[0]
        choice = next((x for x in options if x == self.schedule.get(name)), options[0])
        self.options[name], self.taken[name], self.kinds[name] = options, choice, kind
        return choice
