"""A model of a transformer's training step on a mesh. Run by itself, it prints a projection."""

from itertools import product
from math import ceil, log2
from typing import NamedTuple

import harness

FLOAT = 4
STATE_FLOATS = 5  # A weight, two moments, a part's gradient, and the sum of those.


class Job(NamedTuple):
    parameters: float
    layers: int
    width: int
    tokens: int  # Of a whole batch.
    part_tokens: int  # Of one part of it, on one data rank.


class Link(NamedTuple):
    """`seconds` is for a round of exchanges, with the launch after it."""

    seconds: float
    bytes_per_second: float

    def summing(self, nbytes: float, rounds: float, ranks: int) -> float:
        share = 2 * (ranks - 1) / ranks
        return rounds * self.seconds * log2(ranks) + share * nbytes / self.bytes_per_second


class Shape(NamedTuple):
    data: int
    tensor: int
    pipeline: int


def traffic(job: Job, mesh: Shape) -> dict[str, float]:
    """The bytes that one rank puts in along each axis. A middle stage sends both ways."""
    activations = FLOAT * job.width * job.tokens / mesh.data
    return {
        "data": FLOAT * job.parameters / (mesh.tensor * mesh.pipeline) * (mesh.data > 1),
        "tensor": 4 * job.layers / mesh.pipeline * activations * (mesh.tensor > 1),
        "pipeline": min(mesh.pipeline - 1, 2) * activations,
    }


def seconds(job: Job, mesh: Shape, alone: float, near: Link, far: Link) -> dict[str, float]:
    """`alone` is the step on one rank. Tensor ranks have the `near` link. Nothing overlaps."""
    parts, sent = job.tokens / mesh.data / job.part_tokens, traffic(job, mesh)
    rounds = 4 * job.layers / mesh.pipeline * parts
    busy = {
        "compute": alone / (mesh.data * mesh.tensor * mesh.pipeline),
        "tensor": near.summing(sent["tensor"], rounds, mesh.tensor),
        "pipeline": sent["pipeline"] / far.bytes_per_second + 2 * parts * far.seconds,
    }
    idle = sum(busy.values()) * (mesh.pipeline - 1) / parts
    return busy | {"idle stages": idle, "data": far.summing(sent["data"], 2, mesh.data)}


def memory(job: Job, mesh: Shape) -> float:
    """Of the first stage, which keeps the activations of one part for each stage."""
    state = STATE_FLOATS * job.parameters / (mesh.tensor * mesh.pipeline)
    return FLOAT * (state + job.layers * job.part_tokens * job.width * (4 + 12 / mesh.tensor))


LLAMA_70B = Job(70.6e9, 80, 8192, 2048 * 2048, 2048)
# The product's rate was measured on an H100. The links' rates are the data sheets' NVLink and
# 400 Gb/s InfiniBand, in one direction. Their latency is assumed: each round returns to Python.
FLOPS, MEMORY, PER_MACHINE = 680e12, 80e9, 8
NVLINK, INFINIBAND = Link(0.22e-3, 450e9), Link(0.22e-3, 50e9)


def projection(gpus: int, job: Job = LLAMA_70B) -> harness.Row:
    alone = 6 * job.parameters * job.tokens / FLOPS
    sizes = [2**n for n in range(ceil(log2(gpus)) + 1)]
    meshes = [
        Shape(gpus // (tensor * stages), tensor, stages)
        for tensor, stages in product(sizes, sizes)
        if tensor <= PER_MACHINE and tensor * stages <= gpus and job.layers % stages == 0
    ]
    fitting = [x for x in meshes if memory(job, x) <= MEMORY]
    times = {x: seconds(job, x, alone, NVLINK, INFINIBAND) for x in fitting}
    best = min(
        meshes, key=lambda x: (sum(times[x].values()) if x in times else 1e99, memory(job, x))
    )
    row = {"GPUs": gpus, "Data x tensor x pipeline": " x ".join(map(str, best))}
    row["GB a GPU"] = memory(job, best) / 1e9
    if best not in times:
        return row | {"Tokens/s": None, "Computing, %": None, "Largest loss": "it does not fit"}
    total, compute = sum(times[best].values()), times[best].pop("compute")
    row |= {"Tokens/s": job.tokens / total, "Computing, %": 100 * compute / total}
    return row | {"Largest loss": max(times[best], key=times[best].get)}


if __name__ == "__main__":
    rows = [projection(2**n) for n in range(3, 10)]
    args = harness.options(__doc__, timed=False).parse_args()
    harness.publish({"Projected, not measured": rows}, args, "H100")
