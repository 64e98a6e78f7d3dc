"""A training step of a small GPT on two ranks of one thread, against one, and against the model."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

import harness
import lumora as lm
import scaling_model as model
import training_models
from lumora import distributed, train
from lumora.distributed import Mesh, split

LAYERS, WIDTH, BATCH, CONTEXT, PARTS = 4, 256, 16, 256, 8
SPLITS = {"*.out_proj.weight": 1, "blocks.*.1.1.weight": 0}
MESHES = {"2 data": (2, 1, 1), "2 tensor": (1, 2, 1), "2 pipeline": (1, 1, 2)}


def timed(mesh: Mesh, call: Callable[[], Any], repeats: int = 3) -> float:
    """Every rank takes the same number of turns, and so this does not go by the clock."""
    times = []
    for _ in range(repeats):
        start = mesh.agree(None) or perf_counter()
        call()
        times.append(perf_counter() - start)
    return mesh.agree(median(times))


def link(mesh: Mesh) -> model.Link:
    def sums(x: lm.Tensor, rounds: int) -> lm.Tensor:
        for _ in range(rounds):
            total = lm.sum(split(x, tensor=0), axis=0)
            x = x * total
        return total

    compiled = lm.compile(sums, device=mesh, search=0)
    small, large = np.zeros((2, 16), np.float32), np.ones((2, 1 << 21), np.float32)
    latency = timed(mesh, partial(compiled, small, 64), 21) / 64
    return model.Link(latency, large[0].nbytes / timed(mesh, partial(compiled, large, 1), 21))


def main() -> None:
    parser = harness.options(__doc__)
    parser.set_defaults(threads=1)
    args = parser.parse_args()
    if "PMI_RANK" not in os.environ:
        launcher = Path(sys.executable).with_name("mpiexec")
        os.execv(launcher, [launcher, "-n", "2", sys.executable, *sys.argv])
    case = training_models.gpt(256, CONTEXT, WIDTH, 4, LAYERS, BATCH)
    given = case.loss, training_models.start(case), train.AdamW(1e-3)
    options = {"search": args.search, "threads": args.threads}
    meshes = {name: Mesh(*shape) for name, shape in MESHES.items()}
    parts, first = {name: 1 for name in meshes} | {"2 pipeline": PARTS}, meshes["2 data"]
    steps = {}
    for count in (1, PARTS):
        step = partial(train.Trainer(*given, accumulate=count, **options).step, *case.batch)
        steps[count] = step if first.rank == 0 else lambda: 0.0
    for name, mesh in meshes.items():
        own = {"mesh": mesh, "splits": SPLITS, "accumulate": parts[name]}
        steps[name] = partial(distributed.Trainer(*given, **own, **options).step, *case.batch)
    losses = first.agree({name: [float(step()), float(step())] for name, step in steps.items()})
    for name, found in losses.items():
        harness.require_agreement(name, found, losses[1], 1e-5)
    sent = {name: sum(mesh.usage().sent.values()) / 2 for name, mesh in meshes.items()}
    # Two busy cores may each be slower than one is alone. This is the most that two ranks can do.
    half = partial(train.Trainer(*given, **options).step, case.batch[0][: BATCH // 2])
    steps["halves"] = lambda: first.agree(float(half()))
    steps["halves"]()
    turns = [{x: timed(first, step) for x, step in steps.items()} for _ in range(args.rounds)]
    seconds, wire = {x: median(turn[x] for turn in turns) for x in steps}, link(meshes["2 tensor"])

    rows, size = [], sum(x.size for x in train.named_leaves(given[1]).values())
    for name, shape in MESHES.items():
        mesh, alone, tokens = model.Shape(*shape), seconds[parts[name]], BATCH * CONTEXT
        job = model.Job(size, LAYERS, WIDTH, tokens, tokens // mesh.data // parts[name])
        modelled = sum(model.seconds(job, mesh, alone, wire, wire).values())
        row = {"Ranks": name, "One rank, ms": 1000 * alone, "Two": 1000 * seconds[name]}
        row |= {"Modelled": 1000 * modelled, "Speed-up": alone / seconds[name]}
        traffic = sum(model.traffic(job, mesh).values())
        rows.append(row | {"Sent, MB": sent[name] / 1e6, "Modelled, MB": traffic / 1e6})
    measured = {"A round, us": 1e6 * wire.seconds, "Summing, GB/s": wire.bytes_per_second / 1e9}
    measured["Speed-up of two that exchange nothing"] = seconds[1] / seconds["halves"]
    if first.rank == 0:
        harness.publish({"One AdamW step": rows, "The machine": [measured]}, args)


if __name__ == "__main__":
    main()
