"""One AdamW step of a small GPT and of the digits CNN: Lumora beside PyTorch eager and Inductor."""

import argparse
import ctypes
import gc
import json
import re
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import harness
import training_models as models
import training_peers as peers

SIDES = ("Lumora", "eager", "Inductor")
STEPS = 3


def side(name: str, case: models.Case, args: argparse.Namespace) -> Callable[[], Any]:
    """A function that takes the next step. All sides start from the same parameters."""
    if name == "Lumora":
        trainer = models.trainer(case, search=args.search, threads=args.threads)
        return partial(trainer.step, *case.batch)
    step = peers.stepper(models.twin(case, models.start(case)), compiled=name == "Inductor")
    return partial(step, *map(torch.from_numpy, case.batch))


def race(name: str, args: argparse.Namespace) -> harness.Row:
    case = models.CASES[name]()
    steps = {label: side(label, case, args) for label in args.sides}
    losses = {label: [float(step()) for _ in range(STEPS)] for label, step in steps.items()}
    errors = [harness.require_agreement(name, losses["Lumora"], x, 1e-4) for x in losses.values()]
    seconds = harness.in_turns({k: harness.repeated(x) for k, x in steps.items()}, args.rounds)
    return compared(name, {k: 1000 * x for k, x in seconds.items()}) | {"distance": max(errors)}


def compared(name: str, costs: dict[str, float]) -> harness.Row:
    """The ratio is to the better of the peers."""
    best = min(cost for label, cost in costs.items() if label != "Lumora")
    return {"model": name, **costs, "ratio": best / costs["Lumora"]}


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def settle() -> None:
    """Give freed memory back, and start a new peak."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def peak_bytes(name: str, label: str, args: argparse.Namespace) -> int:
    """The most that steps hold, above what the process held before the model was made."""
    # A tiny model first loads the side's libraries and compiler, which would swamp the CNN.
    side(label, models.gpt(8, 8, 8, 2, 1, 2), argparse.Namespace(search=0, threads=args.threads))()
    torch.compiler.reset()
    case = models.CASES[name]()
    settle()
    before = resident("VmRSS")
    step = side(label, case, args)
    step()
    settle()
    for _ in range(STEPS):
        step()
    return resident("VmHWM") - before


def memory(name: str, args: argparse.Namespace) -> harness.Row:
    """Each side has a process of its own, and finds its program in the cache."""
    command = [sys.executable, __file__, "--only", name, "--threads", str(args.threads)]
    command += [] if args.search is None else ["--search", str(args.search)]
    peaks = {x: json.loads(subprocess.check_output([*command, "--peak", x])) for x in args.sides}
    return compared(name, {label: peak / 1e6 for label, peak in peaks.items()})


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--only", type=harness.some_of(models.CASES), default=list(models.CASES))
    parser.add_argument("--peers", type=harness.some_of(SIDES[1:]), default=SIDES[1:])
    parser.add_argument("--no-memory", action="store_true", help="measuring it needs Linux")
    parser.add_argument("--peak", choices=SIDES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.sides = ["Lumora", *args.peers]
    torch.set_num_threads(args.threads)
    if args.peak:
        print(peak_bytes(args.only[0], args.peak, args))
        return
    tables = {"One AdamW step in float32, ms": [race(name, args) for name in args.only]}
    if not args.no_memory:
        tables["Peak memory during steps, MB"] = [memory(name, args) for name in args.only]
    harness.publish(tables, args)


if __name__ == "__main__":
    main()
