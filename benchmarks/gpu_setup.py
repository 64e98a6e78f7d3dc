"""What the GPU benchmarks share: their sizes, their two stages, and timing on the device."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

import harness
from random_checkpoints import SHAPES

Rows = Iterator[harness.Row]
Measure = Callable[[], Rows]
"""What preparing a benchmark gives. Only this needs an idle machine, so it compiles nothing."""


class Setup(NamedTuple):
    """Where PyTorch runs, and the size of each benchmark."""

    peer_device: str
    calls: int  # In one timed turn.
    length: int  # Of a matrix's sides, and of attention's sequence.
    heads: tuple[int, int]  # Sequences, and heads in each.
    model: str
    shapes: dict[str, int]
    prompt: int
    decoded: int
    depth: int  # Of a long context, and so the length of a long prefill.
    gpt: dict[str, int]
    instances: tuple[int, ...]
    steps: int
    search_seconds: float
    schedules: int  # Random ones for each kernel.


SETUPS = {
    "cuda": Setup(
        peer_device="cuda",
        calls=20,
        length=4096,
        heads=(4, 16),
        model="llama-3.2-1b",
        shapes=SHAPES["llama-3.2-1b"],
        prompt=512,
        decoded=128,
        depth=2048,
        gpt={"layers": 4, "width": 256, "batch": 8, "context": 256},
        instances=(256, 4096),
        steps=256,
        search_seconds=20,
        schedules=12,
    ),
    # A rehearsal: it shows that each benchmark runs and agrees. Its figures mean nothing.
    "cuda-emulator": Setup(
        peer_device="cpu",
        calls=1,
        length=64,
        heads=(1, 2),
        model="a tiny Llama",
        shapes={
            "vocab_size": 256,
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 32,
        },
        prompt=12,
        decoded=2,
        depth=16,
        gpt={"layers": 1, "width": 16, "batch": 2, "context": 8},
        instances=(8,),
        steps=4,
        search_seconds=4,
        schedules=3,
    ),
}


def lumora_options(args: argparse.Namespace) -> dict[str, Any]:
    return {"device": args.device, "search": args.search}


def on_device(call: Callable[[], object], setup: Setup) -> harness.Turn:
    """A turn that gives the time of one of many calls in a row, between two events."""

    def calls() -> None:
        for _ in range(setup.calls):
            call()

    return lambda: between_events(calls, setup, ahead=call) / setup.calls


def between_events(call: Callable[[], object], setup: Setup, ahead: Callable[[], object]) -> float:
    """`ahead` queues work that is not timed, during which the host gets as far as its launch."""
    if setup.peer_device == "cpu":
        began = time.perf_counter()
        call()
        return time.perf_counter() - began
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    ahead()
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def warm_up(sides: Mapping[str, harness.Turn]) -> None:
    """A first turn may compile, or capture a CUDA graph."""
    for turn in sides.values():
        turn()


def medians(sides: Mapping[str, harness.Turn], rounds: int) -> dict[str, float]:
    """The sides take turns. The first round wakes the device, and does not count."""
    times = [[turn() for turn in sides.values()] for _ in range(1 + rounds)][1:]
    return dict(zip(sides, map(statistics.median, zip(*times, strict=True)), strict=True))


def against_fastest(seconds: Mapping[str, float]) -> harness.Row:
    """The fastest side other than Lumora, and its time over Lumora's."""
    peer = min(seconds.keys() - {"Lumora"}, key=seconds.__getitem__)
    return {"ratio": seconds[peer] / seconds["Lumora"], "peer": peer}
