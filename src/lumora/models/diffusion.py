"""A loaded diffusion model: its compiled denoising step, and DDIM's loop from noise to images."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import lumora as lm
from lumora.errors import LumoraError
from lumora.models.architectures import families
from lumora.models.checkpoints.settings import Settings
from lumora.models.checks import seeded_generator, whole_number
from lumora.models.kinds import DIFFUSION, SingleProgramModel
from lumora.models.source import Source
from lumora.models.vision.images import image_batch

_WEIGHTS = "diffusion_pytorch_model.safetensors"


class Diffusion(SingleProgramModel):
    """A diffusion model, as `load` returns it. `shape` is `(channels, height, width)`."""

    kind = DIFFUSION

    def __init__(self, source: Source, **options: Any) -> None:
        # Early checkpoints have all files at the top level. Later ones have a folder for each part.
        is_flat = (source.folder / "config.json").exists()
        unet, scheduler = ("", "") if is_flat else ("unet/", "scheduler/")
        index = source.settings("model_index.json", optional=True)
        index.only("_class_name", "DDPMPipeline", "DDIMPipeline")
        settings = source.settings(f"{unet}config.json").with_defaults(_class_name="UNet2DModel")
        family = families.find(settings, self.kind)
        config = family.config(settings)
        self._scheduler = DDIMScheduler(source.settings(f"{scheduler}scheduler_config.json"))
        self.shape: tuple[int, ...] = config.shape
        weights = source.weights(unet + _WEIGHTS)
        network = family.network(config, weights)

        def step(x: lm.Tensor, timestep: lm.Tensor, mixes: lm.Tensor) -> tuple[lm.Tensor, ...]:
            predicted = network(x, timestep)
            return predicted, self._scheduler.step(x, predicted, mixes)

        self._step = lm.compile(step, **options)
        image, mixes = np.zeros((1, *self.shape), np.float32), self._scheduler.mixes(0, 0)
        inputs = {"images": image.shape, "timestep": (), "mixes": mixes.shape}
        signature = {**inputs, "predicted": image.shape, "next_images": image.shape}
        super().__init__(source, weights, self._step, (image, np.float32(0), mixes), signature)

    def sample(
        self, count: int = 1, *, steps: int = 50, seed: int | None = None
    ) -> NDArray[np.uint8]:
        """New images, as `[count, height, width, channels]` levels from 0 to 255."""
        random = seeded_generator(seed)
        noise = random.standard_normal((whole_number("count", count, 1), *self.shape), np.float32)
        images = np.concatenate([self.denoise(x[None], steps=steps) for x in noise])
        if not np.isfinite(images).all():
            raise LumoraError("the model gave pixels that are not finite: check its weight files")
        levels = np.round(np.clip(images / 2 + 0.5, 0, 1) * 255)
        return np.moveaxis(levels, 1, -1).astype(np.uint8, order="C")

    def denoise(self, noise: ArrayLike, *, steps: int = 50) -> NDArray[np.float32]:
        """From `[batch, *shape]` normal noise to images from about -1 to 1, in DDIM steps."""
        x: Any = image_batch("noise", noise, self.shape)
        for timestep, mixes in self._scheduler.schedule(steps):
            x = self._step(x, np.float32(timestep), mixes)[1]
        return np.asarray(x)

    def predict(self, images: ArrayLike, timestep: int) -> NDArray[np.float32]:
        """The U-Net's own output, which for most checkpoints is the noise in `[batch, *shape]`."""
        end = self._scheduler.timesteps
        if whole_number("timestep", timestep, 0) >= end:
            raise LumoraError(f"timestep must be below {end}, not {timestep}")
        x = image_batch("images", images, self.shape)
        return np.asarray(self._step(x, np.float32(timestep), self._scheduler.mixes(0, 0))[0])


class DDIMScheduler:
    """Deterministic steps over some of the timesteps of training, with Diffusers' settings."""

    def __init__(self, settings: Settings) -> None:
        settings.only("_class_name", "DDIMScheduler", "DDPMScheduler")
        settings.refuse("trained_betas", "thresholding", "rescale_betas_zero_snr")
        settings.only("timestep_spacing", "leading")
        self._predicts = settings.only("prediction_type", "epsilon", "v_prediction", "sample")
        self._offset = settings.only("steps_offset", 0, 1)
        clips = settings.flag("clip_sample", default=True)
        self._clip_range = settings.number("clip_sample_range", 1.0) if clips else None
        # The fraction of the variance that is signal, at each timestep.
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

    def mixes(self, timestep: int, previous: int) -> NDArray[np.float32]:
        """`[sqrt(alpha), sqrt(1 - alpha)]`, the weights of image and noise, at two timesteps."""
        times = timestep, previous
        alphas = [self._alphas_cumprod[t] if t >= 0 else self._final_alpha for t in times]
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
    if kind == "squaredcos_cap_v2":  # With the constants of Nichol and Dhariwal (2021).
        signal = np.cos((np.linspace(0, 1, count + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
        return np.minimum(1 - signal[1:] / signal[:-1], 0.999)
    power = 2 if kind == "scaled_linear" else 1
    return np.linspace(start ** (1 / power), end ** (1 / power), count) ** power
