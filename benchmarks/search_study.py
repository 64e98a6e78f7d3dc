"""Whether the search can stand in for knowledge: from a naive start, and against random search.

A short run: --trials 6 --seeds 1 --kernels matmul --models resnet --search 20 --points 2
"""

import argparse
import os
import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from itertools import zip_longest
from math import inf, prod
from pathlib import Path
from statistics import geometric_mean, median
from time import monotonic
from typing import Any
from unittest.mock import patch

import numpy as np

import harness
import lumora as lm
from checkpoint import DEFAULT, Checkpoint
from family_models import RESNET
from generation import lumora_side, time_decode, time_prompt
from lumora import models
from lumora.backends.cpu import CpuBackend
from lumora.compiler import compilation
from lumora.compiler.backend import open_backend
from lumora.compiler.choices import Chooser, FusionChoices, Kind, Schedule
from lumora.compiler.pipeline import Pipeline
from lumora.compiler.search import region_tuner
from lumora.compiler.search.candidates import C, KernelCandidate, SearchSpace
from lumora.compiler.search.context import SearchContext
from lumora.compiler.search.cost_model import CostModel
from lumora.compiler.search.fusion_search import FusionSpace
from lumora.compiler.search.graph_choices import open_decisions
from lumora.compiler.search.race import ratios_of
from lumora.compiler.search.region_tuner import RegionTuner
from lumora.compiler.search.tree_search import Branch, TreeSearch
from lumora.graph import trace
from lumora.graph.rewriting import inline_calls

PLOT = Path(__file__).parents[1] / "docs" / "search-study.svg"
FINAL_SECONDS = 0.3  # Winners are timed afresh, since the least of many timings is a lucky one.
PROMPT_TOKENS, DECODE_TOKENS = 256, 16
NAIVE_OPTIONS = ("as written", "row-major")
WEAK_PRIOR = 0.1  # Constants that mean nothing should give way to the first timings.
ARRIVED_RATIO = 1.03  # A search from the naive start ends once it is this near the best.
DEFAULT_POINTS = 2  # The default start is near the best already, so its search is short.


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


def most_naive(options: Sequence[Any]) -> Any:
    """The program as written, the smallest size or register tile, and "no" to every question."""
    if named := [x for x in options if x is None or x in NAIVE_OPTIONS]:
        return named[0]
    if all(isinstance(x, int) for x in options):
        return min(options)
    if all(str(x).replace("x", "").isdecimal() for x in options):
        return min(options, key=lambda x: prod(map(int, x.split("x"))))
    return min(options)  # Nothing makes one axis more naive than another, so their names decide.


def decide_each(space: SearchSpace[C], pick: Callable[[Sequence[Any]], Any]) -> C:
    """One at a time, since a decision changes which others there are, and their options."""
    schedule: dict[str, Any] = {}
    while True:
        options = space(schedule).options
        if (name := next((x for x in options if x not in schedule), None)) is None:
            return space(schedule)
        schedule[name] = pick(options[name])


class NaiveChooser(Chooser):
    """Its defaults know nothing, so neither does a descent that starts from them."""

    def __call__(self, name: str, options: Sequence[Any], kind: Kind = Kind.PLAIN) -> Any:
        return super().__call__(name, [most_naive(options), *options], kind)


@contextmanager
def without_knowledge() -> Iterator[None]:
    """Every feature costs 1 ns until timings say otherwise, and every choice starts naive.

    Fusion boundaries stay the policy's, but at that price for memory.
    """
    choose_start, fit = RegionTuner.choose_start, CostModel.fit

    def naive_start(tuner: RegionTuner, max_candidates: int) -> None:
        has_learned = tuner.context.model.weights != unfitted
        choose_start(tuner, max_candidates if has_learned else 0)

    def first_choices(space: FusionSpace) -> Schedule:
        decisions = open_decisions(space.context.pipeline.fuse(FusionChoices()))
        return {name: most_naive(options) for name, options in decisions.items()}

    unfitted = dict.fromkeys(CpuBackend().prior, 1.0)
    with (
        patch.object(CpuBackend, "prior", unfitted),
        patch.object(CostModel, "fit", lambda model, timings: fit(model, timings, WEAK_PRIOR)),
        patch.object(compilation, "Chooser", NaiveChooser),
        patch("lumora.compiler.pipeline.Chooser", NaiveChooser),
        patch.object(RegionTuner, "choose_start", naive_start),
        patch.object(FusionSpace, "_preferred", property(first_choices)),
    ):
        yield


