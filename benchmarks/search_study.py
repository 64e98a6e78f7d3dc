"""How well the search searches: against random search, and with and without learning."""

import argparse
import os
import random
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from math import inf
from statistics import geometric_mean, median
from typing import Any

import numpy as np

import harness
import lumora as lm
from lumora.backends.cpu.features import PRIOR
from lumora.compiler.backend import Backend, open_backend
from lumora.compiler.pipeline import Pipeline
from lumora.compiler.search.candidates import KernelCandidate
from lumora.compiler.search.context import SearchContext
from lumora.compiler.search.cost_model import CostModel
from lumora.compiler.search.fusion_search import FusionSpace
from lumora.compiler.search.greedy import descend
from lumora.compiler.search.tree_search import TreeSearch
from lumora.graph import trace
from lumora.graph.rewriting import inline_calls

DUEL_SECONDS, FINAL_SECONDS = 0.03, 0.12
POOL = 3  # Random choices for each trial.
UNTRAINED = CostModel(PRIOR)
METHODS = ("random", "tree, untrained", "tree, learned")


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def convolution(image: Any, filters: Any) -> Any:
    padded = lm.pad(image, ((0, 0), (1, 1), (1, 1)))
    patches = lm.sliding_window(lm.sliding_window(padded, 3, axis=1), 3, axis=2)
    return lm.sum(patches * filters[:, :, None, None], axis=(1, 4, 5))


def logsumexp(a: Any, b: Any) -> Any:
    return lm.logsumexp(a @ b, axis=-1)


def normalised(x: Any) -> Any:
    return x / lm.sqrt(lm.mean(x * x, axis=-1, keepdims=True) + 1e-6)


WEIGHTS = normal(4096, 2048).astype(lm.bfloat16)
KERNELS: dict[str, tuple[Callable[..., Any], list[tuple[int, ...]]]] = {
    "matmul": (lambda a, b: a @ b, [(384, 384), (384, 384)]),
    "matvec": (lambda x: x @ lm.astype(lm.asarray(WEIGHTS), lm.float32).mT, [(1, 2048)]),
    "attention": (lambda q, k, v: lm.softmax(q @ k.mT / 8, axis=-1) @ v, [(4, 256, 64)] * 3),
    "convolution": (convolution, [(32, 48, 48), (32, 32, 3, 3)]),
    "logsumexp": (logsumexp, [(256, 64), (64, 2048)]),
    "normalise": (normalised, [(1024, 1024)]),
}


class Subject:
    """A kernel's candidates. Each is timed once, in turns with the untrained model's choice."""

    def __init__(self, name: str, backend: Backend, cleanup: ExitStack) -> None:
        function, shapes = KERNELS[name]
        graph = inline_calls(trace(function, *(normal(*shape) for shape in shapes)))
        context = cleanup.enter_context(closing(SearchContext(Pipeline(graph, {}, backend))))
        context.is_cold = True
        # If the function has several regions, the costliest stands for it.
        tuners = FusionSpace(context, inf)({}).runs
        self.name, self.tuner = name, max(tuners, key=lambda tuner: tuner.seconds)
        self.space, self.reference = self.tuner.space, self.tuner.best
        self.tuner.build([self.reference])
        self.seconds = median(self.tuner.measure([self.reference], FINAL_SECONDS)[0])
        self.ratios, self.finals = {self.reference.key: 1.0}, {self.reference.key: 1.0}
        self.candidates = {self.reference.key: self.reference}

    def duel(self, candidate: KernelCandidate, seconds: float) -> float:
        samples = self.tuner.measure([self.reference, candidate], seconds)
        return median(new / old for old, new in zip(*samples, strict=True)) if samples else inf

    def measure(self, candidates: Iterable[KernelCandidate]) -> None:
        new = {c.key: c for c in candidates if c.key not in self.ratios}
        self.tuner.build(new.values())
        self.candidates |= new
        for key, candidate in new.items():
            self.ratios[key] = inf
            if self.tuner.check(candidate):
                self.ratios[key] = self.duel(candidate, DUEL_SECONDS)

    def final(self, tried: Iterable[KernelCandidate]) -> float:
        """The time of the best of these, measured afresh: the least of many timings is lucky."""
        key = min((candidate.key for candidate in tried), key=self.ratios.__getitem__)
        if key not in self.finals:
            self.finals[key] = self.duel(self.candidates[key], FINAL_SECONDS)
        return self.finals[key]

    def timings(self) -> list[tuple[str, Mapping[str, float], float]]:
        valid = [(c, self.ratios[key]) for key, c in self.candidates.items()]
        return [(self.name, c.features, x * self.seconds) for c, x in valid if x < inf]

    def correlation(self, model: CostModel) -> float:
        """Spearman's, between predicted and measured times."""
        pairs = [(model.predict(features), seconds) for _, features, seconds in self.timings()]
        return float(np.corrcoef(np.argsort(np.argsort(pairs, axis=0), axis=0).T)[0, 1])


def random_choice(subject: Subject, number: int) -> KernelCandidate:
    rng, schedule = random.Random(number), dict[str, Any]()
    for _ in range(4):  # One decision changes which others there are, and their options.
        for name, options in subject.space(schedule).options.items():
            if schedule.get(name) not in options:
                schedule[name] = rng.choice(options)
    return subject.space(schedule)


