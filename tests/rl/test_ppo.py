"""Advantages against their definition, the loss against PyTorch, and learning on small problems."""

import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import lumora as lm
from lumora import rl, train
from lumora.graph import trees
from lumora.rl.ppo import RolloutBatch

KEY = lm.random.key(0)


def interpreted(function):
    return lm.compile(function, device="reference")


def test_advantages_are_discounted_sums_within_an_episode():
    rng = np.random.default_rng(0)
    reward, values, next_values = rng.standard_normal((3, 30, 4), np.float32)
    terminated, truncated = rng.random((2, 30, 4)) < 0.15
    next_values[terminated] = np.nan
    transitions = rl.Transitions(None, None, reward, None, terminated, truncated, None, None, None)

    expected = np.zeros((30, 4))
    for first, instance in np.ndindex(30, 4):
        for step in range(first, 30):
            at = step, instance
            error = reward[at] - values[at] + (0 if terminated[at] else 0.9 * next_values[at])
            expected[first, instance] += (0.9 * 0.8) ** (step - first) * error
            if terminated[at] or truncated[at]:
                break
    found = rl.advantages(transitions, values, next_values, discount=0.9, gae_lambda=0.8)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def perceptron(layers, x):
    for layer in layers[:-1]:
        x = torch.nn.functional.linear(x, **layer).tanh()
    return torch.nn.functional.linear(x, **layers[-1])


def torch_policy(params, features):
    outputs, kinds = perceptron(params["actor"], features), torch.distributions
    if "log_std" in params:
        return kinds.Independent(kinds.Normal(outputs, params["log_std"].exp()), 1)
    return kinds.Categorical(logits=outputs)


def bandit(actions, reward=lambda observation, action: 0):
    """Episodes of one step, from a tree of observations."""
    return SimpleNamespace(
        actions=actions,
        max_steps=None,
        reset=lambda key: {"sign": lm.random.bernoulli(key), "unused": lm.ones((1, 2))},
        step=lambda state, action, key: (state, reward(state, action), True),
        observe=lambda state: state,
    )


@pytest.mark.parametrize("actions", [rl.Discrete(3), rl.Box(-1, 1, (2,))])
def test_the_loss_and_its_gradient_follow_pytorch(actions):
    torch.manual_seed(0)
    ppo = rl.PPO(bandit(actions), hidden=(5, 6), clip=0.1, value_weight=0.7, entropy_weight=0.3)
    shapes = interpreted(ppo.init)(KEY).params
    params = train.map_tree(lambda x: (0.5 * torch.randn(x.shape)).requires_grad_(), shapes)
    features, (advantage, target, drift) = torch.randn(64, 3), torch.randn(3, 64)
    policy = torch_policy(params, features)
    sample = policy.sample()
    old = policy.log_prob(sample).detach() + 0.2 * drift

    ratio = (policy.log_prob(sample) - old).exp()
    policy_loss = -torch.min(ratio * advantage, ratio.clamp(0.9, 1.1) * advantage).mean()
    value_loss = (perceptron(params["critic"], features)[:, 0] - target).square().mean() / 2
    entropy = policy.entropy().mean()
    loss = policy_loss + 0.7 * value_loss - 0.3 * entropy
    gradients = torch.autograd.grad(loss, trees.flatten(params)[0])
    expected = [
        loss,
        policy_loss,
        value_loss,
        entropy,
        (ratio - 1 - ratio.log()).mean(),
        *gradients,
    ]

    arguments = params, RolloutBatch(features, sample, old, advantage, target)
    arguments = train.map_tree(lambda x: x.detach().numpy(), arguments)
    found = train.value_and_grad(ppo._loss, has_aux=True)(*arguments)
    for ours, theirs in zip(trees.flatten(found)[0], expected, strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), rtol=1e-4, atol=1e-6)