class RandomSearch(TreeSearch[C]):
    """It draws every decision afresh for each trial, and learns nothing."""

    def propose(self, model: CostModel) -> Branch[C] | None:
        draws = (decide_each(self.space, self.random.choice) for _ in range(100))
        return next((self.adopt(x) for x in draws if x.key not in self.tried), None)


# For each method: how it proposes, and whether it also descends on the cost model as that learns.
METHODS: dict[str, tuple[Any, bool]] = {
    "random": (RandomSearch, False),
    "tree alone": (TreeSearch, False),
    "tree": (TreeSearch, True),
}


@contextmanager
def new_tuner(kernel: str, threads: int) -> Iterator[RegionTuner]:
    """It has no records. If the function has several regions, the costliest stands for it."""
    function, shapes = KERNELS[kernel]
    graph = inline_calls(trace(function, *(normal(*shape) for shape in shapes)))
    pipeline = Pipeline(graph, {}, open_backend("cpu", threads))
    with closing(SearchContext(pipeline)) as context:
        context.is_cold = True
        try:
            yield max(FusionSpace(context, inf)({}).runs, key=lambda tuner: tuner.seconds)
        finally:
            context.records.database.executescript("DELETE FROM trials; DELETE FROM winners")


def winner_of(method: str, kernel: str, seed: int, args: argparse.Namespace) -> KernelCandidate:
    """All methods go through the same tuner, so they build, time and check alike."""
    search, has_guesses = METHODS[method]
    with ExitStack() as stack:
        if args.start == "naive":
            stack.enter_context(without_knowledge())
        if not has_guesses:
            stack.enter_context(patch.object(RegionTuner, "_guesses", lambda *_: []))
        stack.enter_context(
            patch.object(region_tuner, "TreeSearch", lambda *x: search(*x[:4], seed))
        )
        tuner = stack.enter_context(new_tuner(kernel, args.threads))
        while (left := args.trials - tuner.context.progress.trials) > 0:
            with patch.object(region_tuner, "MAX_BATCH", min(left, region_tuner.MAX_BATCH)):
                tuner.search_one_round(monotonic() + 3600)
            if tuner.failure:
                raise SystemExit(f"{kernel}: {tuner.failure}")
            if tuner.is_exhausted:
                break
        return tuner.best


def compare_methods(args: argparse.Namespace) -> list[harness.Row]:
    rows: list[harness.Row] = []
    for kernel in args.kernels:
        harness.progress(f"{kernel}: {args.seeds} seeds of each method")
        found = {
            method: [winner_of(method, kernel, seed, args) for seed in range(args.seeds)]
            for method in args.methods
        }
        with new_tuner(kernel, args.threads) as tuner:

            def ratio(winner: KernelCandidate, tuner: RegionTuner = tuner) -> float:
                samples = tuner.measure([tuner.best, tuner.space(winner.taken)], FINAL_SECONDS)
                return median(ratios_of(samples)) if samples else inf

            times = {method: geometric_mean(map(ratio, found[method])) for method in found}
        rows.append({"kernel": kernel, **times})
        harness.progress(str(rows[-1]))
    rows.append(
        {"kernel": "geometric mean"}
        | {x: geometric_mean(row[x] for row in rows) for x in args.methods}
    )
    return [row | {"random over tree": row["random"] / row["tree"]} for row in rows]


def smollm2(**options: Any) -> dict[str, harness.Turn]:
    checkpoint = Checkpoint(DEFAULT)
    model = lumora_side(models.load(checkpoint.folder, **options))
    ids = random.Random(0).choices(range(checkpoint.config["vocab_size"]), k=PROMPT_TOKENS)
    return {
        f"SmolLM2, prompt of {PROMPT_TOKENS}": partial(time_prompt, model, ids),
        f"SmolLM2, decode of {DECODE_TOKENS}": partial(time_decode, model, ids[:8], DECODE_TOKENS),
    }


def resnet(**options: Any) -> dict[str, harness.Turn]:
    model, pixels = models.load_classifier(RESNET, **options), normal(1, 3, 224, 224)
    return {"ResNet-50": harness.repeated(partial(model.logits, pixels))}


MODELS = {"smollm2": smollm2, "resnet": resnet}
Curves = dict[str, dict[str, list[float]]]  # Seconds, by the work and the start, at each budget.


