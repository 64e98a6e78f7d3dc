"""Proximal policy optimisation, as pure functions that compile together with the environment."""

import math
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import lumora as lm
from lumora import nn, train
from lumora.graph import trees
from lumora.graph.primitives import check
from lumora.rl.distributions import Categorical, Gaussian
from lumora.rl.environment import Discrete, Environment, check_count, check_environment
from lumora.rl.rollouts import Episodes, Transitions, advantages, rollout, start

Params = dict[str, Any]
Layers = list[dict[str, lm.Tensor]]


class PPOState(NamedTuple):
    """The state that is carried from one update to the next."""

    params: Params
    optimizer: Any
    episodes: Episodes
    key: lm.Tensor


class Progress(NamedTuple):
    """For one update: the count and means of the episodes that ended, then minibatch means."""

    episodes: lm.Tensor
    episode_return: lm.Tensor
    episode_length: lm.Tensor
    policy_loss: lm.Tensor
    value_loss: lm.Tensor
    entropy: lm.Tensor
    kl: lm.Tensor


class RolloutBatch(NamedTuple):
    """Steps to learn from. `sample` is the action before clipping, and `target` is the critic's."""

    features: lm.Tensor
    sample: lm.Tensor
    log_probability: lm.Tensor
    advantage: lm.Tensor
    target: lm.Tensor


@dataclass(frozen=True)
class PPO:
    """The settings of a run, which takes `updates * steps * instances` steps in all."""

    environment: Environment
    _: KW_ONLY
    updates: int = 100
    instances: int = 16
    steps: int = 64
    epochs: int = 4
    minibatches: int = 4
    hidden: tuple[int, ...] = (64, 64)
    learning_rate: float = 3e-3
    anneal: bool = True
    max_norm: float | None = 0.5
    discount: float = 0.99
    gae_lambda: float = 0.95
    clip: float = 0.2
    value_weight: float = 0.5
    entropy_weight: float = 0.01
    reward_scale: float = 0.1

    def __post_init__(self) -> None:
        check_environment("PPO", self.environment)
        for name in ("updates", "instances", "steps", "epochs", "minibatches"):
            check_count(f"PPO: {name}", getattr(self, name))
        is_sequence = isinstance(self.hidden, tuple | list)
        check(is_sequence, f"PPO: hidden must be a tuple of widths, not {self.hidden!r}")
        for width in self.hidden:
            check_count("PPO: a hidden width", width)
        for name in ("discount", "gae_lambda"):
            value = getattr(self, name)
            check(0 <= value <= 1, f"PPO: {name} must be from 0 to 1, not {value}")
        for name in ("learning_rate", "clip", "value_weight", "entropy_weight", "reward_scale"):
            value = getattr(self, name)
            check(0 <= value < math.inf, f"PPO: {name} must be finite and not negative: {value}")
        size = self.steps * self.instances
        is_divisible = size % self.minibatches == 0 and size > self.minibatches
        message = f"PPO: {size} steps do not make {self.minibatches} equal minibatches of 2 or more"
        check(is_divisible, message)

    def train(self, key: lm.Tensor) -> tuple[Params, Progress]:
        """A whole run: the trained parameters, and the progress of each update."""
        state, history = lm.scan(lambda s, _: self.update(s), self.init(key), length=self.updates)
        return state.params, history

    def init(self, key: lm.Tensor) -> PPOState:
        actor_key, critic_key, start_key, key = lm.random.split(key, 4)
        episodes = start(self.environment, start_key, self.instances)
        observed = lm.vmap(lambda state: _features(self.environment.observe(state)))(episodes.state)
        widths = [observed.shape[1], *self.hidden]
        params = {
            # Small outputs make the first policy nearly the same for every observation.
            "actor": _init_mlp(actor_key, [*widths, self._distribution.width], last_scale=0.01),
            "critic": _init_mlp(critic_key, [*widths, 1], last_scale=1.0),
            **self._distribution.init(),
        }
        return PPOState(params, self._optimizer.init(params), episodes, key)

    def update(self, state: PPOState) -> tuple[PPOState, Progress]:
        """One rollout, and the epochs of gradient steps on it."""
        noise_key, rollout_key, shuffle_key, key = lm.random.split(state.key, 4)
        episodes, transitions = self._collect_rollout(state, noise_key, rollout_key)
        batch = self._add_advantages(state.params, transitions)
        minibatches = self._minibatches(batch, shuffle_key)

        def sgd_step(carry: tuple[Params, Any], minibatch: RolloutBatch) -> tuple[Any, Any]:
            params, moments = carry
            gradients, metrics = train.grad(self._loss, has_aux=True)(params, minibatch)
            return self._optimizer.update(params, gradients, moments), metrics

        (params, moments), metrics = lm.scan(sgd_step, (state.params, state.optimizer), minibatches)
        progress = Progress(*_episode_statistics(transitions), *(x.mean() for x in metrics))
        return PPOState(params, moments, episodes, key), progress

    def act(self, params: Params, observation: Any, key: lm.Tensor | None = None) -> lm.Tensor:
        """The likeliest action for one observation, or with a key, one drawn as in training."""
        distribution, outputs = self._distribution, _mlp(params["actor"], _features(observation))
        noise = 0.0 if key is None else distribution.noise(key, ())
        return distribution.action(distribution.sample(params, outputs, noise))

    @property
    def _distribution(self) -> Categorical | Gaussian:
        space = self.environment.actions
        return Categorical(space) if isinstance(space, Discrete) else Gaussian(space)

    @property
    def _optimizer(self) -> Any:
        steps = self.updates * self.epochs * self.minibatches
        annealed = train.linear_schedule(self.learning_rate, steps)
        rate = annealed if self.anneal else self.learning_rate
        return train.AdamW(rate, eps=1e-5, weight_decay=0.0, max_norm=self.max_norm)

    def _collect_rollout(
        self, state: PPOState, noise_key: lm.Tensor, key: lm.Tensor
    ) -> tuple[Episodes, Transitions]:
        """The scan runs only the actor. Values and log-probabilities are batched after it."""
        distribution = self._distribution

        def policy(observation: Any, noise: lm.Tensor) -> tuple[lm.Tensor, Any]:
            outputs = _mlp(state.params["actor"], _features(observation))
            sample = distribution.sample(state.params, outputs, noise)
            return distribution.action(sample), (outputs, sample)

        noise = distribution.noise(noise_key, (self.steps, self.instances))
        return rollout(
            self.environment, policy, state.episodes, key, self.steps, noise=noise, has_aux=True
        )

    def _add_advantages(self, params: Params, transitions: Transitions) -> RolloutBatch:
        flatten = lm.vmap(lm.vmap(_features))
        before, after = flatten(transitions.observation), flatten(transitions.next_observation)
        values, next_values = (_mlp(params["critic"], x)[..., 0] for x in (before, after))
        scaled = transitions._replace(reward=transitions.reward * self.reward_scale)
        advantage = advantages(
            scaled, values, next_values, discount=self.discount, gae_lambda=self.gae_lambda
        )
        outputs, sample = transitions.aux
        log_probability = self._distribution.log_probability(params, outputs, sample)
        return RolloutBatch(before, sample, log_probability, advantage, advantage + values)

    def _minibatches(self, batch: RolloutBatch, key: lm.Tensor) -> RolloutBatch:
        """The minibatches of all epochs along one axis, each with normalised advantages."""
        size = self.steps * self.instances
        # One sort shuffles all epochs. Its 32-bit keys are cheaper than `permutation`'s 64 bits.
        order = lm.argsort(lm.random.bits(key, (self.epochs, size)))
        order = order.reshape((self.epochs * self.minibatches, -1))
        batch = train.map_tree(lambda x: x.reshape((size, *x.shape[2:]))[order], batch)
        centred = batch.advantage - batch.advantage.mean(axis=1, keepdims=True)
        deviation = lm.sqrt((centred * centred).mean(axis=1, keepdims=True))
        return batch._replace(advantage=centred / (deviation + 1e-8))

    def _loss(self, params: Params, batch: RolloutBatch) -> tuple[lm.Tensor, tuple[lm.Tensor, ...]]:
        distribution, outputs = self._distribution, _mlp(params["actor"], batch.features)
        log_probability = distribution.log_probability(params, outputs, batch.sample)
        log_ratio = log_probability - batch.log_probability
        ratio = lm.exp(log_ratio)
        # PPO takes the minimum of the plain and clipped objectives, so only one bound can apply.
        limit = lm.where(batch.advantage > 0, 1 + self.clip, 1 - self.clip)
        is_clipped = (ratio - limit) * batch.advantage > 0
        policy_loss = -(lm.where(is_clipped, limit, ratio) * batch.advantage).mean()
        error = _mlp(params["critic"], batch.features)[:, 0] - batch.target
        value_loss = 0.5 * (error * error).mean()
        entropy = distribution.entropy(params, outputs).mean()
        loss = policy_loss + self.value_weight * value_loss - self.entropy_weight * entropy
        approximate_kl = (ratio - 1 - log_ratio).mean()
        return loss, (policy_loss, value_loss, entropy, approximate_kl)


