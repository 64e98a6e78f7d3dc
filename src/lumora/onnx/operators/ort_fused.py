"""ONNX Runtime's GELUs, and its products with a scale, a transpose or an activation fused in."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import lumora as lm
from lumora import Tensor
from lumora.onnx.operators.activations import ACTIVATIONS
from lumora.onnx.operators.convolution import conv
from lumora.onnx.operators.matmul import gemm, matmul
from lumora.onnx.operators.windows import make_window
from lumora.onnx.ort_table import ort_operator
from lumora.onnx.table import require
from lumora.onnx.values import Value

Activation: TypeAlias = Literal[
    "", "Relu", "Tanh", "Sigmoid", "Softsign", "Softplus", "HardSwish", "LeakyRelu",
    "ThresholdedRelu", "Elu", "Selu", "HardSigmoid", "ScaledTanh", "Clip",
]  # fmt: skip

_PARAMETER_COUNTS = {"LeakyRelu": 1, "ThresholdedRelu": 1, "Elu": 1}
_PARAMETER_COUNTS |= {"Selu": 2, "HardSigmoid": 2, "ScaledTanh": 2, "Clip": 2}


def _activate(x: Tensor, name: Activation, parameters: Sequence[float]) -> Tensor:
    count = _PARAMETER_COUNTS.get(name, 0)
    require(len(parameters) >= count, f"{name} takes {count} parameters, not {len(parameters)}")
    return ACTIVATIONS[name](x, *parameters[:count]) if name else x


@ort_operator("Gelu", "T -> T")
def gelu(x: Tensor) -> Tensor:
    return lm.gelu(x)


@ort_operator("BiasGelu", "T T -> T")
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return lm.gelu(x + bias)


@ort_operator("FastGelu", "T T -> T")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return lm.gelu(x if bias is None else x + bias, approximate=True)


@ort_operator("QuickGelu", "T -> T")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return lm.silu(x) if alpha == 1 else x * lm.sigmoid(alpha * x)


def _transposed(x: Tensor, matrix: int, batch: int) -> Tensor:
    """With `batch`, the first axis is one of the matrix's, and the batch's axes follow it."""
    x = lm.moveaxis(x, 0, -2) if batch else x
    return x.mT if matrix and x.ndim > 1 else x


@ort_operator("TransposeMatMul", "T T -> T")
@ort_operator("FusedMatMul", "T T -> T")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
    transBatchA: int = 0,  # noqa: N803
    transBatchB: int = 0,  # noqa: N803
) -> Tensor:
    y = matmul(_transposed(a, transA, transBatchA), _transposed(b, transB, transBatchB))
    return y if alpha == 1 else y * alpha


@ort_operator("FusedGemm", "T T T -> T")
def fused_gemm(
    a: Value,
    b: Value,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
    activation: Activation = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Tensor:
    given = [x for x in (activation_alpha, activation_beta, activation_gamma) if x is not None]
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activate(y, activation, given)


@ort_operator("FusedConv", "T T T T -> T", forwards_to=make_window)
def fused_conv(
    x: Value,
    w: Value,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    group: int = 1,
    activation: Activation = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    y = conv(x, w, bias, group=group, **attributes)
    return _activate(y if residual is None else y + residual, activation, activation_params)
