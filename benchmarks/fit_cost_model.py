"""Fits the CPU's cost model to timings of random programs under random choices.

Timings are added to a file, so a later run goes on from them, and `--trials 0` only fits again
after a change to the features. Every fourth program is held out, to test the fit. With `--write`
the result replaces `backends/cpu/fitted_costs.py`.

With `--gpu FILE` it times nothing, and fits the GPU's weights to the `timings.jsonl` that
`make gpu-check` saved. Each program is then held out in turn.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import timeit
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import combinations
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np

import harness
import lumora as lm
from fitting_programs import normal, random_program
from lumora.backends.cpu import CpuBackend, fitted_costs
from lumora.backends.cpu.features import UNFITTED
from lumora.backends.gpu.features import PRIOR
from lumora.compiler.choices import FusionChoices
from lumora.compiler.constants import fold_constants
from lumora.compiler.pipeline import Pipeline
from lumora.compiler.search.candidates import KernelCandidate
from lumora.compiler.search.context import SearchContext
from lumora.compiler.search.cost_model import CostModel
from lumora.compiler.search.fusion_search import fusion_choices
from lumora.compiler.search.graph_choices import open_decisions
from lumora.compiler.search.region_tuner import RegionTuner
from lumora.graph import index as ix
from lumora.graph.node import Graph
from lumora.models import load
from random_schedules import near_the_best

LANGUAGE_MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 256
MIN_SECONDS, MAX_SECONDS = 2e-6, 8e-3  # Of a kernel that is worth timing, as predicted.
MAX_PREDICTED_RATIO = 2  # Only the order of the good candidates matters.
SECONDS_PER_TRIAL, HELD_OUT_EVERY = 0.03, 4
# Of the prior, and of the bias that is ignored: the yardstick makes kernels comparable.
STRENGTHS = 0.9, 0.5
DISTINCT_RATIO = 1.05  # The order of two timings that are closer than this may be noise.
Timing = tuple[str, dict[str, float], float]
Prediction = tuple[str, float, float]  # A kernel's key, and the predicted and measured seconds.


def graphs(count: int) -> Iterator[tuple[int, Graph]]:
    for seed in range(count):
        function, inputs = random_program(seed)
        yield seed, lm.compile(function, device="reference").report(*inputs).graph
    for width in (None, "q8", "q4"):
        for report in load(LANGUAGE_MODEL, quantize=width, device="reference").reports().values():
            yield 0, report.graph


def tuners(graph: Graph, seed: int, backend: CpuBackend) -> Iterator[RegionTuner]:
    """One for each kernel, under random layouts and fusions."""
    rng, graph = random.Random(seed), fold_constants(graph)
    lengths = [*(n for x in graph.nodes() for n in x.shape), *(n for n, _ in graph.conditions)]
    sizes = {var: max(min(var.high, TOKENS), var.low) for n in lengths for var in ix.free(n)}
    pipeline = Pipeline(graph, sizes, backend)
    decisions = open_decisions(pipeline.fuse(FusionChoices()))
    choices = fusion_choices({name: rng.choice(own) for name, own in decisions.items()})
    with closing(SearchContext(pipeline)) as context:
        context.is_cold |= seed % 3 == 0  # As if it were one layer of a large model.
        context.timing_sizes = context.checking_sizes = sizes
        for region in pipeline.fuse(choices).regions.values():
            yield RegionTuner(region, context)


def new_yardstick(threads: int) -> Callable[[], float]:
    """A function that times a fixed product, since a shared machine's pace keeps changing."""
    x = normal(256, 256)
    product = partial(lm.compile(lambda x: x @ x, threads=threads), x)
    product()
    return lambda: median(timeit.repeat(product, number=1, repeat=40))


def timed(
    tuner: RegionTuner, candidates: list[KernelCandidate], yardstick: Callable[[], float]
) -> list[list[Any]]:
    """Each one's decisions, and its time as a multiple of the yardstick's."""
    tuner.builder.whole(candidates)
    before = yardstick()
    samples = tuner.measure(candidates, SECONDS_PER_TRIAL * len(candidates)) or []
    pace = (before + yardstick()) / 2
    return [[x.taken, median(own) / pace] for x, own in zip(candidates, samples, strict=False)]


def collect(args: argparse.Namespace) -> tuple[list[Timing], list[Timing]]:
    """The timings to fit, and those that are held out."""
    stored: dict[str, list[Any]] = defaultdict(list)
    if args.timings.exists():
        for key, *entry in map(json.loads, args.timings.read_text().splitlines()):
            stored[key].append(entry)
    backend, seen = CpuBackend(args.threads), set[str]()
    yardstick = new_yardstick(args.threads)
    fitted, held_out = list[Timing](), list[Timing]()
    for seed, graph in graphs(args.programs):
        for tuner in tuners(graph, seed, backend):
            if tuner.key in seen:
                continue
            seen.add(tuner.key)
            if args.trials and MIN_SECONDS < tuner.seconds < MAX_SECONDS:
                known = {json.dumps(taken, sort_keys=True) for taken, _ in stored[tuner.key]}
                candidates = near_the_best(tuner, args.trials, known, MAX_PREDICTED_RATIO)
                new = timed(tuner, candidates, yardstick)
                stored[tuner.key] += new
                with args.timings.open("a") as file:
                    file.writelines(json.dumps([tuner.key, *entry]) + "\n" for entry in new)
            for taken, seconds in stored[tuner.key]:
                if (candidate := tuner.space(taken)).taken == taken:
                    group = held_out if seed % HELD_OUT_EVERY == HELD_OUT_EVERY - 1 else fitted
                    group.append((tuner.key, dict(candidate.features), seconds))
        harness.progress(f"{len(fitted) + len(held_out)} timings")
    return fitted, held_out


