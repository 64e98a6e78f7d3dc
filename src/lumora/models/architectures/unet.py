"""The U-Net of DDPM: residual blocks that are told the time, down to a small size and up again."""

import math

import numpy as np

import lumora as lm
from lumora.models.checkpoints.settings import Settings
from lumora.models.checkpoints.weights import Weights
from lumora.models.layers.named_layers import (
    NamedLayers,
    attend,
    channels_first,
    channels_last,
    read_sizes,
    width_of,
)

_OLDER_NAMES = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
_ONLY = {
    "_class_name": "UNet2DModel",
    "act_fn": "silu",
    "time_embedding_type": "positional",
    "resnet_time_scale_shift": "default",
    "mid_block_type": "UNetMidBlock2D",
    "mid_block_scale_factor": 1,
    "downsample_type": "conv",
    "upsample_type": "conv",
    "attn_norm_num_groups": None,
    "class_embed_type": None,
    "num_class_embeds": None,
    "quantization_config": None,
}


class UNetConfig:
    """Names and defaults are those of Diffusers' `UNet2DModel`."""

    def __init__(self, settings: Settings) -> None:
        for name, implemented in _ONLY.items():
            settings.only(name, implemented)
        self.widths = read_sizes(settings, "block_out_channels", [224, 448, 672, 896])
        self.attends_down = _attending(settings, "Down", len(self.widths))
        self.attends_up = _attending(settings, "Up", len(self.widths))
        # For these two, null is not the default: it means no middle block, and one head.
        self.has_middle = settings.values.get("mid_block_type", "") is not None
        is_whole = settings.values.get("attention_head_dim", 8) is None
        self.head_size = None if is_whole else settings.size("attention_head_dim", 8)
        self.attends_middle = settings.only("add_attention", True, False)
        self.layers = settings.count("layers_per_block", 2)
        self.groups = settings.size("norm_num_groups", 32)
        self.eps = settings.number("norm_eps", 1e-5)
        self.downsample_padding = settings.only("downsample_padding", 1, 0)
        self.centres_input = settings.flag("center_input_sample")
        self.time_width = settings.size("time_embedding_dim", 4 * self.widths[0])
        self.cosines_first = settings.only("flip_sin_to_cos", True, False)
        self.freq_shift = settings.only("freq_shift", 0, 1)
        step = math.lcm(2, self.groups, self.head_size or 1)
        fits = all(width % step == 0 for width in self.widths)
        settings.expect(fits, "block_out_channels", f"multiples of {step}, for groups and heads")

        channels = settings.size("in_channels", 3)
        settings.expect(settings.size("out_channels", 3) == channels, "out_channels", "in_channels")
        if isinstance(settings.get("sample_size"), list):
            sides = read_sizes(settings, "sample_size", [])
        else:
            sides = [settings.size("sample_size")] * 2
        step = 2 ** (len(self.widths) - 1)
        fits = len(sides) == 2 and all(side % step == 0 for side in sides)
        settings.expect(fits, "sample_size", f"one or two multiples of {step}")
        self.shape = (channels, *sides)


def _attending(settings: Settings, way: str, count: int) -> list[bool]:
    """Whether each block on the way "Down" or "Up" has attention."""
    name, known = f"{way.lower()}_block_types", (f"{way}Block2D", f"Attn{way}Block2D")
    blocks = settings.get(name)
    settings.expect(isinstance(blocks, list) and len(blocks) == count, name, f"{count} names")
    return [Settings(settings.path, {name: x}).only(name, *known) == known[1] for x in blocks]


