"""Lumora beside PyTorch on an NVIDIA GPU, with random weights. Each row is saved as it comes."""

import argparse
import json
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import harness
import lumora as lm
import training_models
import training_peers
from generation import SHORT_PROMPT, Side, lumora_side, time_decode, time_prompt
from gpu_models import TorchDecoder, lumora_model, random_weights
from lumora import nn, rl

SHAPES = "llama-3.2-1b"
CALLS, PROMPT, DECODED, DEPTH, TURNS = 20, 512, 128, 2048, 256
# Both sides round to bfloat16, in different places. With q4, activations are rounded to 8 bits.
TOLERANCE = {"results": 2e-2, "bf16": 2e-3, "q8": 2e-3, "q4": 1e-1}


def on_device(call: Callable[[], object]) -> harness.Turn:
    """A turn that gives the time of one of many calls in a row, between two events."""

    def turn() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        call()
        start.record()
        for _ in range(CALLS):
            call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / CALLS

    return turn


def medians(sides: dict[str, harness.Turn], rounds: int) -> dict[str, float]:
    """The sides take turns. The first round warms up."""
    times = [[turn() for turn in sides.values()] for _ in range(1 + rounds)][1:]
    return dict(zip(sides, map(statistics.median, zip(*times, strict=True)), strict=True))


def race(
    name: str,
    flops: float,
    function: Any,
    peers: dict[str, Any],
    args: argparse.Namespace,
    *shapes: Any,
) -> harness.Row:
    """The peer is the fastest of `peers`."""
    arrays = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]
    calls = {label: partial(peer, *arrays) for label, peer in peers.items()}
    ours = partial(lm.compile(function, device="cuda", search=args.search), *arrays)
    results = (x.float().cpu() for x in (torch.from_dlpack(ours()), next(iter(calls.values()))()))
    error = harness.require_agreement(name, *results, TOLERANCE["results"])
    seconds = medians({k: on_device(call) for k, call in (calls | {"": ours}).items()}, args.rounds)
    peer = min(peers, key=seconds.__getitem__)
    rates = {"Lumora": flops / seconds[""] / 1e12, "PyTorch": flops / seconds[peer] / 1e12}
    return {
        "case": name,
        **rates,
        "ratio": seconds[peer] / seconds[""],
        "peer": peer,
        "distance": error,
    }


def matmul(args: argparse.Namespace) -> Iterator[harness.Row]:
    n = 4096
    yield race(
        f"bfloat16, {n} cubed", 2 * n**3, lm.matmul, {"cuBLAS": torch.matmul}, args, (n, n), (n, n)
    )


