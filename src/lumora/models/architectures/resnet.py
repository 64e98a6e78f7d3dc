"""ResNet: stages of residual convolutions, each stage at half the size of the one before."""

import numpy as np

import lumora as lm
from lumora.models.checkpoints.settings import Settings
from lumora.models.checkpoints.weights import Weights
from lumora.models.layers.named_layers import NamedLayers, channels_first, channels_last, read_sizes

_EPS = 1e-5


class ResNetConfig:
    """Names and defaults are those of Transformers."""

    def __init__(self, settings: Settings) -> None:
        settings.only("architectures", ["ResNetForImageClassification"])
        settings.only("hidden_act", "relu")
        settings.only("num_channels", 3)
        settings.only("quantization_config", None)
        self.layer_type = settings.only("layer_type", "bottleneck", "basic")
        self.embedding_size = settings.size("embedding_size", 64)
        self.hidden_sizes = read_sizes(settings, "hidden_sizes", [256, 512, 1024, 2048])
        self.depths = read_sizes(settings, "depths", [3, 4, 6, 3])
        self.downsample_in_first_stage = settings.flag("downsample_in_first_stage")
        self.downsample_in_bottleneck = settings.flag("downsample_in_bottleneck")
        paired = len(self.depths) == len(self.hidden_sizes)
        settings.expect(paired, "depths", "as long as hidden_sizes")


class ResNet(NamedLayers):
    def __init__(self, config: ResNetConfig, weights: Weights, classes: int) -> None:
        super().__init__(weights)
        self.config, self.classes = config, classes

    def __call__(self, pixels: lm.Tensor) -> lm.Tensor:
        """The logits of `[batch, 3, height, width]`."""
        config, x = self.config, channels_last(pixels)
        x = lm.relu(self.unit(x, "resnet.embedder.embedder", config.embedding_size, 7, 2))
        # After a ReLU, padding with zeros changes no maximum.
        x = lm.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
        x = channels_last(lm.max_pool(channels_first(x), 3, stride=2))
        for stage, width in enumerate(config.hidden_sizes):
            for layer in range(config.depths[stage]):
                halves = layer == 0 and (stage > 0 or config.downsample_in_first_stage)
                name = f"resnet.encoder.stages.{stage}.layers.{layer}"
                x = self.residual(x, name, width, 2 if halves else 1)
        return self.linear(lm.mean(x, axis=(1, 2)), "classifier.1", self.classes)

    def residual(self, x: lm.Tensor, name: str, width: int, stride: int) -> lm.Tensor:
        branch = self.basic if self.config.layer_type == "basic" else self.bottleneck
        change = branch(x, f"{name}.layer", width, stride)
        if x.shape[-1] != width or stride > 1:
            x = self.unit(x, f"{name}.shortcut", width, 1, stride)
        return lm.relu(change + x)

    def basic(self, x: lm.Tensor, name: str, width: int, stride: int) -> lm.Tensor:
        x = lm.relu(self.unit(x, f"{name}.0", width, 3, stride))
        return self.unit(x, f"{name}.1", width, 3, 1)

    def bottleneck(self, x: lm.Tensor, name: str, width: int, stride: int) -> lm.Tensor:
        first, second = (stride, 1) if self.config.downsample_in_bottleneck else (1, stride)
        x = lm.relu(self.unit(x, f"{name}.0", width // 4, 1, first))
        x = lm.relu(self.unit(x, f"{name}.1", width // 4, 3, second))
        return self.unit(x, f"{name}.2", width, 1, 1)

    def unit(self, x: lm.Tensor, name: str, width: int, size: int, stride: int) -> lm.Tensor:
        """A convolution and its batch norm, whose statistics fold into a scale and a shift."""
        gain, bias, mean, variance = (
            self.weights.view(f"{name}.normalization.{part}", (width,)).astype(np.float64)
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        scale = gain / np.sqrt(variance + _EPS)
        x = self.conv(x, f"{name}.convolution", width, size, stride=stride, bias=False)
        return x * scale.astype(np.float32) + (bias - mean * scale).astype(np.float32)
