"""Run the GPU tests and benchmarks from this checkout, within a time limit and with no network.

Each result is saved as it comes. A failure, crash or hang costs only the job that it happens in.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from environment import ROOT, worker_environment
from results import Results
from stages import StagedSuite
from supervisor import Suite, run_together

SUITES = ["tests", "webgpu", "benchmarks"]
# The tests have this share of the time first, and later whatever the benchmarks leave.
TESTS_SHARE = 0.4
# A job that takes this share of the whole time counts as hung. A search needs the minimum.
JOB_SHARE, MIN_JOB_SECONDS = 0.2, 60
# The workers fill the cores already. A benchmark that times threads sets their number itself.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
MOST_WORKERS = 16  # Each has its own PyTorch and CUDA context, of about a gigabyte.
H100_MULTIPROCESSORS = 132


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu_check", description=__doc__)
    add = parser.add_argument
    add("--results", type=Path, default=ROOT / "gpu-results", metavar="FOLDER")
    add("--wheels", type=Path, default=ROOT / "gpu-wheels", metavar="FOLDER")
    add("--seconds", type=float, default=540, help="the limit for everything (default: 540)")
    add("--rehearse", action="store_true", help="use the emulator, and tiny benchmarks")
    add("--only", action="append", choices=SUITES, help="it may be given more than once")
    add("--match", action="append", metavar="TEXT", help="only jobs whose names hold some TEXT")
    add("--skip", action="append", metavar="TEXT", help="no job whose name holds some TEXT")
    add("--prepare-seconds", type=float, default=200, help="for one benchmark (default: 200)")
    cores = len(os.sched_getaffinity(0))
    add("--workers", type=int, default=min(cores, MOST_WORKERS), help="processes at once")
    options = parser.parse_args()
    if not 0 < options.seconds < 1e6 or options.workers < 1 or not options.prepare_seconds > 0:
        parser.error("times and --workers must be positive, and --seconds under a million")
    return options


def check(options: argparse.Namespace, scratch: Path) -> Results:
    start, device = time.monotonic(), "cuda-emulator" if options.rehearse else "cuda"
    environment = worker_environment(options.wheels, scratch)
    if options.rehearse:
        environment["LUMORA_EMULATOR_MULTIPROCESSORS"] = str(H100_MULTIPROCESSORS)
    results = Results(options.results, start)

    def is_wanted(job: str) -> bool:
        is_matched = any(text in job for text in options.match or [""])
        return is_matched and not any(text in job for text in options.skip or [])

    def arguments(name: str, **settings: str) -> tuple[Any, ...]:
        worker = str(Path(__file__).with_name("worker.py"))
        command = [sys.executable, worker, name, device, str(options.results.resolve())]
        job_seconds = max(JOB_SHARE * options.seconds, MIN_JOB_SECONDS)
        return name, command, environment | ONE_THREAD | settings, results, job_seconds, is_wanted

    wanted, end = options.only or SUITES, start + options.seconds
    # With no cache named, each process makes its own. Tests delete plans from it.
    tests = [Suite(*arguments(x, LUMORA_CACHE="")) for x in ("tests", "webgpu") if x in wanted]
    if "benchmarks" in wanted:
        run_together(tests, options.workers, until=start + TESTS_SHARE * options.seconds)
        benchmarks = StagedSuite(*arguments("benchmarks"), prepare_seconds=options.prepare_seconds)
        benchmarks.run(options.workers, until=end)
    run_together(tests, options.workers, until=end)
    return results


def main() -> int:
    options = parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the workers are ended.
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
        results = check(options, Path(scratch))
    print(f"\n{results.save_summary()}\nThe details are in {options.results}.")
    return 0 if results.is_success() else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("The check was interrupted. Its results so far are saved.")
