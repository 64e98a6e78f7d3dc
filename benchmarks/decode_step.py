"""Where the time of one decode step goes, in microseconds.

The launch is split by the workers' timeline, as a mean over the workers. What is outside it is
timed in a real run of greedy decoding.
"""

import statistics
import time
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import Any
from unittest.mock import patch

import harness
from checkpoint import DEFAULT
from lumora import models
from lumora.backends.cpu.launcher import CpuLauncher
from random_checkpoints import SHAPES, random_checkpoint

STEPS = 16
PARTS = "products", "attention", "other kernels", "waits"


def part_of(kernel: Any) -> str:
    if kernel.buffers.count("state") > 1 and kernel.flops > kernel.bytes / 8:
        return "attention"
    return "products" if "weight" in kernel.buffers and kernel.bytes > 1 << 16 else "other kernels"


def account(model: models.Model, depth: int) -> harness.Row:
    kernels = model.reports()["decode"].kernels
    parts = [part_of(kernel) for kernel in kernels for _ in range(kernel.phases)]
    steps: list[Counter[str]] = []
    launch, is_traced = CpuLauncher.__call__, False

    def timed_launch(self: Any, arrays: Any, sizes: Sequence[int], _: Any = None) -> bool:
        spans: Any = [] if is_traced else None
        start = time.perf_counter()
        result = launch(self, arrays, sizes, spans)
        step: Any = Counter(launch=time.perf_counter() - start)
        workers = len({x.worker for x in spans or ()})
        for x in spans or ():
            step["waits" if x.is_waiting else parts[x.kernel]] += (x.end - x.start) * 1e-9 / workers
        steps.append(step)
        return result

    tokens = model.generate([7] * depth, ignore_eos=True, speculate=False)
    list(islice(tokens, 2))
    with patch.object(CpuLauncher, "__call__", timed_launch):
        totals = []
        for _ in range(STEPS):
            start = time.perf_counter()
            next(tokens)
            totals.append(time.perf_counter() - start)
        outside = statistics.median(a - b["launch"] for a, b in zip(totals, steps, strict=True))
        is_traced = True
        list(islice(tokens, STEPS))
    seconds = {"step": statistics.median(totals)}
    seconds |= {part: statistics.median(x[part] for x in steps[STEPS:]) for part in PARTS}
    row: harness.Row = {
        name: 1e6 * x for name, x in (seconds | {"Python and sampling": outside}).items()
    }
    weight_bytes = sum(x.bytes * x.runs for x in kernels if part_of(x) == "products")
    return row | {"products, GB/s": weight_bytes / seconds["products"] / 1e9}


def main() -> None:
    parser = harness.options(__doc__, timed=False)
    parser.add_argument("--shapes", choices=SHAPES, help="random weights, in place of SmolLM2")
    parser.add_argument(
        "--widths", type=harness.some_of(["16", "q8", "q4"]), default=["16", "q8", "q4"]
    )
    parser.add_argument("--depth", type=harness.positive, default=64)
    args = parser.parse_args()
    name, rows = random_checkpoint(args.shapes) if args.shapes else DEFAULT, []
    for width in args.widths:
        quantize = None if width == "16" else width
        model = models.load_language_model(
            name, quantize=quantize, threads=args.threads, search=args.search or 0
        )
        rows.append({"weights": width} | account(model, args.depth))
    harness.publish({f"{args.shapes or DEFAULT}, at a depth of {args.depth}": rows}, args)


if __name__ == "__main__":
    main()
