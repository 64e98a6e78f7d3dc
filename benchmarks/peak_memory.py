"""A language model's peak resident memory, against the weights and the KV cache that it uses.

Each run is a process of its own, which loads the model, takes in a prompt and decodes. Pages that
are mapped from files count. A first start has an empty cache, so it also quantises and compiles.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile

import harness

MIB = 1 << 20


def run(folder: str, width: str, args: argparse.Namespace) -> dict[str, int]:
    from lumora import models

    quantize = None if width == "16" else width
    model = models.load(folder, quantize=quantize, threads=args.threads, search=args.search)
    ids = random.Random(0).choices(range(model.vocab_size), k=args.prompt)
    list(model.generate(ids, max_tokens=args.decode, temperature=0, ignore_eos=True))
    # A step of a dense model with tied embeddings reads all of the weights and the cache once.
    return {"peak": peak_bytes(), "needed": model.cost(1, args.prompt + args.decode).bytes}


def peak_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux that figure would include the peak of the process that started this one.
    with open("/proc/self/status") as status:
        return next(1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM"))


def measure(folder: str, width: str, cache: str | None = None) -> dict[str, int]:
    harness.progress(f"{width}: {'a first' if cache else 'a'} start")
    environment = os.environ | ({"LUMORA_CACHE": cache} if cache else {})
    command = [sys.executable, __file__, *sys.argv[1:], "--run", folder, width]
    return json.loads(subprocess.check_output(command, env=environment))


def compare(folder: str, width: str, args: argparse.Namespace) -> harness.Row:
    from checkpoint import KEPT

    if args.first:
        with tempfile.TemporaryDirectory(dir=KEPT) as cache:
            first = measure(folder, width, cache)["peak"]
    measure(folder, width)  # It fills the cache, if that is needed.
    warm = measure(folder, width)
    return {
        "Width": width,
        "Weights and cache, MiB": warm["needed"] // MIB,
        "Peak, MiB": warm["peak"] // MIB,
        "Ratio": warm["peak"] / warm["needed"],
        "First start, MiB": first // MIB if args.first else None,
        "Its ratio": first / warm["needed"] if args.first else None,
    }


def main() -> None:
    parser = harness.options(__doc__, timed=False)
    widths = ["16", "q8", "q4"]
    parser.add_argument("--widths", type=harness.some_of(widths), default=widths)
    parser.add_argument("--prompt", type=harness.positive, default=512, help="(512 tokens)")
    parser.add_argument("--decode", type=harness.positive, default=16, help="(16 tokens)")
    parser.add_argument("--first", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.run:
        print(json.dumps(run(*args.run, args)))
        return
    # What this imports would count against the runs.
    from random_checkpoints import random_checkpoint

    rows = [compare(str(random_checkpoint("llama-3.2-1b")), x, args) for x in args.widths]
    title = f"Random weights at the shapes of llama-3.2-1b, a prompt of {args.prompt:,}"
    harness.publish({title: rows}, args)


if __name__ == "__main__":
    main()
