"""Training on the GPU: a GPT's step beside PyTorch's, and rollouts of a policy."""

import argparse
import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

import harness
import lumora as lm
import training_models
import training_peers
from gpu_setup import (
    SETUPS,
    Measure,
    Rows,
    against_fastest,
    lumora_options,
    medians,
    on_device,
    warm_up,
)
from lumora import nn, rl

CHECKED_STEPS = 3


def training(args: argparse.Namespace) -> Measure:
    """Milliseconds a step. The peers have fused attention and a fused AdamW."""
    setup = SETUPS[args.device]
    case = training_models.gpt(**setup.gpt)
    batch = [torch.from_numpy(x).to(setup.peer_device) for x in case.batch]
    trainer = training_models.trainer(case, **lumora_options(args))
    eager, compiled = (
        training_models.twin(case, trainer.params).to(setup.peer_device) for _ in "ab"
    )
    # So small a model is bound by its launches, which this mode replays from CUDA graphs.
    compiled.compile(fullgraph=True, mode="reduce-overhead")
    steps = {
        "torch.compile": partial(training_peers.stepper(compiled), *batch),
        "eager": partial(training_peers.stepper(eager), *batch),
        "Lumora": partial(trainer.step, *batch),
    }
    with ThreadPoolExecutor(1) as pool:
        if args.search == 0:  # Then both sides can compile at once.
            pool.submit(trainer.report, *case.batch)  # Any error recurs at its first step.
        first = float(steps["torch.compile"]())  # The graphs are captured at the second.
    gc.collect()  # Freeing one of Lumora's arrays is not allowed during a capture.
    losses = {name: [] for name in steps} | {"torch.compile": [first]}
    for name, own in losses.items():
        own.extend(float(steps[name]()) for _ in range(CHECKED_STEPS - len(own)))
    *theirs, ours = losses.values()
    error = max(harness.require_agreement("training", ours, x, 1e-4) for x in theirs)
    turns = {name: on_device(step, setup) for name, step in reversed(steps.items())}
    warm_up(turns)

    def measure() -> Rows:
        seconds = medians(turns, args.rounds)
        name = "GPT, {layers} layers, {width} wide, {batch} x {context} tokens".format(**setup.gpt)
        each = {side: 1000 * x for side, x in seconds.items()}
        yield {"case": name, **each, **against_fastest(seconds), "distance": error}

    return measure


def rollout(args: argparse.Namespace, instances: int) -> Measure:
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

    setup = SETUPS[args.device]
    ours = partial(lm.compile(run, **lumora_options(args)), key, instances, setup.steps)
    expected = lm.compile(run, device="reference")(key, instances, 2).observation[1]
    error = harness.require_agreement("rollout", ours().observation[1], expected, 1e-4)

    def measure() -> Rows:
        seconds = medians({"": on_device(ours, setup)}, args.rounds)[""]
        rate = instances * setup.steps / seconds
        yield {"case": f"{instances} instances", "Lumora": rate, "distance": error}

    return measure
