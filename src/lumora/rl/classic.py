"""Two classic control problems, with the constants of Gymnasium's versions."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import lumora as lm
from lumora.rl.environment import Box, Discrete


class _Cart(NamedTuple):
    position: lm.Tensor
    velocity: lm.Tensor
    angle: lm.Tensor
    spin: lm.Tensor


@dataclass(frozen=True)
class CartPole:
    """CartPole-v1: push a cart left (0) or right (1), so that the pole on it stays upright."""

    max_steps: int | None = 500

    actions = Discrete(2)

    def reset(self, key: lm.Tensor) -> _Cart:
        return _Cart(*lm.random.uniform(key, (4,), minval=-0.05, maxval=0.05))

    def step(self, state: _Cart, action: lm.Tensor, key: object) -> tuple[_Cart, float, lm.Tensor]:
        gravity, pole_mass, total_mass, half_length, seconds = 9.8, 0.1, 1.1, 0.5, 0.02
        lever = pole_mass * half_length / total_mass
        sine, cosine = lm.sin(state.angle), lm.cos(state.angle)

        force = lm.where(action == 1, 10.0, -10.0)
        push = force / total_mass + lever * state.spin * state.spin * sine
        inertia = half_length * 4 / 3 - lever * cosine * cosine
        spin_change = (gravity * sine - cosine * push) / inertia
        acceleration = push - lever * spin_change * cosine

        rates = (state.velocity, acceleration, state.spin, spin_change)
        state = _Cart(*(value + seconds * rate for value, rate in zip(state, rates, strict=True)))
        has_failed = (lm.abs(state.position) > 2.4) | (lm.abs(state.angle) > math.radians(12))
        return state, 1.0, has_failed

    def observe(self, state: _Cart) -> lm.Tensor:
        return lm.stack(state)


class _Rod(NamedTuple):
    angle: lm.Tensor
    spin: lm.Tensor


@dataclass(frozen=True)
class Pendulum:
    """Pendulum-v1: swing a rod of unit mass and length upright, with too weak a motor."""

    max_steps: int | None = 200
    gravity: float = 10.0

    actions = Box(-2.0, 2.0, (1,))

    def reset(self, key: lm.Tensor) -> _Rod:
        angle, spin = lm.random.uniform(key, (2,), minval=-1, maxval=1)
        return _Rod(angle * math.pi, spin)

    def step(self, state: _Rod, action: lm.Tensor, key: object) -> tuple[_Rod, lm.Tensor, bool]:
        seconds, top_speed = 0.05, 8.0
        torque = lm.clip(action[0], self.actions.low, self.actions.high)
        angle, spin = _wrapped(state.angle), state.spin
        cost = angle * angle + 0.1 * spin * spin + 0.001 * torque * torque

        spin = spin + seconds * (1.5 * self.gravity * lm.sin(angle) + 3 * torque)
        spin = lm.clip(spin, -top_speed, top_speed)
        # Going on from the wrapped angle keeps float32 accurate after many revolutions.
        return _Rod(angle + seconds * spin, spin), -cost, False

    def observe(self, state: _Rod) -> lm.Tensor:
        return lm.stack([lm.cos(state.angle), lm.sin(state.angle), state.spin])


def _wrapped(angle: lm.Tensor) -> lm.Tensor:
    return angle - math.tau * lm.floor(angle / math.tau + 0.5)
