"""Recurrent layers. Each direction of each layer is one scan over time."""

from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import lumora as lm
from lumora.graph import primitives, trees
from lumora.nn.layers.base import Layer, Params, check_sizes, get_param, init_uniform
from lumora.nn.layers.dropout import check_rate, dropout, subkey
from lumora.nn.layers.linear import linear

Carry = tuple[lm.Tensor, ...]  # The hidden state, and then an LSTM's cell state.
Gates = list[lm.Tensor]


@dataclass(frozen=True)
class _Recurrent(Layer):
    _num_gates: ClassVar[int]
    _carry_size: ClassVar[int]
    input_size: int
    hidden_size: int
    num_layers: int = 1
    _: KW_ONLY
    bias: bool = True
    dropout: float = 0.0
    bidirectional: bool = False

    def __post_init__(self) -> None:
        check_sizes(self, "input_size", "hidden_size", "num_layers")
        check_rate(self.dropout)

    def init(self, key: Any) -> Params:
        rows, shapes = self._num_gates * self.hidden_size, dict[str, tuple[int, ...]]()
        for layer in range(self.num_layers):
            inputs = len(self._directions) * self.hidden_size if layer else self.input_size
            for name in (f"l{layer}{direction}" for direction in self._directions):
                shapes[f"weight_ih_{name}"] = rows, inputs
                shapes[f"weight_hh_{name}"] = rows, self.hidden_size
                if self.bias:
                    shapes[f"bias_ih_{name}"] = shapes[f"bias_hh_{name}"] = (rows,)
        return init_uniform(key, shapes, self.hidden_size)

    def __call__(
        self, params: Params, x: Any, state: Any = None, *, statistics: Any = None
    ) -> tuple[lm.Tensor, Any]:
        return self._run(params, lm.asarray(x), state, key=None, rate=0)

    def train(
        self, params: Params, x: Any, state: Any = None, *, key: Any = None, statistics: Any = None
    ) -> tuple[tuple[lm.Tensor, Any], Any]:
        return self._run(params, lm.asarray(x), state, key, self.dropout), statistics

    @abstractmethod
    def _cell(self, from_input: Gates, from_hidden: Gates, carry: Carry) -> Carry:
        """The next carry, given each gate's projection of the input and of the hidden state."""

    @property
    def _directions(self) -> list[str]:
        """The suffix of each direction's parameter names."""
        return ["", "_reverse"] if self.bidirectional else [""]

    def _run(
        self, params: Params, x: lm.Tensor, state: Any, key: Any, rate: float
    ) -> tuple[lm.Tensor, Any]:
        initial, finals = self._initial_state(x, state), list[Carry]()
        x = lm.moveaxis(x, -2, 0)
        for layer in range(self.num_layers):
            if layer > 0:
                x = dropout(subkey(key, layer), x, rate)
            outputs = []
            for direction in self._directions:
                carry = tuple(part[len(finals)] for part in initial)
                final, y = self._scan(params, f"l{layer}{direction}", x, carry)
                finals.append(final)
                outputs.append(y)
            x = lm.concat(outputs, axis=-1)
        state = tuple(lm.stack(parts) for parts in zip(*finals, strict=True))
        return lm.moveaxis(x, 0, -2), state if self._carry_size > 1 else state[0]

    def _initial_state(self, x: lm.Tensor, state: Any) -> list[lm.Tensor]:
        kind = type(self).__name__
        message = f"{kind}: needs [..., time, {self.input_size}], not the shape {x.shape}"
        primitives.check(x.ndim > 1 and x.shape[-1] == self.input_size, message)
        shape = (self.num_layers * len(self._directions), *x.shape[:-2], self.hidden_size)
        if state is None:
            return [lm.zeros(shape, dtype=x.dtype)] * self._carry_size
        parts = [lm.asarray(part) for part in trees.flatten(state)[0]]
        shapes = [part.shape for part in parts]
        message = f"{kind}: needs a state of {self._carry_size} x {shape}, not {shapes}"
        primitives.check(shapes == [shape] * self._carry_size, message)
        return parts

    def _scan(self, params: Params, name: str, x: lm.Tensor, initial: Carry) -> tuple[Carry, Any]:
        """Runs one direction of one layer over `[time, ..., features]`."""

        def project(source: str, x: lm.Tensor) -> lm.Tensor:
            bias = get_param(self, params, f"bias_{source}_{name}", self.bias)
            return linear(x, get_param(self, params, f"weight_{source}_{name}"), bias)

        def split_gates(x: lm.Tensor) -> Gates:
            size = self.hidden_size
            return [x[..., i * size : (i + 1) * size] for i in range(self._num_gates)]

        def step(carry: Carry, projected: lm.Tensor) -> tuple[Carry, lm.Tensor]:
            carry = self._cell(split_gates(projected), split_gates(project("hh", carry[0])), carry)
            return carry, carry[0]

        inputs = project("ih", x)  # For all time steps at once, as one large product.
        initial = tuple(part.astype(inputs.dtype) for part in initial)
        return lm.scan(step, initial, inputs, reverse=name.endswith("reverse"))


class LSTM(_Recurrent):
    """`[..., time, features]` and an optional `(h, c)` give `(outputs, (h, c))`."""

    _num_gates, _carry_size = 4, 2

    def _cell(self, from_input: Gates, from_hidden: Gates, carry: Carry) -> Carry:
        input_gate, forget_gate, cell_gate, output_gate = map(lm.add, from_input, from_hidden)
        cell = lm.sigmoid(forget_gate) * carry[1] + lm.sigmoid(input_gate) * lm.tanh(cell_gate)
        return lm.sigmoid(output_gate) * lm.tanh(cell), cell


class GRU(_Recurrent):
    """`[..., time, features]` and an optional `h` give `(outputs, h)`."""

    _num_gates, _carry_size = 3, 1

    def _cell(self, from_input: Gates, from_hidden: Gates, carry: Carry) -> Carry:
        reset_gate, update_gate = (lm.sigmoid(from_input[i] + from_hidden[i]) for i in range(2))
        new_gate = lm.tanh(from_input[2] + reset_gate * from_hidden[2])
        return ((1 - update_gate) * new_gate + update_gate * carry[0],)
