"""ONNX Runtime's 8-bit operators. Products sum in int32, and the others compute in float32."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import lumora as lm
from lumora import Tensor
from lumora.errors import ShapeError
from lumora.onnx import values
from lumora.onnx.dtypes import INT8_DTYPES, DType
from lumora.onnx.operators import pooling, quantized, recurrent
from lumora.onnx.operators.convolution import quantized_conv
from lumora.onnx.operators.ort_normalisation import BERT_EPSILON, embed_layer_norm
from lumora.onnx.operators.windows import AutoPad, make_window
from lumora.onnx.ort_table import ort_operator
from lumora.onnx.table import normalise_axis, require
from lumora.onnx.values import Ints, Value

_SOFTMAX_AXIS_OPSET = 13  # Before it, Softmax covers all the axes from `axis` on.


@ort_operator("QuantizeLinear", "T T Q -> Q")
def quantize(x: Tensor, scale: Value, zero_point: Value = None, *, axis: int = 1) -> Value:
    return quantized.quantize(x, scale, zero_point, axis=axis)


@ort_operator("DequantizeLinear", "Q T Q -> T")
def dequantize(x: Value, scale: Value, zero_point: Value = None, *, axis: int = 1) -> Value:
    return quantized.dequantize(x, scale, zero_point, axis=axis)


@ort_operator("MatMulIntegerToFloat", "A B T T A B T -> T")
def scaled_matmul(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero_point: Tensor | None = None,
    b_zero_point: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    total = quantized.integer_matmul(a, b, a_zero_point, b_zero_point)
    y = total.astype(lm.float32) * (a_scale * b_scale)
    return y if bias is None else y + bias


@ort_operator("DynamicQuantizeMatMul", "float B float B float -> float")
def dynamic_matmul(
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    codes, scale, zero = quantized.dynamic_quantize(a)
    return scaled_matmul(codes, b, scale, b_scale, zero, b_zero_point, bias)


@ort_operator("QGemm", "A float A B float B int32 float C -> any")
def quantized_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero_point: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
) -> Tensor:
    """Without `y_scale`, the result is in float32."""
    require(a.ndim == b.ndim == 2, f"needs matrices, not {a.shape} and {b.shape}")
    require((y_scale is None) == (y_zero_point is None), "needs y_scale and y_zero_point together")
    a, b = a.mT if transA else a, b.mT if transB else b
    total = quantized.integer_matmul(a, b, a_zero_point, b_zero_point)
    total, factor = total if c is None else total + c, alpha * a_scale * b_scale
    if y_scale is None or y_zero_point is None:
        return total.astype(lm.float32) * factor
    return quantized.requantize(total, factor / y_scale, y_zero_point)


@ort_operator(
    "DynamicQuantizeLSTM", "float B B float int32 float float float float B float B -> T T T"
)
def dynamic_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    sequence_lens: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero_point: Tensor,
    r_scale: Tensor,
    r_zero_point: Tensor,
    *,
    direction: Literal["forward", "reverse", "bidirectional"] = "forward",
    activations: list[recurrent.ActivationName] | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    hidden_size: int | None = None,
    clip: float | None = None,
    input_forget: int = 0,
) -> tuple[Tensor, ...]:
    """Its weights are transposed, and each product first quantises its other operand."""

    def products(weight: Tensor, scale: Tensor, zero: Tensor) -> list[recurrent.Projection]:
        return [
            partial(dynamic_matmul, b=weight[i], b_scale=scale[i], b_zero_point=zero[i])
            for i in range(values.static_size(weight.shape[0]))
        ]

    return recurrent.recurrent_layer(
        "lstm", x, w.mT, r.mT, bias, sequence_lens, initial_h, initial_c, peepholes,
        direction=direction, activations=activations, activation_alpha=activation_alpha,
        activation_beta=activation_beta, hidden_size=hidden_size, clip=clip,
        input_forget=input_forget,
        projections=(products(w, w_scale, w_zero_point), products(r, r_scale, r_zero_point)),
    )  # fmt: skip


def _dequantized(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    codes = x.astype(lm.float32)
    return (codes if zero is None else codes - zero.reshape(())) * scale.reshape(())


def _quantized(y: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    zero = lm.zeros((), dtype) if zero is None else zero.reshape(())
    codes: Tensor = quantized.quantize(y, scale.reshape(()), zero)
    return codes


@ort_operator(
    "QEmbedLayerNormalization", "int32 int32 B B B B B int32 T T T T T B B B B B -> T any"
)
def quantized_embed_layer_norm(
    input_ids: Tensor,
    segment_ids: Tensor | None,
    word: Tensor,
    position: Tensor,
    segment: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    word_scale: Tensor,
    position_scale: Tensor,
    segment_scale: Tensor | None,
    gamma_scale: Tensor,
    beta_scale: Tensor,
    word_zero_point: Tensor,
    position_zero_point: Tensor,
    segment_zero_point: Tensor | None,
    gamma_zero_point: Tensor,
    beta_zero_point: Tensor,
    *,
    epsilon: float = BERT_EPSILON,
) -> tuple[Tensor, ...]:
    if segment is not None:
        if segment_scale is None:
            raise ShapeError("needs a scale for its segment embedding")
        segment = _dequantized(segment, segment_scale, segment_zero_point)
    word = _dequantized(word, word_scale, word_zero_point)
    position = _dequantized(position, position_scale, position_zero_point)
    norm = (
        _dequantized(gamma, gamma_scale, gamma_zero_point),
        _dequantized(beta, beta_scale, beta_zero_point),
    )
    tables = word, position, segment
    return embed_layer_norm(input_ids, segment_ids, *tables, *norm, mask, epsilon=epsilon)[:2]


def _binary(
    function: Callable[[Tensor, Tensor], Tensor],
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor | None,
    c_scale: Tensor,
    c_zero_point: Tensor | None = None,
) -> Tensor:
    y = function(_dequantized(a, a_scale, a_zero_point), _dequantized(b, b_scale, b_zero_point))
    return _quantized(y, c_scale, c_zero_point, a.dtype)


ort_operator("QLinearAdd", "A float A A float A float A -> A")(partial(_binary, lm.add))
ort_operator("QLinearMul", "A float A A float A float A -> A")(partial(_binary, lm.multiply))


def _unary(
    function: Callable[..., Tensor],
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    y = function(_dequantized(x, x_scale, x_zero_point), **attributes)
    return _quantized(y, y_scale, y_zero_point, x.dtype)


def _channels_first(function: Callable[[Tensor], Tensor], x: Tensor, channels_last: int) -> Tensor:
    return lm.moveaxis(function(lm.moveaxis(x, -1, 1)), 1, -1) if channels_last else function(x)


def _leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return lm.leaky_relu(x, alpha)


def _softmax(x: Tensor, *, opset: int, axis: int = -1) -> Tensor:
    axis = normalise_axis(axis, x.ndim)
    return lm.softmax(x, axis=axis if opset >= _SOFTMAX_AXIS_OPSET else tuple(range(axis, x.ndim)))


def _global_average_pool(x: Tensor, *, channels_last: int = 0) -> Tensor:
    first = 1 if channels_last else 2
    return lm.mean(x, axis=tuple(range(first, first + x.ndim - 2)), keepdims=True)


def _average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    channels_last: int = 0,
) -> Tensor:
    window: Any = dict(kernel_shape=kernel_shape, strides=strides, pads=pads, auto_pad=auto_pad)
    window |= {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    return _channels_first(partial(pooling.average_pool, **window), x, channels_last)


_UNARY: dict[str, Callable[..., Tensor]] = {
    "QLinearSigmoid": lambda x: lm.sigmoid(x),
    "QLinearLeakyRelu": _leaky_relu,
    "QLinearSoftmax": _softmax,
    "QLinearGlobalAveragePool": _global_average_pool,
    "QLinearAveragePool": _average_pool,
}
for _name, _function in _UNARY.items():
    ort_operator(_name, "A float A float A -> A", forwards_to=_function)(partial(_unary, _function))


@ort_operator("QLinearWhere", "bool A float A A float A float A -> A")
def quantized_where(
    condition: Tensor,
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    y: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    z_scale: Tensor,
    z_zero_point: Tensor,
) -> Tensor:
    z = lm.where(
        condition, _dequantized(x, x_scale, x_zero_point), _dequantized(y, y_scale, y_zero_point)
    )
    return _quantized(z, z_scale, z_zero_point, x.dtype)


@ort_operator("QLinearConcat", "float A any -> A")
def quantized_concat(y_scale: Tensor, y_zero_point: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    fits = len(inputs) % 3 == 0 and all(x.dtype in INT8_DTYPES for x in inputs[::3])
    require(fits, "needs an 8-bit tensor, a scale and a zero point for each part")
    parts = [_dequantized(*inputs[i : i + 3]) for i in range(0, len(inputs), 3)]
    return _quantized(lm.concat(parts, axis=axis), y_scale, y_zero_point, y_zero_point.dtype)


@ort_operator("QLinearConv", "A float A B float B float C int32 -> C", forwards_to=make_window)
def channels_last_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    channels_last: int = 0,
    **attributes: Any,
) -> Tensor:
    def convolve(x: Tensor) -> Tensor:
        rest = x_scale, x_zero_point, w, w_scale, w_zero_point, y_scale, y_zero_point, bias
        return quantized_conv(x, *rest, group=group, **attributes)

    return _channels_first(convolve, x, channels_last)


@ort_operator("NhwcMaxPool", "A -> A", forwards_to=make_window)
def channels_last_max_pool(x: Tensor, **attributes: Any) -> Tensor:
    x = lm.moveaxis(x, -1, 1)
    return lm.moveaxis(lm.max_pool(x, **make_window(x.shape, **attributes)._asdict()), 1, -1)
