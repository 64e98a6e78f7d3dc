"""The U-Net of DDPM: residual blocks conditioned on the timestep, down in size and up again."""

import math

import numpy as np

import lumora as lm
from lumora import nn
from lumora.models.checkpoints.settings import Settings
from lumora.models.layers.named_layers import NamedLayers, num_channels

_OLDER_NAMES = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
# The settings of which only one value is implemented.
_FIXED = {
    "act_fn": "silu",
    "time_embedding_type": "positional",
    "resnet_time_scale_shift": "default",
    "mid_block_type": "UNetMidBlock2D",
    "mid_block_scale_factor": 1,
    "downsample_type": "conv",
    "upsample_type": "conv",
}


class UNetConfig:
    """Names and defaults are those of Diffusers' `UNet2DModel`."""

    def __init__(self, settings: Settings) -> None:
        for name, implemented in _FIXED.items():
            settings.only(name, implemented)
        settings.refuse("attn_norm_num_groups", "class_embed_type", "num_class_embeds")
        settings.refuse("quantization_config")
        widths = settings.sizes("block_out_channels", [224, 448, 672, 896])
        self.block_out_channels = widths
        self.down_attention = _has_attention(settings, "Down", len(widths))
        self.up_attention = _has_attention(settings, "Up", len(widths))
        # For these two, null is not the default: it means no middle block, and a single head.
        self.has_mid_block = settings.values.get("mid_block_type", "") is not None
        is_single_head = settings.values.get("attention_head_dim", 8) is None
        self.head_dim = None if is_single_head else settings.size("attention_head_dim", 8)
        self.mid_attention = settings.flag("add_attention", default=True)
        self.layers_per_block = settings.count("layers_per_block", 2)
        self.norm_num_groups = settings.size("norm_num_groups", 32)
        self.norm_eps = settings.number("norm_eps", 1e-5)
        self.downsample_padding = settings.only("downsample_padding", 1, 0)
        self.center_input_sample = settings.flag("center_input_sample")
        self.time_embedding_dim = settings.size("time_embedding_dim", 4 * widths[0])
        self.flip_sin_to_cos = settings.flag("flip_sin_to_cos", default=True)
        self.freq_shift = settings.only("freq_shift", 0, 1)
        unit = math.lcm(2, self.norm_num_groups, self.head_dim or 1)
        fits = all(width % unit == 0 for width in widths)
        settings.expect(fits, "block_out_channels", f"multiples of {unit}, for groups and heads")

        channels = settings.size("in_channels", 3)
        settings.expect(settings.size("out_channels", 3) == channels, "out_channels", "in_channels")
        if isinstance(settings.get("sample_size"), list):
            sides = settings.sizes("sample_size", [])
        else:
            sides = [settings.size("sample_size")] * 2
        reduction = 2 ** (len(widths) - 1)
        fits = len(sides) == 2 and all(side % reduction == 0 for side in sides)
        settings.expect(fits, "sample_size", f"one or two multiples of {reduction}")
        self.shape = (channels, *sides)


def _has_attention(settings: Settings, direction: str, count: int) -> list[bool]:
    """Whether each block on the way "Down" or "Up" has attention."""
    name = f"{direction.lower()}_block_types"
    known = (f"{direction}Block2D", f"Attn{direction}Block2D")
    blocks = settings.get(name)
    settings.expect(isinstance(blocks, list) and len(blocks) == count, name, f"{count} names")
    return [settings.with_values(**{name: x}).only(name, *known) == known[1] for x in blocks]