def search_curves(name: str, budgets: list[float], args: argparse.Namespace, root: Path) -> Curves:
    """Each search goes on from the last, and each loaded model keeps its own programs."""
    starts = {"default": nullcontext, "naive": without_knowledge}
    loaded: dict[tuple[str, float], dict[str, harness.Turn]] = {}

    def has_arrived(key: tuple[str, float]) -> bool:
        best = loaded["default", budgets[:DEFAULT_POINTS][-1]]
        races = ({"naive": turn, "best": best[work]} for work, turn in loaded[key].items())
        times = (harness.in_turns(sides, args.rounds) for sides in races)
        return all(x["naive"] < ARRIVED_RATIO * x["best"] for x in times)

    for start, setting in starts.items():
        os.environ["LUMORA_CACHE"] = str(root / f"{name}-{start}")
        for seconds in budgets if start == "naive" else budgets[:DEFAULT_POINTS]:
            harness.progress(f"{name} from the {start} start: until {seconds:g} s have been spent")
            with setting():
                loaded[start, seconds] = MODELS[name](search=seconds, threads=args.threads)
                for turn in loaded[start, seconds].values():
                    turn()  # Some programs are compiled by their first call.
            if start == "naive" and 0 < seconds < budgets[-1] and has_arrived((start, seconds)):
                break
    curves: Curves = {}
    for work in loaded["naive", budgets[0]]:
        sides = {str(key): x[work] for key, x in loaded.items()}
        unsearched = str(("naive", 0))  # It is so slow that one turn will do.
        times = {unsearched: sides.pop(unsearched)()} | harness.in_turns(sides, args.rounds)
        curves[work] = {start: [times[str(x)] for x in loaded if x[0] == start] for start in starts}
    return curves


def plot(curves: Curves, budgets: list[float], args: argparse.Namespace) -> None:
    # Only the plot needs it, so the figures can be had without.
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.2 * len(curves), 3), layout="constrained")
    figure.suptitle(f"{harness.processor()}, {args.threads} threads", fontsize=10)
    for axes, (work, starts) in zip(
        figure.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True
    ):
        best = min(map(min, starts.values()))
        for start, times in starts.items():
            ratios = [x / best for x in times]
            axes.plot(budgets[: len(times)], ratios, marker="o", label=f"{start} start")
        axes.axhline(1.1, color="grey", linestyle=":", label="within 10%")
        axes.set(title=work, xlabel="seconds of search", ylabel="time over the best", yscale="log")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "lumora"}):
        figure.savefig(args.plot, format="svg", metadata={"Date": None})


def table_of(curves: Curves, budgets: list[float]) -> list[harness.Row]:
    rows: list[harness.Row] = []
    for work, starts in curves.items():
        best = min(map(min, starts.values()))
        for start, times in starts.items():
            ratios = {f"{x:g} s": time and time / best for x, time in zip_longest(budgets, times)}
            rows.append({"work": work, "start": start, "best, ms": 1000 * best, **ratios})
    return rows


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--sections", type=harness.some_of(["methods", "models"]))
    parser.add_argument("--kernels", type=harness.some_of(KERNELS), default=list(KERNELS))
    parser.add_argument(
        "--tree-alone",
        dest="methods",
        action="store_const",
        const=list(METHODS),
        default=["random", "tree"],
        help="also try the tree search with no descents on the cost model",
    )
    parser.add_argument("--trials", type=harness.positive, default=24, help="(default: 24)")
    parser.add_argument("--seeds", type=harness.positive, default=5, help="(default: 5)")
    parser.add_argument("--start", choices=["naive", "default"], default="naive", help="of methods")
    parser.add_argument("--models", type=harness.some_of(MODELS), default=list(MODELS))
    parser.add_argument(
        "--points", type=harness.positive, default=4, help="budgets, each half the next"
    )
    parser.add_argument("--plot", default=str(PLOT), metavar="FILE")
    parser.set_defaults(search=600, rounds=3, sections=["methods", "models"])
    args, tables = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as root:
        os.environ["LUMORA_CACHE"] = str(Path(root) / "methods")
        if "methods" in args.sections:
            title = f"Time over the default schedule's, after {args.trials} trials"
            title += f" from the {args.start} start (mean of {args.seeds} seeds)"
            tables[title] = compare_methods(args)
        budgets = [0, *(args.search / 2**i for i in reversed(range(args.points)))]
        curves: Curves = {}
        for name in args.models if "models" in args.sections else ():
            curves |= search_curves(name, budgets, args, Path(root))
            tables["Time over the best known, by seconds of search"] = table_of(curves, budgets)
    harness.publish(tables, args)
    if curves:
        plot(curves, budgets, args)


if __name__ == "__main__":
    main()
