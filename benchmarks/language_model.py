"""A language model's prompt and decode rates, against llama.cpp, OpenVINO and ONNX Runtime.

Every side has the same weights, in formats of its own. A format's divergence is that of the real
SmolLM2 with the same settings, from `quality.py`.
"""

import argparse
import random
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from operator import truediv
from statistics import median
from typing import TYPE_CHECKING, NamedTuple

import harness
import lumora as lm
from checkpoint import DEFAULT, Checkpoint
from generation import SHORT_PROMPT, Continuation, Side, lumora_side, time_decode, time_prompt
from lumora import models
from lumora.compiler.backend import Limits
from peer_formats import PEERS, WIDTHS, formats, version
from prose import prose
from quality import TOKENS, Judge
from random_checkpoints import SHAPES, random_checkpoint

if TYPE_CHECKING:
    import llama_peer

CASES = ["prompt", "decode", "depth"]
CHECKED_TOKENS = 16
# Greedy texts part for good at the first near tie, so llama.cpp scores Lumora's tokens instead.
# These are the mean nats by which they may trail its own picks; unrelated tokens trail by over 3.
TOLERANCES = {"16": 0.01, "q8": 0.05, "q4": 1.0}
AS_EXACT = 1.1  # A peer's format is about as exact if it diverges at most this many times as much.
SPARE_TURNS = 8  # At a depth, for turns that are run again because the host disturbed them.
# A large model's turns are long, so fewer and shorter ones are as steady.
SHAPES_DEFAULTS = {"widths": ["q8", "q4"], "only": CASES[:2], "decode": 16, "rounds": 5}


class Case(NamedTuple):
    kind: str
    title: str
    ids: list[int]
    timed_tokens: int


@dataclass(eq=False)
class Entrant:
    """An engine with one weight format, and each of the `ways` in which it can be run."""

    name: str
    format: str
    bytes_per_weight: float
    nats: float
    ways: dict[str, Side]


