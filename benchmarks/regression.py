"""This checkout against an earlier commit, in turns. Neither searches, so neither is lucky."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import harness
from earlier import REPOSITORY, source_at
from regression_cases import CASES, THREADS

HERE = Path(__file__).resolve().parent


@contextmanager
def side(case: str, source: Path, cache: Path) -> Iterator[harness.Turn]:
    """A process that imports Lumora from `source`."""
    settings = {"PYTHONPATH": str(source), "LUMORA_CACHE": str(cache), "LUMORA_SEARCH": "0"}
    with subprocess.Popen(
        [sys.executable, HERE / "regression_cases.py", case],
        env=os.environ | settings,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def turn() -> float:
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline() or sys.exit(f"{case} failed with {source}"))

        yield turn


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("commit")
    parser.add_argument("--only", type=harness.some_of(CASES), default=list(CASES))
    parser.add_argument("--caches", type=Path, metavar="FOLDER", help="keep compiled programs here")
    args = parser.parse_args()
    if args.search or args.threads != THREADS:
        parser.error(f"both sides run on {THREADS} threads, without search")
    args.search, rows = 0, []
    with tempfile.TemporaryDirectory() as folder:
        sources = {"Before": source_at(args.commit, Path(folder)), "Now": REPOSITORY / "src"}
        caches = args.caches or Path(folder)
        for case in args.only:
            with ExitStack() as stack:
                sides = {
                    name: stack.enter_context(side(case, source, caches / name))
                    for name, source in sources.items()
                }
                seconds = harness.in_turns(sides, args.rounds)
            times = {f"{name}, ms": 1000 * x for name, x in seconds.items()}
            rows.append({"Case": case, **times, "Now / before": seconds["Now"] / seconds["Before"]})
    harness.publish({f"Time, against commit {args.commit}": rows}, args)


if __name__ == "__main__":
    main()
