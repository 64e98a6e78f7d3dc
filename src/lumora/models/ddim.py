"""DDIM: deterministic steps from noise to an image, over some of the timesteps of training."""

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora.errors import LumoraError
from lumora.models.checkpoints.settings import Settings
from lumora.models.checks import whole_number


class Ddim:
    """Names and defaults are those of Diffusers' `DDIMScheduler`."""

    def __init__(self, settings: Settings) -> None:
        settings.only("_class_name", "DDIMScheduler", "DDPMScheduler")
        settings.only("trained_betas", None)
        settings.only("thresholding", False)
        settings.only("rescale_betas_zero_snr", False)
        settings.only("timestep_spacing", "leading")
        self._target = settings.only("prediction_type", "epsilon", "v_prediction", "sample")
        self._offset = settings.only("steps_offset", 0, 1)
        clips = settings.only("clip_sample", True, False)
        self._limit = settings.number("clip_sample_range", 1.0) if clips else None
        # The share of the variance that is still the image's, at each timestep.
        self._signal = np.cumprod(1 - _betas(settings))
        self._last = 1.0 if settings.only("set_alpha_to_one", True, False) else self._signal[0]
        self.timesteps = len(self._signal)

    def schedule(self, steps: int) -> list[tuple[int, NDArray[np.float32]]]:
        """Each step's timestep, and the `mixes` for `step`."""
        if whole_number("steps", steps, 1) > (most := self.timesteps - self._offset):
            raise LumoraError(f"{steps} steps are more than the model has: ask for {most} or fewer")
        stride = self.timesteps // steps
        times = [i * stride + self._offset for i in reversed(range(steps))]
        return [(t, self.mixes(t, t - stride)) for t in times]

    def mixes(self, now: int, then: int) -> NDArray[np.float32]:
        """How much image and how much noise there are at each of two timesteps."""
        shares = [self._signal[t] if t >= 0 else self._last for t in (now, then)]
        return np.sqrt([[x, 1 - x] for x in shares]).astype(np.float32)

    def step(self, x: lm.Tensor, predicted: lm.Tensor, mixes: lm.Tensor) -> lm.Tensor:
        """Part `x` into an image and noise, and mix them as they were at an earlier time."""
        (signal, spread), (next_signal, next_spread) = mixes
        if self._target == "epsilon":
            image, noise = (x - spread * predicted) / signal, predicted
        elif self._target == "sample":
            image, noise = predicted, (x - signal * predicted) / spread
        else:
            image, noise = signal * x - spread * predicted, signal * predicted + spread * x
        if self._limit is not None:
            image = lm.clip(image, -self._limit, self._limit)
        return next_signal * image + next_spread * noise


def _betas(settings: Settings) -> NDArray[np.float64]:
    count = settings.size("num_train_timesteps", 1000)
    start, end = settings.number("beta_start", 1e-4), settings.number("beta_end", 0.02)
    for name, beta in (("beta_start", start), ("beta_end", end)):
        settings.expect(beta < 1, name, "below 1")
    kind = settings.only("beta_schedule", "linear", "scaled_linear", "squaredcos_cap_v2")
    if kind == "squaredcos_cap_v2":
        signal = np.cos((np.linspace(0, 1, count + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
        return np.minimum(1 - signal[1:] / signal[:-1], 0.999)
    power = 2 if kind == "scaled_linear" else 1
    return np.linspace(start ** (1 / power), end ** (1 / power), count) ** power
