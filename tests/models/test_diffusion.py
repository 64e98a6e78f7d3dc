import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support.tiny_families import assert_agrees, edit, save_diffusion

import lumora as lm
from lumora import LumoraError, models
from lumora.models.checkpoints.settings import Settings
from lumora.models.diffusion import DDIMScheduler

CIFAR = "google/ddpm-cifar10-32"


def normal(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape, np.float32))


@torch.no_grad()
def check(model, unet, scheduler, steps=2, batch=1):
    x = normal(batch, *model.shape)
    assert_agrees(model.predict(x, 999), unet(x, 999).sample)
    ours = model.denoise(x, steps=steps)
    scheduler.set_timesteps(steps)
    for timestep in scheduler.timesteps:
        x = scheduler.step(unet(x, timestep).sample, timestep, x).prev_sample
    assert_agrees(ours, x)
    return x.numpy()


def test_pictures_match_diffusers(tmp_path):
    unet = save_diffusion(tmp_path)
    model = models.load(tmp_path, device="reference")
    images = check(model, unet, diffusers.DDIMScheduler(), batch=2)
    levels = (np.moveaxis(images, 1, -1).clip(-1, 1) + 1) * 127.5
    pictures = model.sample(2, steps=2, seed=0)
    assert pictures.dtype == np.uint8
    assert np.abs(pictures - levels).max() < 0.51


def test_the_first_layout_with_the_older_attention_names(tmp_path):
    older = dict(attention_head_dim=None, downsample_padding=0, flip_sin_to_cos=False, freq_shift=1)
    unet, names = save_diffusion(tmp_path / "new", **older), {}
    for name, x in unet.state_dict().items():
        name = name.replace("to_q", "query").replace("to_k", "key").replace("to_v", "value")
        names[name.replace("to_out.0", "proj_attn")] = x
    save_file(names, tmp_path / "diffusion_pytorch_model.safetensors")
    unet.save_config(tmp_path)
    diffusers.DDPMScheduler().save_config(tmp_path)
    check(models.load(tmp_path, device="reference"), unet, diffusers.DDIMScheduler(), steps=1)


@pytest.mark.parametrize(
    "settings",
    [
        {"mid_block_type": None, "center_input_sample": True, "sample_size": (2, 6)},
        {"add_attention": False, "time_embedding_dim": 6, "in_channels": 1, "out_channels": 1},
    ],
)
def test_settings_of_the_network_are_honoured(tmp_path, settings):
    unet, model = save_diffusion(tmp_path, **settings), models.load(tmp_path, device="reference")
    x = normal(1, *model.shape)
    assert_agrees(model.predict(x, 17), unet(x, 17).sample)


@pytest.mark.parametrize(
    "settings",
    [
        {"clip_sample_range": 0.5, "num_train_timesteps": 100},
        {"beta_schedule": "scaled_linear", "steps_offset": 1, "set_alpha_to_one": False},
        {"beta_schedule": "squaredcos_cap_v2", "prediction_type": "v_prediction"},
        {"prediction_type": "sample", "clip_sample": False, "beta_start": 0.01},
    ],
)
def test_steps_match_diffusers(tmp_path, settings):
    ours, theirs = DDIMScheduler(Settings(tmp_path, settings)), diffusers.DDIMScheduler(**settings)
    theirs.set_timesteps(7)
    x, predicted = normal(50), normal(50, seed=1)
    for (timestep, mixes), expected in zip(ours.schedule(7), theirs.timesteps, strict=True):
        assert timestep == expected
        found = ours.step(*(lm.asarray(np.asarray(y)) for y in (x, predicted, mixes)))
        assert_agrees(np.asarray(found), theirs.step(predicted, timestep, x).prev_sample)


def test_mistakes_are_refused(tmp_path):
    save_diffusion(tmp_path)
    model = models.load(tmp_path, device="reference")
    for call, message in [
        (lambda: model.sample(steps=1001), "1000 or fewer"),
        (lambda: model.sample(0), "count must be"),
        (lambda: model.predict(np.zeros((1, 3, 4, 4)), 1000), "below 1000"),
        (lambda: model.generate([1]), r"is a diffusion model.*\.sample\(\)"),
    ]:
        with pytest.raises(LumoraError, match=message):
            call()
    # Each change is met before those above it.
    for file, name, value in [
        ("scheduler/scheduler_config.json", "thresholding", True),
        ("unet/config.json", "down_block_types", ["DownBlock2D", "SkipDownBlock2D"]),
        ("unet/config.json", "num_class_embeds", 10),
        ("model_index.json", "_class_name", "StableDiffusionPipeline"),
    ]:
        edit(tmp_path / file, **{name: value})
        with pytest.raises(LumoraError, match=f"{name} = .* is not implemented"):
            models.load(tmp_path)


@pytest.mark.slow
def test_the_cifar_model_matches_diffusers():
    unet = diffusers.UNet2DModel.from_pretrained(CIFAR).eval()
    check(models.load(CIFAR), unet, diffusers.DDIMScheduler.from_pretrained(CIFAR), steps=10)
