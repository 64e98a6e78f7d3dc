"""The schedules of a kernel that are timed to fit a cost model."""

import random

from lumora.compiler.choices import Kind
from lumora.compiler.search.candidates import KernelCandidate
from lumora.compiler.search.greedy import descend
from lumora.compiler.search.region_tuner import RegionTuner


def near_the_best(
    tuner: RegionTuner, count: int, known: set[str], max_predicted_ratio: float
) -> list[KernelCandidate]:
    """The model's own choice, the default, and others that differ from those in a few decisions."""
    model, rng = tuner.context.model, random.Random(len(known))
    starts = [descend(tuner.space, model), tuner.space({})]
    limit = max_predicted_ratio * model.predict(starts[0].features)
    found = {x.key: x for x in starts}
    for _ in range(10 * count):
        if len(found) >= count:
            break
        candidate = rng.choice(starts)
        for _ in range(rng.randint(1, 3)):
            if names := [
                x for x, kind in candidate.decisions.kinds.items() if kind != Kind.UNPRICED
            ]:
                name = rng.choice(names)
                candidate = tuner.space(
                    {**candidate.asked, name: rng.choice(candidate.options[name])}
                )
        if candidate.key not in known and model.predict(candidate.features) < limit:
            found[candidate.key] = candidate
    return [*found.values()]
