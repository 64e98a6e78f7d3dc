"""What a short search gains on the GPU, over the cost model's own pick."""

import argparse
import atexit
import os
import shutil
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from unittest.mock import patch

import gpu_kernels as kernels
import gpu_timings
import lumora as lm
from gpu_setup import SETUPS, Measure, Rows, against_fastest, medians, warm_up
from lumora.compiler.backend import machine_key, open_backend
from lumora.records.store import TuningRecords

# Each has a share of the setup's search time. A matvec has few schedules, which build quickly.
KERNELS = {
    "matmul": (kernels.matmul, 1.0),
    "attention": (partial(kernels.attention, d=128, is_causal=False), 1.0),
    "matvec": (kernels.matvec, 0.4),
}


def search(args: argparse.Namespace, name: str) -> Measure:
    """The search times kernels, so it is a part of the measuring."""
    setup, (make, share) = SETUPS[args.device], KERNELS[name]
    # It must start from no records, and leave none for the cases that run without search.
    cache = tempfile.mkdtemp(prefix="lumora-search-")
    atexit.register(shutil.rmtree, cache, ignore_errors=True)
    own_cache = patch.dict(os.environ, LUMORA_CACHE=cache)
    kernel, compiled = make(setup), partial(lm.compile, device=args.device)
    with own_cache:
        before = compiled(kernel.function, search=0)
        kernel.distance(before)
        warm_up(kernel.turns({"search=0": before}, setup))

    def measure() -> Rows:
        with own_cache:
            start = time.perf_counter()
            after = compiled(kernel.function, search=share * setup.search_seconds)
            after.prepare(*kernel.arrays)
            spent = time.perf_counter() - start
            with closing(TuningRecords(machine_key(open_backend(args.device, None)))) as records:
                timings = records.timings()
            gpu_timings.save(args, f"search, {name}", timings)
            if not timings:
                sys.exit(f"{name}: the search could time no schedule")
            error = kernel.distance(after)
        seconds = medians(kernel.turns({"search=0": before, "Lumora": after}, setup), args.rounds)
        start_seconds = seconds.pop("search=0")
        row = {"case": kernel.name, "search, s": spent, "timed": len(timings)}
        row |= {"search=0": 1e6 * start_seconds, "searched": 1e6 * seconds["Lumora"]}
        row["gain"] = start_seconds / seconds["Lumora"]
        yield row | against_fastest(seconds) | {"distance": error}

    return measure