def attention(args: argparse.Namespace) -> Iterator[harness.Row]:
    def fused(backend: SDPBackend, is_causal: bool, *qkv: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(*qkv, is_causal=is_causal)

    def written_out(is_causal: bool, q: lm.Tensor, k: lm.Tensor, v: lm.Tensor) -> lm.Tensor:
        """The scores stay in float32, as they do in the fused kernels."""
        scores = q.astype(lm.float32) @ k.astype(lm.float32).mT * q.shape[-1] ** -0.5
        if is_causal:
            scores = lm.where(lm.arange(n) <= lm.arange(n)[:, None], scores, -np.inf)
        return lm.softmax(scores, axis=-1).astype(v.dtype) @ v

    n = 4096
    backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
    for d, is_causal in ((128, False), (128, True), (64, False), (64, True)):
        name = f"{'causal' if is_causal else 'plain'}, 64 heads x {n} x {d}"
        peers = {label: partial(fused, backend, is_causal) for label, backend in backends.items()}
        flops = 4 * 64 * n * n * d / (1 + is_causal)
        yield race(name, flops, partial(written_out, is_causal), peers, args, *[(4, 16, n, d)] * 3)


def decode(args: argparse.Namespace) -> Iterator[harness.Row]:
    """Milliseconds a token, from Python. PyTorch runs in bfloat16 at every width."""
    ids = np.random.default_rng(0).integers(100_000, size=DEPTH).tolist()
    for width in args.widths:
        weights = random_weights(SHAPES, width)
        model = lumora_model(SHAPES, weights, search=args.search)
        exact = TorchDecoder(SHAPES, weights, torch.float32, SHORT_PROMPT + 1)
        short = ids[:SHORT_PROMPT]
        list(model.generate(short, max_tokens=1))
        # With the prompt in its cache, this is one step of decoding.
        logits = model.next_logits(ids[: SHORT_PROMPT + 1])[None]
        expected = exact.prompt(ids[: SHORT_PROMPT + 1]).cpu()
        error = harness.require_agreement(width, logits, expected, TOLERANCE[width])
        for start in (short, ids):
            peer = TorchDecoder(SHAPES, weights, torch.bfloat16, len(start) + DECODED + 8)
            sides = {"Lumora": lumora_side(model), "PyTorch": Side(lambda: None, peer.generate)}
            turns = {
                name: partial(time_decode, side, start, DECODED) for name, side in sides.items()
            }
            each = {name: 1000 * x / DECODED for name, x in medians(turns, args.rounds).items()}
            rate = model.cost(1, len(start) + DECODED // 2).bytes / each["Lumora"] / 1e6
            ratio = each["PyTorch"] / each["Lumora"]
            case = f"{width} at depth {len(start)}"
            yield {"case": case, **each, "ratio": ratio, "GB/s": rate, "distance": error}


def prompt(args: argparse.Namespace) -> Iterator[harness.Row]:
    """Tokens a second. PyTorch runs eagerly, in bfloat16."""
    ids = np.random.default_rng(0).integers(100_000, size=PROMPT).tolist()
    weights = random_weights(SHAPES, "bf16")
    peer = TorchDecoder(SHAPES, weights, torch.bfloat16, PROMPT)
    for activations in ("bfloat16", "float32"):
        model = lumora_model(SHAPES, weights, activations, search=args.search)
        sides = {"Lumora": lumora_side(model), "PyTorch": Side(lambda: None, peer.generate)}
        turns = {name: partial(time_prompt, side, ids) for name, side in sides.items()}
        rates = {name: PROMPT / x for name, x in medians(turns, args.rounds).items()}
        yield {
            "case": f"{activations} activations",
            **rates,
            "ratio": rates["Lumora"] / rates["PyTorch"],
        }


def training(args: argparse.Namespace) -> Iterator[harness.Row]:
    """Milliseconds a step. The peer is PyTorch eager, with fused attention and a fused AdamW."""
    case = training_models.gpt()
    batch = [torch.from_numpy(x).cuda() for x in case.batch]
    trainer = training_models.trainer(case, device="cuda", search=args.search)
    peer = training_peers.stepper(training_models.twin(case, trainer.params).cuda())
    steps = {"Lumora": partial(trainer.step, *batch), "PyTorch": partial(peer, *batch)}
    losses = ([float(step()) for _ in range(3)] for step in steps.values())
    error = harness.require_agreement("training", *losses, 1e-4)
    seconds = medians({name: on_device(step) for name, step in steps.items()}, args.rounds)
    yield {
        "case": "GPT, 4 layers, 256 wide, 8 x 256 tokens",
        **{name: 1000 * x for name, x in seconds.items()},
        "ratio": seconds["PyTorch"] / seconds["Lumora"],
        "distance": error,
    }


def rollout(args: argparse.Namespace) -> Iterator[harness.Row]:
    """There is no peer. The first step of every instance is held against the interpreter's."""
    environment, key = rl.CartPole(), lm.random.key(0)
    network = nn.Sequential(nn.Linear(4, 64), lm.tanh, nn.Linear(64, 64), lm.tanh, nn.Linear(64, 2))
    params = network.init(key)

    def policy(observation: lm.Tensor, key: lm.Tensor) -> lm.Tensor:
        return lm.random.categorical(key, network(params, observation))

    def run(key: lm.Tensor, instances: int, steps: int) -> rl.Transitions:
        start_key, key = lm.random.split(key)
        episodes = rl.start(environment, start_key, instances)
        return rl.rollout(environment, policy, episodes, key, steps)[1]

    for instances in (256, 4096):
        ours = partial(lm.compile(run, device="cuda", search=args.search), key, instances, TURNS)
        expected = lm.compile(run, device="reference")(key, instances, 2).observation[1]
        error = harness.require_agreement("rollout", ours().observation[1], expected, 1e-4)
        seconds = medians({"": on_device(ours)}, args.rounds)[""]
        rate = instances * TURNS / seconds
        yield {"case": f"{instances} instances", "Lumora": rate, "distance": error}


SECTIONS = {
    "matmul": ("Matrix product, TFLOP/s", matmul),
    "attention": ("Attention in bfloat16, TFLOP/s", attention),
    "decode": (f"Decoding {DECODED} tokens at the shapes of {SHAPES}, ms a token", decode),
    "prompt": (f"A prompt of {PROMPT} at the shapes of {SHAPES}, tokens/s", prompt),
    "training": ("One AdamW step in float32, ms", training),
    "rollout": (f"{TURNS} steps of CartPole under a 64 x 64 tanh policy, steps/s", rollout),
}


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--only", type=harness.some_of(SECTIONS), default=list(SECTIONS))
    widths = ["bf16", "q8", "q4"]
    parser.add_argument("--widths", type=harness.some_of(widths), default=widths)
    parser.add_argument("--save", type=Path, metavar="FILE", help="append each row, as JSON")
    args = parser.parse_args()
    status = lm.devices()["cuda"]
    if not status.usable or not torch.cuda.is_available():
        parser.exit(1, f"{'this PyTorch has no CUDA' if status.usable else status.description}\n")
    tables: dict[str, list[harness.Row]] = {}
    for title, section in map(SECTIONS.get, args.only):
        for row in section(args):
            tables.setdefault(title, []).append(row)
            line = json.dumps({"device": status.description, "table": title, **row})
            harness.progress(line)
            if args.save:
                with args.save.open("a", encoding="utf-8") as file:
                    print(line, file=file)
    harness.publish(tables, args, status.description)


if __name__ == "__main__":
    main()
