"""Learning-rate schedules: functions of the number of steps already taken."""

import math
from collections.abc import Callable
from typing import Any

import lumora as lm

Schedule = Callable[[Any], lm.Tensor]


def cosine_schedule(peak: float, steps: int, *, warmup: int = 0, final: float = 0.0) -> Schedule:
    """Up to `peak` over `warmup` steps, then along half a cosine to `final` at `steps`."""
    return _schedule(lambda x: lm.square(lm.sin(x * (math.pi / 2))), peak, steps, warmup, final)


def linear_schedule(peak: float, steps: int, *, warmup: int = 0, final: float = 0.0) -> Schedule:
    """Up to `peak` over `warmup` steps, then in a straight line to `final` at `steps`."""
    return _schedule(lambda x: x, peak, steps, warmup, final)


def _schedule(curve: Schedule, peak: float, steps: int, warmup: int, final: float) -> Schedule:
    """`curve` maps the remaining fraction of the decay, from 1 down to 0, to that of the rate."""
    if not (steps > 0 and 0 <= warmup <= steps):
        needs = "steps > 0 and 0 <= warmup <= steps"
        raise lm.LumoraError(f"a schedule needs {needs}, not steps={steps} and warmup={warmup}")

    def rate(step: Any) -> lm.Tensor:
        step = lm.asarray(step)
        remaining = lm.clip((steps - step).astype(lm.float32) / max(steps - warmup, 1), 0, 1)
        decayed = final + (peak - final) * curve(remaining)
        if not warmup:
            return decayed
        return lm.where(step < warmup, peak * (step + 1).astype(lm.float32) / warmup, decayed)

    return rate
