"""Counters against barriers: the same kernels and pool, with each wave waiting for the last."""

import statistics
from collections.abc import Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

import harness
from checkpoint import DEFAULT
from generation import SHORT_PROMPT, lumora_side, time_decode, time_prompt
from lumora import models
from lumora.backends.cpu import CpuBackend
from lumora.backends.cpu.encoding import places_in_waves
from lumora.compiler.ir.plan import KernelRun, Plan, Wait
from lumora.runtime.reports.trace import idle_share

WIDTHS = ("16-bit", "q8", "q4")


def with_barriers(runs: Sequence[KernelRun]) -> list[KernelRun]:
    """Each run waits for the whole of the wave before its own, and fetches nothing meanwhile."""
    changed, last_wave, wave = [], list[int](), list[int]()
    for i, (run, place) in enumerate(zip(runs, places_in_waves(runs), strict=True)):
        if place == 0:
            last_wave, wave = wave, []
        wave.append(i)
        waits = [Wait(i - earlier) for earlier in reversed(last_wave)]
        changed.append(run._replace(waits=waits, band_size=0, streams=()))
    return changed


def load_with_barriers(name: str, **options: Any) -> models.Model:
    load = CpuBackend.load

    def load_changed(backend: CpuBackend, plan: Plan, *rest: Any, **named: Any) -> Any:
        # A language model's plan has no loops.
        return load(backend, plan._replace(steps=with_barriers(plan.steps)), *rest, **named)

    with patch.object(CpuBackend, "load", load_changed):
        return models.load(name, **options)


def idle_percent(sides: dict[str, models.Model], rounds: int) -> dict[tuple[str, str], float]:
    """By side and step. These calls are not the timed ones, since a timeline takes time."""
    shares: dict[tuple[str, str], list[float]] = {}
    for _ in range(rounds):
        for side, model in sides.items():
            for step, spans in model.timelines().items():
                shares.setdefault((side, step), []).append(idle_share(spans))
    return {key: 100 * statistics.median(values) for key, values in shares.items()}


def compare(width: str, args: Any) -> list[harness.Row]:
    quantize = None if width == "16-bit" else width
    options = {"quantize": quantize, "threads": args.threads, "search": args.search}
    # The second load finds the plan that the first one searched for.
    sides = {"counters": models.load(args.model, **options)}
    sides["barriers"] = load_with_barriers(args.model, **options)
    short, long = list(range(SHORT_PROMPT)), list(range(args.prompt))
    made = [list(lumora_side(model).generate(long, max_tokens=8)) for model in sides.values()]
    harness.require_agreement(f"{width} tokens", *made, tolerance=0)

    idle, rows = idle_percent(sides, args.rounds), list[harness.Row]()
    steps = {
        "decode": (args.decode, partial(time_decode, ids=short, count=args.decode)),
        "prompt": (args.prompt, partial(time_prompt, ids=long)),
    }
    for step, (tokens, timed) in steps.items():
        harness.progress(f"{width}: {step}")
        turns = {side: partial(timed, lumora_side(model)) for side, model in sides.items()}
        seconds = harness.in_turns(turns, args.rounds)
        row: harness.Row = {"Weights": width, "Step": f"{step} of {tokens}"}
        row |= {f"Idle with {side}, %": idle[side, step] for side in sides}
        row |= {f"Tokens/s with {side}": tokens / seconds[side] for side in sides}
        rows.append(row | {"Ratio": seconds["barriers"] / seconds["counters"]})
    return rows


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--model", default=DEFAULT, help="a Llama model: a Hub name or a folder")
    parser.add_argument(
        "--weights", type=harness.some_of(WIDTHS), default="16-bit,q4", help="(16-bit,q4)"
    )
    parser.add_argument("--prompt", type=harness.positive, default=256, help="(256 tokens)")
    parser.add_argument("--decode", type=harness.positive, default=64, help="(64 tokens)")
    args = parser.parse_args()
    rows = [row for width in args.weights for row in compare(width, args)]
    harness.publish({f"{args.model}: counters against barriers": rows}, args)


if __name__ == "__main__":
    main()