def test_drawn_actions_follow_the_policy():
    keys, observation = lm.random.split(KEY, 4000), {"sign": True, "unused": np.ones((1, 2))}

    def draws(actions, bias, **params):
        layer = {"weight": np.zeros((len(bias), 3), np.float32), "bias": np.float32(bias)}
        ppo, params = rl.PPO(bandit(actions)), {"actor": [layer], **params}
        drawn = lm.vmap(lambda key: ppo.act(params, observation, key))(keys)
        return np.asarray(drawn), ppo.act(params, observation).tolist()

    drawn, likeliest = draws(rl.Discrete(3), np.log([0.1, 0.6, 0.3]))
    np.testing.assert_allclose(np.bincount(drawn) / 4000, [0.1, 0.6, 0.3], atol=0.025)
    assert likeliest == 1
    box = rl.Box([-np.inf, 0], [np.inf, 1], (2,))
    drawn, likeliest = draws(box, [3, 2], log_std=np.log(np.float32([0.5, 2])))
    np.testing.assert_allclose([drawn[:, 0].mean(), drawn[:, 0].std()], [3, 0.5], atol=0.025)
    assert (drawn[:, 1].min(), drawn[:, 1].max(), likeliest) == (0, 1, [3, 1])


def test_each_epoch_is_a_new_shuffle_of_whole_steps():
    ppo = rl.PPO(rl.CartPole(), steps=6, instances=4, epochs=2, minibatches=3)
    x = lm.arange(24, dtype=lm.float32).reshape((6, 4))
    found = train.map_tree(
        np.asarray, ppo._minibatches(RolloutBatch(x[..., None], x, x, x, x), KEY)
    )
    first, second = found.target.reshape(2, 24).tolist()
    assert sorted(first) == sorted(second) == list(range(24)) and first != second
    np.testing.assert_array_equal(found.features[..., 0], found.target)
    centred = found.target - found.target.mean(1, keepdims=True)
    np.testing.assert_allclose(found.advantage, centred / centred.std(1, keepdims=True), atol=1e-6)


SMALL = {"instances": 32, "steps": 2, "epochs": 2, "minibatches": 2, "hidden": (8,)}


def test_seeds_under_vmap_learn_as_they_do_update_by_update():
    def miss(state, action):
        return -lm.square(action[0] - lm.where(state["sign"], 0.5, -0.5))

    ppo = rl.PPO(bandit(rl.Box(-1, 1, (1,)), miss), updates=12, learning_rate=0.1, **SMALL)
    keys = lm.random.split(KEY, 2)
    params, history = interpreted(lm.vmap(ppo.train))(keys)
    returns = np.asarray(history.episode_return)
    assert (returns[:, 0] < -0.5).all() and (returns[:, -1] > -0.2).all()
    assert lm.all(history.episodes == 64) and lm.all(history.episode_length == 1)

    state, update = interpreted(ppo.init)(keys[1]), interpreted(ppo.update)
    for expected in returns[1, :3]:
        state, progress = update(state)
        np.testing.assert_allclose(progress.episode_return, expected, rtol=1e-4)
    assert params["log_std"].shape == (2, 1)


def test_the_guide_runs(monkeypatch):
    monkeypatch.setattr(lm, "compile", partial(lm.compile, device="reference"))
    page = (Path(__file__).parents[2] / "docs/rl.md").read_text("utf-8")
    guide = page.partition("## Writing an environment")[2]
    blocks = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"updates": 0}, "updates must be a positive integer"),
        ({"minibatches": 3}, "1024 steps do not make 3 equal minibatches"),
        ({"minibatches": 1024}, "of 2 or more"),
        ({"hidden": 64}, "a tuple of widths"),
        ({"hidden": (64, 0)}, "a hidden width"),
        ({"discount": 1.5}, "discount must be from 0 to 1"),
        ({"clip": float("nan")}, "clip must be finite"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(lm.LumoraError, match=message):
        rl.PPO(rl.CartPole(), **settings)
