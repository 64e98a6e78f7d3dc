"""Fits the CPU's cost model to timings of random programs under random choices.

Timings are added to a file, so a later run goes on from them, and `--trials 0` only fits again
after a change to the features. Every fourth program is held out, to test the fit. With `--write`
the result replaces `backends/cpu/fitted_costs.py`.
"""

import argparse
import json
import os
import random
import tempfile
import timeit
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np

import harness
import lumora as lm
from fitting_programs import normal, random_program
from lumora.backends.cpu import CpuBackend, fitted_costs
from lumora.backends.cpu.features import UNFITTED
from lumora.compiler.choices import FusionChoices, Kind
from lumora.compiler.constants import fold_constants
from lumora.compiler.pipeline import Pipeline
from lumora.compiler.search.candidates import KernelCandidate
from lumora.compiler.search.context import SearchContext
from lumora.compiler.search.cost_model import CostModel
from lumora.compiler.search.fusion_search import fusion_choices
from lumora.compiler.search.graph_choices import open_decisions
from lumora.compiler.search.greedy import descend
from lumora.compiler.search.region_tuner import RegionTuner
from lumora.graph import index as ix
from lumora.graph.node import Graph
from lumora.models import load

LANGUAGE_MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 256
MIN_SECONDS, MAX_SECONDS = 2e-6, 8e-3  # Of a kernel that is worth timing, as predicted.
MAX_PREDICTED_RATIO = 2  # Only the order of the good candidates matters.
SECONDS_PER_TRIAL, HELD_OUT_EVERY = 0.03, 4
# Of the prior, and of the bias that is ignored: the yardstick makes kernels comparable.
STRENGTHS = 0.9, 0.5
Timing = tuple[str, dict[str, float], float]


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


def near_the_best(tuner: RegionTuner, count: int, known: set[str]) -> list[KernelCandidate]:
    """The model's own choice, the default, and others that differ from those in a few decisions."""
    model, rng = tuner.context.model, random.Random(len(known))
    starts = [descend(tuner.space, model), tuner.space({})]
    limit = MAX_PREDICTED_RATIO * model.predict(starts[0].features)
    found = {x.key: x for x in starts}
    for _ in range(10 * count):
        candidate = rng.choice(starts)
        for _ in range(rng.randint(1, 3)):
            if names := [
                x for x, kind in candidate.decisions.kinds.items() if kind != Kind.UNPRICED
            ]:
                name = rng.choice(names)
                candidate = tuner.space(
                    {**candidate.asked, name: rng.choice(candidate.options[name])}
                )
        if (
            len(found) < count
            and candidate.key not in known
            and model.predict(candidate.features) < limit
        ):
            found[candidate.key] = candidate
    return [*found.values()]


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
                candidates = near_the_best(tuner, args.trials, known)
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


def quality(model: CostModel, timings: list[Timing]) -> harness.Row:
    """How far predictions are off, and how much slower than the best the model's pick is."""
    by_kernel = defaultdict(list)
    for key, features, seconds in timings:
        by_kernel[key].append((model.predict(features), seconds))
    errors = [max(a / b, b / a) for pairs in by_kernel.values() for a, b in pairs]
    regrets = [min(pairs)[1] / min(s for _, s in pairs) for pairs in by_kernel.values()]
    return {
        "kernels": len(by_kernel),
        "timings": len(timings),
        "median error": float(np.median(errors)),
        "pick over best": geometric_mean(regrets),
    }


def write(model: CostModel, description: str) -> None:
    rows = "".join(f'    "{name}": {weight:.3g},\n' for name, weight in model.weights.items())
    header = (
        '"""Nanoseconds for each of the features. `benchmarks/fit_cost_model.py` writes this."""'
    )
    text = f"{header}\n\n# Measured on: {description}.\nFITTED = {{\n{rows}}}\n"
    Path(fitted_costs.__file__).write_text(text)


def main() -> None:
    parser = harness.options(__doc__, timed=False)
    parser.add_argument("--programs", type=harness.positive, default=90)
    parser.add_argument("--trials", type=int, default=8, help="new ones for each kernel")
    parser.add_argument("--timings", type=Path, default=Path("cost-timings.jsonl"))
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:  # Earlier searches must not correct the model.
        os.environ["LUMORA_CACHE"] = cache
        fitted, held_out = collect(args)
    unfitted = CostModel(UNFITTED)
    # How fast this machine happens to be says nothing about which kernel is the better.
    scale = median(unfitted.predict(features) / seconds for _, features, seconds in fitted)
    fitted, held_out = ([(k, x, scale * s) for k, x, s in own] for own in (fitted, held_out))
    models = {"unfitted": unfitted, "fitted": unfitted.fit(fitted, *STRENGTHS)}
    rows: list[harness.Row] = [
        {"model": name, "programs": title} | quality(model, timings)
        for name, model in models.items()
        for title, timings in (("fitted to", fitted), ("held out", held_out))
    ]
    harness.publish({"The cost model against timings": rows}, args)
    if args.write:
        write(unfitted.fit(fitted + held_out, *STRENGTHS), CpuBackend(args.threads).description)


if __name__ == "__main__":
    main()
