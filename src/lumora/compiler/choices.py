"""A schedule is data: named decisions. Lowering asks for each one as it meets it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
Schedule: TypeAlias = Mapping[str, Any]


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
