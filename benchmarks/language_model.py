"""A language model's prompt and decode rates, against a native llama.cpp on the same weights."""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pydoc_data.topics import topics
from typing import NamedTuple

from tokenizers import Tokenizer

import harness
import llama_peer
from checkpoint import DEFAULT, Checkpoint
from gguf_files import FORMATS, gguf_file
from lumora import models

CASES = ["prompt", "decode", "depth"]
SHORT_PROMPT = 8
CHECKED_TOKENS = 32
# Greedy texts part for good at the first near tie, so llama.cpp scores Lumora's tokens instead.
# These are the mean nats by which they may trail its own picks; unrelated tokens trail by over 10.
TOLERANCES = {"16": 0.01, "q8": 0.05, "q4": 1.0}


class Side(NamedTuple):
    reset: Callable[[], None]
    generate: Callable[..., Iterator[int]]


def time_prompt(side: Side, ids: list[int]) -> float:
    """From an empty context to the first token."""
    side.reset()
    start = time.perf_counter()
    list(side.generate(ids, max_tokens=1))
    return time.perf_counter() - start


def time_decode(side: Side, ids: list[int], count: int) -> float:
    """From the first token, which the prompt pays for, until `count` more are made."""
    tokens = side.generate(ids, max_tokens=1 + count)
    next(tokens)
    start = time.perf_counter()
    made = len(list(tokens))
    seconds = time.perf_counter() - start
    if made != count:
        sys.exit(f"a side stopped after {made} of {count} tokens")
    return seconds


class Case(NamedTuple):
    title: str
    ids: list[int]
    timed_tokens: int
    turn: Callable[[Side, list[int]], float]


def cases(checkpoint: Checkpoint, args: argparse.Namespace) -> list[Case]:
    # Python's own manual is ordinary English that every machine has.
    tokenizer = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
    ids = tokenizer.encode(" ".join(" ".join(topics.values()).split())).ids
    prompt, count, depth = args.prompt, args.decode, args.depth
    decode = partial(time_decode, count=count)
    known = {
        "prompt": Case(f"Prompt of {prompt:,}", ids[:prompt], prompt, time_prompt),
        "decode": Case(f"Decode of {count:,}", ids[:SHORT_PROMPT], count, decode),
        "depth": Case(f"Decode of {count:,} at depth {depth:,}", ids[:depth], count, decode),
    }
    return [known[name] for name in args.only]


def compare(
    checkpoint: Checkpoint, width: str, chosen: list[Case], args: argparse.Namespace
) -> Iterator[harness.Row]:
    path = gguf_file(checkpoint, width)
    quantize = None if width == "16" else width
    model = models.load(args.model, quantize=quantize, threads=args.threads, search=args.search)
    ours = Side(model.reset, partial(model.generate, temperature=0, ignore_eos=True))
    context = max(len(case.ids) for case in chosen) + max(1 + args.decode, CHECKED_TOKENS)
    load_peer = partial(llama_peer.Peer, path, context=context, threads=args.threads)

    with closing(load_peer(flash=True)) as flash, closing(load_peer(flash=False)) as unfused:
        peers = {"on": flash, "off": unfused}
        sides = {"Lumora": ours} | {name: Side(p.reset, p.generate) for name, p in peers.items()}
        for case in chosen:
            harness.progress(f"{FORMATS[width]}: {case.title}")
            text = list(ours.generate(case.ids, max_tokens=CHECKED_TOKENS))
            turns = {name: partial(case.turn, side, case.ids) for name, side in sides.items()}
            seconds = harness.in_turns(turns, args.rounds)
            best = min(peers, key=seconds.__getitem__)
            shortfall = peers[best].shortfall(case.ids, text)
            if not shortfall <= TOLERANCES[width]:
                sys.exit(f"{case.title}: Lumora's tokens trail llama.cpp's by {shortfall:.3f} nats")
            yield {
                "Peer's file": f"{FORMATS[width]}, {path.stat().st_size / 1e6:,.0f} MB",
                "Case": case.title,
                "Lumora, tokens/s": case.timed_tokens / seconds["Lumora"],
                "llama.cpp, tokens/s": case.timed_tokens / seconds[best],
                "Ratio": seconds[best] / seconds["Lumora"],
                "Its flash attention": best,
                "Difference, nats": shortfall,
            }


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--model", default=DEFAULT, help="a Llama model: a Hub name or a folder")
    parser.add_argument("--widths", type=harness.some_of(FORMATS), default=["16"], help="16,q8,q4")
    parser.add_argument("--only", type=harness.some_of(CASES), default=CASES, help=",".join(CASES))
    for name, tokens in (("--prompt", 512), ("--decode", 128), ("--depth", 2048)):
        parser.add_argument(name, type=harness.positive, default=tokens, help=f"({tokens} tokens)")
    args = parser.parse_args()

    llama_peer.start()
    checkpoint = Checkpoint(args.model)
    chosen = cases(checkpoint, args)
    rows = [row for width in args.widths for row in compare(checkpoint, width, chosen, args)]
    harness.publish({f"{args.model}, against llama-cpp-python {llama_peer.VERSION}": rows}, args)


if __name__ == "__main__":
    main()
