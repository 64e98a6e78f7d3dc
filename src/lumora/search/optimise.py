"""The search for a whole graph: where to cut it, and how to share the time among its regions."""

import time
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from math import inf, sqrt
from typing import NamedTuple

from lumora import _store
from lumora.graph import index as ix
from lumora.graph.index import Var
from lumora.graph.node import Graph, structure
from lumora.kernel.schedule import Chooser, Schedule
from lumora.plan.backend import Backend, machine_key
from lumora.plan.tasks import Partition, kind_of, partition, tasks
from lumora.search.cost import CostModel
from lumora.search.progress import ProgressBar
from lumora.search.records import Records, Winner
from lumora.search.sandbox import Sandbox
from lumora.search.space import Choice
from lumora.search.tree import Tree
from lumora.search.tuner import Session, Tuner

TYPICAL_SIZE = 512
CACHED_BYTES = 16 << 20  # Weights that may stay in a cache from one call to the next.
SHORTEST_SEARCH = 0.25  # Seconds. A region with a smaller share keeps the cost model's choice.
OTHER_CUTS = 3


@dataclass(frozen=True, eq=False)
class Division(Choice):
    """One way to cut the graph, with how often each of its regions runs."""

    partition: Partition
    runs: Mapping[Tuner, int]

    @property
    def seconds(self) -> float:
        return sum(tuner.seconds * runs for tuner, runs in self.runs.items())


class Outcome(NamedTuple):
    division: Division
    searched: float  # Seconds, in all.
    default_search: float
    tried: dict[Tuner, list[float | None]]


def default_seconds(run_seconds: float) -> float:
    """More for longer programs, but less than in proportion: the cost model does much of it."""
    return 0.0 if run_seconds < 1e-3 else round(min(80 * sqrt(run_seconds), 30))


def optimise(
    graph: Graph,
    sizes: Mapping[Var, int],
    backend: Backend,
    seconds: float | None,
    more: bool = False,
) -> Outcome:
    """Search until `seconds` have been spent on this graph in all, or with `more` for that long."""
    held = sum(node.attr.array.nbytes for node in graph.nodes() if node.op in ("weight", "state"))
    records = Records(machine_key(backend))
    with (
        closing(records.database),
        closing(Sandbox(backend)) as sandbox,
        closing(ProgressBar()) as bar,
    ):
        model = CostModel.fit(records.timings())
        typical, other = _trial_sizes(graph, sizes)
        session = Session(
            backend, records, sandbox, model, typical, other, held > CACHED_BYTES, bar.tick
        )
        divide = _Divider(graph, session)
        key = _store.digest(structure(graph, sizes))
        known = records.winner(key)
        best = divide(known.schedule if known else {})
        default = default_seconds(CostModel().predict(best.features))
        spent = known.spent if known else 0.0
        wanted = spent + (seconds or 0) if more else default if seconds is None else seconds
        if (budget := wanted - spent) > 0:
            bar.begin(budget)
            _share(best, budget * (0.6 if best.options else 1), session, fresh=known is None)
            best = _try_other_cuts(divide, best, budget * 0.4, session)
            records.keep(key, Winner(best.taken, best.seconds, spent=wanted))
        tried = {tuner: list(records.tried(tuner.key).values()) for tuner in best.runs}
        return Outcome(best, max(wanted, spent), default, tried)


class _Divider:
    def __init__(self, graph: Graph, session: Session) -> None:
        self.graph, self.session = graph, session
        self.tuners: dict[str, Tuner] = {}
        self.known: dict[frozenset[str], Division] = {}

    def __call__(self, schedule: Schedule) -> Division:
        flipped = frozenset(kind for kind, is_flipped in schedule.items() if is_flipped)
        if flipped not in self.known:
            parts = partition(self.graph, self.session.backend.target, flipped)
            choose, runs, total = Chooser(schedule), Counter[Tuner](), Counter[str](waves=1)
            for node in parts.open:
                choose(kind_of(node), [False, True])
            for task, turns in tasks(parts.steps):
                region = task.built.region
                if region.key not in self.tuners:
                    for var in region.sizes:  # A loop's turn.
                        self.session.sizes.setdefault(var, 0)
                        self.session.other_sizes.setdefault(var, 0)
                    self.tuners[region.key] = Tuner(region, self.session)
                    self.session.on_progress()
                runs[self.tuners[region.key]] += turns
            for tuner, times in runs.items():
                total.update({name: x * times for name, x in tuner.best.features.items()})
            self.known[flipped] = Division(
                choose.taken, choose.taken, choose.options, total, parts, runs
            )
        return self.known[flipped]


def _share(division: Division, budget: float, session: Session, fresh: bool) -> None:
    """Time goes to regions by their share of the run. With `fresh`, their past search counts."""
    end = time.monotonic() + budget
    waiting = {tuner: tuner.seconds * runs for tuner, runs in division.runs.items()}
    total = sum(waiting.values())
    for tuner in sorted(waiting, key=waiting.__getitem__):
        weight = waiting[tuner]
        share = (end - time.monotonic()) * weight / sum(waiting.values())
        del waiting[tuner]
        if fresh and tuner.winner:
            share = min(share, budget * weight / total - tuner.winner.spent)
        if share >= SHORTEST_SEARCH or (not waiting and not tuner.winner):
            tuner.search(share)
            session.model = CostModel.fit(session.records.timings())


def _try_other_cuts(divide: _Divider, best: Division, budget: float, session: Session) -> Division:
    """The same tree search, one level up: to measure a division is to tune its new regions."""
    tree, end = Tree(divide, best, best.seconds, ()), time.monotonic() + budget
    for left in range(OTHER_CUTS, 0, -1):
        if time.monotonic() > end or (branch := tree.propose(session.model)) is None:
            break
        other = branch.choice
        if session.model.predict(other.features) > 2 * session.model.predict(best.features):
            tree.tell(branch, inf)
            continue
        differing = [
            tuner
            for tuner in {**other.runs, **best.runs}
            if other.runs.get(tuner) != best.runs.get(tuner)
        ]
        share = (end - time.monotonic()) / min(left, len(best.options)) / max(len(differing), 1)
        for tuner in differing:
            if tuner in other.runs or not tuner.winner:
                tuner.search(share)
        tree.tell(branch, other.seconds)
        best = other if other.seconds < 0.95 * best.seconds else best
    return best


def _trial_sizes(graph: Graph, sizes: Mapping[Var, int]) -> tuple[dict[Var, int], dict[Var, int]]:
    """Sizes to time at, and odd ones to check at. Each must be valid for the graph."""

    def valid(proposal: dict[Var, int], otherwise: Mapping[Var, int]) -> dict[Var, int]:
        margins = ix.concrete(tuple(margin for margin, _ in graph.conditions), proposal)
        return proposal if min(margins, default=0) >= 0 else dict(otherwise)

    rounded = {var: max(1 << (n - 1).bit_length(), TYPICAL_SIZE) for var, n in sizes.items()}
    typical = valid({var: min(n, var.high) for var, n in rounded.items()}, sizes)
    return typical, valid(
        {var: max(n * 5 // 8 - 3, var.low) for var, n in typical.items()}, typical
    )
