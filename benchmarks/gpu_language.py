"""A Llama of random weights on the GPU: decoding, sampling, the ways to launch, and prefill."""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import harness
import lumora as lm
from generation import SHORT_PROMPT, Side, lumora_side, time_decode, time_prompt
from gpu_models import Weights, lumora_model, random_ids, random_weights
from gpu_setup import (
    SETUPS,
    Measure,
    Rows,
    Setup,
    against_fastest,
    between_events,
    lumora_options,
    medians,
    warm_up,
)
from lumora.backends.cuda import tuning
from lumora.models.model import Model
from torch_decoder import Sampling, TorchDecoder

# From float32. Lumora's cache is in float16, and q8 and q4 round activations to 8 bits.
TOLERANCE = {"bf16": 2e-3, "q8": 1e-1, "q4": 1e-1}
# A prefill may be this many times as far from float32 as PyTorch's own in bfloat16 is.
PREFILL_ERROR_RATIO = 2
PEER_TOLERANCE = 1e-1  # PyTorch in bfloat16 rounds every activation, and the residual stream too.
SAMPLING = Sampling(temperature=0.8, top_k=50, top_p=0.95)
CHECKED_TOKENS = 8
HEAD_START_CYCLES = 2_000_000  # About a millisecond, which is longer than Python needs to launch.


def exact_logits(setup: Setup, weights: Weights, ids: list[int]) -> torch.Tensor:
    """PyTorch's, in float32 and with a mask, so by another route than any side that is timed."""
    decoder = TorchDecoder(setup.shapes, weights, torch.float32, len(ids), setup.peer_device)
    return decoder.logits(decoder.tensor(ids), decoder.places).cpu()


def decode_distance(model: Model, setup: Setup, weights: Weights, width: str) -> float:
    ids = random_ids(setup.shapes, SHORT_PROMPT + 1)
    list(model.generate(ids[:-1], max_tokens=1))
    logits = model.next_logits(ids)[None]  # With the prompt in its cache, this is one decode step.
    expected = exact_logits(setup, weights, ids)
    return harness.require_agreement(width, logits, expected, TOLERANCE[width])


def require_likely_tokens(model: Model, side: Side, ids: list[int]) -> None:
    """The sides' tokens soon differ, so Lumora's are held against its own checked logits."""
    drawn = list(side.generate(ids, max_tokens=CHECKED_TOKENS))
    for i, token in enumerate(drawn):
        logits = model.next_logits(ids + drawn[:i])
        if (rank := np.count_nonzero(logits > logits[token])) >= SAMPLING.top_k:
            sys.exit(f"{rank} tokens were likelier than one that Lumora chose")


def time_from_empty(side: Side, ids: list[int], count: int) -> float:
    """With its prompt cached, the first token could share a launch with those that are timed."""
    side.reset()
    return time_decode(side, ids, count)


def decoding_turns(
    setup: Setup, model: Side, weights: Weights, depth: int, sampling: Sampling | None = None
) -> dict[str, harness.Turn]:
    """PyTorch replays eager operations from a CUDA graph, in bfloat16 at every width."""
    ids, count = random_ids(setup.shapes, depth), setup.decoded
    peer = TorchDecoder(
        setup.shapes, weights, torch.bfloat16, depth + count + 8, setup.peer_device, sampling
    )
    sides = {"Lumora": model, "PyTorch": Side(lambda: None, peer.generate)}
    turns = {name: partial(time_from_empty, side, ids, count) for name, side in sides.items()}
    warm_up(turns)
    return turns


