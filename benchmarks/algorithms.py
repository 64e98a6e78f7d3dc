"""What the laws of algebra gain, through `torch.compile` with freezing.

The peers are eager PyTorch and Inductor with freezing, on the same plain code. Lumora also runs
each program with its law taken out, and the cheap form that `algorithm_programs.py` has by hand.
"""

import argparse
import copy
import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

import algorithm_programs as programs
import harness
import lumora.torch
from attention_backward import both_passes
from lumora.compiler.laws import apply
from suite_programs import Function

LAW_OF = {name: law for law, own in programs.PROGRAMS.items() for name in own}
ATTENTIONS = {
    "linear attention": (programs.linear_attention, programs.chunked_linear_attention),
    "with a decay": (programs.retention, programs.chunked_retention),
}
LENGTHS = (8192, 81_920)


def ours(model: Any, args: argparse.Namespace, **more: Any) -> Any:
    options = {"search": args.search, "threads": args.threads, **more}
    return torch.compile(model, backend="lumora", fullgraph=True, dynamic=False, options=options)


def without_law(law: str, call: Callable[[], Any]) -> Callable[[], Any]:
    """It needs a cache of its own, since the cache does not know that a law is missing."""
    others = tuple(x for x in apply.LAWS if x.name != law)
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict(os.environ, LUMORA_CACHE=folder),
        patch.object(apply, "LAWS", others),
    ):
        call()
    return call


@torch.no_grad()
def race(name: str, args: argparse.Namespace) -> harness.Row:
    harness.progress(name)
    torch.compiler.reset()
    torch.manual_seed(0)
    law = LAW_OF[name]
    make, shapes, by_hand = programs.PROGRAMS[law][name]
    model, inputs = make().eval().requires_grad_(False), [torch.randn(x) for x in shapes]
    # Dynamo would give the same module with the same options the same program.
    same_model = Function(lambda *inputs: same_model.model(*inputs))
    same_model.model = model
    sides = {
        "Lumora": partial(ours(model, args, freezing=True), *inputs),
        "without": without_law(law, partial(ours(same_model, args, freezing=True), *inputs)),
        "eager": partial(model, *inputs),
        "Inductor": partial(torch.compile(model, fullgraph=True), *inputs),
    }
    if by_hand:
        cheap = Function(lambda *inputs: by_hand(cheap.model, *inputs))
        cheap.model = model
        sides["by hand"] = partial(ours(cheap, args, freezing=True), *inputs)
    with torch._inductor.config.patch(freezing=True):
        sides["Inductor"]()
    expected = copy.deepcopy(model).double()(*(x.double() for x in inputs))
    errors = {
        side: harness.require_agreement(f"{name}, {side}", call(), expected, 1e-4)
        for side, call in sides.items()
    }
    (report,) = lumora.torch.reports(sides["Lumora"])
    if any(x.law == law for x in lumora.torch.reports(sides["without"])[0].laws):
        raise SystemExit(f"{name}: the law was not taken out")
    seconds = harness.in_turns({k: harness.repeated(x) for k, x in sides.items()}, args.rounds)
    own = seconds["Lumora"]
    return {
        "program": name,
        "found": ", ".join(dict.fromkeys(f"{x.law} ({x.algorithm})" for x in report.laws)),
        "Lumora, ms": 1000 * own,
        "speed over the faster peer": min(seconds["eager"], seconds["Inductor"]) / own,
        "the same without the law": min(seconds["eager"], seconds["Inductor"]) / seconds["without"],
        "time over by hand": own / seconds["by hand"] if by_hand else None,
        "error": f"{errors['Lumora']:.0e}",
        "error without": f"{errors['without']:.0e}",
    }


def scaling(name: str, has_backward: bool, args: argparse.Namespace) -> harness.Row:
    harness.progress(name)
    torch.compiler.reset()
    plain, chunked = ATTENTIONS[name]

    def call_of(function: Any, length: int) -> Callable[[], Any]:
        torch.manual_seed(0)
        tensors = [torch.randn(programs.sequence(length)[0]) for _ in range(4)]
        if has_backward:
            return partial(both_passes, function, tensors)
        return lambda: [function(*tensors[:3])]

    sides = {str(length): call_of(ours(plain, args), length) for length in LENGTHS}
    short, long = sides
    memory = {
        side: sum(report.scratch_bytes for report in lumora.torch.reports(call))
        for side, call in sides.items()
    }
    sides["eager"] = call_of(chunked, LENGTHS[0])
    sides["Inductor"] = call_of(torch.compile(chunked, fullgraph=True), LENGTHS[0])
    for found, wanted in zip(sides[short](), sides["eager"](), strict=True):
        harness.require_agreement(name, found, wanted, 1e-4)
    seconds = harness.in_turns({k: harness.repeated(x) for k, x in sides.items()}, args.rounds)
    return {
        "program": name,
        "passes": "both" if has_backward else "forward",
        f"{LENGTHS[0]:,} tokens, ms": 1000 * seconds[short],
        "speed over PyTorch's chunks": min(seconds["eager"], seconds["Inductor"]) / seconds[short],
        "10x the length: time": seconds[long] / seconds[short],
        "10x the length: scratch": memory[long] / memory[short],
    }


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--only", type=harness.some_of([*LAW_OF, "scaling"]))
    parser.set_defaults(only=[*LAW_OF, "scaling"], rounds=3)
    args, tables = parser.parse_args(), {}
    torch.set_num_threads(args.threads)
    if rows := [race(name, args) for name in args.only if name in LAW_OF]:
        tables["Each law's programs, in float32. Errors are against float64"] = rows
    if "scaling" in args.only:
        rows = [scaling(name, x, args) for name in ATTENTIONS for x in (False, True)]
        tables[f"From the quadratic form, {programs.HEADS} heads of {programs.HEAD_SIZE}"] = rows
    harness.publish(tables, args)


if __name__ == "__main__":
    main()
