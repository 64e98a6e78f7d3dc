"""RNN, GRU and LSTM: one matmul projects the inputs of all time steps, and a scan does the rest.

ONNX's cells have options that those of `lumora.nn` lack: any activations, clipping, peepholes,
coupled gates, and a length for each sequence.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

import lumora as lm
from lumora import Tensor
from lumora.onnx.operators.activations import ACTIVATIONS
from lumora.onnx.table import operator, require

States: TypeAlias = tuple[Tensor, ...]  # `(h,)`, or an LSTM's `(h, c)`.
Projection: TypeAlias = Callable[[Tensor], Tensor]  # A product with one weight.
ActivationName: TypeAlias = Literal[
    "Relu", "Tanh", "Sigmoid", "Softsign", "Softplus", "LeakyRelu", "ThresholdedRelu", "Elu",
    "Affine", "ScaledTanh", "HardSigmoid",
]  # fmt: skip

# The default alpha and beta of each activation that takes them.
_DEFAULT_PARAMETERS: dict[str, tuple[float, ...]] = {
    "LeakyRelu": (0.01,),
    "ThresholdedRelu": (1.0,),
    "Elu": (1.0,),
    "Affine": (1.0, 0.0),
    "ScaledTanh": (1.0, 1.0),
    "HardSigmoid": (0.2, 0.5),
}
_DEFAULT_ACTIVATIONS = {
    "rnn": ["Tanh"],
    "gru": ["Sigmoid", "Tanh"],
    "lstm": ["Sigmoid", "Tanh", "Tanh"],
}
# For each direction that a layer has, whether it runs backwards.
_REVERSALS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _activation(name: str, alphas_and_betas: Sequence[Iterator[float]]) -> Callable[..., Tensor]:
    """Each activation consumes the next alpha and beta, but only if it has such a parameter."""
    function, defaults = ACTIVATIONS[name], _DEFAULT_PARAMETERS.get(name, ())
    settings = [next(given, x) for given, x in zip(alphas_and_betas, defaults, strict=False)]
    return lambda x: function(x, *settings)


def _split(x: Tensor, count: int) -> list[Tensor]:
    width = x.shape[-1] // count
    return [x[..., i * width : (i + 1) * width] for i in range(count)]


@dataclass(frozen=True)
class _RecurrentCell:
    """One direction's time step. `x` is the input, already multiplied by its weight."""

    activations: Sequence[Callable[..., Tensor]]
    weight: Tensor  # For the hidden state.
    bias: Tensor  # For the hidden state. Only a GRU keeps it apart from the input's.
    peepholes: Tensor | None
    project: Projection | None  # If given, it stands for an LSTM's product with `weight`.
    _: KW_ONLY  # The rest are attributes of the node.
    clip: float | None = None
    linear_before_reset: int = 0
    input_forget: int = 0

    def _activate(self, position: int, x: Tensor) -> Tensor:
        clipped = x if self.clip is None else lm.clip(x, -self.clip, self.clip)
        return self.activations[position](clipped)

    def rnn(self, x: Tensor, h: Tensor) -> States:
        return (self._activate(0, x + h @ self.weight),)

    def gru(self, x: Tensor, h: Tensor) -> States:
        xs, weights, biases = _split(x, 3), _split(self.weight, 3), _split(self.bias, 3)
        update_gate = self._activate(0, xs[0] + h @ weights[0] + biases[0])
        reset_gate = self._activate(0, xs[1] + h @ weights[1] + biases[1])
        if self.linear_before_reset:
            from_hidden = reset_gate * (h @ weights[2] + biases[2])
        else:
            from_hidden = (reset_gate * h) @ weights[2] + biases[2]
        return ((1 - update_gate) * self._activate(1, xs[2] + from_hidden) + update_gate * h,)

    def lstm(self, x: Tensor, h: Tensor, c: Tensor) -> States:
        hidden = self.project(h) if self.project else h @ self.weight
        sums = _split(x + hidden, 4)  # For the input, output, forget and cell gates.

        def gate(i: int, cell_state: Tensor) -> Tensor:
            if self.peepholes is None:
                return self._activate(0, sums[i])
            return self._activate(0, sums[i] + _split(self.peepholes, 3)[i] * cell_state)

        input_gate = gate(0, c)
        forget_gate = 1 - input_gate if self.input_forget else gate(2, c)
        new_c = forget_gate * c + input_gate * self._activate(1, sums[3])
        return gate(1, new_c) * self.activations[2](new_c), new_c


def _step(
    cell: Callable[..., States], lengths: Tensor | None, states: States, row: tuple[Tensor, Tensor]
) -> tuple[States, Tensor]:
    """Past the end of its sequence, an item of the batch keeps its states and outputs zeros."""
    time, x = row
    new = cell(x, *states)
    if lengths is None:
        return new, new[0]
    is_active = time < lengths[:, None]
    kept = tuple(lm.where(is_active, *pair) for pair in zip(new, states, strict=True))
    return kept, lm.where(is_active, new[0], 0)


def recurrent_layer(
    kind: str,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    direction: Literal["forward", "reverse", "bidirectional"],
    activations: list[ActivationName] | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    projections: tuple[Sequence[Projection], Sequence[Projection]] | None = None,
    **cell_attributes: Any,
) -> tuple[Tensor, ...]:
    """The outputs of all steps, then each final state. `kind` names a method of the cell.

    A quantised LSTM gives `projections`: each direction's products with `w`, and those with `r`.
    """
    reversals, defaults, width = _REVERSALS[direction], _DEFAULT_ACTIVATIONS[kind], r.shape[-1]
    fits = x.ndim == 3 and w.shape[0] == len(reversals) and hidden_size in (None, width)
    require(fits, f"its direction or hidden_size does not fit {x.shape} and the weight {w.shape}")
    settings = iter(activation_alpha), iter(activation_beta)
    functions = [_activation(name, settings) for name in activations or defaults * len(reversals)]
    order = (1, 0, 2) if layout else (0, 1, 2)  # With layout=1, the batch axis comes first.
    x = x.transpose(order)
    zeros = lm.zeros((len(reversals), x.shape[1], width), x.dtype)
    states = [h, c] if kind == "lstm" else [h]
    initial = [zeros if state is None else state.transpose(order) for state in states]
    input_bias = hidden_bias = lm.zeros(r.shape[:2], x.dtype)
    if bias is not None:
        input_bias, hidden_bias = _split(bias, 2)
    results = []
    for i, reverse in enumerate(reversals):
        projected = projections[0][i](x) if projections else x @ w[i].mT
        if kind == "gru":  # Its reset gate comes between the two biases.
            projected = projected + input_bias[i]
        elif bias is not None:
            projected = projected + (input_bias + hidden_bias)[i]
        parameters = r[i].mT, hidden_bias[i], None if peepholes is None else peepholes[i]
        project = projections[1][i] if projections else None
        cell = _RecurrentCell(
            functions[i * len(defaults) :], *parameters, project, **cell_attributes
        )
        step = partial(_step, getattr(cell, kind), lengths)
        rows = lm.arange(x.shape[0]), projected
        results.append(lm.scan(step, tuple(state[i] for state in initial), rows, reverse=reverse))
    finals, outputs = zip(*results, strict=True)
    y = lm.stack(outputs, axis=1)
    final_states = [lm.stack(state).transpose(order) for state in zip(*finals, strict=True)]
    return y.transpose(2, 0, 1, 3) if layout else y, *final_states


for _kind in _DEFAULT_ACTIVATIONS:
    operator(_kind.upper(), forwards_to=_RecurrentCell)(partial(recurrent_layer, _kind))