class UNet(NamedLayers):
    def __init__(self, config: UNetConfig, weights: Weights) -> None:
        super().__init__(weights, _OLDER_NAMES)
        self.config = config

    def __call__(self, images: lm.Tensor, timestep: lm.Tensor) -> lm.Tensor:
        """What the model predicts for `[batch, channels, height, width]`, in the same shape."""
        config, time, x = self.config, self.time(timestep), channels_last(images)
        x = self.conv(2 * x - 1 if config.centres_input else x, "conv_in", config.widths[0], 3)
        skips = self.down(x, time)
        x = self.middle(skips[-1], time) if config.has_middle else skips[-1]
        x = lm.silu(self.group_norm(self.up(x, skips, time), "conv_norm_out"))
        return channels_first(self.conv(x, "conv_out", config.shape[0], 3))

    def time(self, timestep: lm.Tensor) -> lm.Tensor:
        config, half = self.config, self.config.widths[0] // 2
        # Rounded as in training: a late timestep magnifies a frequency's last place.
        powers = -math.log(10_000) * np.arange(half, dtype=np.float32) / (half - config.freq_shift)
        angles = timestep * np.exp(powers, dtype=np.float64).astype(np.float32)
        waves = [lm.sin(angles), lm.cos(angles)]
        x = lm.concat(waves[::-1] if config.cosines_first else waves)
        for name in ("time_embedding.linear_1", "time_embedding.linear_2"):
            x = lm.silu(self.linear(x, name, config.time_width))
        return x

    def down(self, x: lm.Tensor, time: lm.Tensor) -> list[lm.Tensor]:
        """Every result on the way down. The way up takes each once, the last first."""
        config, skips = self.config, [x]
        for level, width in enumerate(config.widths):
            name = f"down_blocks.{level}"
            for layer in range(config.layers):
                x = self.resnet(x, time, f"{name}.resnets.{layer}", width)
                if config.attends_down[level]:
                    x = self.attention(x, f"{name}.attentions.{layer}")
                skips.append(x)
            if level < len(config.widths) - 1:
                edges = config.downsample_padding, 1
                x = self.conv(x, f"{name}.downsamplers.0.conv", width, 3, stride=2, padding=edges)
                skips.append(x)
        return skips

    def middle(self, x: lm.Tensor, time: lm.Tensor) -> lm.Tensor:
        x = self.resnet(x, time, "mid_block.resnets.0", width_of(x))
        if self.config.attends_middle:
            x = self.attention(x, "mid_block.attentions.0")
        return self.resnet(x, time, "mid_block.resnets.1", width_of(x))

    def up(self, x: lm.Tensor, skips: list[lm.Tensor], time: lm.Tensor) -> lm.Tensor:
        config = self.config
        for level, width in enumerate(reversed(config.widths)):
            name = f"up_blocks.{level}"
            for layer in range(config.layers + 1):
                x = lm.concat([x, skips.pop()], axis=-1)
                x = self.resnet(x, time, f"{name}.resnets.{layer}", width)
                if config.attends_up[level]:
                    x = self.attention(x, f"{name}.attentions.{layer}")
            if skips:
                x = lm.repeat(lm.repeat(x, 2, axis=1), 2, axis=2)
                x = self.conv(x, f"{name}.upsamplers.0.conv", width, 3)
        return x

    def resnet(self, x: lm.Tensor, time: lm.Tensor, name: str, width: int) -> lm.Tensor:
        y = self.conv(lm.silu(self.group_norm(x, f"{name}.norm1")), f"{name}.conv1", width, 3)
        y = y + self.linear(time, f"{name}.time_emb_proj", width)
        y = self.conv(lm.silu(self.group_norm(y, f"{name}.norm2")), f"{name}.conv2", width, 3)
        return y + (x if width_of(x) == width else self.conv(x, f"{name}.conv_shortcut", width, 1))

    def attention(self, x: lm.Tensor, name: str) -> lm.Tensor:
        batch, width = x.shape[0], width_of(x)
        y = self.group_norm(x, f"{name}.group_norm").reshape(batch, -1, width)
        q, k, v = (self.linear(y, f"{name}.to_{part}", width) for part in "qkv")
        y = attend(q, k, v, width // (self.config.head_size or width))
        return x + self.linear(y.reshape(x.shape), f"{name}.to_out.0", width)

    def group_norm(self, x: lm.Tensor, name: str) -> lm.Tensor:
        batch, width, groups = x.shape[0], width_of(x), self.config.groups

        def group_mean(y: lm.Tensor) -> lm.Tensor:
            # Over space first, since a group may have fewer channels than a vector has lanes.
            means = lm.mean(lm.mean(y, axis=(1, 2)).reshape(batch, groups, -1), axis=-1)
            return lm.repeat(means, width // groups, axis=-1)[:, None, None]

        params, x = self.parameters(name, width), x - group_mean(x)
        scale = lm.rsqrt(group_mean(x * x) + self.config.eps) * params["weight"]
        return x * scale + params["bias"]
