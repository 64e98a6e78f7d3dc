"""Prompt and decode rates of one GGUF file, in Lumora and in a native llama.cpp."""

import argparse
import random
import sys
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import harness
import llama_peer
from checkpoint import DEFAULT, Checkpoint
from generation import SHORT_PROMPT, Side, lumora_side, time_decode, time_prompt
from gguf_files import gguf_file
from language_model import CHECKED_TOKENS, token_ids
from lumora import models
from random_checkpoints import SHAPES, random_checkpoint

# The mean nats by which Lumora's tokens may trail llama.cpp's picks. The weights are the same, and
# only the rounding of activations differs.
TOLERANCE = 0.05


def compare(path: Path, ids: list[int] | None, args: argparse.Namespace) -> Iterator[harness.Row]:
    model = models.load_language_model(path, threads=args.threads, search=args.search)
    ids = ids or random.Random(0).choices(range(model.vocab_size), k=args.prompt + SHORT_PROMPT)
    cases = [
        (f"Prompt of {args.prompt:,}", ids[: args.prompt], args.prompt, time_prompt),
        (
            f"Decode of {args.decode:,}",
            ids[:SHORT_PROMPT],
            args.decode,
            partial(time_decode, count=args.decode),
        ),
    ]
    context = max(args.prompt, SHORT_PROMPT) + max(1 + args.decode, CHECKED_TOKENS)
    load_peer = partial(llama_peer.Peer, path, context=context, threads=args.threads)
    with closing(load_peer(flash=True)) as flash, closing(load_peer(flash=False)) as unfused:
        ours, peers = lumora_side(model), {"on": flash, "off": unfused}
        sides = {"Lumora": ours} | {name: Side(p.reset, p.generate) for name, p in peers.items()}
        for title, prompt, count, turn in cases:
            harness.progress(title)
            text = list(ours.generate(prompt, max_tokens=CHECKED_TOKENS))
            if not (shortfall := unfused.shortfall(prompt, text)) <= TOLERANCE:
                sys.exit(f"{title}: Lumora's tokens trail llama.cpp's by {shortfall:.3f} nats")
            turns = {name: partial(turn, side, prompt) for name, side in sides.items()}
            seconds = harness.in_turns(turns, args.rounds)
            best = min(peers, key=seconds.__getitem__)
            yield {
                "Case": title,
                "Lumora, tokens/s": count / seconds["Lumora"],
                "llama.cpp, tokens/s": count / seconds[best],
                "Ratio": seconds[best] / seconds["Lumora"],
                "Lumora, bytes a weight": model.bytes_per_weight,
                "llama.cpp, bytes a weight": peers[best].bytes_per_weight,
                "Its flash attention": best,
                "Difference, nats": shortfall,
            }


def main() -> None:
    parser = harness.options(__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", default=DEFAULT, help="a Llama model to convert")
    source.add_argument("--shapes", choices=SHAPES, help="random weights to convert")
    source.add_argument("--file", type=Path, help="a GGUF file to take as it is")
    parser.add_argument("--type", default="Q4_K_M", help="what to convert to (default: Q4_K_M)")
    for name, tokens in (("--prompt", 512), ("--decode", 128)):
        parser.add_argument(name, type=harness.positive, default=tokens, help=f"({tokens} tokens)")
    args = parser.parse_args()
    llama_peer.start()
    if args.file:
        path, ids, name = args.file, None, args.file.name
    else:
        checkpoint = Checkpoint(str(random_checkpoint(args.shapes)) if args.shapes else args.model)
        path = gguf_file(checkpoint, args.type)
        ids = token_ids(checkpoint, max(args.prompt, SHORT_PROMPT))
        name = f"Random weights at the shapes of {args.shapes}" if args.shapes else args.model
        name += f" as {args.type}"
    rows = list(compare(path, ids, args))
    harness.publish({f"{name}, against llama-cpp-python {llama_peer.VERSION}": rows}, args)


if __name__ == "__main__":
    main()
