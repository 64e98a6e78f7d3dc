"""Proximal policy optimisation, as pure functions that compile together with the environment."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import lumora as lm
from lumora import train
from lumora.graph.primitives import check
from lumora.rl.distributions import Categorical, Gaussian, distribution_for
from lumora.rl.environment import Environment, check_count, check_environment
from lumora.rl.gae import advantages
from lumora.rl.networks import features, forward, init_layers
from lumora.rl.rollouts import Episodes, Transitions, rollout, start

Params = dict[str, Any]


class PPOState(NamedTuple):
    """All that one update hands to the next."""

    params: Params
    optimizer: Any
    episodes: Episodes
    key: lm.Tensor


class Progress(NamedTuple):
    """The episodes that ended in an update and their means, then means over its minibatches."""

    episodes: lm.Tensor
    episode_return: lm.Tensor
    episode_length: lm.Tensor
    policy_loss: lm.Tensor
    value_loss: lm.Tensor
    entropy: lm.Tensor
    kl: lm.Tensor


class Batch(NamedTuple):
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
        divides = size % self.minibatches == 0 and size > self.minibatches
        message = f"PPO: {size} steps do not make {self.minibatches} equal minibatches of 2 or more"
        check(divides, message)

    def train(self, key: lm.Tensor) -> tuple[Params, Progress]:
        """A whole run: the trained parameters, and the progress of each update."""
        state, history = lm.scan(lambda s, _: self.update(s), self.init(key), length=self.updates)
        return state.params, history

    def init(self, key: lm.Tensor) -> PPOState:
        actor_key, critic_key, start_key, key = lm.random.split(key, 4)
        episodes = start(self.environment, start_key, self.instances)
        observed = lm.vmap(lambda state: features(self.environment.observe(state)))(episodes.state)
        widths = [observed.shape[1], *self.hidden]
        params = {
            # Small outputs make the first policy nearly the same for every observation.
            "actor": init_layers(actor_key, [*widths, self._distribution.width], last_scale=0.01),
            "critic": init_layers(critic_key, [*widths, 1], last_scale=1.0),
            **self._distribution.init(),
        }
        return PPOState(params, self._optimizer.init(params), episodes, key)

    def update(self, state: PPOState) -> tuple[PPOState, Progress]:
        """One rollout, and the epochs of gradient steps on it."""
        noise_key, rollout_key, shuffle_key, key = lm.random.split(state.key, 4)
        episodes, transitions = self._explore(state, noise_key, rollout_key)
        minibatches = self._shuffled(self._assess(state.params, transitions), shuffle_key)

        def descend(carry: tuple[Params, Any], batch: Batch) -> tuple[tuple[Params, Any], Any]:
            params, moments = carry
            gradients, measures = train.grad(self._loss, has_aux=True)(params, batch)
            return self._optimizer.update(params, gradients, moments), measures

        (params, moments), measures = lm.scan(descend, (state.params, state.optimizer), minibatches)
        progress = Progress(*_ended(transitions), *(x.mean() for x in measures))
        return PPOState(params, moments, episodes, key), progress

    def act(self, params: Params, observation: Any, key: lm.Tensor | None = None) -> lm.Tensor:
        """The likeliest action for one observation, or with a key, one drawn as in training."""
        distribution, outputs = self._distribution, forward(params["actor"], features(observation))
        noise = 0.0 if key is None else distribution.noise(key, ())
        return distribution.action(distribution.sample(params, outputs, noise))

    @property
    def _distribution(self) -> Categorical | Gaussian:
        return distribution_for(self.environment.actions)

    @property
    def _optimizer(self) -> Any:
        steps = self.updates * self.epochs * self.minibatches
        rate = (
            train.linear_schedule(self.learning_rate, steps) if self.anneal else self.learning_rate
        )
        return train.AdamW(rate, eps=1e-5, weight_decay=0.0, max_norm=self.max_norm)

    def _explore(
        self, state: PPOState, noise_key: lm.Tensor, key: lm.Tensor
    ) -> tuple[Episodes, Transitions]:
        """A turn does only what the next one needs: the critic and the densities come later."""
        distribution = self._distribution

        def policy(observation: Any, noise: lm.Tensor) -> tuple[lm.Tensor, Any]:
            outputs = forward(state.params["actor"], features(observation))
            sample = distribution.sample(state.params, outputs, noise)
            return distribution.action(sample), (outputs, sample)

        noise = distribution.noise(noise_key, (self.steps, self.instances))
        return rollout(
            self.environment, policy, state.episodes, key, self.steps, noise=noise, has_aux=True
        )

    def _assess(self, params: Params, transitions: Transitions) -> Batch:
        before, after = map(
            lm.vmap(lm.vmap(features)), (transitions.observation, transitions.next_observation)
        )
        values, next_values = (forward(params["critic"], x)[..., 0] for x in (before, after))
        scaled = transitions._replace(reward=transitions.reward * self.reward_scale)
        gains = advantages(
            scaled, values, next_values, discount=self.discount, gae_lambda=self.gae_lambda
        )
        outputs, sample = transitions.aux
        log_probability = self._distribution.log_probability(params, outputs, sample)
        return Batch(before, sample, log_probability, gains, gains + values)

    def _shuffled(self, batch: Batch, key: lm.Tensor) -> Batch:
        """The minibatches of all epochs along one axis, each with normalised advantages."""
        size = self.steps * self.instances
        # One sort serves every epoch, and 32 bits sort in half the words of `permutation`'s 64.
        order = lm.argsort(lm.random.bits(key, (self.epochs, size)))
        order = order.reshape((self.epochs * self.minibatches, -1))
        batch = train.map_tree(lambda x: x.reshape((size, *x.shape[2:]))[order], batch)
        centred = batch.advantage - batch.advantage.mean(axis=1, keepdims=True)
        deviation = lm.sqrt((centred * centred).mean(axis=1, keepdims=True))
        return batch._replace(advantage=centred / (deviation + 1e-8))

    def _loss(self, params: Params, batch: Batch) -> tuple[lm.Tensor, tuple[lm.Tensor, ...]]:
        distribution, outputs = self._distribution, forward(params["actor"], batch.features)
        change = distribution.log_probability(params, outputs, batch.sample) - batch.log_probability
        ratio = lm.exp(change)
        # The lesser of the plain and the clipped objective: only one side of the clip can bind.
        limit = lm.where(batch.advantage > 0, 1 + self.clip, 1 - self.clip)
        is_clipped = (ratio - limit) * batch.advantage > 0
        policy_loss = -(lm.where(is_clipped, limit, ratio) * batch.advantage).mean()
        error = forward(params["critic"], batch.features)[:, 0] - batch.target
        value_loss = 0.5 * (error * error).mean()
        entropy = distribution.entropy(params, outputs).mean()
        loss = policy_loss + self.value_weight * value_loss - self.entropy_weight * entropy
        return loss, (policy_loss, value_loss, entropy, (ratio - 1 - change).mean())


def _ended(transitions: Transitions) -> tuple[lm.Tensor, lm.Tensor, lm.Tensor]:
    """How many episodes ended, and their mean return and length, which are NaN if none did."""
    count = transitions.done.sum()
    mean_return, mean_length = (
        lm.where(transitions.done, x.astype(lm.float32), 0).sum() / count.astype(lm.float32)
        for x in (transitions.episode_return, transitions.episode_length)
    )
    return count, mean_return, mean_length
