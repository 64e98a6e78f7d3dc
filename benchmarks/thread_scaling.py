"""The CPU back end at 1 to 16 threads, beside PyTorch eager at the same number."""

import argparse
import os
import time
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
from torch.nn.functional import scaled_dot_product_attention

import harness
import lumora as lm
from attention import HEAD_SIZE, operands
from attention_variants import plain
from generation import SHORT_PROMPT, Side, lumora_side, time_decode, time_prompt
from gpu_language import TOLERANCE
from gpu_models import lumora_model, random_ids, random_weights
from gpu_setup import Measure, Rows, against_fastest, medians
from torch_decoder import TorchDecoder

COUNTS = (1, 2, 4, 8, 16)
SIDE, HEADS, LENGTH = 1536, 16, 1024
LLAMA = {
    "vocab_size": 32_000,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "head_dim": 64,
}
PROMPT, DECODED = 128, 8
# Shorter than the harness's, for a machine whose time is scarce. The idle workers of GNU OpenMP,
# which PyTorch uses on Linux, spin for only a few milliseconds.
PAUSE_SECONDS, TURN_SECONDS = 0.03, 0.05
Races = dict[str, tuple[dict[str, harness.Turn], float]]  # The sides, and their distance.


def counts() -> list[int]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return [count for count in COUNTS if count <= (cores or 1)]


def title() -> str:
    cores = f"{psutil.cpu_count(logical=False)} cores, {psutil.cpu_count()} hardware threads"
    return f"The CPU back end on {harness.processor()} ({cores}), ms"


def kernel_races(options: dict[str, Any]) -> Races:
    def race(function: Any, peer: Any, arrays: list[np.ndarray]) -> Any:
        ours = partial(lm.compile(function, **options), *arrays)
        theirs = partial(peer, *map(torch.from_numpy, arrays))
        error = harness.require_agreement(peer.__name__, ours(), theirs())
        sides = {"Lumora": ours, "float32": theirs}
        return {name: harness.repeated(x, TURN_SECONDS) for name, x in sides.items()}, error

    generator = torch.Generator().manual_seed(0)
    factors = [torch.randn(SIDE, SIDE, generator=generator).numpy() for _ in "ab"]
    return {
        f"product, {SIDE} cubed": race(lm.matmul, torch.matmul, factors),
        f"attention, {HEADS} x {LENGTH} x {HEAD_SIZE}": race(
            partial(plain, lm), scaled_dot_product_attention, operands(HEADS, LENGTH)
        ),
    }


def llama_races(options: dict[str, Any]) -> Races:
    """Lumora has bfloat16 weights and float32 activations. PyTorch has both in one type."""
    weights, ids = random_weights(LLAMA, "bf16"), random_ids(LLAMA, PROMPT)
    model = lumora_model(LLAMA, weights, **options)
    peers = {
        name: partial(TorchDecoder, LLAMA, weights, getattr(torch, name), device="cpu")
        for name in ("float32", "bfloat16")
    }

    def distance(count: int) -> float:
        expected = peers["float32"](count).prefill(count)(ids[:count])
        found = model.next_logits(ids[:count])[None]
        return harness.require_agreement("Llama", found, expected, TOLERANCE["bf16"])

    def sides(context: int) -> dict[str, Side]:
        theirs = {name: Side(lambda: None, peer(context).generate) for name, peer in peers.items()}
        return {"Lumora": lumora_side(model)} | theirs

    def decode(side: Side) -> float:
        return time_decode(side, ids[:SHORT_PROMPT], DECODED) / DECODED

    prefill_error = distance(PROMPT)
    decode_error = distance(SHORT_PROMPT + 1)  # All but its last token are now in the cache.
    decoding = {x: partial(decode, side) for x, side in sides(SHORT_PROMPT + DECODED).items()}
    prefill = {x: partial(time_prompt, side, ids) for x, side in sides(PROMPT).items()}
    return {
        "100M Llama, a decoded token": (decoding, decode_error),
        f"100M Llama, prefill of {PROMPT}": (prefill, prefill_error),
    }


def after_a_pause(turn: harness.Turn) -> float:
    time.sleep(PAUSE_SECONDS)
    return turn()


def prepare(args: argparse.Namespace, threads: int) -> Measure:
    options = {"threads": threads, "search": args.search}
    races = kernel_races(options) | llama_races(options)

    def measure() -> Rows:
        usual = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            for name, (sides, error) in races.items():
                turns = {side: partial(after_a_pause, turn) for side, turn in sides.items()}
                seconds = medians(turns, args.rounds)
                fastest = against_fastest(seconds)
                row = {"case": name, "threads": threads, "Lumora": 1000 * seconds["Lumora"]}
                row["PyTorch"] = 1000 * seconds[str(fastest["peer"])]
                yield row | fastest | {"distance": error}
        finally:
            torch.set_num_threads(usual)

    return measure


def main() -> None:
    parser = harness.options(__doc__)
    parser.set_defaults(threads=COUNTS[-1])  # Here it is the most that are tried.
    args = parser.parse_args()
    rows = [row for count in counts() if count <= args.threads for row in prepare(args, count)()]
    harness.publish({title(): sorted(rows, key=lambda row: row["case"])}, args, harness.processor())


if __name__ == "__main__":
    main()