def _episode_statistics(transitions: Transitions) -> tuple[lm.Tensor, lm.Tensor, lm.Tensor]:
    """How many episodes ended, and their mean return and length, which are NaN if none did."""
    count = transitions.done.sum()
    mean_return, mean_length = (
        lm.where(transitions.done, x.astype(lm.float32), 0).sum() / count.astype(lm.float32)
        for x in (transitions.episode_return, transitions.episode_length)
    )
    return count, mean_return, mean_length


def _features(observation: Any) -> lm.Tensor:
    """One observation, which may be a tree, as a float32 vector."""
    leaves = map(lm.asarray, trees.flatten(observation)[0])
    return lm.concat([leaf.astype(lm.float32).reshape(-1) for leaf in leaves])


def _init_mlp(key: lm.Tensor, widths: list[int], last_scale: float) -> Layers:
    """Layers as `nn.Linear` initialises them, with the last one scaled by `last_scale`."""
    keys = lm.random.split(key, len(widths) - 1)
    layers = [nn.Linear(*sizes).init(keys[i]) for i, sizes in enumerate(pairwise(widths))]
    return [*layers[:-1], {name: x * last_scale for name, x in layers[-1].items()}]


def _mlp(layers: Layers, x: lm.Tensor) -> lm.Tensor:
    """The actor or the critic: an MLP with tanh between its layers."""
    for depth, params in enumerate(layers):
        x = nn.linear(lm.tanh(x) if depth else x, params["weight"], params["bias"])
    return x
