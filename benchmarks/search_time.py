"""A language model's prompt and decode rates after more and more search, from an empty cache."""

import os
import random
import tempfile
import time
from functools import partial
from pathlib import Path

import harness
from checkpoint import DEFAULT, Checkpoint
from lumora import models

PLOT = Path(__file__).parents[1] / "docs" / "search-time.svg"


def time_prompt(model: models.Model, ids: list[int]) -> float:
    model.reset()
    start = time.perf_counter()
    list(model.generate(ids, max_tokens=1, ignore_eos=True))
    return time.perf_counter() - start


def time_decode(model: models.Model, ids: list[int], count: int) -> float:
    tokens = model.generate(ids, max_tokens=1 + count, ignore_eos=True)
    next(tokens)  # This one comes from the prompt.
    start = time.perf_counter()
    list(tokens)
    return time.perf_counter() - start


def plot(rates: dict[str, list[float]], budgets: list[float], title: str, path: str) -> None:
    # Only the plot needs it, so the figures can be had without.
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    figure.suptitle(title, fontsize=10)
    for axes, (name, values) in zip(figure.subplots(1, len(rates)), rates.items(), strict=True):
        bars = axes.bar([f"{seconds:g}" for seconds in budgets], values, width=0.6, color="#2563eb")
        axes.bar_label(bars, fmt="{:,.1f}")
        axes.set(title=name, xlabel="seconds of search", ylabel="tokens/s")
        axes.margins(y=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "lumora"}):
        figure.savefig(path, format="svg", metadata={"Date": None})


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--model", default=DEFAULT, help="a folder, or a name on the Hub")
    parser.add_argument("--quantize", choices=["q8", "q4"])
    parser.add_argument("--steps", type=float, nargs="+", default=[0, 60], metavar="SECONDS")
    parser.add_argument("--prompt", type=harness.positive, default=512, help="(default: 512)")
    parser.add_argument("--decode", type=harness.positive, default=128, help="(default: 128)")
    parser.add_argument("--plot", default=str(PLOT), metavar="FILE")
    parser.set_defaults(search=600)
    args = parser.parse_args()
    checkpoint, budgets = Checkpoint(args.model), sorted({*args.steps, args.search})
    load = partial(models.load, checkpoint.folder, quantize=args.quantize, threads=args.threads)
    ids = random.Random(0).choices(range(checkpoint.config["vocab_size"]), k=args.prompt)
    tests = {
        f"Prompt of {args.prompt}": (args.prompt, partial(time_prompt, ids=ids)),
        f"Decode of {args.decode}": (
            args.decode,
            partial(time_decode, ids=ids[:8], count=args.decode),
        ),
    }
    with tempfile.TemporaryDirectory() as cache:
        os.environ["LUMORA_CACHE"] = cache
        loaded = {}
        # Each search goes on from the last, and each model keeps the programs it was loaded with.
        for seconds in budgets:
            harness.progress(f"searching until {seconds:g} s have been spent")
            loaded[str(seconds)] = load(search=seconds)
        rates = {}
        for name, (tokens, turn) in tests.items():
            sides = {label: partial(turn, model) for label, model in loaded.items()}
            rates[name] = [tokens / x for x in harness.in_turns(sides, args.rounds).values()]
    rows: list[harness.Row] = [
        {"seconds of search": f"{seconds:g}"} | {name: rates[name][i] for name in rates}
        for i, seconds in enumerate(budgets)
    ]
    harness.publish({f"{args.model}: tokens/s": rows}, args)
    title = f"{Path(args.model).name} on {harness.processor()}, {args.threads} threads"
    plot(rates, budgets, title, args.plot)


if __name__ == "__main__":
    main()
