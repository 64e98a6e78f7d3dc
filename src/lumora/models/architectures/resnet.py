"""ResNet: stages of residual convolutions, each stage at half the size of the one before."""

import lumora as lm
from lumora.models.checkpoints.settings import Settings
from lumora.models.labels import read_labels
from lumora.models.layers.named_layers import NamedLayers

_BATCH_NORM_EPS = 1e-5  # PyTorch's default. The config has no setting for it.


class ResNetConfig:
    """Names and defaults are those of Transformers."""

    def __init__(self, settings: Settings) -> None:
        settings.only("hidden_act", "relu")
        settings.only("num_channels", 3)
        settings.refuse("quantization_config")
        self.layer_type = settings.only("layer_type", "bottleneck", "basic")
        self.embedding_size = settings.size("embedding_size", 64)
        self.hidden_sizes = settings.sizes("hidden_sizes", [256, 512, 1024, 2048])
        self.depths = settings.sizes("depths", [3, 4, 6, 3])
        self.downsample_in_first_stage = settings.flag("downsample_in_first_stage")
        self.downsample_in_bottleneck = settings.flag("downsample_in_bottleneck")
        paired = len(self.depths) == len(self.hidden_sizes)
        settings.expect(paired, "depths", "as long as hidden_sizes")
        self.num_labels = len(read_labels(settings))


class ResNet(NamedLayers):
    config: ResNetConfig

    def __call__(self, pixels: lm.Tensor) -> lm.Tensor:
        """The logits of `[batch, 3, height, width]`."""
        config, x = self.config, pixels
        x = self.conv_bn(x, "resnet.embedder.embedder", config.embedding_size, size=7, stride=2)
        x = lm.max_pool(lm.relu(x), 3, stride=2, padding=1)
        for stage, channels in enumerate(config.hidden_sizes):
            for layer in range(config.depths[stage]):
                downsamples = layer == 0 and (stage > 0 or config.downsample_in_first_stage)
                name = f"resnet.encoder.stages.{stage}.layers.{layer}"
                x = self.block(x, name, channels, 2 if downsamples else 1)
        return self.linear(lm.mean(x, axis=(2, 3)), "classifier.1", config.num_labels)

    def block(self, x: lm.Tensor, name: str, channels: int, stride: int) -> lm.Tensor:
        branch = self.basic if self.config.layer_type == "basic" else self.bottleneck
        y = branch(x, f"{name}.layer", channels, stride)
        if x.shape[1] != channels or stride > 1:
            x = self.conv_bn(x, f"{name}.shortcut", channels, size=1, stride=stride)
        return lm.relu(y + x)

    def basic(self, x: lm.Tensor, name: str, channels: int, stride: int) -> lm.Tensor:
        x = lm.relu(self.conv_bn(x, f"{name}.0", channels, size=3, stride=stride))
        return self.conv_bn(x, f"{name}.1", channels, size=3, stride=1)

    def bottleneck(self, x: lm.Tensor, name: str, channels: int, stride: int) -> lm.Tensor:
        first, second = (stride, 1) if self.config.downsample_in_bottleneck else (1, stride)
        x = lm.relu(self.conv_bn(x, f"{name}.0", channels // 4, size=1, stride=first))
        x = lm.relu(self.conv_bn(x, f"{name}.1", channels // 4, size=3, stride=second))
        return self.conv_bn(x, f"{name}.2", channels, size=1, stride=1)

    def conv_bn(self, x: lm.Tensor, name: str, channels: int, size: int, stride: int) -> lm.Tensor:
        mean, variance, weight, bias = (
            self.weight(f"{name}.normalization.{part}", channels)
            for part in ("running_mean", "running_var", "weight", "bias")
        )
        x = self.conv(x, f"{name}.convolution", channels, size, stride=stride, bias=False)
        return lm.batch_norm(x, mean, variance, weight, bias, eps=_BATCH_NORM_EPS)
