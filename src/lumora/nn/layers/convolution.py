"""Convolutions over `[batch, channels, *space]`."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import lumora as lm
from lumora.graph import primitives
from lumora.nn.layers.base import Layer, Params, check_sizes, get_param, init_uniform

PerAxis = int | Sequence[int]


@dataclass(frozen=True)
class _Conv(Layer):
    _num_axes: ClassVar[int]
    in_channels: int
    out_channels: int
    kernel_size: PerAxis
    _: KW_ONLY
    stride: PerAxis = 1
    padding: Any = 0
    dilation: PerAxis = 1
    groups: int = 1
    bias: bool = True

    def __post_init__(self) -> None:
        check_sizes(self, "in_channels", "out_channels", "groups")
        check_sizes(self, "kernel_size", "stride", "dilation")
        kind, channels = type(self).__name__, (self.in_channels, self.out_channels)
        message = f"{kind}: cannot split the channels {channels} into {self.groups} groups"
        primitives.check(all(size % self.groups == 0 for size in channels), message)
        message = f"{kind}: kernel_size {self.kernel_size} is not for {self._num_axes} axes"
        primitives.check(len(self._kernel_shape()) == self._num_axes, message)

    def init(self, key: Any) -> Params:
        shape = (*self._weight_channels(), *self._kernel_shape())
        bias = {"bias": (self.out_channels,)} if self.bias else {}
        return init_uniform(key, {"weight": shape, **bias}, math.prod(shape[1:]))

    def __call__(self, params: Params, x: Any, *, statistics: Any = None) -> lm.Tensor:
        x = lm.asarray(x)
        if x.ndim == self._num_axes + 1:  # One example with no batch axis, as under vmap.
            return self(params, x[None])[0]
        weight, bias = get_param(self, params, "weight"), get_param(self, params, "bias", self.bias)
        names = ("stride", "padding", "dilation", "groups")
        return self._convolve(x, weight, bias, **{name: getattr(self, name) for name in names})

    def _kernel_shape(self) -> tuple[int, ...]:
        size = self.kernel_size
        return tuple(size) if isinstance(size, Sequence) else (size,) * self._num_axes

    def _weight_channels(self) -> tuple[int, int]:
        return self.out_channels, self.in_channels // self.groups

    def _convolve(self, *operands: Any, **options: Any) -> lm.Tensor:
        return lm.conv(*operands, **options)


@dataclass(frozen=True, kw_only=True)
class _ConvTranspose(_Conv):
    output_padding: PerAxis = 0

    def _weight_channels(self) -> tuple[int, int]:
        return self.in_channels, self.out_channels // self.groups

    def _convolve(self, *operands: Any, **options: Any) -> lm.Tensor:
        return lm.conv_transpose(*operands, output_padding=self.output_padding, **options)


class Conv1d(_Conv):
    """`lm.conv` over one axis."""

    _num_axes = 1


class Conv2d(_Conv):
    """`lm.conv` over two axes."""

    _num_axes = 2


class Conv3d(_Conv):
    """`lm.conv` over three axes."""

    _num_axes = 3


class ConvTranspose1d(_ConvTranspose):
    """`lm.conv_transpose` over one axis."""

    _num_axes = 1


class ConvTranspose2d(_ConvTranspose):
    """`lm.conv_transpose` over two axes."""

    _num_axes = 2


class ConvTranspose3d(_ConvTranspose):
    """`lm.conv_transpose` over three axes."""

    _num_axes = 3
