"""Decoding while another process keeps one of the cores busy, against one undisturbed thread."""

import os
import subprocess
import sys
from functools import partial

import harness
from checkpoint import DEFAULT
from generation import SHORT_PROMPT, lumora_side, time_decode
from lumora import models

# It ends by itself if the benchmark is killed.
SPIN = """
import os, sys
os.sched_setaffinity(0, [int(sys.argv[1])])
print(flush=True)
while os.getppid() == int(sys.argv[2]):
    sum(range(100_000))
"""


def beside_busy_process(core: int, turn: harness.Turn) -> float:
    command = [sys.executable, "-c", SPIN, str(core), str(os.getpid())]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        try:
            if not child.stdout.readline():
                sys.exit("the busy process did not start")
            return turn()
        finally:
            child.kill()


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--model", default=DEFAULT, help="a Llama model: a Hub name or a folder")
    parser.add_argument("--quantize", choices=["q8", "q4"])
    parser.add_argument("--decode", type=harness.positive, default=64, help="(64 tokens)")
    args = parser.parse_args()

    if not hasattr(os, "sched_setaffinity"):
        sys.exit("this benchmark pins processes to cores, which needs Linux")
    cores = sorted(os.sched_getaffinity(0))[: args.threads]
    if not 2 <= args.threads <= len(cores):
        sys.exit("give --threads 2 or more, and no more than the cores that this process may use")
    # The workers inherit this, so none can move to a spare core.
    os.sched_setaffinity(0, cores)

    def decoding(threads: int) -> harness.Turn:
        model = models.load(args.model, quantize=args.quantize, threads=threads, search=args.search)
        return partial(time_decode, lumora_side(model), list(range(SHORT_PROMPT)), args.decode)

    one, every = decoding(1), decoding(args.threads)
    turns = {
        "1 thread": one,
        f"{args.threads} threads": every,
        f"{args.threads} threads, one core busy": partial(beside_busy_process, cores[-1], every),
    }
    seconds = harness.in_turns(turns, args.rounds)
    rows: list[harness.Row] = [
        {
            "Case": name,
            "Tokens/s": args.decode / x,
            "Of one thread, %": 100 * seconds["1 thread"] / x,
        }
        for name, x in seconds.items()
    ]
    width = args.quantize or "unquantised"
    harness.publish({f"{args.model}, {width}: decode of {args.decode}": rows}, args)


if __name__ == "__main__":
    main()
