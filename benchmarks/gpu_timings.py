"""Times random schedules on the GPU, and saves them for `fit_cost_model.py --gpu`."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from statistics import median
from typing import Any

import ml_dtypes
import numpy as np

import lumora as lm
from gpu_kernels import written_out
from gpu_setup import SETUPS, Measure, Rows
from lumora.compiler.backend import open_backend
from lumora.compiler.choices import FusionChoices
from lumora.compiler.constants import fold_constants
from lumora.compiler.pipeline import Pipeline
from lumora.compiler.search.candidates import KernelCandidate
from lumora.compiler.search.context import SearchContext
from lumora.compiler.search.region_tuner import RegionTuner
from random_schedules import near_the_best

MAX_PREDICTED_RATIO = 4  # Wider than for a fitted model: the prior may be this far off.
SECONDS_PER_SCHEDULE = 0.005
COMPILER_THREADS = 4  # Other cases are being prepared too.
Program = tuple[Callable[..., Any], list[np.ndarray]]


def halves(*shape: int) -> np.ndarray:
    """Only the shape and type matter: the search's benchmark draws values of its own."""
    return np.zeros(shape, ml_dtypes.bfloat16)


def singles(*shape: int) -> np.ndarray:
    return np.zeros(shape, np.float32)


def matvec(rows: int, columns: int) -> Program:
    weight = halves(rows, columns)
    return lambda x: lm.asarray(weight).astype(lm.float32) @ x, [singles(columns)]


def attention(heads: int, length: int, d: int, is_causal: bool) -> Program:
    return lambda q, k, v: written_out(q, k, v, is_causal), [halves(heads, length, d)] * 3


# Each takes the setup's length. None has the sizes of a program that is searched.
PROGRAMS: dict[str, dict[str, Callable[[int], Program]]] = {
    "products": {
        "square": lambda n: (lm.matmul, [halves(n // 2, n // 2)] * 2),
        "few rows": lambda n: (lambda x, w: x @ w.mT, [halves(n // 16, n), halves(2 * n, n)]),
        "float32": lambda n: (lm.matmul, [singles(n // 2, n // 4), singles(n // 4, n // 4)]),
    },
    "attention": {
        "plain": lambda n: attention(max(n // 128, 1), n // 2, 128, is_causal=False),
        "causal": lambda n: attention(max(n // 64, 1), n // 4, 64, is_causal=True),
    },
    "matvecs": {
        "tall": lambda n: matvec(4 * n, n // 2),
        "wide": lambda n: matvec(n // 2, 2 * n),
        "small": lambda n: matvec(n // 2, n // 2),
    },
    "norms": {
        "RMS": lambda n: (lm.rms_norm, [halves(2 * n, n // 2)]),
        "layer": lambda n: (lm.layer_norm, [singles(n // 2, n // 16)]),
        "softmax": lambda n: (lm.softmax, [singles(n // 16, 8 * n)]),
    },
    "pointwise": {
        "SwiGLU": lambda n: (lambda x, y: lm.silu(x) * y, [halves(n // 2, 2 * n)] * 2),
        "transposed": lambda n: (lambda x, y: x + y.mT, [singles(n // 2, n // 2)] * 2),
    },
}


def save(
    args: argparse.Namespace,
    program: str,
    timings: Iterable[tuple[str, Mapping[str, float], float]],
) -> None:
    """Appends a line for each (region, features, seconds)."""
    if args.timings:
        origin = {"device": lm.devices()[args.device].description, "program": program}
        with args.timings.open("a", encoding="utf-8") as file:
            for region, features, seconds in timings:
                timing = {"region": region, "features": features, "seconds": seconds}
                print(json.dumps(origin | timing), file=file)


def tuners_of(program: Program, device: str) -> list[RegionTuner]:
    function, inputs = program
    graph = fold_constants(lm.compile(function, device="reference").report(*inputs).graph)
    pipeline = Pipeline(graph, {}, open_backend(device, COMPILER_THREADS))
    context = SearchContext(pipeline)
    context.is_cold = True  # As if any weight were one of a large model's.
    return [RegionTuner(x, context) for x in pipeline.fuse(FusionChoices()).regions.values()]


def schedules(args: argparse.Namespace, kind: str) -> Measure:
    """The schedules are timed in the search's sandbox, and their results are not checked."""
    setup = SETUPS[args.device]
    built: dict[str, dict[RegionTuner, list[KernelCandidate]]] = {}
    for name, make in PROGRAMS[kind].items():
        own = built[f"{kind}, {name}"] = {}
        for tuner in tuners_of(make(setup.length), args.device):
            own[tuner] = near_the_best(tuner, setup.schedules, set(), MAX_PREDICTED_RATIO)
            tuner.builder.whole(own[tuner])
            tuner.measure(own[tuner][:1], SECONDS_PER_SCHEDULE)  # This starts the sandbox.

    def measure() -> Rows:
        for program, own in built.items():
            with closing(next(iter(own)).context):
                for tuner, candidates in own.items():
                    samples = {x: tuner.measure([x], SECONDS_PER_SCHEDULE) for x in candidates}
                    times = {x: median(found[0]) for x, found in samples.items() if found}
                    save(args, program, [(tuner.key, x.features, s) for x, s in times.items()])
                    if (pick := times.get(candidates[0])) is None:
                        sys.exit(f"{program}: the cost model's own pick did not build or run")
                    counts = {"timed": len(times), "failed": len(candidates) - len(times)}
                    best = min(times.values())
                    yield {"case": program, **counts, "pick": 1e6 * pick, "best": 1e6 * best}

    return measure
