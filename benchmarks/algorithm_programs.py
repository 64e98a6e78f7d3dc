"""The programs of `algorithms.py`: three for each law, in plain PyTorch.

Where a law lowers the order of the cost, a program also has the cheap form, written by hand.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from suite_programs import Function, Shape, conv_bn

HEADS, HEAD_SIZE, CHUNK = 4, 64, 64


class Program(NamedTuple):
    make: Callable[[], nn.Module]
    shapes: list[Shape]
    by_hand: Callable[..., Tensor] | None = None  # It takes the module, and then the inputs.


def function(body: Callable[..., Tensor], *weights: Shape) -> Callable[[], nn.Module]:
    return lambda: Function(body, *weights)


def distances(x: Tensor) -> Tensor:
    positions = torch.arange(x.shape[-2])
    return positions[:, None] - positions


def decays(x: Tensor) -> Tensor:
    """One for each head, as in RetNet."""
    return (1 - 2.0 ** -(3 + 2 * torch.arange(x.shape[-3], dtype=x.dtype)))[:, None, None]


def linear_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return torch.tril(q @ k.mT) @ v


def retention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.mT * torch.where(distances(q) >= 0, decays(q) ** distances(q), 0)) @ v


def log_gates(gates: Tensor) -> Tensor:
    return functional.logsigmoid(gates + 4).cumsum(-1)


def state_space(c: Tensor, b: Tensor, x: Tensor, gates: Tensor) -> Tensor:
    """Mamba-2's quadratic form."""
    a = log_gates(gates)
    segments = (a[..., :, None] - a[..., None, :]).masked_fill(distances(x) < 0, -torch.inf)
    return torch.einsum(
        "bhij,bhjp->bhip", torch.einsum("bhin,bhjn->bhij", c, b) * segments.exp(), x
    )


def chunked_linear_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.unflatten(-2, (-1, CHUNK)) for x in (q, k, v))
    states = k.mT @ v
    return (torch.tril(q @ k.mT) @ v + q @ (states.cumsum(-3) - states)).flatten(-3, -2)


def chunked_with_decay(q: Tensor, k: Tensor, v: Tensor, a: Tensor) -> Tensor:
    """`a` is the running sum of the logarithms of the decays."""
    q, k, v, a = (x.unflatten(-2, (-1, CHUNK)) for x in (q, k, v, a[..., None]))
    exits = a[..., -1:, :]
    entries = functional.pad(exits, (0, 0, 0, 0, 1, -1))
    states = (k * (exits - a).exp()).mT @ v
    between = entries[..., 0] - exits[..., 0].mT
    between = between.masked_fill(distances(between) <= 0, -torch.inf).exp()
    earlier = (between @ states.flatten(-2)).unflatten(-1, states.shape[-2:])
    within = (a - a.mT).masked_fill(distances(a) < 0, -torch.inf).exp()
    return ((q @ k.mT * within) @ v + (q * (a - entries).exp()) @ earlier).flatten(-3, -2)


def chunked_retention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return chunked_with_decay(q, k, v, decays(q)[..., 0].log() * torch.arange(q.shape[-2]))


def stuffed_convolution(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.new_zeros(*x.shape[:2], 4 * x.shape[2] - 3, 4 * x.shape[3] - 3)
    wide[..., ::4, ::4] = x
    return functional.conv2d(wide, weight, padding=7)


def banded_product(a: Tensor, b: Tensor) -> Tensor:
    return (a * (distances(a).abs() <= 8)) @ b


def banded_by_hand(_: nn.Module, a: Tensor, b: Tensor) -> Tensor:
    rows = torch.arange(len(a))[:, None]
    band = functional.pad(a, (8, 8))[rows, rows + torch.arange(17)]
    return (functional.pad(b, (0, 0, 8, 8)).unfold(0, 17, 1) * band[:, None]).sum(-1)


def sequence(length: int) -> list[Shape]:
    return [(1, HEADS, length, HEAD_SIZE)] * 3


PROGRAMS: dict[str, dict[str, Program]] = {
    "regroup": {
        "chain": Program(
            function(lambda a, b, c: a @ b @ c),
            [(1500, 1500), (1500, 1500), (1500, 16)],
            lambda _, a, b, c: a @ (b @ c),
        ),
        "pooled_convolution": Program(
            lambda: nn.Sequential(nn.Conv2d(96, 384, 1), nn.AdaptiveAvgPool2d(1)),
            [(16, 96, 56, 56)],
            lambda model, x: model[0](model[1](x)),
        ),
        "stacked_layers": Program(
            lambda: nn.Sequential(nn.Linear(256, 2048), nn.Linear(2048, 256)),
            [(8, 512, 256)],
            lambda model, x: functional.linear(
                x, model[1].weight @ model[0].weight, model[1](model[0].bias)
            ),
        ),
    },
    "running-sum": {
        "linear_attention": Program(
            function(linear_attention), sequence(4096), lambda _, *x: chunked_linear_attention(*x)
        ),
        "retention": Program(
            function(retention), sequence(4096), lambda _, *x: chunked_retention(*x)
        ),
        "state_space": Program(
            function(state_space),
            [*sequence(4096), (1, HEADS, 4096)],
            lambda _, c, b, x, gates: chunked_with_decay(c, b, x, log_gates(gates)),
        ),
    },
    "skip-zeros-and-repeats": {
        "banded": Program(function(banded_product), [(3000, 3000), (3000, 512)], banded_by_hand),
        "stuffed_convolution": Program(
            function(stuffed_convolution, (32, 64, 8, 8)),
            [(1, 64, 40, 40)],
            lambda model, x: functional.conv_transpose2d(
                x, model.weights[0].flip(2, 3).transpose(0, 1), stride=4
            ),
        ),
        "upsampled_head": Program(
            lambda: nn.Sequential(nn.Upsample(scale_factor=4), nn.Conv2d(256, 48, 1), nn.GELU()),
            [(1, 256, 48, 48)],
            lambda model, x: model[0](model[1:](x)),
        ),
    },
    "bilinear-scheme": {
        "image_3x3": Program(
            lambda: nn.Sequential(conv_bn(128, 128, 3), conv_bn(128, 128, 3)), [(2, 128, 56, 56)]
        ),
        "audio_3": Program(
            function(lambda x, w: functional.conv1d(x, w, padding=1), (384, 384, 3)),
            [(1, 384, 1500)],
        ),
        "volume_3x3x3": Program(lambda: nn.Conv3d(64, 64, 3, padding=1), [(1, 64, 8, 28, 28)]),
    },
}
