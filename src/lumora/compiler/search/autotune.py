"""The search for a whole graph: where to cut it, and how to share the time among its regions."""

import time
import warnings
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from math import prod, sqrt
from typing import NamedTuple

from lumora.compiler.backend import Backend, machine_key
from lumora.compiler.choices import Chooser, Schedule
from lumora.compiler.fusion.boundaries import kind_of
from lumora.compiler.planning.memory import fitting
from lumora.compiler.planning.tasks import Partition, tasks
from lumora.compiler.search.bench import Bench
from lumora.compiler.search.cost_model import CostModel
from lumora.compiler.search.progress import ProgressBar
from lumora.compiler.search.sandbox import Sandbox
from lumora.compiler.search.space import Choice
from lumora.compiler.search.tree import Tree, prefer_guess
from lumora.compiler.search.tuner import Session, Tuner
from lumora.graph import index as ix
from lumora.graph.index import Sizes, Var
from lumora.graph.node import Graph
from lumora.records.store import Records, Winner

TYPICAL_SIZE = 512
CACHED_BYTES = 16 << 20  # Weights that may stay in a cache from one call to the next.
SHORTEST_SEARCH = 0.25  # Seconds. A region with a smaller share keeps the cost model's choice.
NEGLIGIBLE = 0.04  # The least regions, up to this share, start from their default schedules.
CALL_SECONDS = 2e-5  # So does each that takes less than a call from Python does.
OTHER_CUTS = 3
SHARE_FOR_CUTS = 0.4


@dataclass(frozen=True, eq=False)
class Division(Choice):
    """One way to cut the graph, with how often each of its regions runs."""

    partition: Partition
    runs: Counter[Tuner]

    @property
    def seconds(self) -> float:
        return sum(tuner.seconds * runs for tuner, runs in self.runs.items())

    def shares(self, budget: float) -> dict[Tuner, float]:
        """The budget, divided as the time of a run is."""
        whole = self.seconds
        return {tuner: budget * tuner.seconds * runs / whole for tuner, runs in self.runs.items()}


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
    key: str,
    sizes: Sizes,
    backend: Backend,
    seconds: float | None,
    more: bool,
    limit: float,
) -> Outcome:
    """Search until `seconds` have been spent on this graph in all, or with `more` for that long."""
    held = sum(node.attr.array.nbytes for node in graph.nodes() if node.op in ("weight", "state"))
    with (
        closing(Records(machine_key(backend))) as records,
        closing(Sandbox(partial(Bench, (backend.name, backend.threads)))) as sandbox,
        closing(ProgressBar()) as bar,
    ):
        cold = held > CACHED_BYTES
        session = Session(backend, records, sandbox, *_trial_sizes(graph, sizes), cold, bar.tick)
        session.learn()
        divide, known = _Divider(graph, session, limit), records.winner(key)
        best = divide(known.schedule if known else {})
        if not known:
            best = prefer_guess(best, map(divide, records.guesses(key)), session.model)
        # Whoever has tuned a program by hand, here or on a machine like this, has chosen its time.
        is_tuned = more or records.winner(f"{key} tuned")
        untrained = CostModel(backend.prior).predict(best.features)
        default = 0.0 if is_tuned else default_seconds(untrained)
        wanted, spent = default if seconds is None else seconds, known.spent if known else 0.0
        if more:
            wanted += spent
        elif not known:  # Other programs may have searched some of these regions.
            spent = sum(min(tuner.spent, due) for tuner, due in best.shares(wanted).items())
        if (budget := wanted - spent) > 0:
            bar.begin(budget)
            start = time.monotonic()
            try:
                if best.options:
                    _share(best, budget * (1 - SHARE_FOR_CUTS))
                    best = _try_other_cuts(divide, best, start + budget, session)
                _share(best, start + budget - time.monotonic())
                spent = wanted if _is_sound(best) else spent
            except KeyboardInterrupt:
                spent = min(spent + time.monotonic() - start, wanted)
                raise
            finally:
                records.keep(key, Winner(best.taken, best.seconds, spent=spent))
            if more and spent == wanted:
                records.keep(f"{key} tuned", Winner({}, best.seconds))
        tried = {tuner: list(records.tried(tuner.key).values()) for tuner in best.runs}
        return Outcome(best, spent, default, tried)


def _is_sound(division: Division) -> bool:
    """Warns of regions that could not be measured. A search that measured none does not count."""
    troubles = Counter(tuner.trouble for tuner in division.runs if tuner.trouble)
    for trouble, count in troubles.items():
        message = f"lumora: {count} of {len(division.runs)} kernels run unchecked: {trouble}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return not troubles or any(tuner.winner and not tuner.trouble for tuner in division.runs)


