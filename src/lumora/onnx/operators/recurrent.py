"""RNN, GRU and LSTM: one product for the inputs of all steps, then a scan."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, TypeAlias

import lumora as lm
from lumora import Tensor
from lumora.onnx.table import operator, require

Function: TypeAlias = Callable[[Tensor], Tensor]
States: TypeAlias = tuple[Tensor, ...]
# Takes the direction's number, its activations, the states and the input's share of the gates.
Cell: TypeAlias = Callable[[int, Sequence[Function], States, Tensor], States]
Activation: TypeAlias = Literal[
    "Relu", "Tanh", "Sigmoid", "Softsign", "Softplus", "LeakyRelu", "ThresholdedRelu", "Elu",
    "Affine", "ScaledTanh", "HardSigmoid",
]  # fmt: skip

# Each function, with the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "Relu": (lm.relu, ()),
    "Tanh": (lm.tanh, ()),
    "Sigmoid": (lm.sigmoid, ()),
    "Softsign": (lambda x: x / (1 + lm.abs(x)), ()),
    "Softplus": (lm.softplus, ()),
    "LeakyRelu": (lm.leaky_relu, (0.01,)),
    "ThresholdedRelu": (lambda x, alpha: lm.where(x > alpha, x, 0), (1.0,)),
    "Elu": (lm.elu, (1.0,)),
    "Affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "ScaledTanh": (lambda x, alpha, beta: alpha * lm.tanh(beta * x), (1.0, 1.0)),
    "HardSigmoid": (lambda x, alpha, beta: lm.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
}


def _activation(name: str, supplies: Sequence[Iterator[float]]) -> Function:
    function, defaults = _ACTIVATIONS[name]
    settings = [next(supply, x) for supply, x in zip(supplies, defaults, strict=False)]
    return lambda x: function(x, *settings)


def _clipped(x: Tensor, clip: float | None) -> Tensor:
    return x if clip is None else lm.clip(x, -clip, clip)


def _run(
    cell: Cell,
    usual: list[Activation],
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    *,
    direction: Literal["forward", "reverse", "bidirectional"],
    activations: list[Activation] | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> tuple[Tensor, ...]:
    """All outputs, then each last state. `bias` is what can be added to the inputs' product."""
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    hidden = r.shape[-1]
    fits = x.ndim == 3 and w.shape[0] == len(backwards) and hidden_size in (None, hidden)
    require(fits, f"its direction or hidden_size does not fit {x.shape} and the weight {w.shape}")
    supplies = iter(activation_alpha), iter(activation_beta)
    functions = [_activation(name, supplies) for name in activations or usual * len(backwards)]
    swap: Function = (lambda x: x.transpose(1, 0, 2)) if layout else (lambda x: x)
    x = swap(x)
    zeros = lm.zeros((len(backwards), x.shape[1], hidden), x.dtype)
    starts = [zeros if state is None else swap(state) for state in initial]

    def step(side: int, states: States, row: tuple[Tensor, Tensor]) -> tuple[States, Tensor]:
        time, gates = row
        new = cell(side, functions[side * len(usual) :][: len(usual)], states, gates)
        if lengths is None:
            return new, new[0]
        live = time < lengths[:, None]
        kept = tuple(lm.where(live, *pair) for pair in zip(new, states, strict=True))
        return kept, lm.where(live, new[0], 0)

    results = []
    for side, reverse in enumerate(backwards):
        gates = x @ w[side].mT if bias is None else x @ w[side].mT + bias[side]
        first, rows = tuple(state[side] for state in starts), (lm.arange(x.shape[0]), gates)
        results.append(lm.scan(partial(step, side), first, rows, reverse=reverse))
    y = lm.stack([outputs for _, outputs in results], axis=1)
    lasts = [swap(lm.stack(each)) for each in zip(*(last for last, _ in results), strict=True)]
    return y.transpose(2, 0, 1, 3) if layout else y, *lasts


def _split(x: Tensor, count: int) -> list[Tensor]:
    width = x.shape[-1] // count
    return [x[..., i * width : (i + 1) * width] for i in range(count)]


def _joined(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else lm.add(*_split(bias, 2))


@operator("RNN", passes_on=_run)
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    clip: float | None = None,
    **settings: Any,
) -> tuple[Tensor, ...]:
    def cell(side: int, functions: Sequence[Function], states: States, gates: Tensor) -> States:
        return (functions[0](_clipped(gates + states[0] @ r[side].mT, clip)),)

    return _run(cell, ["Tanh"], x, w, r, _joined(bias), lengths, [h], **settings)


@operator("GRU", passes_on=_run)
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    linear_before_reset: int,
    clip: float | None = None,
    **settings: Any,
) -> tuple[Tensor, ...]:
    zeros = lm.zeros(r.shape[:2], r.dtype)
    outer, inner = (zeros, zeros) if bias is None else _split(bias, 2)

    def cell(side: int, functions: Sequence[Function], states: States, gates: Tensor) -> States:
        (f, g), (h,) = functions, states
        given, weights, biases = _split(gates, 3), _split(r[side].mT, 3), _split(inner[side], 3)
        update, reset = (f(_clipped(given[i] + h @ weights[i] + biases[i], clip)) for i in (0, 1))
        if linear_before_reset:
            recalled = reset * (h @ weights[2] + biases[2])
        else:
            recalled = (reset * h) @ weights[2] + biases[2]
        return ((1 - update) * g(_clipped(given[2] + recalled, clip)) + update * h,)

    return _run(cell, ["Sigmoid", "Tanh"], x, w, r, outer, lengths, [h], **settings)


@operator("LSTM", passes_on=_run)
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int,
    clip: float | None = None,
    **settings: Any,
) -> tuple[Tensor, ...]:
    def cell(side: int, functions: Sequence[Function], states: States, gates: Tensor) -> States:
        (f, g, squash), (h, c) = functions, states
        given = _split(gates + h @ r[side].mT, 4)  # Input, output, forget, cell.

        def gate(i: int, c: Tensor) -> Tensor:
            total = given[i] if peepholes is None else given[i] + _split(peepholes[side], 3)[i] * c
            return f(_clipped(total, clip))

        admit = gate(0, c)
        c = (1 - admit if input_forget else gate(2, c)) * c + admit * g(_clipped(given[3], clip))
        return gate(1, c) * squash(c), c

    usual: list[Activation] = ["Sigmoid", "Tanh", "Tanh"]
    return _run(cell, usual, x, w, r, _joined(bias), lengths, [h, c], **settings)