def decode(args: argparse.Namespace, width: str) -> Measure:
    """Milliseconds a token, from Python."""
    setup = SETUPS[args.device]
    weights = random_weights(setup.shapes, width)
    model = lumora_model(setup.shapes, weights, **lumora_options(args))
    error = decode_distance(model, setup, weights, width)
    require_likely_tokens(model, lumora_side(model), random_ids(setup.shapes, SHORT_PROMPT))
    turns = {
        depth: decoding_turns(setup, lumora_side(model), weights, depth)
        for depth in (SHORT_PROMPT, setup.depth)
    }

    def measure() -> Rows:
        for depth, sides in turns.items():
            each = {x: 1000 * s / setup.decoded for x, s in medians(sides, args.rounds).items()}
            rate = model.cost(1, depth + setup.decoded // 2).bytes / each["Lumora"] / 1e6
            row = {"case": f"{width} at depth {depth}", **each}
            yield row | {"ratio": each["PyTorch"] / each["Lumora"], "GB/s": rate, "distance": error}

    return measure


def sampling(args: argparse.Namespace, width: str) -> Measure:
    """Milliseconds a token, from Python. Both sides draw, and Lumora's greedy time is beside."""
    setup = SETUPS[args.device]
    weights, ids = random_weights(setup.shapes, width), random_ids(setup.shapes, SHORT_PROMPT)
    model = lumora_model(setup.shapes, weights, **lumora_options(args))
    error = decode_distance(model, setup, weights, width)
    generate = partial(model.generate, **SAMPLING._asdict(), seed=0, ignore_eos=True)
    sampled = Side(model.reset, generate)
    require_likely_tokens(model, sampled, ids)
    turns = decoding_turns(setup, sampled, weights, len(ids), SAMPLING)
    turns["Lumora, greedy"] = partial(time_from_empty, lumora_side(model), ids, setup.decoded)
    warm_up(turns)

    def measure() -> Rows:
        each = {x: 1000 * s / setup.decoded for x, s in medians(turns, args.rounds).items()}
        yield {"case": width, **each, "ratio": each["PyTorch"] / each["Lumora"], "distance": error}

    return measure


def decode_step(model: Model, device: str, is_graph: bool) -> Callable[[int, int], lm.Tensor]:
    """From a token and its position to logits, launched in the first mode of that kind."""
    function, example = model.engine.programs()["decode"]
    dynamic = {"slots": {0: lm.Dim("length", max=model.context, buckets=())}}
    # A searched program would take the mode that its cache remembers.
    compiled = lm.compile(function.__wrapped__, dynamic=dynamic, device=device, search=0)
    modes, slots = list(tuning.LAUNCH_MODES), np.arange(model.context, dtype=np.int32)
    tuning.LAUNCH_MODES[:] = [next(x for x in modes if x.is_graph == is_graph)]
    try:
        compiled(*example)
    finally:
        tuning.LAUNCH_MODES[:] = modes

    def step(token: int, position: int) -> lm.Tensor:
        results = compiled(np.array([token], np.int32), slots[: position + 1])
        return results[0] if isinstance(results, tuple) else results

    return step


def launch(args: argparse.Namespace, width: str) -> Measure:
    """Milliseconds on the device, from a step's launch until its call has returned."""
    setup = SETUPS[args.device]
    weights, ids = random_weights(setup.shapes, width), random_ids(setup.shapes, SHORT_PROMPT)
    model = lumora_model(setup.shapes, weights, programs=(), device=args.device, search=0)
    steps, errors = {}, []
    for name, is_graph in {"megakernel": False, "graph": True}.items():
        steps[name] = decode_step(model, args.device, is_graph)
        ordered = np.roll(ids, is_graph).tolist()  # Neither finds the other's keys in the cache.
        *_, logits = (steps[name](token, i) for i, token in enumerate(ordered))
        expected = exact_logits(setup, weights, ordered)
        errors.append(harness.require_agreement(name, logits, expected, TOLERANCE[width]))

    def turn(name: str, depth: int) -> float:
        step = partial(steps[name], ids[0], depth - 1)
        head_start = partial(torch.cuda._sleep, HEAD_START_CYCLES)
        return statistics.median(
            between_events(step, setup, head_start) for _ in range(setup.calls)
        )

    turns = {
        x: {name: partial(turn, name, x) for name in steps} for x in (setup.decoded, setup.depth)
    }
    for sides in turns.values():
        warm_up(sides)

    def measure() -> Rows:
        for depth, sides in turns.items():
            each = {name: 1000 * x for name, x in medians(sides, args.rounds).items()}
            row = {"case": f"{width} at depth {depth}", **each}
            yield row | {"ratio": each["graph"] / each["megakernel"], "distance": max(errors)}

    return measure


def prefill(
    args: argparse.Namespace, length: int, activations: str | None, compiles: bool
) -> Measure:
    """Tokens a second, up to the first new token. PyTorch replays a CUDA graph, in bfloat16."""
    setup = SETUPS[args.device]
    ids, weights = random_ids(setup.shapes, length), random_weights(setup.shapes, "bf16")
    expected = exact_logits(setup, weights, ids)
    decoder = TorchDecoder(setup.shapes, weights, torch.bfloat16, length, setup.peer_device)
    peers = {"eager": decoder.prefill(length)}
    if compiles:
        peers["torch.compile"] = decoder.prefill(length, is_compiled=True)
    errors = {
        name: harness.require_agreement(name, peer(ids).float().cpu(), expected, PEER_TOLERANCE)
        for name, peer in peers.items()
    }
    model = lumora_model(setup.shapes, weights, activations, ["prompt"], **lumora_options(args))
    tolerance = PREFILL_ERROR_RATIO * errors["eager"]
    error = harness.require_agreement("prefill", model.next_logits(ids)[None], expected, tolerance)
    sides = {"Lumora": lumora_side(model)}
    for name, peer in peers.items():
        sides[name] = Side(lambda: None, lambda ids, peer=peer, **_: [int(peer(ids).argmax())])
    turns = {name: partial(time_prompt, side, ids) for name, side in sides.items()}
    warm_up(turns)

    def measure() -> Rows:
        seconds = medians(turns, args.rounds)
        row = {"case": f"{activations or 'default'} activations"} | {
            x: length / s for x, s in seconds.items()
        }
        distances = {"distance": error, "eager's distance": errors["eager"]}
        yield row | against_fastest(seconds) | distances

    return measure
