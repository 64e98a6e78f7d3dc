"""Action distributions, parameterised by the last axis of the actor's outputs.

A sample is a function of noise that does not depend on the network, so that the noise of a whole
rollout is drawn at once.
"""

import math
from dataclasses import dataclass

import lumora as lm
from lumora.rl.environment import Box, Discrete

Params = dict[str, lm.Tensor]


@dataclass(frozen=True)
class Categorical:
    """The outputs are logits."""

    space: Discrete

    @property
    def width(self) -> int:
        return self.space.count

    def init(self) -> Params:
        return {}

    def noise(self, key: lm.Tensor, shape: tuple[int, ...]) -> lm.Tensor:
        """Gumbel noise, for the Gumbel-max trick. The lower bound keeps it finite."""
        return -lm.log(-lm.log(lm.random.uniform(key, (*shape, self.width), minval=2.0**-24)))

    def sample(self, params: Params, outputs: lm.Tensor, noise: lm.Tensor | float) -> lm.Tensor:
        return lm.argmax(outputs + noise, axis=-1)

    def action(self, sample: lm.Tensor) -> lm.Tensor:
        return sample

    def log_probability(self, params: Params, outputs: lm.Tensor, sample: lm.Tensor) -> lm.Tensor:
        # Selecting, unlike indexing, has a gradient that needs no scatter.
        is_chosen = sample[..., None] == lm.arange(self.width)
        return lm.where(is_chosen, lm.log_softmax(outputs, axis=-1), 0).sum(axis=-1)

    def entropy(self, params: Params, outputs: lm.Tensor) -> lm.Tensor:
        log_probs = lm.log_softmax(outputs, axis=-1)
        return -(lm.exp(log_probs) * log_probs).sum(axis=-1)


@dataclass(frozen=True)
class Gaussian:
    """The outputs are means. The standard deviations are learned, and ignore the observation."""

    space: Box

    @property
    def width(self) -> int:
        return math.prod(self.space.shape)

    def init(self) -> Params:
        return {"log_std": lm.zeros(self.width)}

    def noise(self, key: lm.Tensor, shape: tuple[int, ...]) -> lm.Tensor:
        return lm.random.normal(key, (*shape, self.width))

    def sample(self, params: Params, outputs: lm.Tensor, noise: lm.Tensor | float) -> lm.Tensor:
        return outputs + lm.exp(params["log_std"]) * noise

    def action(self, sample: lm.Tensor) -> lm.Tensor:
        """Only the environment sees the clipped value: the density is that of the sample."""
        low, high = (lm.asarray(x, dtype=lm.float32) for x in (self.space.low, self.space.high))
        return lm.clip(sample.reshape((*sample.shape[:-1], *self.space.shape)), low, high)

    def log_probability(self, params: Params, outputs: lm.Tensor, sample: lm.Tensor) -> lm.Tensor:
        z = (sample - outputs) * lm.exp(-params["log_std"])
        return -(0.5 * z * z + params["log_std"] + math.log(math.tau) / 2).sum(axis=-1)

    def entropy(self, params: Params, outputs: lm.Tensor) -> lm.Tensor:
        return (params["log_std"] + math.log(math.tau * math.e) / 2).sum()
