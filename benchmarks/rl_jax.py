"""The peer of `rl.PPO` on CartPole: the same algorithm and settings, as one JAX function."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax, random

from lumora.rl import PPO

Tree = Any


def cart_step(state: Array, action: Array) -> tuple[Array, Array]:
    _, velocity, angle, spin = state
    sine, cosine, lever = jnp.sin(angle), jnp.cos(angle), 0.05 / 1.1
    push = jnp.where(action == 1, 10.0, -10.0) / 1.1 + lever * spin**2 * sine
    spin_change = (9.8 * sine - cosine * push) / (2 / 3 - lever * cosine**2)
    acceleration = push - lever * spin_change * cosine
    state = state + 0.02 * jnp.stack([velocity, acceleration, spin, spin_change])
    return state, (jnp.abs(state[0]) > 2.4) | (jnp.abs(state[2]) > math.radians(12))


def cart_starts(key: Array, shape: tuple[int, ...]) -> Array:
    return random.uniform(key, (*shape, 4), minval=-0.05, maxval=0.05)


def init_layers(key: Array, widths: list[int], last_scale: float) -> Tree:
    layers = []
    for depth, (inputs, outputs) in enumerate(pairwise(widths)):
        bound = inputs**-0.5 * (last_scale if depth == len(widths) - 2 else 1)
        shape = (inputs + 1, outputs)
        drawn = random.uniform(random.fold_in(key, depth), shape, minval=-bound, maxval=bound)
        layers.append((drawn[:-1], drawn[-1]))
    return layers


def forward(layers: Tree, x: Array) -> Array:
    for depth, (weight, bias) in enumerate(layers):
        x = (jnp.tanh(x) if depth else x) @ weight + bias
    return x


def chosen(logs: Array, action: Array) -> Array:
    return jnp.where(action == 1, logs[..., 1], logs[..., 0])


def loss(params: Tree, batch: Tree, ppo: PPO) -> tuple[Array, Tree]:
    observation, action, old, advantage, target = batch
    logs = jax.nn.log_softmax(forward(params["actor"], observation))
    change = chosen(logs, action) - old
    ratio = jnp.exp(change)
    clipped = jnp.clip(ratio, 1 - ppo.clip, 1 + ppo.clip)
    policy_loss = -jnp.minimum(ratio * advantage, clipped * advantage).mean()
    value_loss = 0.5 * jnp.square(forward(params["critic"], observation)[:, 0] - target).mean()
    entropy = -(jnp.exp(logs) * logs).sum(-1).mean()
    total = policy_loss + ppo.value_weight * value_loss - ppo.entropy_weight * entropy
    return total, (policy_loss, value_loss, entropy, (ratio - 1 - change).mean())


def adam(params: Tree, gradients: Tree, moments: Tree, ppo: PPO) -> tuple[Tree, Tree]:
    count, first, second = moments
    rate = ppo.learning_rate * (1 - count / (ppo.updates * ppo.epochs * ppo.minibatches))
    norm = jnp.sqrt(sum(jnp.square(g).sum() for g in jax.tree.leaves(gradients)))
    gradients = jax.tree.map(lambda g: g * jnp.minimum(1, ppo.max_norm / (norm + 1e-6)), gradients)
    count = count + 1
    first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, gradients)
    second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, gradients)
    size, correction = rate / (1 - 0.9**count), 1 / (1 - 0.999**count)
    params = jax.tree.map(
        lambda p, m, v: p - size * m / (jnp.sqrt(v * correction) + 1e-5), params, first, second
    )
    return params, (count, first, second)


def explore(actor: Tree, episodes: Tree, key: Array, ppo: PPO) -> tuple[Tree, Tree]:
    def turn(episodes: Tree, row: Tree) -> tuple[Tree, Tree]:
        (state, total, length), (noise, fresh) = episodes, row
        logits = forward(actor, state)
        action = jnp.argmax(logits + noise, axis=-1)
        after, terminated = jax.vmap(cart_step)(state, action)
        total, length = total + 1, length + 1
        done = terminated | (length >= ppo.environment.max_steps)
        going_on = (jnp.where(done, 0, total), jnp.where(done, 0, length))
        record = (state, logits, action, after, terminated, done, total, length)
        return (jnp.where(done[:, None], fresh, after), *going_on), record

    # As on the other side, all that is random is drawn before the loop.
    grid, (noise_key, start_key) = (ppo.steps, ppo.instances), random.split(key)
    rows = random.gumbel(noise_key, (*grid, 2)), cart_starts(start_key, grid)
    return lax.scan(turn, episodes, rows)


def update(state: Tree, key: Array, ppo: PPO) -> tuple[Tree, Tree]:
    def earlier(later: Array, row: Tree) -> tuple[Array, Array]:
        advantage = row[0] + ppo.discount * ppo.gae_lambda * jnp.where(row[1], 0, later)
        return advantage, advantage

    def descend(carry: Tree, batch: Tree) -> tuple[Tree, Tree]:
        gradients, measures = jax.grad(loss, has_aux=True)(carry[0], batch, ppo)
        return adam(carry[0], gradients, carry[1], ppo), measures

    (params, moments, episodes), (rollout_key, shuffle_key) = state, random.split(key)
    episodes, record = explore(params["actor"], episodes, rollout_key, ppo)
    before, logits, action, after, terminated, done, total, length = record

    values, next_values = (forward(params["critic"], x)[..., 0] for x in (before, after))
    errors = ppo.reward_scale + ppo.discount * jnp.where(terminated, 0, next_values) - values
    gains = lax.scan(earlier, jnp.zeros(ppo.instances), (errors, done), reverse=True)[1]
    batch = (before, action, chosen(jax.nn.log_softmax(logits), action), gains, gains + values)

    size = ppo.steps * ppo.instances
    order = jnp.argsort(random.bits(shuffle_key, (ppo.epochs, size)), stable=False)
    order = order.reshape(ppo.epochs * ppo.minibatches, -1)
    *inputs, gains, targets = (x.reshape(size, *x.shape[2:])[order] for x in batch)
    gains = (gains - gains.mean(1, keepdims=True)) / (gains.std(1, keepdims=True) + 1e-8)
    (params, moments), measures = lax.scan(descend, (params, moments), (*inputs, gains, targets))

    means = [jnp.where(done, x, 0).sum() / done.sum() for x in (total, length)]
    return (params, moments, episodes), (done.sum(), *means, *(x.mean() for x in measures))


def trainer(ppo: PPO) -> Callable[[Array], tuple[Tree, Tree]]:
    """A function from a key to the parameters, and the fields of `rl.Progress`."""

    def train(key: Array) -> tuple[Tree, Tree]:
        actor_key, critic_key, start_key, key = random.split(key, 4)
        params = {
            "actor": init_layers(actor_key, [4, *ppo.hidden, 2], 0.01),
            "critic": init_layers(critic_key, [4, *ppo.hidden, 1], 1.0),
        }
        zeros = jax.tree.map(jnp.zeros_like, params)
        totals = jnp.zeros(ppo.instances), jnp.zeros(ppo.instances, jnp.int32)
        episodes = (cart_starts(start_key, (ppo.instances,)), *totals)
        state = (params, (jnp.float32(0), zeros, zeros), episodes)
        state, history = lax.scan(
            lambda state, key: update(state, key, ppo), state, random.split(key, ppo.updates)
        )
        return state[0], history

    return train
