"""A language model's prompt and decode rates, against a native llama.cpp on the same weights."""

import argparse
import random
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

import harness
import llama_peer
import lumora as lm
from checkpoint import DEFAULT, Checkpoint
from generation import SHORT_PROMPT, Side, lumora_side, time_decode, time_prompt
from gguf_files import FORMATS, gguf_file
from lumora import models
from prose import prose
from random_checkpoints import SHAPES, random_checkpoint

CASES = ["prompt", "decode", "depth"]
CHECKED_TOKENS = 32
# Greedy texts part for good at the first near tie, so llama.cpp scores Lumora's tokens instead.
# These are the mean nats by which they may trail its own picks; unrelated tokens trail by over 10.
TOLERANCES = {"16": 0.01, "q8": 0.05, "q4": 1.0}
# A large model's turns are long, so fewer and shorter ones are as steady.
SHAPES_DEFAULTS = {"widths": ["q8", "q4"], "only": CASES[:2], "decode": 32, "rounds": 3}


class Case(NamedTuple):
    title: str
    ids: list[int]
    timed_tokens: int
    turn: Callable[[Side, list[int]], float]


def token_ids(checkpoint: Checkpoint, count: int) -> list[int]:
    if not (checkpoint.folder / "tokenizer.json").exists():
        return random.Random(0).choices(range(checkpoint.config["vocab_size"]), k=count)
    ids = models.Tokenizer(checkpoint.folder).encode(prose())
    return ids * (1 + count // len(ids))


def cases(checkpoint: Checkpoint, args: argparse.Namespace) -> list[Case]:
    prompt, count, depth = args.prompt, args.decode, args.depth
    ids = token_ids(checkpoint, max(prompt, depth, SHORT_PROMPT))
    decode = partial(time_decode, count=count)
    known = {
        "prompt": Case(f"Prompt of {prompt:,}", ids[:prompt], prompt, time_prompt),
        "decode": Case(f"Decode of {count:,}", ids[:SHORT_PROMPT], count, decode),
        "depth": Case(f"Decode of {count:,} at depth {depth:,}", ids[:depth], count, decode),
    }
    return [known[name] for name in args.only]


def against_limits(
    model: models.Model, case: Case, seconds: float, limits: list, quantized: bool
) -> harness.Row:
    """Our rate beside the best that the machine's measured `limits` allow."""
    count, depth = case.timed_tokens, len(case.ids)
    if case.turn is time_prompt:
        arithmetic = statistics.median(limit.flops_per_second for limit in limits)
        # Integer products are not bound by the float32 rate.
        least = None if quantized else model.cost(count, count).flops / arithmetic
        read = None
    else:
        read = sum(model.cost(1, depth + 1 + step).bytes for step in range(count))
        least = read / statistics.median(limit.bytes_per_second for limit in limits)
    return {
        "Lumora, GB/s": read and read / seconds / 1e9,
        "Limit, tokens/s": least and count / least,
        "Of the limit, %": least and 100 * least / seconds,
    }


def compare(
    checkpoint: Checkpoint, width: str, chosen: list[Case], args: argparse.Namespace
) -> Iterator[harness.Row]:
    path = gguf_file(checkpoint, width)
    quantize = None if width == "16" else width
    model = models.load(
        checkpoint.name,
        quantize=quantize,
        kv_cache=args.kv_cache,
        activations="float32" if quantize else args.activations,
        threads=args.threads,
        search=args.search,
    )
    ours, limits = lumora_side(model), []
    context = max(len(case.ids) for case in chosen) + max(1 + args.decode, CHECKED_TOKENS)
    load_peer = partial(llama_peer.Peer, path, context=context, threads=args.threads)

    def measure_limits() -> float:
        limits.append(lm.limits(threads=args.threads))
        return 0.0

    with closing(load_peer(flash=True)) as flash, closing(load_peer(flash=False)) as unfused:
        peers = {"on": flash, "off": unfused}
        sides = {"Lumora": ours} | {name: Side(p.reset, p.generate) for name, p in peers.items()}
        for case in chosen:
            harness.progress(f"{FORMATS[width]}: {case.title}")
            text = list(ours.generate(case.ids, max_tokens=CHECKED_TOKENS))
            turns = {name: partial(case.turn, side, case.ids) for name, side in sides.items()}
            seconds = harness.in_turns({"limits": measure_limits} | turns, args.rounds)
            best = min(peers, key=seconds.__getitem__)
            shortfall = peers[best].shortfall(case.ids, text)
            if not shortfall <= TOLERANCES[width]:
                sys.exit(f"{case.title}: Lumora's tokens trail llama.cpp's by {shortfall:.3f} nats")
            yield {
                "Width": f"{quantize or '16-bit'} / {FORMATS[width]}",
                "Case": case.title,
                "Lumora, tokens/s": case.timed_tokens / seconds["Lumora"],
                "llama.cpp, tokens/s": case.timed_tokens / seconds[best],
                "Ratio": seconds[best] / seconds["Lumora"],
                **against_limits(
                    model, case, seconds["Lumora"], limits[-args.rounds :], bool(quantize)
                ),
                "Lumora, bytes a weight": model.bytes_per_weight,
                "llama.cpp, bytes a weight": peers[best].bytes_per_weight,
                "Its flash attention": best,
                "Difference, nats": shortfall,
            }


def arguments() -> argparse.Namespace:
    parser = harness.options(__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", default=DEFAULT, help="a Llama model: a Hub name or a folder")
    source.add_argument("--shapes", choices=SHAPES, help=f"random weights; sets {SHAPES_DEFAULTS}")
    parser.add_argument("--widths", type=harness.some_of(FORMATS), default=["16"], help="16,q8,q4")
    parser.add_argument("--only", type=harness.some_of(CASES), default=CASES, help=",".join(CASES))
    for name, tokens in (("--prompt", 512), ("--decode", 128), ("--depth", 2048)):
        parser.add_argument(name, type=harness.positive, default=tokens, help=f"({tokens} tokens)")
    parser.add_argument("--kv-cache", choices=["float32", "float16"])
    parser.add_argument(
        "--activations", choices=["float32", "bfloat16"], default="float32", help="at 16 bits"
    )
    if parser.parse_args().shapes:
        parser.set_defaults(**SHAPES_DEFAULTS)
    return parser.parse_args()


def main() -> None:
    args = arguments()
    llama_peer.start()
    checkpoint = Checkpoint(str(random_checkpoint(args.shapes)) if args.shapes else args.model)
    chosen = cases(checkpoint, args)
    rows = [row for width in args.widths for row in compare(checkpoint, width, chosen, args)]
    name = f"Random weights at the shapes of {args.shapes}" if args.shapes else args.model
    if args.kv_cache:
        name += f", {args.kv_cache} KV cache"
    if args.activations != "float32":
        name += f", {args.activations} activations at 16 bits"
    harness.publish({f"{name}, against llama-cpp-python {llama_peer.VERSION}": rows}, args)


if __name__ == "__main__":
    main()