def random_search(subject: Subject, seed: int, trials: int) -> Iterator[KernelCandidate]:
    """From the same start as the tree search, then every decision at random.

    The seeds draw from one pool of such choices. That saves compiling, and favours none of them.
    """
    yield subject.reference
    for number in random.Random(seed).sample(range(POOL * trials), trials):
        yield random_choice(subject, number)


def tree_search(subject: Subject, seed: int, model: CostModel) -> Iterator[KernelCandidate]:
    root = descend(subject.space, model)
    yield root
    tree = TreeSearch(subject.space, root, subject.ratios[root.key], (), seed)
    while branch := tree.propose(model):
        yield branch.candidate
        tree.report(branch, subject.ratios[branch.candidate.key])


def run(subject: Subject, searches: list[Iterator[KernelCandidate]], trials: int) -> list[float]:
    """The searches advance together, so that their candidates compile side by side."""
    tried: list[list[KernelCandidate]] = [[] for _ in searches]
    for _ in range(1 + trials):
        for own, search in zip(tried, searches, strict=True):
            own.append(next(search, None) or own[-1])
        subject.measure(own[-1] for own in tried)
    return [subject.final(own) for own in tried]


def study(args: argparse.Namespace, cleanup: ExitStack) -> dict[str, list[harness.Row]]:
    backend = open_backend("cpu", args.threads)
    seeds, found = range(args.seeds), {}
    subjects = []
    for name in args.kernels:
        harness.progress(f"{name}: random search, and tree search with the untrained model")
        subjects.append(subject := Subject(name, backend, cleanup))
        searches = [random_search(subject, seed, args.trials) for seed in seeds]
        searches += [tree_search(subject, seed, UNTRAINED) for seed in seeds]
        times = run(subject, searches, args.trials)
        found[name] = [times[: args.seeds], times[args.seeds :]]
    models = {
        subject: UNTRAINED.fit([x for s in subjects if s is not subject for x in s.timings()])
        for subject in subjects
    }
    methods: list[harness.Row] = []
    choices: list[harness.Row] = []
    for subject, learned in models.items():
        harness.progress(f"{subject.name}: tree search with the learned model")
        searches = [tree_search(subject, seed, learned) for seed in seeds]
        results = [*found[subject.name], run(subject, searches, args.trials)]
        first = subject.final([descend(subject.space, learned)])
        best = min(subject.finals.values())
        methods.append(
            {"kernel": subject.name, "best, us": best * subject.seconds * 1e6}
            | {m: geometric_mean(times) / best for m, times in zip(METHODS, results, strict=True)}
            | {"candidates": len(subject.ratios), "dropped": [*subject.ratios.values()].count(inf)}
        )
        choices.append(
            {
                "kernel": subject.name,
                "search=0, untrained": 1 / best,
                "search=0, learned": first / best,
                "rank correlation, untrained": subject.correlation(UNTRAINED),
                "rank correlation, learned": subject.correlation(learned),
            }
        )
    means = {method: geometric_mean(row[method] for row in methods) for method in METHODS}
    methods.append(dict.fromkeys(methods[0]) | {"kernel": "geometric mean"} | means)
    title = f"Time over the best found, after {args.trials} trials (mean of {args.seeds} seeds)"
    return {title: methods, "The cost model alone: time over the best found": choices}


def maxima(a: Any, b: Any) -> Any:
    shared = a @ b
    return lm.max(shared, axis=0), lm.max(shared, axis=1)


def store_or_recompute(args: argparse.Namespace) -> list[harness.Row]:
    """A product with two readers: cheap to recompute if it is shallow, and expensive if deep."""
    rows: list[harness.Row] = []
    for height, depth, width in [(1024, 2, 1024), (480, 2, 512), (512, 128, 512)]:
        harness.progress(f"store or recompute: {height} x {depth} x {width}")
        a, b = normal(height, depth), normal(depth, width)
        row: harness.Row = {"product": f"{height} x {depth} x {width}"}
        sides = {}
        for name, seconds in {"search=0": 0, "searched": args.search}.items():
            compiled = lm.compile(maxima, search=seconds, threads=args.threads)
            harness.require_agreement(name, compiled(a, b)[0], (a @ b).max(axis=0))
            row[name] = "stores" if len(compiled.report(a, b).kernels) > 2 else "recomputes"
            sides[f"{name}, us"] = harness.repeated(lambda f=compiled, a=a, b=b: f(a, b))
        times = harness.in_turns(sides, args.rounds)
        rows.append(row | {name: seconds * 1e6 for name, seconds in times.items()})
    return rows


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--kernels", type=harness.some_of(KERNELS), default=list(KERNELS))
    parser.add_argument("--trials", type=harness.positive, default=12, help="(default: 12)")
    parser.add_argument("--seeds", type=harness.positive, default=5, help="(default: 5)")
    parser.add_argument("--sections", type=harness.some_of(["methods", "cuts"]))
    parser.set_defaults(search=6, rounds=3, sections=["methods", "cuts"])
    args, tables = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["LUMORA_CACHE"] = cache
        if "methods" in args.sections:
            with ExitStack() as cleanup:
                tables |= study(args, cleanup)
        if "cuts" in args.sections:
            tables["Row and column maxima of one product"] = store_or_recompute(args)
    harness.publish(tables, args)


if __name__ == "__main__":
    main()
