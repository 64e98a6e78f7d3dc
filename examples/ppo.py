"""Train five seeds of PPO on CartPole and on Pendulum, one launch each, and plot the returns."""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import lumora as lm
from lumora import rl

RUNS = {
    "CartPole": rl.PPO(rl.CartPole()),
    "Pendulum": rl.PPO(rl.Pendulum(), updates=150, discount=0.9, entropy_weight=0.0),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="ppo.svg", help="where to write it (default: ppo.svg)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()

    keys = lm.random.split(lm.random.key(0), 5)
    plt.rcParams["svg.fonttype"] = "none"
    figure, panels = plt.subplots(1, len(RUNS), figsize=(9, 3.2), layout="constrained")
    for panel, (name, ppo) in zip(panels, RUNS.items(), strict=True):
        train = lm.compile(lm.vmap(ppo.train), device=args.device, threads=args.threads)
        _, history = train(keys)

        thousands = np.arange(1, ppo.updates + 1) * ppo.steps * ppo.instances / 1000
        for seed, returns in enumerate(np.asarray(history.episode_return)):
            # An update in which no episode ended has no return.
            known = ~np.isnan(returns)
            panel.plot(thousands[known], returns[known], linewidth=1)
            print(
                f"{name}, seed {seed}: {returns[known][0]:.0f} to {returns[known][-5:].mean():.0f}"
            )
        panel.set(title=name, xlabel="Thousands of steps", ylabel="Mean return")
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(args.plot)


if __name__ == "__main__":
    main()
