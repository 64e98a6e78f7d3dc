"""The table of ONNX Runtime's own operators, which the `onnx` package has no schemas for.

Each gets a schema made from its translator, so its nodes are checked as a standard operator's are.
The translator's parameters have the names of the inputs and attributes, and their defaults.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Literal, TypeVar, get_args, get_origin

from onnx.defs import OpSchema

from lumora.onnx.dtypes import SCHEMA_TYPE_NAMES
from lumora.onnx.table import Translator, without_none

_Function = TypeVar("_Function", bound=Callable[..., Any])

# What each type variable ranges over. All inputs and outputs with one variable have one type.
_TYPE_VARIABLES = {
    "T V": "float16 bfloat16 float double",
    "A B C": "int8 uint8",
    "I": "int32 int64",
    "Q": "int4 uint4 int8 uint8 int16 uint16 int32",
    "Z": "uint8 float16 bfloat16 float",
}
_ALLOWED_TYPES = {
    variable: [f"tensor({name})" for name in names.split()]
    for variables, names in _TYPE_VARIABLES.items()
    for variable in variables.split()
} | {"any": [*SCHEMA_TYPE_NAMES.values()]}

_ORT_TABLE: dict[str, tuple[Translator, str]] = {}


def ort_operator(
    name: str, types: str, *, domain: str = "com.microsoft", forwards_to: Any = None
) -> Callable[[_Function], _Function]:
    """Registers a translator. `types` has those of the inputs and outputs, as in "T int32 -> T".

    Each is an ONNX type or a type variable. An output of type `any` is left as it is computed.
    """

    def register(function: _Function) -> _Function:
        _ORT_TABLE[f"{domain}.{name}".lstrip(".")] = Translator(function, False, forwards_to), types
        return function

    return register


def find_ort_operator(name: str) -> tuple[Translator, OpSchema] | None:
    return (_ORT_TABLE[name][0], _schema(name)) if name in _ORT_TABLE else None


@cache
def _schema(name: str) -> OpSchema:
    translator, types = _ORT_TABLE[name]
    input_types, output_types = (side.split() for side in types.split("->"))
    inputs = [p for p in translator.parameters.values() if p.kind <= p.VAR_POSITIONAL]
    keywords = [p for p in translator.parameters.values() if p.kind == p.KEYWORD_ONLY]
    own = inspect.signature(translator.function).parameters
    # `any` binds no type, so each of its uses is a variable of its own.
    written = [*input_types, *output_types]
    kinds = [f"any{i}" if x == "any" else x for i, x in enumerate(written)]
    pairs = zip(kinds, written, strict=True)
    variables = {kind: _ALLOWED_TYPES.get(x, [f"tensor({x})"]) for kind, x in pairs}
    optional = OpSchema.FormalParameterOption.Optional
    return OpSchema(
        name,
        "",
        1,
        inputs=[_formal_input(*pair) for pair in zip(inputs, kinds[: len(inputs)], strict=True)],
        outputs=[
            OpSchema.FormalParameter(f"output{i}", kind, param_option=optional)
            for i, kind in enumerate(kinds[len(input_types) :])
        ],
        type_constraints=[(variable, allowed, "") for variable, allowed in variables.items()],
        attributes=[
            OpSchema.Attribute(
                p.name,
                getattr(OpSchema.AttrType, _attribute_type(p.annotation)),
                required=p.default is p.empty and p.name in own,
            )
            for p in keywords
            if p.name != "outputs"
        ],
    )


def _formal_input(parameter: inspect.Parameter, kind: str) -> OpSchema.FormalParameter:
    options = OpSchema.FormalParameterOption
    if parameter.kind == parameter.VAR_POSITIONAL:
        return OpSchema.FormalParameter(
            parameter.name, kind, param_option=options.Variadic, is_homogeneous=False
        )
    may_be_empty = without_none(parameter.annotation) is not parameter.annotation
    is_optional = may_be_empty or parameter.default is not parameter.empty
    option = options.Optional if is_optional else options.Single
    return OpSchema.FormalParameter(parameter.name, kind, param_option=option)


def _attribute_type(annotation: Any) -> str:
    annotation = without_none(annotation)
    if get_origin(annotation) in (list, Sequence):
        return f"{_attribute_type(get_args(annotation)[0])}S"
    if get_origin(annotation) is Literal:
        annotation = type(get_args(annotation)[0])
    return {float: "FLOAT", str: "STRING"}.get(annotation, "INT")
