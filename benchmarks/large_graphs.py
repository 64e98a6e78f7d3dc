"""The time and memory of compiling, at the usual size of a graph and at ten times that."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from argparse import SUPPRESS
from typing import Any

import numpy as np

import harness
import lumora as lm

WIDTH = 64
SIZES = {"layers": (30, 300), "chain": (10_000, 100_000)}


def layers(xp: Any, x: Any, count: int) -> Any:
    weights = np.random.default_rng(0).standard_normal((count, 6, WIDTH, WIDTH), np.float32) / WIDTH
    for q, k, v, out, up, down in weights:
        y = x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + 1e-5)
        scores = (y @ q) @ (y @ k).mT
        shares = xp.exp(scores - xp.max(scores, axis=-1, keepdims=True))
        x = x + shares / xp.sum(shares, axis=-1, keepdims=True) @ (y @ v) @ out
        x = x + xp.tanh(x @ up) @ down
    return x


def chain(xp: Any, x: Any, count: int) -> Any:
    for _ in range(count // 2):
        x = x * 0.5 + 0.25
    return x


def measure(kind: str, count: int) -> list[float]:
    program, x = globals()[kind], np.random.default_rng(1).standard_normal((16, WIDTH), np.float32)
    start = time.perf_counter()
    found = lm.compile(lambda x: program(lm, x, count), search=0)(x)
    seconds = time.perf_counter() - start
    harness.require_agreement(kind, found, program(np, x, count), 1e-4)
    return [seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3]


def main() -> None:
    parser = harness.options(__doc__, timed=False)
    parser.add_argument("--one", nargs=2, help=SUPPRESS)
    args, rows = parser.parse_args(), []
    if args.one:
        return print(json.dumps(measure(args.one[0], int(args.one[1]))))
    for kind, count in ((kind, count) for kind, counts in SIZES.items() for count in counts):
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, __file__, "--one", kind, str(count)]
            found = subprocess.check_output(command, env=os.environ | {"LUMORA_CACHE": cache})
        rows.append(
            {"Graph": kind, "Size": count} | dict(zip(("s", "MB"), json.loads(found), strict=True))
        )
    harness.publish({"A first call, from an empty cache": rows}, args)


if __name__ == "__main__":
    main()
