"""Attention written as plain maths, against PyTorch's fused kernel, Inductor and FlexAttention."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import harness
import lumora as lm
from attention_variants import VARIANTS, flex_forms

HEAD_SIZE = 64
CASES = [*VARIANTS, "scratch"]


def operands(heads: int, length: int) -> list[np.ndarray]:
    # PyTorch takes its fused kernel only when there is a batch axis. It also allocates them, as
    # its kernels like their operands aligned to cache lines.
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(1, heads, length, HEAD_SIZE, generator=generator).numpy() for _ in "qkv"]


def ours(name: str, args: argparse.Namespace) -> Any:
    return lm.compile(partial(VARIANTS[name], lm), search=args.search, threads=args.threads)


def peers(name: str, heads: int, length: int) -> dict[str, Callable[..., torch.Tensor]]:
    """The best that PyTorch offers for a variant."""
    if name in ("plain", "causal"):
        return {"fused kernel": partial(scaled_dot_product_attention, is_causal=name == "causal")}
    inductor = partial(torch.compile, fullgraph=True, dynamic=False)
    found = {"Inductor": inductor(partial(VARIANTS[name], torch))}
    if form := flex_forms(heads).get(name):
        mask = form.mask_mod and create_block_mask(form.mask_mod, None, None, length, length, "cpu")
        flex = inductor(flex_attention)
        found["FlexAttention"] = partial(flex, score_mod=form.score_mod, block_mask=mask)
    return found


def speed_rows(name: str, args: argparse.Namespace) -> list[harness.Row]:
    arrays = operands(args.heads, args.length)
    tensors = [torch.from_numpy(array) for array in arrays]
    compiled = ours(name, args)
    sides, errors = {"Lumora": harness.repeated(lambda: np.asarray(compiled(*arrays)))}, {}
    for peer, function in peers(name, args.heads, args.length).items():
        call = partial(function, *tensors)
        errors[peer] = harness.require_agreement(f"{name}, {peer}", compiled(*arrays), call())
        sides[peer] = harness.repeated(call)
    seconds = harness.in_turns(sides, args.rounds)
    return [
        {
            "Variant": name,
            "Peer": peer,
            "Lumora, ms": seconds["Lumora"] * 1e3,
            "Peer, ms": seconds[peer] * 1e3,
            "Ratio": seconds[peer] / seconds["Lumora"],
            "Difference": error,
        }
        for peer, error in errors.items()
    ]


def scratch_row(heads: int, length: int, args: argparse.Namespace) -> harness.Row:
    arrays, compiled = operands(heads, length), ours("plain", args)
    expected = scaled_dot_product_attention(*map(torch.from_numpy, arrays))
    error = harness.require_agreement(f"{length} positions", compiled(*arrays), expected)
    return {
        "Heads": heads,
        "Positions": length,
        "Scratch, MB": compiled.report(*arrays).scratch_bytes / 1e6,
        "All scores, MB": heads * length**2 * 4 / 1e6,
        "Difference": error,
    }


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--only", type=harness.some_of(CASES), default=CASES, help=",".join(CASES))
    parser.add_argument("--heads", type=harness.positive, default=8, help="(default: 8)")
    parser.add_argument("--length", type=harness.positive, default=2048, help="(default: 2048)")
    args = parser.parse_args()
    heads, length = args.heads, args.length
    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)

    tables: dict[str, list[harness.Row]] = {}
    title = f"Attention in float32, {heads} x {length} x {HEAD_SIZE}, PyTorch {torch.__version__}"
    for name in args.only:
        harness.progress(f"attention: {name}")
        if name == "scratch":
            shapes = [(heads, -(-length // part)) for part in (4, 2, 1)] + [(1, heads * length)]
            tables["Memory of plain attention"] = [scratch_row(*shape, args) for shape in shapes]
        else:
            tables.setdefault(title, []).extend(speed_rows(name, args))
    harness.publish(tables, args)


if __name__ == "__main__":
    main()
