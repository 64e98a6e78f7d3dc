"""The activations that a recurrent or a fused operator names in an attribute."""

from collections.abc import Callable

import lumora as lm
from lumora import Tensor
from lumora.onnx.operators.elementwise import selu

# Each function takes its input, and then its parameters in the order that ONNX lists them.
ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "Affine": lambda x, alpha, beta: alpha * x + beta,
    "Clip": lm.clip,
    "Elu": lm.elu,
    "HardSigmoid": lambda x, alpha, beta: lm.clip(alpha * x + beta, 0, 1),
    "HardSwish": lm.hard_swish,
    "LeakyRelu": lm.leaky_relu,
    "Relu": lm.relu,
    "ScaledTanh": lambda x, alpha, beta: alpha * lm.tanh(beta * x),
    "Selu": lambda x, alpha, gamma: selu(x, alpha=alpha, gamma=gamma),
    "Sigmoid": lm.sigmoid,
    "Softplus": lm.softplus,
    "Softsign": lambda x: x / (1 + lm.abs(x)),
    "Tanh": lm.tanh,
    "ThresholdedRelu": lambda x, alpha: lm.where(x > alpha, x, 0),
}
