"""One direction of one LSTM layer, as PyTorch asks oneDNN for it on the CPU, and its gradients."""

from functools import partial
from typing import Any

import lumora as lm
from lumora import Tensor
from lumora.torch.aten.table import AtenOp, translates
from lumora.train import vjp


def _lstm(reverse: bool, has_biases: bool, *operands: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The outputs as `[time, batch, hidden]`, and the last hidden and cell states."""
    x, input_weight, hidden_weight, input_bias, hidden_bias, hidden, cell = operands
    projected = x @ input_weight.mT
    projected = projected + (input_bias + hidden_bias) if has_biases else projected

    def step(state: tuple[Tensor, Tensor], row: Tensor) -> tuple[Any, Tensor]:
        hidden, cell = state
        gates = lm.reshape(row + hidden @ hidden_weight.mT, (*cell.shape[:-1], 4, cell.shape[-1]))
        input_gate, forget_gate, cell_gate, output_gate = lm.unstack(gates, axis=-2)
        cell = lm.sigmoid(forget_gate) * cell + lm.sigmoid(input_gate) * lm.tanh(cell_gate)
        hidden = lm.sigmoid(output_gate) * lm.tanh(cell)
        return (hidden, cell), lm.reshape(hidden, hidden.shape[-2:])

    state, outputs = lm.scan(step, (hidden, cell), projected, reverse=reverse)
    return outputs, *state


@translates("mkldnn_rnn_layer")
def lstm(op: AtenOp, *args: Any) -> list[Tensor]:
    """The last result is oneDNN's workspace, which nothing here reads."""
    reverse, has_biases = args[7], args[12]
    return [*_lstm(reverse, has_biases, *map(op.operand, args[:7])), lm.zeros(0)]


@translates("mkldnn_rnn_layer_backward", shape_only="output hy_ cy_ workspace")
def lstm_backward(op: AtenOp, *args: Any) -> Any:
    gradients, reverse, has_biases = args[10:13], args[13], args[17]
    results, pull_back = vjp(partial(_lstm, reverse, has_biases), *map(op.operand, args[:7]))
    pairs = zip(gradients, results, strict=True)
    return pull_back(tuple(lm.zeros_like(y) if g is None else op.operand(g) for g, y in pairs))
