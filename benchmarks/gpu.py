"""Lumora beside PyTorch on an NVIDIA GPU, with random weights. Each row is saved as it comes."""

import argparse
import json
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import gpu_kernels as kernels
import gpu_language as language
import gpu_search
import gpu_timings
import gpu_training
import harness
import lumora as lm
import thread_scaling
from gpu_setup import SETUPS, Measure

# Those that take longest to prepare come first, which is the order to start them in.
SECTIONS = ["training", "prefill", "launch", "sampling", "decode", "schedules", "threads"]
SECTIONS += ["softcap", "rollout", "search", "attention", "matmul"]
WIDTHS = ["bf16", "q8", "q4"]


class Case(NamedTuple):
    """Rows that are measured together. A failure costs one case, and no other."""

    section: str
    label: str
    table: str
    prepare: Callable[[], Measure]  # Cases may be prepared at the same time, in other processes.

    @property
    def name(self) -> str:
        return f"{self.section} {self.label}"


def cases(args: argparse.Namespace) -> list[Case]:
    """Those that are quick to measure come first, in case time runs out."""
    setup, found = SETUPS[args.device], list[Case]()
    shapes, masks = f"at the shapes of {setup.model}", {"plain": False, "causal": True}

    def add(name: str, table: str, prepare: Callable[..., Measure], *settings: Any) -> None:
        section, _, label = name.partition(" ")
        if section in args.only:
            found.append(Case(section, label, table, partial(prepare, args, *settings)))

    add("matmul bf16", "Matrix product in bfloat16, TFLOP/s", kernels.race, kernels.matmul)
    for mask, is_causal in masks.items():
        table = "Attention in bfloat16, TFLOP/s"
        for d in (128, 64):
            add(f"attention {mask} {d}", table, kernels.race, kernels.attention, d, is_causal)
        table = "Attention with a tanh soft cap in bfloat16, TFLOP/s"
        add(f"softcap {mask}", table, kernels.race, kernels.softcap, 128, is_causal)
    for length, activations, compiles in [
        (setup.depth, None, True),
        (setup.prompt, None, False),
        (setup.prompt, "float32", False),
    ]:
        table = f"Prefill of {length} tokens {shapes}, tokens/s"
        add(
            f"prefill {length} {activations or 'default'}",
            table,
            language.prefill,
            length,
            activations,
            compiles,
        )
    add("training GPT", "One AdamW step in float32, ms", gpu_training.training)
    for width in args.widths:
        tokens = f"{setup.decoded} tokens {shapes}, ms a token"
        add(f"decode {width}", f"Greedy decoding of {tokens}", language.decode, width)
        if width != "q8":
            add(f"sampling {width}", f"Sampling {tokens}", language.sampling, width)
            table = f"One decode step {shapes}, ms on the device"
            add(f"launch {width}", table, language.launch, width)
    for instances in setup.instances:
        table = f"{setup.steps} steps of CartPole under a 64 x 64 tanh policy, steps/s"
        add(f"rollout {instances}", table, gpu_training.rollout, instances)
    for kind in gpu_timings.PROGRAMS:
        add(f"schedules {kind}", "Random schedules, microseconds", gpu_timings.schedules, kind)
    for name in gpu_search.KERNELS:
        add(f"search {name}", "A short search, microseconds", gpu_search.search, name)
    for count in thread_scaling.counts():
        add(f"threads {count:02}", thread_scaling.title(), thread_scaling.prepare, count)
    return found


def parser() -> argparse.ArgumentParser:
    parser = harness.options(__doc__)
    add = parser.add_argument
    add("--device", choices=SETUPS, default="cuda", help="the emulator rehearses")
    add("--only", type=harness.some_of(SECTIONS), default=SECTIONS, help=",".join(SECTIONS))
    add("--widths", type=harness.some_of(WIDTHS), default=WIDTHS)
    add("--save", type=Path, metavar="FILE", help="append each row, as JSON")
    add("--timings", type=Path, metavar="FILE", help="append each schedule's features and time")
    return parser


def main() -> None:
    args = parser().parse_args()
    status = lm.devices()[args.device]
    if not status.usable:
        sys.exit(status.description)
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit("this PyTorch has no CUDA")
    tables: dict[str, list[harness.Row]] = {}
    failed = []
    for case in cases(args):
        try:
            for row in case.prepare()():
                tables.setdefault(case.table, []).append(row)
                line = json.dumps({"device": status.description, "table": case.table, **row})
                harness.progress(line)
                if args.save:
                    with args.save.open("a", encoding="utf-8") as file:
                        print(line, file=file)
        except (Exception, SystemExit):  # A case exits if the sides disagree.
            traceback.print_exc()
            failed.append(case.name)
    harness.publish(tables, args, status.description)
    if failed:
        sys.exit(f"these cases failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
