"""A loaded diffusion model: its compiled denoising step, and the loop from noise to images."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import lumora as lm
from lumora.errors import LumoraError
from lumora.models.architectures import families
from lumora.models.checks import seeded_generator, whole_number
from lumora.models.ddim import DDIMScheduler
from lumora.models.kinds import DIFFUSION
from lumora.models.opening import require_kind
from lumora.models.single_program import SingleProgramModel
from lumora.models.source import Source
from lumora.models.vision.images import image_batch

_WEIGHTS = "diffusion_pytorch_model.safetensors"


class Diffusion(SingleProgramModel):
    """A diffusion model, as `load` returns it. `shape` is `(channels, height, width)`."""

    kind = DIFFUSION

    def __init__(self, source: Source, **options: Any) -> None:
        require_kind(source, self.kind)
        # The first checkpoints keep everything at the top. Later ones have a folder for each part.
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
