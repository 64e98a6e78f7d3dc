"""Ordinary PyTorch programs through `torch.compile`, against the fastest of three peers.

The peers are eager PyTorch, Inductor with freezing, and ONNX Runtime. For images, eager PyTorch is
also tried with channels last. `suite_programs.py` has the programs, and says which are held out.
Lumora runs with no search, and again after `--search` seconds.
"""

import argparse
import copy
import io
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from typing import Any

import onnxruntime
import torch

import harness
from family_races import session
from suite_programs import HELD_OUT, KINDS, PROGRAMS, build

Call = Callable[[], Any]
CACHES = tempfile.TemporaryDirectory(prefix="lumora-suite-")
SPEEDS = ("no search", "after search")


def peers(model: torch.nn.Module, inputs: list[torch.Tensor], threads: int) -> dict[str, Call]:
    found: dict[str, Call] = {"eager": partial(model, *inputs)}
    if inputs[0].ndim == 4:
        converted = copy.deepcopy(model).to(memory_format=torch.channels_last)
        image = inputs[0].contiguous(memory_format=torch.channels_last)
        found["eager, channels last"] = partial(converted, image, *inputs[1:])
    found["Inductor"] = partial(torch.compile(model, fullgraph=True), *inputs)
    with torch._inductor.config.patch(freezing=True):
        found["Inductor"]()
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # The newer exporter needs another package.
        torch.onnx.export(model, tuple(inputs), file, dynamo=False)
    runtime = session(file.getvalue(), threads)
    feed = {port.name: x.numpy() for port, x in zip(runtime.get_inputs(), inputs, strict=True)}
    return found | {"ONNX Runtime": lambda: runtime.run(None, feed)[0]}


def compiled(
    model: torch.nn.Module, inputs: list[torch.Tensor], search: float, threads: int
) -> Call:
    """From an empty cache, so that no other program's search helps it."""
    options = {"search": search, "threads": threads, "freezing": True}
    call = partial(torch.compile(model, backend="lumora", fullgraph=True, options=options), *inputs)
    os.environ["LUMORA_CACHE"] = tempfile.mkdtemp(dir=CACHES.name)
    call()
    return call


def race(name: str, args: argparse.Namespace) -> harness.Row:
    harness.progress(name)
    torch.compiler.reset()
    model, inputs = build(name)
    start = time.perf_counter()
    sides = {"Lumora": compiled(model, inputs, 0, args.threads)}
    first_call = time.perf_counter() - start
    if args.search:
        sides["searched"] = compiled(model, inputs, args.search, args.threads)
    sides |= peers(model, inputs, args.threads)
    expected = copy.deepcopy(model).double()(*(x.double() for x in inputs))
    for side, call in sides.items():
        harness.require_agreement(f"{name} on {side}", call(), expected, 1e-4)
    seconds = harness.in_turns({k: harness.repeated(x) for k, x in sides.items()}, args.rounds)
    own, searched = seconds.pop("Lumora"), seconds.pop("searched", None)
    fastest = min(seconds, key=seconds.__getitem__)
    return {
        "program": name,
        "held out": "yes" if name in HELD_OUT else "",
        "Lumora, ms": 1000 * own,
        "fastest peer": fastest,
        "peer, ms": 1000 * seconds[fastest],
        "no search": seconds[fastest] / own,
        "after search": searched and seconds[fastest] / searched,
        "first call, s": first_call,
    }


def summary(rows: list[harness.Row]) -> list[harness.Row]:
    groups = {"all": PROGRAMS, "not held out": PROGRAMS.keys() - HELD_OUT, "held out": HELD_OUT}
    table: list[harness.Row] = []
    for title, names in (groups | KINDS).items():
        own = [row for row in rows if row["program"] in names]
        line: harness.Row = {"programs": title, "count": len(own)}
        for column in SPEEDS:
            if speeds := [float(x) for row in own if (x := row[column])]:
                line |= {column: geometric_mean(speeds), f"lowest, {column}": min(speeds)}
        table += [line] if own else []
    return table


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--only", type=harness.some_of(PROGRAMS), default=list(PROGRAMS))
    parser.set_defaults(search=20, rounds=3)
    args = parser.parse_args()
    onnxruntime.disable_telemetry_events()
    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    rows = [race(name, args) for name in args.only]
    title = "Lumora's speed over the fastest peer's, in float32"
    harness.publish({title: rows, "Summary": summary(rows)}, args)


if __name__ == "__main__":
    main()
