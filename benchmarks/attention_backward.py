"""Both passes of attention written as plain maths, against Inductor and PyTorch's fused kernel."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import dropout, scaled_dot_product_attention

import harness
import lumora as lm
from attention_variants import VARIANTS, scores

CASES, RATE, HEAD_SIZE = ["plain", "capped", "dropout"], 0.1, 64


def operands(heads: int, length: int) -> list[torch.Tensor]:
    """Queries, keys, values, and the result's gradient."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(1, heads, length, HEAD_SIZE, generator=generator) for _ in range(4)]


def in_torch(name: str) -> Callable[..., torch.Tensor]:
    if name == "dropout":
        return lambda q, k, v: dropout(scores(q, k).softmax(-1), RATE) @ v
    return partial(VARIANTS[name], torch)


def native(name: str, args: argparse.Namespace) -> Any:
    def attention(key: Any, q: Any, k: Any, v: Any) -> Any:
        if name != "dropout":
            return VARIANTS[name](lm, q, k, v)
        weights = lm.softmax(scores(q, k))
        return lm.where(lm.random.bernoulli(key, RATE, weights.shape), 0, weights / (1 - RATE)) @ v

    def both(key: Any, q: Any, k: Any, v: Any, gradient: Any) -> Any:
        result, pullback = lm.train.vjp(partial(attention, key), q, k, v)
        return result, *pullback(gradient)

    return lm.compile(both, search=args.search, threads=args.threads)


def through_torch(name: str, args: argparse.Namespace) -> Any:
    options = {"search": args.search, "threads": args.threads}
    return torch.compile(in_torch(name), backend="lumora", dynamic=False, options=options)


def both_passes(attention: Any, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    inputs = [x.detach().requires_grad_() for x in tensors[:3]]
    result = attention(*inputs)
    return [result.detach(), *torch.autograd.grad(result, inputs, tensors[3])]


def speed_row(name: str, args: argparse.Namespace) -> harness.Row:
    tensors = operands(args.heads, args.length)
    functions = {
        "torch.compile": through_torch(name, args),
        "Inductor": torch.compile(in_torch(name), fullgraph=True, dynamic=False),
    }
    if name == "plain":
        functions["Fused kernel"] = scaled_dot_product_attention
    calls = {"lumora.train": partial(native(name, args), lm.random.key(0), *tensors)}
    calls |= {side: partial(both_passes, f, tensors) for side, f in functions.items()}
    if name != "dropout":  # There each side draws its own mask.
        expected = calls["Inductor"]()
        for side, call in calls.items():
            for found, wanted in zip(call(), expected, strict=True):
                harness.require_agreement(f"{name}, {side}", found, wanted)
    seconds = harness.in_turns(
        {side: harness.repeated(f) for side, f in calls.items()}, args.rounds
    )
    row: harness.Row = {"Variant": name}
    for side in ("lumora.train", "torch.compile", "Inductor", "Fused kernel"):
        row[f"{side}, ms"] = seconds[side] * 1e3 if side in seconds else None
    fused = seconds.get("Fused kernel")
    return row | {
        "Inductor / torch.compile": seconds["Inductor"] / seconds["torch.compile"],
        **{f"Fused / {x}": fused and fused / seconds[x] for x in ("lumora.train", "torch.compile")},
    }


def memory_row(name: str, length: int, args: argparse.Namespace) -> harness.Row:
    torch.compiler.reset()
    tensors, saved = operands(args.heads, length), []

    def note(x: torch.Tensor) -> torch.Tensor:
        saved.append(x.nbytes)
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        reports = lm.torch.reports(both_passes, through_torch(name, args), tensors)
    alone = native(name, args).report(lm.random.key(0), *tensors)
    return {
        "Variant": name,
        "Length": length,
        "lumora.train scratch, MB": alone.scratch_bytes / 1e6,
        "torch.compile saved, MB": sum(saved) / 1e6,
        "torch.compile scratch, MB": sum(report.scratch_bytes for report in reports) / 1e6,
    }


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--cases", type=harness.some_of(CASES), default=CASES)
    parser.add_argument("--heads", type=harness.positive, default=8)
    parser.add_argument("--length", type=harness.positive, default=2048)
    parser.add_argument(
        "--memory-lengths", type=harness.positive, nargs="+", default=[1024, 2048, 4096, 8192]
    )
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    speed = [speed_row(name, args) for name in args.cases]
    memory = [memory_row(name, n, args) for name in args.cases for n in args.memory_lengths]
    title = f"Forward and backward, {args.heads} heads x {args.length} x {HEAD_SIZE}"
    harness.publish({title: speed, "Lumora's memory": memory}, args)


if __name__ == "__main__":
    main()
