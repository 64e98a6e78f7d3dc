"""The first choice for a region, before anything is timed: a greedy descent on the cost model."""

from collections.abc import Collection, Iterable
from math import log

from lumora.compiler.choices import Kind
from lumora.compiler.search.candidates import C, SearchSpace
from lumora.compiler.search.cost_model import CostModel

MIN_WORK_SECONDS = 2e-6  # With less work than this, starting the kernel is most of its time.
NEARBY_TILE_SIZES = 7  # Looking at no more than these keeps compiling quick.
MIN_GAIN = 0.995  # A smaller predicted gain is no reason to leave a default.
OTHER_STARTS, START_MARGIN = 2, 1.2  # Each start costs a descent, so only promising ones get one.
TRUST_IN_TRANSFER = 1.3  # A timing on other hardware outweighs a prediction up to this much better.


def descend(space: SearchSpace[C], model: CostModel, is_negligible: bool = False) -> C:
    """Changes one decision at a time, and keeps each change that is predicted to help."""

    def cost(candidate: C) -> float:
        return model.predict(candidate.features)

    def improve(best: C, fixed: Collection[str]) -> C:
        for name in [name for name in best.options if name not in fixed]:
            options, current = best.options.get(name, ()), best.taken.get(name, 0)
            if best.decisions.kinds.get(name) is Kind.SIZE:
                options = sorted(options, key=lambda x: abs(log(x / current)))[:NEARBY_TILE_SIZES]
            for option in options:
                other = space({**best.asked, name: option})
                if cost(other) < MIN_GAIN * cost(best):
                    best = other
        return best

    default = space({})
    work = {name: amount for name, amount in default.features.items() if name != "waves"}
    if is_negligible or model.predict(work) < MIN_WORK_SECONDS:
        return default
    # These change what suits all the other decisions, so each of their options is a fresh start.
    # Later stages follow the first, so only its vector axis counts.
    kinds = default.decisions.kinds
    pivots = [name for name in kinds if kinds[name] is Kind.STRUCTURE]
    pivots += [name for name in kinds if kinds[name] is Kind.VECTOR_AXIS][:1]
    others = sorted((space({name: x}) for name, x in default.changes() if name in pivots), key=cost)
    starts = [
        default,
        *(x for x in others[:OTHER_STARTS] if cost(x) < START_MARGIN * cost(default)),
    ]
    return improve(min((improve(start, pivots) for start in starts), key=cost), ())


def prefer_transferred(own: C, winners: Iterable[C], model: CostModel) -> C:
    """The first of other machines' winners that the model does not think much worse than `own`."""
    limit = TRUST_IN_TRANSFER * model.predict(own.features)
    return next((x for x in winners if model.predict(x.features) <= limit), own)


def best_start(space: SearchSpace[C], model: CostModel) -> C:
    """The default, or the same with another vector axis."""
    default = space({})
    kinds = default.decisions.kinds
    first = [name for name in kinds if kinds[name] is Kind.VECTOR_AXIS][:1]
    others = [space({name: x}) for name, x in default.changes() if name in first][:1]
    return min([default, *others], key=lambda x: model.predict(x.features))
