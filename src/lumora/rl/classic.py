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
    omega: lm.Tensor  # The angular velocity.


@dataclass(frozen=True)
class CartPole:
    """CartPole-v1: push a cart left (0) or right (1), so that the pole on it stays upright."""

    max_steps: int | None = 500

    actions = Discrete(2)

    def reset(self, key: lm.Tensor) -> _Cart:
        return _Cart(*lm.random.uniform(key, (4,), minval=-0.05, maxval=0.05))

    def step(self, state: _Cart, action: lm.Tensor, key: object) -> tuple[_Cart, float, lm.Tensor]:
        gravity, pole_mass, total_mass, half_length, dt = 9.8, 0.1, 1.1, 0.5, 0.02
        lever = pole_mass * half_length / total_mass
        sine, cosine = lm.sin(state.angle), lm.cos(state.angle)

        force = lm.where(action == 1, 10.0, -10.0)
        push = force / total_mass + lever * state.omega * state.omega * sine
        inertia = half_length * 4 / 3 - lever * cosine * cosine
        alpha = (gravity * sine - cosine * push) / inertia
        acceleration = push - lever * alpha * cosine

        rates = (state.velocity, acceleration, state.omega, alpha)
        state = _Cart(*(value + dt * rate for value, rate in zip(state, rates, strict=True)))
        has_failed = (lm.abs(state.position) > 2.4) | (lm.abs(state.angle) > math.radians(12))
        return state, 1.0, has_failed

    def observe(self, state: _Cart) -> lm.Tensor:
        return lm.stack(state)


class _Rod(NamedTuple):
    angle: lm.Tensor
    omega: lm.Tensor  # The angular velocity.


@dataclass(frozen=True)
class Pendulum:
    """Pendulum-v1: swing a rod of unit mass and length upright, with limited torque."""

    max_steps: int | None = 200
    gravity: float = 10.0

    actions = Box(-2.0, 2.0, (1,))

    def reset(self, key: lm.Tensor) -> _Rod:
        angle, omega = lm.random.uniform(key, (2,), minval=-1, maxval=1)
        return _Rod(angle * math.pi, omega)

    def step(self, state: _Rod, action: lm.Tensor, key: object) -> tuple[_Rod, lm.Tensor, bool]:
        dt, max_speed = 0.05, 8.0
        torque = lm.clip(action[0], self.actions.low, self.actions.high)
        angle, omega = _wrap_angle(state.angle), state.omega
        cost = angle * angle + 0.1 * omega * omega + 0.001 * torque * torque

        omega = omega + dt * (1.5 * self.gravity * lm.sin(angle) + 3 * torque)
        omega = lm.clip(omega, -max_speed, max_speed)
        # Continuing from the wrapped angle keeps float32 accurate after many revolutions.
        return _Rod(angle + dt * omega, omega), -cost, False

    def observe(self, state: _Rod) -> lm.Tensor:
        return lm.stack([lm.cos(state.angle), lm.sin(state.angle), state.omega])


def _wrap_angle(angle: lm.Tensor) -> lm.Tensor:
    return angle - math.tau * lm.floor(angle / math.tau + 0.5)
