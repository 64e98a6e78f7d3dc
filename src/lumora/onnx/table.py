"""The table that maps each ONNX operator and opset to its translator, and helpers for translators.

A translator is a function whose signature declares everything that it supports:

- Positional parameters take the operator's inputs. The annotation says what each is converted to:
  a `Tensor`, a `Value` left as it is, or a constant such as `Ints` (see `_CONVERTERS`).
- Keyword parameters take the attributes. An attribute that has no parameter is refused, and so is
  a value outside a `Literal` annotation.
- An optional input that is annotated `Refused` must be left out.
- A parameter named `outputs` takes the node's number of outputs.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, Union, get_args, get_origin

import lumora as lm
from lumora.errors import ShapeError
from lumora.onnx import values
from lumora.onnx.dtypes import Array, is_float
from lumora.onnx.values import Ints, Size, Sizes, Value

OLDEST_OPSET = 11
Refused: TypeAlias = Annotated[None, "an input that is not implemented"]
_Function = TypeVar("_Function", bound=Callable[..., Any])


_CONVERTERS: dict[Any, Callable[[Value], Any]] = {
    lm.Tensor: values.upcast,
    Value: lambda value: value,
    Array: values.as_array,
    Sizes: values.as_sizes,
    Ints: values.as_ints,
    Size: values.as_size,
    int: lambda value: int(values.as_number(value)),
    float: lambda value: float(values.as_number(value)),
}


class Translator:
    """Wraps a translator function, and converts a node's inputs as its annotations ask."""

    def __init__(self, function: Callable[..., Any], any_dtype: bool, forwards_to: Any) -> None:
        self.function = function
        self.parameters = dict(inspect.signature(function).parameters)
        if forwards_to is not None:
            shared = inspect.signature(forwards_to).parameters.values()
            self.parameters |= {p.name: p for p in shared if p.kind == p.KEYWORD_ONLY}
        self._converters = _CONVERTERS | {lm.Tensor: values.raw_bits} if any_dtype else _CONVERTERS

    def unsupported_features(
        self, attributes: Mapping[str, Any], inputs: Sequence[str]
    ) -> list[str]:
        """The inputs, attributes and values in a node that the function does not accept."""
        parameters = self._input_parameters(len(inputs))
        found = [f"input {len(inputs)}"] if len(parameters) < len(inputs) else []
        given = (parameter for parameter, name in zip(parameters, inputs, strict=False) if name)
        found += [f"the input {p.name}" for p in given if p.annotation == Refused]
        for name, value in attributes.items():
            if name not in self.parameters:
                found.append(f"the attribute {name}")
            elif not _allows(without_none(self.parameters[name].annotation), value):
                found.append(f"{name}={value!r}")
        return found

    def __call__(self, inputs: Sequence[Value], attributes: Mapping[str, Any]) -> Any:
        arguments = []
        for parameter, value in zip(self._input_parameters(len(inputs)), inputs, strict=True):
            if value is None and parameter.default is not parameter.empty:
                arguments.append(parameter.default)
            elif value is None and without_none(parameter.annotation) is not parameter.annotation:
                arguments.append(None)
            else:
                arguments.append(self._converters[without_none(parameter.annotation)](value))
        return self.function(*arguments, **attributes)

    def _input_parameters(self, count: int) -> list[inspect.Parameter]:
        """The parameter that takes each of `count` inputs. It may have fewer than `count`."""
        found = [p for p in self.parameters.values() if p.kind <= p.VAR_POSITIONAL]
        if found and found[-1].kind == inspect.Parameter.VAR_POSITIONAL:
            found += found[-1:] * count
        return found[:count]


def without_none(annotation: Any) -> Any:
    """Turns the annotation `X | None` into `X`."""
    if get_origin(annotation) in (Union, UnionType):
        return next(option for option in get_args(annotation) if option is not NoneType)
    return annotation


def _allows(annotation: Any, value: Any) -> bool:
    """Whether an attribute's value is among those of a `Literal`, or a list of `Literal`s."""
    if get_origin(annotation) is list:
        return all(_allows(get_args(annotation)[0], item) for item in value)
    return get_origin(annotation) is not Literal or value in get_args(annotation)


TABLE: dict[str, dict[int, Translator]] = defaultdict(dict)


def operator(
    *names: str, since: int = OLDEST_OPSET, any_dtype: bool = False, forwards_to: Any = None
) -> Callable[[_Function], _Function]:
    """Registers a translator for the operators `names`, in opsets from `since` on.

    With `any_dtype` it only moves elements, so it gets their raw bits instead of upcast values. If
    it passes its `**kwargs` to the function `forwards_to`, it accepts that one's keywords too.
    """

    def register(function: _Function) -> _Function:
        for name in names:
            TABLE[name][since] = Translator(function, any_dtype, forwards_to)
        return function

    return register


def find_translator(name: str, opset: int) -> Translator | None:
    versions = [since for since in TABLE.get(name, ()) if since <= opset]
    return TABLE[name][max(versions)] if versions else None


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise ShapeError(problem)


def to_float(x: lm.Tensor) -> lm.Tensor:
    """Integers become float64, and floats stay as they are."""
    return x if is_float(x.dtype) else x.astype(lm.float64)


def normalise_axis(axis: int, rank: int) -> int:
    """Checks an axis, and makes it non-negative."""
    require(-rank <= axis < rank, f"there is no axis {axis} in {rank} dimensions")
    return axis % rank


def along_axis(x: lm.Tensor, axis: int, rank: int) -> lm.Tensor:
    """Reshapes a vector, so that it broadcasts along one axis of a tensor of this rank."""
    return lm.reshape(x, (x.size, *[1] * (rank - normalise_axis(axis, rank) - 1)))


def index_axis(x: lm.Tensor, axis: int, index: Any) -> lm.Tensor:
    """`x[:, ..., index]`, with `index` on the given axis."""
    return x[(*[slice(None)] * normalise_axis(axis, x.ndim), index)]
