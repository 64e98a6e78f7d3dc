"""How a function's arguments and results nest in tuples, lists and dicts, as JSON.

Such a description is called a nest. A leaf is the name of a port, or `{"fixed": repr}` for a value
that the graph was traced with. A container is `{kind: [[key, nest], ...]}`.
"""

from collections import UserDict, namedtuple
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from lumora.errors import DTypeError, LumoraError
from lumora.formats.archive.validation import as_text, expect
from lumora.graph import trees

# A "record" is a named tuple or a dataclass.
_KINDS = ("tuple", "list", "dict", "record", "none")
_MAX_DEPTH = 64  # Well within Python's limit on recursion.


def describe(structure: trees.Structure, path: str, leaf: Callable[[str], Any]) -> Any:
    """The nest for a tree's structure. `leaf` describes the next leaf, given its dotted path."""
    if structure is None:
        return leaf(path)
    container, keys, parts = structure
    entries = []
    for key, part in zip(getattr(container, "_fields", keys), parts, strict=True):
        if type(key) not in (str, int):
            raise DTypeError(f"{path or 'the result'}: a file holds only keys that are str or int")
        top_level_name = key if type(key) is str else f"output_{key}"
        entries.append([key, describe(part, f"{path}.{key}" if path else top_level_name, leaf)])
    return {_kind(container): entries}


def port_names(nests: Iterable[Any]) -> list[str]:
    """The ports in some nests, in order. Raises `ValueError` unless the nests are well formed."""
    names = [name for nest in nests for name in _port_names(nest, depth=0)]
    expect(len(set(names)) == len(names), f"the names {names} are not all different: rename a key")
    return names


def bind(parameters: Mapping[str, Any], args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The leaves of a call's arguments, by port. `parameters` has each parameter's nest."""
    if len(args) == 1 and isinstance(args[0], UserDict) and args[0].keys() <= parameters.keys():
        args, kwargs = (), {**args[0], **kwargs}  # A tokenizer's output stands for its keywords.
    if len(args) > len(parameters):
        raise LumoraError(f"{len(args)} arguments are too many: the function takes {[*parameters]}")
    positional, found = dict(zip(parameters, args, strict=False)), dict[str, Any]()
    for name in kwargs:
        if name in positional or name not in parameters:
            problem = "is given twice" if name in positional else "was not exported"
            raise LumoraError(
                f"the argument {name!r} {problem}: the function takes {[*parameters]}"
            )
    for name, value in {**positional, **kwargs}.items():
        _flatten_into(parameters[name], value, name, found)
    return found


def _flatten_into(nest: Any, value: Any, path: str, found: dict[str, Any]) -> None:
    """Put each leaf of the argument `value` into `found`, under its port's name."""
    if isinstance(nest, str):
        found[nest] = value
        return
    ((kind, parts),) = nest.items()
    if kind == "fixed":
        if repr(value) != parts:
            raise LumoraError(f"{path} was exported as {parts}, and cannot be {value!r}")
        return
    keys = [key for key, _ in parts]
    if kind != "dict" and isinstance(value, tuple | list):
        given = dict(zip(keys, value, strict=True)) if len(value) == len(keys) else None
    elif isinstance(value, UserDict):
        given = dict(value)
    else:
        given = value._asdict() if hasattr(value, "_asdict") else trees.children(value)
    if given is None or set(given) != set(keys):
        wanted = "None" if kind == "none" else f"a {kind} with the entries {keys}"
        raise DTypeError(f"{path} must be {wanted}, as when it was exported")
    for key, part in parts:
        _flatten_into(part, given[key], f"{path}.{key}", found)


def unflatten(nest: Any, values: Mapping[str, Any]) -> Any:
    """Nest the ports' `values`. Records come back as named tuples, since a file holds no class."""
    if isinstance(nest, str):
        return values[nest]
    ((kind, parts),) = nest.items()
    if kind in ("none", "fixed"):
        return None
    items = {key: unflatten(part, values) for key, part in parts}
    if kind == "record":
        return _record_type(tuple(items))(*items.values())
    return items if kind == "dict" else (tuple if kind == "tuple" else list)(items.values())


def _kind(container: type) -> str:
    for base, kind in ((list, "list"), (dict, "dict"), (type(None), "none"), (tuple, "tuple")):
        if issubclass(container, base) and not hasattr(container, "_fields"):
            return kind
    return "record"


def _port_names(nest: Any, depth: int) -> Iterator[str]:
    if isinstance(nest, str):
        yield as_text(nest)
        return
    expect(depth < _MAX_DEPTH, f"arguments nest over {_MAX_DEPTH} deep")
    ((kind, parts),) = nest.items()
    if kind == "fixed":
        expect(isinstance(parts, str) and parts.isprintable(), "a setting is not text")
        return
    expect(kind in _KINDS, "arguments nest in an unknown way")
    for key, part in parts:
        expect(type(key) is int or as_text(key) == key, "a key is neither text nor a number")
        yield from _port_names(part, depth + 1)


@cache
def _record_type(fields: tuple[str, ...]) -> Any:
    return namedtuple("Record", fields, rename=True)
