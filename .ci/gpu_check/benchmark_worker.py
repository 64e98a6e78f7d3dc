"""Prepares and measures the cases of `benchmarks/gpu.py`, as the supervisor asks."""

import gc
import sys
import traceback
from collections.abc import Iterable
from multiprocessing.connection import Connection
from typing import Any

import torch

from environment import ROOT

ROUNDS = 3


def serve(pipe: Connection, requests: Iterable[Any], machine: str, *options: str) -> None:
    sys.path.insert(0, str(ROOT / "benchmarks"))
    import gpu

    # A search of every case would not end in time.
    args = gpu.parser().parse_args([*options, "--search", "0", "--rounds", str(ROUNDS)])
    cases = {case.name: case for case in gpu.cases(args)}
    slowest_first = sorted(cases, key=lambda name: gpu.SECTIONS.index(cases[name].section))
    pipe.send({"machine": machine, "jobs": list(cases), "slowest_first": slowest_first})
    prepared = {}
    for stage, name in requests:
        rows: list[dict[str, Any]] = []
        result: dict[str, Any] = {"outcome": "passed"}
        try:
            if stage == "prepare":
                prepared[name] = cases[name].prepare()
            else:
                rows.extend({"table": cases[name].table, **row} for row in prepared.pop(name)())
            come_to_rest()
        except (Exception, SystemExit) as error:
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            result = {"outcome": "failed", "reason": reason, "log": traceback.format_exc()}
            # A case exits if the sides disagree. Any other error may leave CUDA unusable.
            result["is_spent"] = not isinstance(error, SystemExit)
        pipe.send(result | {"rows": rows})


def come_to_rest() -> None:
    """Leaves no work queued, and no memory held that another worker could use."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
