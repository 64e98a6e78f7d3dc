"""DDIM: deterministic steps from noise to an image, over some of the timesteps of training."""

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora.errors import LumoraError
from lumora.models.checkpoints.settings import Settings
from lumora.models.checks import whole_number


class DDIMScheduler:
    """Names and defaults are those of Diffusers' `DDIMScheduler`."""

    def __init__(self, settings: Settings) -> None:
        settings.only("_class_name", "DDIMScheduler", "DDPMScheduler")
        settings.refuse("trained_betas", "thresholding", "rescale_betas_zero_snr")
        settings.only("timestep_spacing", "leading")
        self._predicts = settings.only("prediction_type", "epsilon", "v_prediction", "sample")
        self._offset = settings.only("steps_offset", 0, 1)
        clips = settings.flag("clip_sample", default=True)
        self._clip_range = settings.number("clip_sample_range", 1.0) if clips else None
        # The share of the variance that is still the image's, at each timestep.
        self._alphas_cumprod = np.cumprod(1 - _betas(settings))
        ends_clean = settings.flag("set_alpha_to_one", default=True)
        self._final_alpha = 1.0 if ends_clean else self._alphas_cumprod[0]
        self.timesteps = len(self._alphas_cumprod)

    def schedule(self, steps: int) -> list[tuple[int, NDArray[np.float32]]]:
        """Each step's timestep, and the `mixes` for `step`."""
        limit = self.timesteps - self._offset
        if whole_number("steps", steps, 1) > limit:
            raise LumoraError(f"the model has fewer than {steps} steps: ask for {limit} or fewer")
        stride = self.timesteps // steps
        times = [i * stride + self._offset for i in reversed(range(steps))]
        return [(t, self.mixes(t, t - stride)) for t in times]

    def mixes(self, now: int, then: int) -> NDArray[np.float32]:
        """`[sqrt(alpha), sqrt(1 - alpha)]`, the weights of image and noise, at two timesteps."""
        alphas = [self._alphas_cumprod[t] if t >= 0 else self._final_alpha for t in (now, then)]
        return np.sqrt([[x, 1 - x] for x in alphas]).astype(np.float32)

    def step(self, x: lm.Tensor, predicted: lm.Tensor, mixes: lm.Tensor) -> lm.Tensor:
        """Separate `x` into an image and noise, and mix them as they were at an earlier time."""
        (signal, sigma), (next_signal, next_sigma) = mixes
        if self._predicts == "epsilon":
            image, noise = (x - sigma * predicted) / signal, predicted
        elif self._predicts == "sample":
            image, noise = predicted, (x - signal * predicted) / sigma
        else:
            image, noise = signal * x - sigma * predicted, signal * predicted + sigma * x
        if self._clip_range is not None:
            image = lm.clip(image, -self._clip_range, self._clip_range)
        return next_signal * image + next_sigma * noise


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
