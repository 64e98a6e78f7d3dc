"""How far quantised models' predictions lie from the float32 model's: Lumora's and llama.cpp's."""

import argparse
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import torch
import transformers

import harness
import llama_peer
from checkpoint import DEFAULT, Checkpoint
from gguf_files import FORMATS, gguf_file
from lumora import models
from prose import prose

WINDOW = 500
Logits = Callable[[list[int]], np.ndarray]


def divergences(
    checkpoint: Checkpoint, sides: dict[str, Logits], ids: list[int]
) -> dict[str, float]:
    """Each side's mean KL divergence, in nats a token. Every window starts from no context."""
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint.folder, dtype=torch.float32
    )
    totals = dict.fromkeys(sides, 0.0)
    for start in range(0, len(ids), WINDOW):
        harness.progress(f"quality: {start:,} of {len(ids):,} tokens")
        window = ids[start : start + WINDOW]
        expected = reference(torch.tensor([window])).logits[0].double().log_softmax(-1)
        probabilities = expected.exp()
        for name, logits in sides.items():
            actual = torch.from_numpy(logits(window)).double().log_softmax(-1)
            totals[name] += float((probabilities * (expected - actual)).sum())
    return {name: total / len(ids) for name, total in totals.items()}


def compare(checkpoint: Checkpoint, ids: list[int], args: argparse.Namespace) -> list[harness.Row]:
    sides: dict[str, Logits] = {}
    sizes: dict[str, float] = {}
    with ExitStack() as stack:
        for width in args.widths:
            model = models.load(
                args.model,
                quantize=None if width == "16" else width,
                kv_cache=args.kv_cache,
                threads=args.threads,
                search=args.search,
                context=WINDOW,
            )
            # Flash attention sums in float16, which would count against the peer's format.
            peer = llama_peer.Peer(
                gguf_file(checkpoint, width), context=WINDOW, threads=args.threads, flash=False
            )
            stack.enter_context(closing(peer))
            for name, side in ((width, model), (FORMATS[width], peer)):
                sides[name], sizes[name] = side.logits, side.bytes_per_weight
        nats = divergences(checkpoint, sides, ids)
    return [
        {
            "Width": width,
            "Peer's format": FORMATS[width],
            "Lumora, nats": nats[width],
            "llama.cpp, nats": nats[FORMATS[width]],
            "Ratio": nats[width] / nats[FORMATS[width]],
            "Lumora, bytes a weight": sizes[width],
            "llama.cpp, bytes a weight": sizes[FORMATS[width]],
        }
        for width in args.widths
    ]


def main() -> None:
    parser = harness.options(__doc__, timed=False)
    parser.add_argument("file", nargs="?", type=Path, help="UTF-8 text (default: see prose.py)")
    parser.add_argument("--model", default=DEFAULT, help="a Llama model: a Hub name or a folder")
    parser.add_argument("--widths", type=harness.some_of(FORMATS), default=["q8", "q4"])
    parser.add_argument("--tokens", type=harness.positive, default=4000, help="(default: 4000)")
    parser.add_argument("--kv-cache", choices=["float32", "float16"])
    args = parser.parse_args()

    llama_peer.start()
    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    checkpoint = Checkpoint(args.model)
    text = args.file.read_text("utf-8-sig") if args.file else prose()
    ids = models.Tokenizer(checkpoint.folder).encode(text)[: args.tokens]
    if len(ids) < args.tokens:
        sys.exit(f"the text has only {len(ids):,} tokens: give a longer one, or lower --tokens")
    source = args.file.name if args.file else "the Python Language Reference"
    title = f"{args.model}: mean KL divergence from float32, over {len(ids):,} tokens of {source}"
    harness.publish({title: compare(checkpoint, ids, args)}, args)


if __name__ == "__main__":
    main()
