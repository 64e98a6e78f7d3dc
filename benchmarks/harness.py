"""What the benchmarks share: their options, timing in turns, the agreement check and the tables."""

import argparse
import json
import platform
import statistics
import sys
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import psutil

# Longer than OpenMP's and OpenBLAS's idle workers spin, so no side runs beside another's threads.
PAUSE_SECONDS = 0.3
# A turn repeats a short call for this long, so that waking the workers is not what gets timed.
TURN_SECONDS = 0.25
# A virtual machine's host may take its cores away. A turn that lost over this share is run again.
MOST_STOLEN, RETRY_SECONDS = 0.08, 4.0

Turn = Callable[[], float]
"""Runs one side once, and gives the seconds that count."""

Row = dict[str, str | int | float | None]


def options(description: str | None, timed: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--threads", type=positive, default=2, help="for every side (default: 2)")
    if timed:
        parser.add_argument("--rounds", type=positive, default=5, help="timed turns (default: 5)")
    parser.add_argument("--search", type=float, metavar="SECONDS", help="Lumora's search time")
    parser.add_argument("--json", action="store_true", help="print JSON in place of Markdown")
    return parser


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{number} is not positive")
    return number


def some_of(known: Collection[str]) -> Callable[[str], list[str]]:
    """An option's type: names with commas between them."""

    def parse(text: str) -> list[str]:
        names = text.split(",")
        if not set(names) <= set(known):
            raise argparse.ArgumentTypeError(f"choose from {','.join(known)}")
        return names

    return parse


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def repeated(call: Callable[[], object], seconds: float = TURN_SECONDS) -> Turn:
    """A turn that gives the median time of one `call`."""

    def turn() -> float:
        times: list[float] = []
        while sum(times) < seconds:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    return turn


def undisturbed(turn: Turn) -> float:
    """If no try is left in peace, the one that lost least counts."""

    def clocks() -> np.ndarray:
        return np.array([getattr(psutil.cpu_times(), "steal", 0.0), time.perf_counter()])

    tries: list[tuple[float, float]] = []
    end = time.perf_counter() + RETRY_SECONDS
    while not tries or (min(tries)[0] > MOST_STOLEN and time.perf_counter() < end):
        before, seconds = clocks(), turn()
        stolen, passed = clocks() - before
        tries.append((stolen / passed, seconds))
    return min(tries)[1]


def in_turns(sides: Mapping[str, Turn], rounds: int) -> dict[str, float]:
    """Each side's median seconds. They alternate, so a change in the machine's load meets all."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(1 + rounds):
        for name, turn in sides.items():
            time.sleep(PAUSE_SECONDS)
            times[name].append(undisturbed(turn))
    # The first round is the warm-up.
    medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
    progress(", ".join(f"{name} {seconds:.4g} s" for name, seconds in medians.items()))
    return medians


def require_agreement(what: str, ours: Any, theirs: Any, tolerance: float = 1e-5) -> float:
    """The relative L2 distance of two results. A fast wrong answer ends the benchmark."""
    ours, theirs = (np.asarray(result).astype(np.float64) for result in (ours, theirs))
    if ours.shape != theirs.shape:
        sys.exit(f"{what}: the sides gave shapes {ours.shape} and {theirs.shape}")
    # Not numpy.linalg.norm, which would start a BLAS thread pool.
    error = float(np.sqrt(np.square(ours - theirs).sum() / np.square(theirs).sum()))
    if not error <= tolerance:
        sys.exit(f"{what}: the sides differ by {error:.1e}, more than {tolerance:.0e}")
    return error


def processor() -> str:
    description = Path("/proc/cpuinfo")
    lines = description.read_text().splitlines() if description.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def publish(tables: Mapping[str, list[Row]], args: argparse.Namespace, device: str = "") -> None:
    """Print each table under its title, with what it was measured on."""
    if args.json:
        result = {"processor": device or processor(), "options": vars(args), "tables": tables}
        print(json.dumps(result, default=str))
        return
    search = "no search" if args.search is None else f"{args.search:g} s of search"
    rounds = f", medians of {args.rounds} rounds" if "rounds" in args else ""
    device = device or f"{processor()}, {args.threads} threads"
    print(f"{device}, {search}{rounds}.\n")
    for title, rows in tables.items():
        print(f"{title}\n\n| {' | '.join(rows[0])} |\n{'|---' * len(rows[0])}|")
        for row in rows:
            print(f"| {' | '.join(map(_cell, row.values()))} |")
        print()


def _cell(value: str | int | float | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if isinstance(value, int) or value >= 99.95 else f"{value:#.3g}"
