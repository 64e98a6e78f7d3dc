"""The table of operators. A translator's signature says all that it accepts.

Its parameters take the operator's inputs in order, and its attributes by name: an attribute with
no parameter is refused, as is a value outside a `Literal`. Annotations say in which form an input
is wanted (see `_FORMS`), and `outputs` takes the number of outputs.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import lumora as lm
from lumora.errors import ShapeError
from lumora.onnx import values
from lumora.onnx.dtypes import Array
from lumora.onnx.values import Ints, Size, Sizes, Value

OLDEST_OPSET = 11
_Function = TypeVar("_Function", bound=Callable[..., Any])


_FORMS: dict[Any, Callable[[Value], Any]] = {
    lm.Tensor: values.widened,
    Value: lambda value: value,
    Array: values.known,
    Sizes: values.sizes,
    Ints: values.ints,
    Size: values.size,
    int: lambda value: int(values.number(value)),
    float: lambda value: float(values.number(value)),
}


class Translator:
    def __init__(self, function: Callable[..., Any], moves: bool, passes_on: Any) -> None:
        self.function = function
        self.parameters = dict(inspect.signature(function).parameters)
        if passes_on is not None:
            shared = inspect.signature(passes_on).parameters.values()
            self.parameters |= {p.name: p for p in shared if p.kind == p.KEYWORD_ONLY}
        self._forms = _FORMS | {lm.Tensor: values.bits} if moves else _FORMS

    def refusals(self, attributes: Mapping[str, Any], inputs: int) -> list[str]:
        """What a node asks for that this translator does not do."""
        found = [f"input {inputs}"] if len(self._positional(inputs)) < inputs else []
        for name, value in attributes.items():
            if name not in self.parameters:
                found.append(f"the attribute {name}")
            elif not _allows(_required(self.parameters[name].annotation), value):
                found.append(f"{name}={value!r}")
        return found

    def __call__(self, inputs: Sequence[Value], attributes: Mapping[str, Any]) -> Any:
        arguments = []
        for parameter, value in zip(self._positional(len(inputs)), inputs, strict=True):
            if value is None and parameter.default is not parameter.empty:
                arguments.append(parameter.default)
            else:
                arguments.append(self._forms[_required(parameter.annotation)](value))
        return self.function(*arguments, **attributes)

    def _positional(self, count: int) -> list[inspect.Parameter]:
        found = [p for p in self.parameters.values() if p.kind <= p.VAR_POSITIONAL]
        if found and found[-1].kind == inspect.Parameter.VAR_POSITIONAL:
            found += found[-1:] * count
        return found[:count]


def _required(annotation: Any) -> Any:
    """`X` for `X | None`."""
    if get_origin(annotation) in (Union, UnionType):
        return next(option for option in get_args(annotation) if option is not NoneType)
    return annotation


def _allows(annotation: Any, value: Any) -> bool:
    if get_origin(annotation) is list:
        return all(_allows(get_args(annotation)[0], item) for item in value)
    return get_origin(annotation) is not Literal or value in get_args(annotation)


TABLE: dict[str, dict[int, Translator]] = defaultdict(dict)


def operator(
    *names: str, since: int = OLDEST_OPSET, moves: bool = False, passes_on: Any = None
) -> Callable[[_Function], _Function]:
    """Enter a translator, for opsets from `since` on.

    One that only `moves` elements takes any type. One that `passes_on` its other attributes to a
    function accepts that function's keywords too.
    """

    def enter(function: _Function) -> _Function:
        for name in names:
            TABLE[name][since] = Translator(function, moves, passes_on)
        return function

    return enter


def find(name: str, opset: int) -> Translator | None:
    versions = [since for since in TABLE.get(name, ()) if since <= opset]
    return TABLE[name][max(versions)] if versions else None


def require(holds: Any, problem: str) -> None:
    if not holds:
        raise ShapeError(problem)


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"there is no axis {axis} in {rank} dimensions")
    return axis % rank


def along(x: lm.Tensor, axis: int, rank: int) -> lm.Tensor:
    """A vector, shaped to broadcast along one axis of a tensor of this rank."""
    return lm.reshape(x, (x.size, *[1] * (rank - axis_of(axis, rank) - 1)))


def part(x: lm.Tensor, axis: int, index: Any) -> lm.Tensor:
    """`x` with a subscript on one axis."""
    return x[(*[slice(None)] * axis_of(axis, x.ndim), index)]