def predictions(model: CostModel, timings: list[Timing]) -> list[Prediction]:
    return [(key, model.predict(features), seconds) for key, features, seconds in timings]


def quality(predicted: list[Prediction]) -> harness.Row:
    """How far predictions are off, and how well they rank the schedules of each kernel."""
    by_kernel = defaultdict(list)
    for key, *pair in predicted:
        by_kernel[key].append(pair)
    # A tie is worth what a guess is.
    orders = [
        (1 + np.sign((a - b) * (s - t))) / 2
        for pairs in by_kernel.values()
        for (a, s), (b, t) in combinations(pairs, 2)
        if max(s / t, t / s) > DISTINCT_RATIO
    ]
    errors = [max(a / b, b / a) for pairs in by_kernel.values() for a, b in pairs]
    regrets = [min(pairs)[1] / min(s for _, s in pairs) for pairs in by_kernel.values()]
    return {
        "kernels": len(by_kernel),
        "timings": len(predicted),
        "median error": float(np.median(errors)),
        "pairs in order": float(np.mean(orders)) if orders else None,
        "pick over best": geometric_mean(regrets),
    }


def write(model: CostModel, description: str) -> None:
    rows = "".join(f'    "{name}": {weight:.3g},\n' for name, weight in model.weights.items())
    header = (
        '"""Nanoseconds for each of the features. `benchmarks/fit_cost_model.py` writes this."""'
    )
    text = f"{header}\n\n# Measured on: {description}.\nFITTED = {{\n{rows}}}\n"
    Path(fitted_costs.__file__).write_text(text)


def fit_gpu(args: argparse.Namespace) -> None:
    if not args.gpu.is_file():
        sys.exit(f"there is no file {args.gpu}: `make gpu-check` saves one as timings.jsonl")
    saved = [json.loads(line) for line in args.gpu.read_text().splitlines()]
    programs: dict[str, list[Timing]] = defaultdict(list)
    for x in saved:
        programs[x["program"]].append((x["region"], x["features"], x["seconds"]))
    if len(programs) < 2 or len(devices := {x["device"] for x in saved}) > 1:
        sys.exit(f"{args.gpu} must have timings of two programs or more, all from one device")
    if unknown := {name for x in saved for name in x["features"]} - PRIOR.keys():
        sys.exit(f"the GPU no longer has the features {sorted(unknown)}: take the timings again")

    def without(program: str | None) -> list[Timing]:
        return [x for name, own in programs.items() if name != program for x in own]

    prior, timings = CostModel(PRIOR), without(None)
    fitted = prior.fit(timings)
    held_out = {name: predictions(prior.fit(without(name)), own) for name, own in programs.items()}
    overall = {
        "prior": predictions(prior, timings),
        "fitted to all": predictions(fitted, timings),
        "fitted to the other programs": [x for own in held_out.values() for x in own],
    }
    tables: dict[str, list[harness.Row]] = {
        "The cost model against timings": [{"model": x} | quality(y) for x, y in overall.items()],
        "Each program, held out": [{"program": x} | quality(y) for x, y in held_out.items()],
        "Nanoseconds for each feature, fitted to all": [
            {"feature": x, "prior": PRIOR[x], "fitted": y} for x, y in fitted.weights.items()
        ],
    }
    harness.publish(tables, args, devices.pop())


def main() -> None:
    parser = harness.options(__doc__, timed=False)
    parser.add_argument("--programs", type=harness.positive, default=90)
    parser.add_argument("--trials", type=int, default=8, help="new ones for each kernel")
    parser.add_argument("--timings", type=Path, default=Path("cost-timings.jsonl"))
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--write", action="store_true")
    either.add_argument("--gpu", type=Path, metavar="FILE", help="fit the GPU's weights to FILE")
    args = parser.parse_args()
    if args.gpu:
        return fit_gpu(args)
    with tempfile.TemporaryDirectory() as cache:  # Earlier searches must not correct the model.
        os.environ["LUMORA_CACHE"] = cache
        fitted, held_out = collect(args)
    unfitted = CostModel(UNFITTED)
    # How fast this machine happens to be says nothing about which kernel is the better.
    scale = median(unfitted.predict(features) / seconds for _, features, seconds in fitted)
    fitted, held_out = ([(k, x, scale * s) for k, x, s in own] for own in (fitted, held_out))
    models = {"unfitted": unfitted, "fitted": unfitted.fit(fitted, *STRENGTHS)}
    rows: list[harness.Row] = [
        {"model": name, "programs": title} | quality(predictions(model, timings))
        for name, model in models.items()
        for title, timings in (("fitted to", fitted), ("held out", held_out))
    ]
    harness.publish({"The cost model against timings": rows}, args)
    if args.write:
        write(unfitted.fit(fitted + held_out, *STRENGTHS), CpuBackend(args.threads).description)


if __name__ == "__main__":
    main()