class _Divider:
    def __init__(self, graph: Graph, session: Session, limit: float) -> None:
        self.graph, self.session, self.limit = graph, session, limit
        self.tuners: dict[str, Tuner] = {}
        self.known: dict[frozenset[str], Division] = {}

    def __call__(self, schedule: Schedule) -> Division:
        flipped = frozenset(kind for kind, is_flipped in schedule.items() if is_flipped)
        if flipped not in self.known:
            parts, chosen = fitting(self.graph, self.session.backend.target, flipped, self.limit)
            choose = Chooser(dict.fromkeys(chosen, True))
            runs, total = Counter[Tuner](), Counter[str](waves=1)
            for node in parts.open:
                choose(kind_of(node), [False, True])
            for task, turns in tasks(parts.steps):
                region = task.built.region
                if region.key not in self.tuners:
                    self.tuners[region.key] = Tuner(region, self.session)
                runs[self.tuners[region.key]] += turns
            costs = {tuner: tuner.seconds * times for tuner, times in runs.items()}
            left = NEGLIGIBLE * sum(costs.values())
            for tuner in sorted(costs, key=costs.__getitem__):
                tuner.pick((left := left - costs[tuner]) < 0 and costs[tuner] > CALL_SECONDS)
                self.session.on_progress()
            for tuner, times in runs.items():
                total.update({name: x * times for name, x in tuner.best.features.items()})
            self.known[flipped] = Division(
                choose.taken, choose.taken, choose.options, total, parts, runs
            )
        return self.known[flipped]


def _share(division: Division, budget: float) -> None:
    """Time goes to the regions whose past search falls short of their share of the run."""
    end = time.monotonic() + budget
    due = division.shares(budget + sum(tuner.spent for tuner in division.runs))
    owed = {tuner: seconds - tuner.spent for tuner, seconds in due.items() if seconds > tuner.spent}
    # The largest comes last, and so takes whatever the others leave.
    for tuner in sorted(owed, key=owed.__getitem__):
        share = (end - time.monotonic()) * owed[tuner] / sum(owed.values())
        del owed[tuner]
        if share >= SHORTEST_SEARCH or (not owed and not tuner.winner):
            tuner.search(share)


def _try_other_cuts(divide: _Divider, best: Division, end: float, session: Session) -> Division:
    """The same tree search, one level up: to measure a division is to tune its new regions."""
    tree = Tree(divide, best, best.seconds, ())
    for left in range(OTHER_CUTS, 0, -1):
        if time.monotonic() > end or (branch := tree.propose(session.model)) is None:
            break
        other = branch.choice
        if session.model.predict(other.features) > 2 * session.model.predict(best.features):
            continue
        differing = [t for t in {**other.runs, **best.runs} if other.runs[t] != best.runs[t]]
        # Rivals get as long as the regions that they would replace have had, if time allows.
        fair = sum(tuner.spent for tuner in differing if tuner not in other.runs)
        allowed = (end - time.monotonic()) / min(left, len(best.options))
        share = min(fair, allowed) / max(len(differing), 1)
        for tuner in differing:
            if not tuner.winner or (tuner not in best.runs and tuner.spent < fair):
                tuner.search(share)
        if all(tuner.winner for tuner in differing):  # A prediction is no match for a timing.
            tree.tell(branch, other.seconds)
            gain = best.seconds - other.seconds
            at_stake = sum(tuner.seconds * best.runs[tuner] for tuner in differing)
            best = other if gain > 0.05 * at_stake else best
    return best


def _trial_sizes(graph: Graph, sizes: Sizes) -> tuple[dict[Var, int], dict[Var, int]]:
    """Sizes to time at, and odd ones to check at. Each must be valid for the graph."""

    def valid(proposal: dict[Var, int], otherwise: Sizes) -> dict[Var, int]:
        margins = ix.concrete(tuple(margin for margin, _ in graph.conditions), proposal)
        return proposal if min(margins, default=0) >= 0 else dict(otherwise)

    # Small sizes grow alike, until together they are typical.
    count = max(sum(var.high > var.low for var in sizes), 1)
    growth = max(TYPICAL_SIZE / prod(sizes.values()), 1) ** (1 / count)
    rounded = {var: 1 << (round(n * growth) - 1).bit_length() for var, n in sizes.items()}
    typical = valid({var: min(n, var.high) for var, n in rounded.items()}, sizes)
    odd = {var: max(n * 5 // 8 - 3, var.low) for var, n in typical.items()}
    return typical, valid(odd, typical)
