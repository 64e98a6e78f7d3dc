"""Rollouts beside Gymnasium with PyTorch, PPO beside jitted JAX, and PPO's scores in Gymnasium."""

import argparse
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import numpy as np
import torch

import harness
import lumora as lm
import rl_jax
from lumora import nn, rl

SOLVED = 475
ROLLOUT_STEPS = 256
Tables = dict[str, list[harness.Row]]


def rollout_row(instances: int, args: argparse.Namespace) -> harness.Row:
    """Both sides sample from the same policy, and keep every step's results."""
    environment, layers = rl.CartPole(), [nn.Linear(4, 64), nn.Linear(64, 64), nn.Linear(64, 2)]
    params = [layer.init(lm.random.key(seed)) for seed, layer in enumerate(layers)]

    def logits(params: Any, x: lm.Tensor) -> lm.Tensor:
        for layer, weights in zip(layers[:-1], params, strict=False):
            x = lm.tanh(layer(weights, x))
        return layers[-1](params[-1], x)

    @lm.compile(search=args.search, threads=args.threads)
    def ours(params: Any, key: lm.Tensor) -> rl.Transitions:
        def policy(observation: lm.Tensor, key: lm.Tensor) -> lm.Tensor:
            return lm.random.categorical(key, logits(params, observation))

        start_key, key = lm.random.split(key)
        episodes = rl.start(environment, start_key, instances)
        return rl.rollout(environment, policy, episodes, key, ROLLOUT_STEPS)[1]

    modules = [torch.nn.Linear(*weights["weight"].shape[::-1]) for weights in params]
    for module, weights in zip(modules, params, strict=True):
        module.load_state_dict({name: torch.tensor(np.asarray(x)) for name, x in weights.items()})
    network = torch.nn.Sequential(
        modules[0], torch.nn.Tanh(), modules[1], torch.nn.Tanh(), modules[2]
    )
    envs = gymnasium.vector.SyncVectorEnv([lambda: gymnasium.make("CartPole-v1")] * instances)

    @torch.inference_mode()
    def theirs() -> list[Any]:
        observations, record = envs.reset()[0], []
        for _ in range(ROLLOUT_STEPS):
            chances = network(torch.from_numpy(observations)).softmax(-1)
            actions = torch.multinomial(chances, 1)[:, 0].numpy()
            observations, *results = envs.step(actions)
            record.append((actions, observations, *results))
        return record

    key = lm.random.key(0)
    seen = np.array(ours(params, key).observation[-1])
    expected = network(torch.from_numpy(seen)).detach()
    harness.require_agreement("policy", logits(params, lm.asarray(seen)), expected)
    sides = {
        "Lumora": harness.repeated(lambda: np.asarray(ours(params, key).reward)),
        "Gymnasium": harness.repeated(theirs),
    }
    seconds = harness.in_turns(sides, args.rounds)
    return {
        "Instances": instances,
        **{f"{name}, steps/s": instances * ROLLOUT_STEPS / took for name, took in seconds.items()},
        "Ratio": seconds["Gymnasium"] / seconds["Lumora"],
    }


def rollouts(args: argparse.Namespace) -> Tables:
    title = (
        f"CartPole under a 64 x 64 tanh policy, against Gymnasium {gymnasium.__version__}'s "
        f"SyncVectorEnv with PyTorch {torch.__version__}"
    )
    return {title: [rollout_row(instances, args) for instances in (16, 256)]}


def training_row(ppo: rl.PPO, seeds: int, args: argparse.Namespace) -> harness.Row:
    ours, our_key = ppo.train, lm.random.key(0)
    theirs, their_key = rl_jax.trainer(ppo), jax.random.key(0)
    if seeds > 1:
        ours, our_key = lm.vmap(ours), lm.random.split(our_key, seeds)
        theirs, their_key = jax.vmap(theirs), jax.random.split(their_key, seeds)
    harness.progress(f"compiling PPO for {seeds} seed(s)")
    ours = lm.compile(ours, search=args.search, threads=args.threads)
    ours.prepare(our_key)
    theirs = jax.jit(theirs).lower(their_key).compile()
    final = {}

    def timed(name: str, train: Callable[[Any], Any], key: Any) -> harness.Turn:
        def turn() -> float:
            start = time.perf_counter()
            returns = np.asarray(rl.Progress(*train(key)[1]).episode_return)
            took = time.perf_counter() - start
            final[name] = float(np.nanmean(returns[..., -ppo.updates // 10 :]))
            return took

        return turn

    sides = {"Lumora": timed("Lumora", ours, our_key), "JAX": timed("JAX", theirs, their_key)}
    seconds = harness.in_turns(sides, args.rounds)
    return {
        "Seeds": seeds,
        **{f"{name}, s": took for name, took in seconds.items()},
        "Ratio": seconds["JAX"] / seconds["Lumora"],
        **{f"{name}, final return": value for name, value in final.items()},
    }


def training(args: argparse.Namespace) -> Tables:
    ppo = rl.PPO(rl.CartPole())
    title = (
        f"PPO on CartPole for {ppo.updates * ppo.steps * ppo.instances:,} steps a seed, against "
        f"JAX {jax.__version__}. The final return is the mean of the last tenth of training"
    )
    return {title: [training_row(ppo, seeds, args) for seeds in (1, 16)]}


def gymnasium_score(act: Callable[[np.ndarray], Any], episodes: int = 100) -> float:
    """The mean return of the first episode of each of many environments."""
    envs = gymnasium.make_vec("CartPole-v1", episodes, vectorization_mode="sync")
    observations, _ = envs.reset(seed=0)
    returns, is_running = np.zeros(episodes), np.ones(episodes, bool)
    while is_running.any():
        observations, rewards, terminated, truncated, _ = envs.step(np.asarray(act(observations)))
        returns += rewards * is_running
        is_running &= ~(terminated | truncated)
    return float(returns.mean())


def scores(args: argparse.Namespace) -> Tables:
    ppo = rl.PPO(rl.CartPole())
    train = lm.compile(ppo.train, search=args.search, threads=args.threads)
    act = lm.compile(lm.vmap(ppo.act, (None, 0)), search=0, threads=1)
    found = {}
    for seed in range(5):
        params, _ = train(lm.random.key(seed))
        found[f"Seed {seed}"] = gymnasium_score(lambda x, params=params: act(params, x))
    if sum(score >= SOLVED for score in found.values()) < 4:
        sys.exit(f"PPO reached {SOLVED} on fewer than 4 of 5 seeds: {found}")
    return {"Mean return of the likeliest actions in 100 episodes of CartPole-v1": [{**found}]}


PARTS = {"scores": scores, "rollouts": rollouts, "training": training}


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--parts", type=harness.some_of(PARTS), default=list(PARTS))
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    jax.config.update("jax_platforms", "cpu")
    if hasattr(os, "sched_setaffinity"):
        # XLA has no setting for its threads: it starts one for each CPU that it may use.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
    tables: Tables = {}
    for part in args.parts:
        harness.progress(part)
        tables |= PARTS[part](args)
    harness.publish(tables, args)


if __name__ == "__main__":
    main()
