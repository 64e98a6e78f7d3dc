"""A loaded diffusion model: its compiled step, and the loop from noise to pictures."""

import os
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import lumora as lm
from lumora.errors import LumoraError
from lumora.models import kinds
from lumora.models.architectures.unet import UNet, UNetConfig
from lumora.models.checkpoints.opening import open_source
from lumora.models.checkpoints.settings import Settings
from lumora.models.checkpoints.source import Source
from lumora.models.checks import whole_number
from lumora.models.ddim import Ddim
from lumora.models.one_program import OneProgram
from lumora.models.pictures.images import image_batch

_WEIGHTS = "diffusion_pytorch_model.safetensors"


def load_diffusion(
    name_or_path: str | os.PathLike[str],
    *,
    device: str = "cpu",
    threads: int | None = None,
    search: float | None = None,
) -> "Diffusion":
    """Load and compile an unconditional `UNet2DModel`, with its noise schedule."""
    return Diffusion(open_source(name_or_path), device=device, threads=threads, search=search)


class Diffusion(OneProgram):
    """A diffusion model, as `load` gives it. `shape` is `(channels, height, width)`."""

    _kind = kinds.DIFFUSION

    def __init__(self, source: Source, **options: Any) -> None:
        kinds.require(source, self._kind)
        # The first checkpoints keep everything at the top. Later ones have a folder for each part.
        is_flat = (source.folder / "config.json").exists()
        unet, scheduler = ("", "") if is_flat else ("unet/", "scheduler/")
        files = ["model_index.json", f"{unet}config.json", f"{scheduler}scheduler_config.json"]
        source.fetch(*files)
        index = Settings.read(source.folder / files[0], optional=True)
        index.only("_class_name", "DDPMPipeline", "DDIMPipeline")
        config = UNetConfig(Settings.read(source.folder / files[1]))
        self._ddim = ddim = Ddim(Settings.read(source.folder / files[2]))
        self._source, self.shape = source, config.shape
        self._weights = source.weights(unet + _WEIGHTS)
        network = UNet(config, self._weights)

        def step(x: lm.Tensor, timestep: lm.Tensor, mixes: lm.Tensor) -> tuple[lm.Tensor, ...]:
            predicted = network(x, timestep)
            return predicted, ddim.step(x, predicted, mixes)

        image, mixes = np.zeros((1, *self.shape), np.float32), ddim.mixes(0, 0)
        self._ports = {"images": image.shape, "timestep": (), "mixes": mixes.shape}
        self._ports |= {"predicted": image.shape, "next_images": image.shape}
        self._prepare(lm.compile(step, **options), image, np.float32(0), mixes)

    def sample(
        self, count: int = 1, *, steps: int = 50, seed: int | None = None
    ) -> NDArray[np.uint8]:
        """New pictures, as `[count, height, width, channels]` levels from 0 to 255."""
        random = np.random.default_rng(None if seed is None else whole_number("seed", seed, 0))
        noise = random.standard_normal((whole_number("count", count, 1), *self.shape), np.float32)
        images = np.concatenate([self.denoise(x[None], steps=steps) for x in noise])
        if not np.isfinite(images).all():
            raise LumoraError("the model gave pixels that are not finite: check its weight files")
        levels = np.round(np.clip(images / 2 + 0.5, 0, 1) * 255)
        return np.moveaxis(levels, 1, -1).astype(np.uint8, order="C")

    def denoise(self, noise: ArrayLike, *, steps: int = 50) -> NDArray[np.float32]:
        """From `[batch, *shape]` normal noise to images from about -1 to 1, in DDIM steps."""
        x: Any = image_batch("noise", noise, self.shape)
        for timestep, mixes in self._ddim.schedule(steps):
            x = self._program(x, np.float32(timestep), mixes)[1]
        return np.asarray(x)

    def predict(self, images: ArrayLike, timestep: int) -> NDArray[np.float32]:
        """The U-Net's own output, which for most checkpoints is the noise in `[batch, *shape]`."""
        if whole_number("timestep", timestep, 0) >= (end := self._ddim.timesteps):
            raise LumoraError(f"timestep must be below {end}, not {timestep}")
        x = image_batch("images", images, self.shape)
        return np.asarray(self._program(x, np.float32(timestep), self._ddim.mixes(0, 0))[0])
