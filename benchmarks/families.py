"""An encoder, a CNN, a diffusion step and an LSTM beside their peers, and their warm starts."""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

import family_races
import harness
from checkpoint import DEFAULT, Checkpoint
from family_models import FIRST_RESULTS


def timed(race: family_races.Race, args: argparse.Namespace) -> harness.Row:
    harness.progress(f"families: {race.name}")
    error = harness.require_agreement(race.name, race.ours(), race.expected, 1e-4)
    calls = {"Lumora": race.ours, **race.peers}
    seconds = harness.in_turns({k: harness.repeated(x) for k, x in calls.items()}, args.rounds)
    best = min(race.peers, key=seconds.__getitem__)
    others = [f"{k} {1000 * seconds[k]:.3g}" for k in race.peers if k != best]
    return {
        "work": race.name,
        "Lumora": 1000 * seconds["Lumora"],
        "fastest peer": best,
        "its time": 1000 * seconds[best],
        "ratio": seconds[best] / seconds["Lumora"],
        "other peers": ", ".join(others) or None,
        "distance": error,
    }


def quantised_file() -> Path:
    from gguf_files import gguf_file  # Only this start needs llama.cpp.

    return gguf_file(Checkpoint(DEFAULT), "Q4_K_M")


def warm_start(name: str, args: argparse.Namespace) -> harness.Row:
    """From starting Python to its exit. The first run fills the cache, and does not count."""
    harness.progress(f"families: starting {name}")
    script = Path(__file__).with_name("family_models.py")
    model = quantised_file() if name == "gguf" else name
    command = [sys.executable, script, model, f"--threads={args.threads}"]
    command += [] if args.search is None else [f"--search={args.search}"]
    seconds = []
    for _ in range(1 + args.rounds):
        start = time.perf_counter()
        subprocess.run(command, check=True)
        seconds.append(time.perf_counter() - start)
    return {"model": name, "seconds": statistics.median(seconds[1:])}


def main() -> None:
    parser = harness.options(__doc__)
    names = [*FIRST_RESULTS, "gguf"]
    parser.add_argument("--only", type=harness.some_of(names), help=",".join(names))
    parser.add_argument("--starts", action="store_true", help="time warm starts in place of calls")
    parser.add_argument("--no-inductor", action="store_true", help="its first compile is slow")
    args = parser.parse_args()
    if args.starts:
        title = "A first result in a new process, with a warm cache"
        rows = [warm_start(name, args) for name in args.only or names]
    else:
        chosen = args.only or list(family_races.RACES)
        if not {*chosen} <= {*family_races.RACES}:
            parser.error("vision_language.py and gguf_model.py time the calls of smolvlm and gguf")
        title = "One call in float32, ms"
        rows = [timed(race, args) for name in chosen for race in family_races.RACES[name](args)]
    harness.publish({title: rows}, args)


if __name__ == "__main__":
    main()
