"""The programs that compute one region: a form, perhaps a split, and a schedule for each part."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lumora.compiler.algebra.extract import Form, forms
from lumora.compiler.backend import Backend
from lumora.compiler.choices import Chooser, Schedule
from lumora.compiler.ir.expr import Region
from lumora.compiler.ir.tiles import TileProgram
from lumora.compiler.tiling.split_k import split
from lumora.graph.index import Sizes

# Another form is taken on the model's word only if it promises this much over the fewest passes.
OTHER_FORM = 1.1


@dataclass(frozen=True, eq=False)
class Choice:
    """A point of a search space. `asked` is the part of `taken` that was not left to default."""

    asked: Schedule
    taken: Schedule
    options: Mapping[str, Sequence[Any]]
    features: Mapping[str, float]

    @cached_property
    def key(self) -> str:
        return json.dumps(self.taken, sort_keys=True)

    def changes(self) -> list[tuple[str, Any]]:
        return [(name, x) for name, xs in self.options.items() for x in xs if x != self.taken[name]]


@dataclass(frozen=True, eq=False)
class Candidate(Choice):
    phases: list[tuple[Region, TileProgram]]
    form: Form


class Space:
    def __init__(self, region: Region, sizes: Sizes, backend: Backend, cold: bool) -> None:
        self.region, self.sizes, self.backend, self.cold = region, sizes, backend, cold
        self.forms = forms(region)
        self._known: dict[frozenset[Any], Candidate] = {}

    def __call__(self, schedule: Schedule) -> Candidate:
        key = frozenset(schedule.items())
        if key not in self._known:
            self._known[key] = self._complete(schedule)
        return self._known[key]

    def _complete(self, schedule: Schedule) -> Candidate:
        choose = Chooser(schedule)
        name = choose("form", list(self.forms))
        phases, total = [], Counter[str]()
        for i, region in enumerate(split(self.forms[name].region, choose, self.backend.target)):
            choose.prefix = "merge " * i
            phases.append((region, self.backend.tile(region, choose)))
            total.update(self.backend.features(phases[-1][1], self.sizes, self.cold))
        bias = 1 if name == next(iter(self.forms)) else OTHER_FORM
        asked = {key: x for key, x in choose.taken.items() if schedule.get(key) == x}
        amounts = {name: amount * bias for name, amount in total.items()}
        return Candidate(asked, choose.taken, choose.options, amounts, phases, self.forms[name])