class UNet(NamedLayers):
    config: UNetConfig
    older_names = _OLDER_NAMES

    def __call__(self, images: lm.Tensor, timestep: lm.Tensor) -> lm.Tensor:
        """What the model predicts for `[batch, channels, height, width]`, in the same shape."""
        config, time, x = self.config, self.time_embedding(timestep), images
        x = 2 * x - 1 if config.center_input_sample else x
        x = self.conv(x, "conv_in", config.block_out_channels[0], 3)
        skips = self.down_blocks(x, time)
        x = self.mid_block(skips[-1], time) if config.has_mid_block else skips[-1]
        x = lm.silu(self.group_norm(self.up_blocks(x, skips, time), "conv_norm_out"))
        return self.conv(x, "conv_out", config.shape[0], 3)

    def time_embedding(self, timestep: lm.Tensor) -> lm.Tensor:
        config, half = self.config, self.config.block_out_channels[0] // 2
        # Rounded as in training: a late timestep magnifies the last bit of a frequency.
        powers = -math.log(10_000) * np.arange(half, dtype=np.float32) / (half - config.freq_shift)
        angles = timestep * np.exp(powers, dtype=np.float64).astype(np.float32)
        waves = [lm.sin(angles), lm.cos(angles)]
        x = lm.concat(waves[::-1] if config.flip_sin_to_cos else waves)
        for name in ("time_embedding.linear_1", "time_embedding.linear_2"):
            x = lm.silu(self.linear(x, name, config.time_embedding_dim))
        return x

    def down_blocks(self, x: lm.Tensor, time: lm.Tensor) -> list[lm.Tensor]:
        """The output of every layer on the way down: the skip connections for the way up."""
        config, skips = self.config, [x]
        for level, width in enumerate(config.block_out_channels):
            name = f"down_blocks.{level}"
            for layer in range(config.layers_per_block):
                x = self.resnet(x, time, f"{name}.resnets.{layer}", width)
                if config.down_attention[level]:
                    x = self.attention(x, f"{name}.attentions.{layer}")
                skips.append(x)
            if level < len(config.block_out_channels) - 1:
                edges = config.downsample_padding, 1
                x = self.conv(x, f"{name}.downsamplers.0.conv", width, 3, stride=2, padding=edges)
                skips.append(x)
        return skips

    def mid_block(self, x: lm.Tensor, time: lm.Tensor) -> lm.Tensor:
        x = self.resnet(x, time, "mid_block.resnets.0", num_channels(x))
        if self.config.mid_attention:
            x = self.attention(x, "mid_block.attentions.0")
        return self.resnet(x, time, "mid_block.resnets.1", num_channels(x))

    def up_blocks(self, x: lm.Tensor, skips: list[lm.Tensor], time: lm.Tensor) -> lm.Tensor:
        config = self.config
        for level, width in enumerate(reversed(config.block_out_channels)):
            name = f"up_blocks.{level}"
            for layer in range(config.layers_per_block + 1):
                x = lm.concat([x, skips.pop()], axis=1)
                x = self.resnet(x, time, f"{name}.resnets.{layer}", width)
                if config.up_attention[level]:
                    x = self.attention(x, f"{name}.attentions.{layer}")
            if skips:
                x = lm.repeat(lm.repeat(x, 2, axis=2), 2, axis=3)
                x = self.conv(x, f"{name}.upsamplers.0.conv", width, 3)
        return x

    def resnet(self, x: lm.Tensor, time: lm.Tensor, name: str, width: int) -> lm.Tensor:
        y = self.conv(lm.silu(self.group_norm(x, f"{name}.norm1")), f"{name}.conv1", width, 3)
        y = y + self.linear(time, f"{name}.time_emb_proj", width)[..., None, None]
        y = self.conv(lm.silu(self.group_norm(y, f"{name}.norm2")), f"{name}.conv2", width, 3)
        if num_channels(x) != width:
            x = self.conv(x, f"{name}.conv_shortcut", width, 1)
        return y + x

    def attention(self, x: lm.Tensor, name: str) -> lm.Tensor:
        batch, width = x.shape[0], num_channels(x)
        y = self.group_norm(x, f"{name}.group_norm").reshape(batch, width, -1).mT
        q, k, v = (self.linear(y, f"{name}.to_{part}", width) for part in "qkv")
        y = nn.multi_head_attention(q, k, v, width // (self.config.head_dim or width))
        return x + self.linear(y, f"{name}.to_out.0", width).mT.reshape(x.shape)

    def group_norm(self, x: lm.Tensor, name: str) -> lm.Tensor:
        config, params = self.config, self.parameters(name, num_channels(x))
        return lm.group_norm(x, config.norm_num_groups, **params, eps=config.norm_eps)