def token_ids(checkpoint: Checkpoint, count: int) -> list[int]:
    if not (checkpoint.folder / "tokenizer.json").exists():
        return random.Random(0).choices(range(checkpoint.config["vocab_size"]), k=count)
    ids = models.Tokenizer(checkpoint.folder).encode(prose())
    return ids * (1 + count // len(ids))


def cases(checkpoint: Checkpoint, args: argparse.Namespace) -> list[Case]:
    prompt, count, depth = args.prompt, args.decode, args.depth
    ids = token_ids(checkpoint, max(prompt, depth, SHORT_PROMPT))
    known = {
        "prompt": (f"Prompt of {prompt:,}", ids[:prompt], prompt),
        "decode": (f"Decode of {count:,}", ids[:SHORT_PROMPT], count),
        "depth": (f"Decode of {count:,} at depth {depth:,}", ids[:depth], count),
    }
    return [Case(kind, *known[kind]) for kind in args.only]


def race(
    entrants: list[Entrant], case: Case, args: argparse.Namespace
) -> tuple[dict[Entrant, tuple[str, list[float]]], list[Limits]]:
    """Each entrant's best way and its seconds in each round, and the limits in each round.

    The first round is a heat: it warms every way up, and only an entrant's quickest goes on.
    """

    def timed(turn: harness.Turn) -> float:
        time.sleep(harness.PAUSE_SECONDS)
        return harness.undisturbed(turn)

    with ExitStack() as stack:

        def turn(side: Side) -> harness.Turn:
            if case.kind == "prompt":
                return partial(time_prompt, side, case.ids)
            if case.kind == "decode":
                return partial(time_decode, side, case.ids, case.timed_tokens)
            text = Continuation(side, case.ids, case.timed_tokens, args.rounds + SPARE_TURNS)
            return stack.enter_context(closing(text))

        finalists: dict[Entrant, tuple[str, harness.Turn]] = {}
        for entrant in entrants:
            turns = {way: turn(side) for way, side in entrant.ways.items()}
            heat = {way: timed(x) for way, x in turns.items()}
            harness.progress(f"  {entrant.name}, {entrant.format}: {_listed(heat)}")
            best = min(heat, key=heat.__getitem__)
            finalists[entrant] = best, turns[best]
        times, limits = {entrant: list[float]() for entrant in entrants}, []
        for _ in range(args.rounds):
            time.sleep(harness.PAUSE_SECONDS)
            limits.append(lm.limits(threads=args.threads))
            for entrant, (_, best_turn) in finalists.items():
                times[entrant].append(timed(best_turn))
    return {x: (way, times[x]) for x, (way, _) in finalists.items()}, limits


def _listed(seconds: dict[str, float]) -> str:
    return ", ".join(f"{name} {x:.3g} s" for name, x in seconds.items())


def against_limits(
    model: models.Model, case: Case, times: list[float], limits: list[Limits]
) -> harness.Row:
    """A shared machine's bandwidth changes by the second, so each turn has its round's limits."""
    count, depth = case.timed_tokens, len(case.ids)
    if case.kind == "prompt":
        costs = [model.cost(count, count)]
    else:
        costs = [model.cost(1, depth + 1 + step) for step in range(count)]
    least = [sum(max(cost.least_seconds(x).values()) for cost in costs) for x in limits]
    seconds, bandwidth = median(times), median(x.bandwidth(costs[0].bytes) for x in limits)
    is_decode = case.kind != "prompt"
    return {
        "Limit, tokens/s": count / median(least),
        "Of the limit, %": 100 * median(map(truediv, least, times)),
        "Lumora, GB/s": sum(x.bytes for x in costs) / seconds / 1e9 if is_decode else None,
        "Limit, GB/s": bandwidth / 1e9 if is_decode else None,
    }


def against_peers(ours: Entrant, rates: dict[Entrant, float]) -> harness.Row:
    """If no peer is about as exact as Lumora, the most exact one stands in."""
    peers = [x for x in rates if x is not ours]
    exact = [x for x in peers if x.nats <= AS_EXACT * ours.nats]
    exact = exact or sorted(peers, key=lambda x: x.nats)[:1]
    row: harness.Row = {}
    for heading, among in (("As exact", exact), ("Fastest", peers)):
        if peer := max(among, key=rates.__getitem__, default=None):
            is_fair = heading == "Fastest" or peer.nats <= AS_EXACT * ours.nats
            row[heading] = f"{peer.name}, {peer.format}" + " (less exact)" * (not is_fair)
            row[f"{heading}, tokens/s"] = rates[peer]
            row[f"{heading}, ratio"] = rates[ours] / rates[peer]
    return row


def compare(
    checkpoint: Checkpoint, width: str, chosen: list[Case], judge: Judge, args: argparse.Namespace
) -> Iterator[tuple[harness.Row, list[harness.Row]]]:
    """For each case, a row for Lumora against its rivals, and a row for each side."""
    quantize = None if width == "16" else width
    options = {"kv_cache": args.kv_cache, "activations": None if quantize else args.activations}
    decoded = (args.rounds + SPARE_TURNS) * (1 + args.decode)
    context = max(len(case.ids) for case in chosen) + 1 + max(decoded, CHECKED_TOKENS)
    model = models.load(
        checkpoint.name, quantize=quantize, threads=args.threads, search=args.search, **options
    )
    nats = judge.lumora(width, **options).nats if formats(width, args.peers) else 0.0
    ours = Entrant("Lumora", width, model.bytes_per_weight, nats, {"-": lumora_side(model)})
    entrants, weights = [ours], checkpoint.weight_count()
    with ExitStack() as stack:
        for format in formats(width, args.peers):
            loaders = format.loaders(checkpoint, context, args.threads, False)
            engines = {way: stack.enter_context(closing(load())) for way, load in loaders.items()}
            first = next(iter(engines.values()))
            if format.key == "llama":
                require_agreement(ours.ways["-"], first, chosen[0].ids[:SHORT_PROMPT], width)
            ways = {way: Side(x.reset, x.generate) for way, x in engines.items()}
            name, size = f"{format.peer} {version(format)}", first.weight_bytes / weights
            entrants.append(Entrant(name, str(format), size, judge.peer(format).nats, ways))
        for side in (side for entrant in entrants for side in entrant.ways.values()):
            list(side.generate(chosen[0].ids[:SHORT_PROMPT], max_tokens=2))  # Some load only now.
        for case in [] if args.prepare else chosen:
            harness.progress(f"{width}: {case.title}")
            results, limits = race(entrants, case, args)
            rates = {x: case.timed_tokens / median(times) for x, (_, times) in results.items()}
            start: harness.Row = {"Width": width, "Case": case.title}
            summary = start | {"Lumora, tokens/s": rates[ours]} | against_peers(ours, rates)
            sides = [start | _describe(x, results[x][0], rates[x], rates[ours]) for x in entrants]
            yield summary | against_limits(model, case, results[ours][1], limits), sides


def _describe(entrant: Entrant, way: str, rate: float, our_rate: float) -> harness.Row:
    return {
        "Side": entrant.name,
        "Format": entrant.format,
        "Best way": way,
        "Bytes a weight": entrant.bytes_per_weight,
        "KL, nats": entrant.nats or None,
        "Tokens/s": rate,
        "Lumora's ratio": our_rate / rate,
    }


def require_agreement(ours: Side, llama: "llama_peer.Peer", ids: list[int], width: str) -> None:
    shortfall = llama.shortfall(ids, list(ours.generate(ids, max_tokens=CHECKED_TOKENS)))
    if not shortfall <= TOLERANCES[width]:
        sys.exit(f"{width}: Lumora's tokens trail llama.cpp's by {shortfall:.3f} nats")


def arguments() -> argparse.Namespace:
    parser = harness.options(__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", default=DEFAULT, help="a Llama model: a Hub name or a folder")
    source.add_argument("--shapes", choices=SHAPES, help=f"random weights; sets {SHAPES_DEFAULTS}")
    parser.add_argument("--widths", type=harness.some_of(WIDTHS), default=["16"], help="16,q8,q4")
    parser.add_argument("--only", type=harness.some_of(CASES), default=CASES, help=",".join(CASES))
    peers = harness.some_of([*PEERS, "none"])
    parser.add_argument("--peers", type=peers, default=PEERS, help=f"{','.join(PEERS)}, or none")
    for name, tokens in (("--prompt", 512), ("--decode", 64), ("--depth", 2048)):
        parser.add_argument(name, type=harness.positive, default=tokens, help=f"({tokens} tokens)")
    parser.add_argument("--kv-cache", help="as in models.load")
    parser.add_argument("--activations", choices=["float32", "bfloat16"], help="at 16 bits")
    parser.add_argument(
        "--prepare", action="store_true", help="convert, compile and score, but time nothing"
    )
    if parser.parse_args().shapes:
        parser.set_defaults(**SHAPES_DEFAULTS)
    return parser.parse_args()


def main() -> None:
    args = arguments()
    checkpoint = Checkpoint(str(random_checkpoint(args.shapes)) if args.shapes else args.model)
    chosen, judge = (
        cases(checkpoint, args),
        Judge(Checkpoint(DEFAULT), prose(), TOKENS, args.threads),
    )
    rows = [x for width in args.widths for x in compare(checkpoint, width, chosen, judge, args)]
    if args.prepare:
        return
    name = f"Random weights at the shapes of {args.shapes}" if args.shapes else args.model
    if args.kv_cache:
        name += f", {args.kv_cache} KV cache"
    if args.activations:
        name += f", {args.activations} activations at 16 bits"
    # A width that none of the chosen peers has lacks their columns.
    headings = list(max((summary for summary, _ in rows), key=len))
    summaries = [{key: summary.get(key) for key in headings} for summary, _ in rows]
    sides = [side for _, each in rows for side in each]
    harness.publish({name: summaries, "Every side": sides}, args)


if __name__ == "__main__":
    main()
