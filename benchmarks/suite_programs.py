"""The programs of `suite.py`: plain PyTorch, as users write it, of many kinds and awkward sizes.

Every third program of each kind is held out. Nothing in Lumora may be fitted to those, or tuned
while looking at them, so that they show what a program that nobody has seen will get.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

Shape = tuple[int, ...]


class Program(NamedTuple):
    make: Callable[[], nn.Module]
    shapes: list[Shape]  # Of its inputs, which are drawn from a normal distribution.


class Function(nn.Module):
    """A function of the inputs, and then of weights of these shapes."""

    def __init__(self, function: Callable[..., Tensor], *weights: Shape) -> None:
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(torch.randn(x) / x[0] ** 0.5 for x in weights)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs, *self.weights)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class SqueezeExcite(nn.Sequential):
    def __init__(self, channels: int) -> None:
        squeeze, excite = nn.Conv2d(channels, 12, 1), nn.Conv2d(12, channels, 1)
        super().__init__(nn.AdaptiveAvgPool2d(1), squeeze, nn.SiLU(), excite, nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return x * super().forward(x)


class Fire(nn.Module):
    def __init__(self, inputs: int, squeezed: int, expanded: int) -> None:
        super().__init__()
        self.squeeze = nn.Conv2d(inputs, squeezed, 1)
        self.expand = nn.ModuleList(
            nn.Conv2d(squeezed, expanded, k, padding=k // 2) for k in (1, 3)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.squeeze(x).relu()
        return torch.cat([expand(x).relu() for expand in self.expand], dim=1)


class UNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.down, self.middle = conv_bn(3, width, 3), conv_bn(width, 2 * width, 3)
        self.up = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.out = nn.Sequential(conv_bn(2 * width, width, 3), nn.Conv2d(width, 5, 1))

    def forward(self, x: Tensor) -> Tensor:
        skip = self.down(x)
        x = self.up(self.middle(functional.max_pool2d(skip, 2)))
        return self.out(torch.cat([x, skip], dim=1))


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = Residual(nn.LayerNorm(width), mlp(width, 4 * width, width, activation=nn.GELU))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.mlp(x + self.out(attended.transpose(1, 2).flatten(2)))


def conv_bn(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers[:-1])


def layers(shape: Shape, make: Callable[[], list[nn.Module]]) -> Program:
    return Program(lambda: nn.Sequential(*make()), [shape])


def function(
    body: Callable[..., Tensor], *shapes: Shape, weights: tuple[Shape, ...] = ()
) -> Program:
    return Program(lambda: Function(body, *weights), list(shapes))


def contrastive_loss(a: Tensor, b: Tensor) -> Tensor:
    logits = functional.normalize(a, dim=1) @ functional.normalize(b, dim=1).T / 0.07
    return (logits.logsumexp(dim=1) - logits.diagonal()).mean()


def focal_loss(logits: Tensor, scores: Tensor) -> Tensor:
    targets, p = (scores > 1).float(), logits.sigmoid()
    entropy = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return ((p * (1 - targets) + (1 - p) * targets) ** 2 * entropy).mean()


def distillation_loss(student: Tensor, teacher: Tensor) -> Tensor:
    target = (teacher / 2).log_softmax(-1)
    return (target.exp() * (target - (student / 2).log_softmax(-1))).sum(-1).mean()


KINDS: dict[str, dict[str, Program]] = {
    "convolution": {
        "stem": layers((1, 3, 224, 224), lambda: [conv_bn(3, 48, 7, 2), nn.MaxPool2d(3, 2, 1)]),
        "residual_block": layers(
            (2, 64, 38, 38), lambda: [Residual(conv_bn(64, 64, 3), conv_bn(64, 64, 3))]
        ),
        "bottleneck": layers(
            (1, 256, 28, 28),
            lambda: [Residual(conv_bn(256, 64, 1), conv_bn(64, 64, 3), conv_bn(64, 256, 1))],
        ),
        "inverted_residual": layers(
            (1, 24, 56, 56),
            lambda: [
                Residual(
                    conv_bn(24, 144, 1), conv_bn(144, 144, 3, groups=144), nn.Conv2d(144, 24, 1)
                )
            ],
        ),
        "grouped": layers((2, 96, 30, 30), lambda: [conv_bn(96, 96, 3, groups=8), nn.AvgPool2d(2)]),
        "strided_depthwise": layers(
            (2, 72, 57, 57), lambda: [conv_bn(72, 72, 5, 2, groups=72), SqueezeExcite(72)]
        ),
        "dilated_2d": layers(
            (1, 40, 65, 65), lambda: [nn.Conv2d(40, 56, 3, padding=6, dilation=6), nn.LeakyReLU()]
        ),
        "transposed_2d": layers(
            (2, 64, 23, 23),
            lambda: [nn.ConvTranspose2d(64, 32, 4, 2, 1), nn.GroupNorm(8, 32), nn.SiLU()],
        ),
        "patch_embedding": layers((4, 3, 210, 210), lambda: [nn.Conv2d(3, 192, 14, 14)]),
        "dilated_1d": layers(
            (2, 48, 1999), lambda: [nn.Conv1d(48, 96, 3, padding=4, dilation=4), nn.GLU(dim=1)]
        ),
        "strided_1d": layers((1, 1, 48_001), lambda: [nn.Conv1d(1, 128, 10, 5), nn.GELU()]),
        "transposed_1d": layers(
            (1, 96, 401), lambda: [nn.LeakyReLU(0.1), nn.ConvTranspose1d(96, 48, 16, 8, 4)]
        ),
        "volume": layers(
            (1, 8, 18, 34, 34),
            lambda: [nn.Conv3d(8, 24, 3, padding=1), nn.InstanceNorm3d(24), nn.MaxPool3d(2)],
        ),
        "late_stage": layers((1, 320, 7, 7), lambda: [conv_bn(320, 320, 3), conv_bn(320, 1000, 1)]),
        "video_stem": layers(
            (1, 3, 9, 56, 56), lambda: [nn.Conv3d(3, 32, (3, 5, 5), (1, 2, 2), 1), nn.ReLU()]
        ),
    },
    "pooling and resizing": {
        "max_pool": layers((8, 40, 75, 75), lambda: [nn.MaxPool2d(3, 2)]),
        "upsample_softmax": layers(
            (1, 21, 64, 64), lambda: [nn.Upsample(scale_factor=4, mode="bilinear"), nn.Softmax(1)]
        ),
        "average_pool": layers((8, 96, 35, 35), lambda: [nn.AvgPool2d(3, 1, 1)]),
        "global_pool": layers((16, 960, 7, 7), lambda: [nn.Hardswish(), nn.AdaptiveAvgPool2d(1)]),
        "pixel_shuffle": layers((1, 27, 120, 160), lambda: [nn.PixelShuffle(3), nn.Sigmoid()]),
        "pool_1d": layers((16, 50, 3001), lambda: [nn.ReLU(), nn.MaxPool1d(5, 3)]),
    },
    "norms and softmax": {
        "layer_norm": layers((4, 197, 770), lambda: [nn.LayerNorm(770)]),
        "group_norm": layers((2, 160, 40, 40), lambda: [nn.GroupNorm(32, 160), nn.SiLU()]),
        "channel_norm": function(
            lambda x: (x - x.mean(1, True)) / (x.var(1, keepdim=True) + 1e-5).sqrt(),
            (4, 96, 45, 45),
        ),
        "softmax_rows": function(lambda x: x.softmax(-1), (48, 32_003)),
        "softmax_columns": function(lambda x: x.softmax(0), (1500, 700)),
        "log_softmax_short": function(lambda x: x.log_softmax(-1), (60_000, 10)),
    },
    "products": {
        "skinny": function(lambda x, w: x @ w, (3, 2304), weights=((2304, 1500),)),
        "batched": function(lambda a, b: a @ b, (96, 49, 33), (96, 33, 49)),
        "transposed": function(lambda a, b: a.T @ b, (3001, 130), (3001, 70)),
        "tall": function(lambda x, w: (x @ w).tanh(), (50_000, 19), weights=((19, 24),)),
        "gated": function(
            lambda x, gate, up: functional.silu(x @ gate) * (x @ up),
            (77, 600),
            weights=((600, 1400),) * 2,
        ),
        "bilinear": function(
            lambda a, b, w: torch.einsum("bi,ijk,bj->bk", a, w, b),
            (200, 40),
            (200, 50),
            weights=((40, 50, 30),),
        ),
    },
    "reductions and losses": {
        "column_means": function(lambda x: x.mean(0), (20_000, 131)),
        "cumulative_sum": function(lambda x: x.abs().cumsum(1), (300, 4001)),
        "middle_maximum": function(lambda x: (x * x).amax(1), (40, 333, 129)),
        "contrastive_loss": function(contrastive_loss, (500, 96), (500, 96)),
        "focal_loss": function(focal_loss, (9000, 80), (9000, 80)),
        "distillation_loss": function(distillation_loss, (130, 5003), (130, 5003)),
    },
    "networks": {
        "perceptron": layers((32, 784), lambda: [mlp(784, 300, 100, 10)]),
        "transformer_block": layers((2, 150, 192), lambda: [TransformerBlock(192, 6)]),
        "lenet": layers(
            (64, 1, 28, 28),
            lambda: [
                *(nn.Conv2d(1, 6, 5, padding=2), nn.Tanh(), nn.AvgPool2d(2)),
                *(nn.Conv2d(6, 16, 5), nn.Tanh(), nn.AvgPool2d(2)),
                *(nn.Flatten(), mlp(400, 120, 84, 10, activation=nn.Tanh)),
            ],
        ),
        "squeezenet_stage": layers(
            (1, 64, 55, 55), lambda: [Fire(64, 16, 64), Fire(128, 16, 64), nn.MaxPool2d(3, 2)]
        ),
        "unet": layers((1, 3, 92, 92), lambda: [UNet(20)]),
        "convnext_block": layers(
            (2, 80, 28, 28),
            lambda: [
                Residual(
                    nn.Conv2d(80, 80, 7, padding=3, groups=80),
                    Function(lambda x: x.permute(0, 2, 3, 1)),
                    nn.LayerNorm(80),
                    mlp(80, 320, 80, activation=nn.GELU),
                    Function(lambda x: x.permute(0, 3, 1, 2)),
                )
            ],
        ),
    },
}
PROGRAMS = {name: program for programs in KINDS.values() for name, program in programs.items()}
HELD_OUT = {name for programs in KINDS.values() for name in list(programs)[2::3]}


def build(name: str) -> tuple[nn.Module, list[Tensor]]:
    """Fresh norms have unit gains and zero means, which a peer could optimise away."""
    torch.manual_seed(0)
    model = PROGRAMS[name].make().eval().requires_grad_(False)
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.ndim == 1:
            tensor.add_(0.2 * torch.rand_like(tensor))
    return model, [torch.randn(shape) for shape in PROGRAMS[name].shapes]
