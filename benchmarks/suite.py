"""Ordinary PyTorch programs through `torch.compile`, against the fastest of three peers.

The peers are eager PyTorch, Inductor with freezing, and ONNX Runtime. For images, eager PyTorch is
also tried with channels last. `suite_programs.py` has the programs, and says which are held out.
"""

import argparse
import copy
import io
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


def race(name: str, args: argparse.Namespace) -> harness.Row:
    harness.progress(name)
    torch.compiler.reset()
    model, inputs = build(name)
    options = {"search": args.search, "threads": args.threads, "freezing": True}
    ours = partial(torch.compile(model, backend="lumora", fullgraph=True, options=options), *inputs)
    start = time.perf_counter()
    ours()
    first_call = time.perf_counter() - start
    sides = {"Lumora": ours} | peers(model, inputs, args.threads)
    expected = copy.deepcopy(model).double()(*(x.double() for x in inputs))
    for side, call in sides.items():
        harness.require_agreement(f"{name} on {side}", call(), expected, 1e-4)
    seconds = harness.in_turns({k: harness.repeated(x) for k, x in sides.items()}, args.rounds)
    own = seconds.pop("Lumora")
    fastest = min(seconds, key=seconds.__getitem__)
    return {
        "program": name,
        "held out": "yes" if name in HELD_OUT else "",
        "Lumora, ms": 1000 * own,
        "fastest peer": fastest,
        "peer, ms": 1000 * seconds[fastest],
        "speed": seconds[fastest] / own,
        "first call, s": first_call,
    }


def summary(rows: list[harness.Row]) -> list[harness.Row]:
    groups = {"all": PROGRAMS, "not held out": PROGRAMS.keys() - HELD_OUT, "held out": HELD_OUT}
    table: list[harness.Row] = []
    for title, names in (groups | KINDS).items():
        if speeds := [float(row["speed"] or 0) for row in rows if row["program"] in names]:
            means = {"geometric mean": geometric_mean(speeds), "lowest": min(speeds)}
            table.append({"programs": title, "count": len(speeds)} | means)
    return table


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--only", type=harness.some_of(PROGRAMS), default=list(PROGRAMS))
    parser.set_defaults(search=0, rounds=3)
    args = parser.parse_args()
    onnxruntime.disable_telemetry_events()
    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    rows = [race(name, args) for name in args.only]
    title = "Lumora's speed over the fastest peer's, in float32"
    harness.publish({title: rows, "Summary": summary(rows)}, args)


if __name__ == "__main__":
    main()
