"""Recurrent layers. Each direction of each layer is one scan over time."""

from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import lumora as lm
from lumora.graph import primitives, trees
from lumora.nn.layers.base import Layer, Params, uniform
from lumora.nn.layers.dropout import check_rate, dropout, subkey
from lumora.nn.layers.linear import linear

Carry = tuple[lm.Tensor, ...]


@dataclass(frozen=True)
class _Recurrent(Layer):
    _gates: ClassVar[int]
    _carried: ClassVar[int]
    input_size: int
    hidden_size: int
    num_layers: int = 1
    _: KW_ONLY
    bias: bool = True
    dropout: float = 0.0
    bidirectional: bool = False

    def __post_init__(self) -> None:
        self._check_sizes("input_size", "hidden_size", "num_layers")
        check_rate(self.dropout)

    def init(self, key: Any) -> Params:
        rows, shapes = self._gates * self.hidden_size, dict[str, tuple[int, ...]]()
        for level in range(self.num_layers):
            names = self._directions(level)
            for name in names:
                inputs = len(names) * self.hidden_size if level else self.input_size
                shapes[f"weight_ih_{name}"] = rows, inputs
                shapes[f"weight_hh_{name}"] = rows, self.hidden_size
                if self.bias:
                    shapes[f"bias_ih_{name}"] = shapes[f"bias_hh_{name}"] = (rows,)
        return uniform(key, shapes, self.hidden_size)

    def __call__(
        self, params: Params, x: Any, state: Any = None, *, statistics: Any = None
    ) -> tuple[lm.Tensor, Any]:
        return self._run(params, lm.asarray(x), state, None, 0)

    def train(
        self, params: Params, x: Any, state: Any = None, *, key: Any = None, statistics: Any = None
    ) -> tuple[tuple[lm.Tensor, Any], Any]:
        return self._run(params, lm.asarray(x), state, key, self.dropout), statistics

    @abstractmethod
    def _cell(self, given: list[lm.Tensor], recalled: list[lm.Tensor], carry: Carry) -> Carry:
        """The next carry, output first, from each gate's share of the input and the last output."""

    def _directions(self, level: int) -> list[str]:
        return [f"l{level}", f"l{level}_reverse"][: 1 + self.bidirectional]

    def _run(
        self, params: Params, x: lm.Tensor, state: Any, key: Any, rate: float
    ) -> tuple[lm.Tensor, Any]:
        starts, ends = self._starts(x, state), list[Carry]()
        x = lm.moveaxis(x, -2, 0)
        for level in range(self.num_layers):
            x, outputs = dropout(subkey(key, level), x, rate) if level else x, []
            for name in self._directions(level):
                end, y = self._scan(params, name, x, tuple(start[len(ends)] for start in starts))
                ends.append(end)
                outputs.append(y)
            x = lm.concat(outputs, axis=-1)
        last = tuple(lm.stack(parts) for parts in zip(*ends, strict=True))
        return lm.moveaxis(x, 0, -2), last if self._carried > 1 else last[0]

    def _starts(self, x: lm.Tensor, state: Any) -> list[lm.Tensor]:
        kind = type(self).__name__
        message = f"{kind}: needs [..., time, {self.input_size}], not the shape {x.shape}"
        primitives.check(x.ndim > 1 and x.shape[-1] == self.input_size, message)
        shape = (self.num_layers * (1 + self.bidirectional), *x.shape[:-2], self.hidden_size)
        if state is None:
            return [lm.zeros(shape, dtype=x.dtype)] * self._carried
        starts = [lm.asarray(part) for part in trees.flatten(state)[0]]
        shapes = [start.shape for start in starts]
        message = f"{kind}: needs a state of {self._carried} x {shape}, not {shapes}"
        primitives.check(shapes == [shape] * self._carried, message)
        return starts

    def _scan(self, params: Params, name: str, x: lm.Tensor, start: Carry) -> tuple[Carry, Any]:
        def project(source: str, x: lm.Tensor) -> lm.Tensor:
            bias = self._take(params, f"bias_{source}_{name}", self.bias)
            return linear(x, self._take(params, f"weight_{source}_{name}"), bias)

        def gates(x: lm.Tensor) -> list[lm.Tensor]:
            size = self.hidden_size
            return [x[..., i * size : (i + 1) * size] for i in range(self._gates)]

        def step(carry: Carry, given: lm.Tensor) -> tuple[Carry, lm.Tensor]:
            carry = self._cell(gates(given), gates(project("hh", carry[0])), carry)
            return carry, carry[0]

        inputs = project("ih", x)  # For all steps at once, as one large product.
        start = tuple(part.astype(inputs.dtype) for part in start)
        return lm.scan(step, start, inputs, reverse=name.endswith("reverse"))


class LSTM(_Recurrent):
    """`[..., time, features]` and an optional `(h, c)` give `(outputs, (h, c))`."""

    _gates, _carried = 4, 2

    def _cell(self, given: list[lm.Tensor], recalled: list[lm.Tensor], carry: Carry) -> Carry:
        admit, keep, candidate, emit = (a + b for a, b in zip(given, recalled, strict=True))
        cell = lm.sigmoid(keep) * carry[1] + lm.sigmoid(admit) * lm.tanh(candidate)
        return lm.sigmoid(emit) * lm.tanh(cell), cell


class GRU(_Recurrent):
    """`[..., time, features]` and an optional `h` give `(outputs, h)`."""

    _gates, _carried = 3, 1

    def _cell(self, given: list[lm.Tensor], recalled: list[lm.Tensor], carry: Carry) -> Carry:
        reset, keep = (lm.sigmoid(given[i] + recalled[i]) for i in range(2))
        candidate = lm.tanh(given[2] + reset * recalled[2])
        return ((1 - keep) * candidate + keep * carry[0],)
