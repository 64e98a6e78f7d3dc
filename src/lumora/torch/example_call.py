"""A module's example call as flat, named tensors, and the module as a function of those."""

import inspect
import sys
from collections import UserDict
from collections.abc import Mapping
from itertools import count
from typing import Any

import torch
from torch.utils import _pytree as pytree

from lumora.errors import LumoraError
from lumora.torch.capture import StaticArgument, by_name, unflatten
from lumora.train import named_leaves

_CONSTANT_TYPES = (int, float, str, type(None))


class ExampleCall(torch.nn.Module):
    """Calls `module` with other tensors in place of the example's.

    `torch.export` then sees only positional tensors, whatever `forward`'s signature is. `examples`
    has them by name, and `inputs` is the tree of their positions and of the static arguments.
    """

    def __init__(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        super().__init__()
        self.module = module
        call = _plain_call(module, args, kwargs)
        leaves, self._spec = pytree.tree_flatten(call)
        self._leaves = [torch.as_tensor(x) if hasattr(x, "__array__") else x for x in leaves]
        parameters = _parameter_names(module, *call)
        names = named_leaves(by_name(unflatten(self._spec, count()), parameters))
        self.examples: dict[str, torch.Tensor] = {}
        marks: list[int | StaticArgument] = []
        for name, x in zip(names, self._leaves, strict=True):
            if torch.is_tensor(x):
                marks.append(len(self.examples))
                self.examples[name] = x
            elif isinstance(x, _CONSTANT_TYPES):
                marks.append(StaticArgument(x))
            else:
                remedy = "pass tensors, numbers and strings, or lists, tuples and dicts of them"
                raise LumoraError(f"the input {name!r} is a {type(x).__name__}: {remedy}")
        self.inputs = by_name(unflatten(self._spec, iter(marks)), parameters)

    def forward(self, *tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(x) else x for x in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._spec)
        results = _without_kv_cache(self.module(*args, **kwargs))
        for path, x in pytree.tree_leaves_with_path(results):
            if not isinstance(x, (torch.Tensor, torch.SymInt, torch.SymFloat, *_CONSTANT_TYPES)):
                problem = f"the result{pytree.keystr(path)} is a {type(x).__name__}"
                raise LumoraError(f"{problem}: return tensors, or tuples and dicts of them")
        return results


def _plain_call(module: torch.nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Turns a tokenizer's `UserDict` into a `dict`, or into keywords if it is the only argument."""
    parameters = inspect.signature(module.forward).parameters
    if len(args) == 1 and isinstance(args[0], UserDict) and parameters.keys() & args[0].keys():
        args, kwargs = (), {**args[0], **kwargs}
    return pytree.tree_map_only(UserDict, dict, (tuple(args), kwargs))


def _without_kv_cache(results: Any) -> Any:
    """Transformers' decoders return a `Cache` by default, which an exported file cannot hold."""
    cache_type = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
    if isinstance(results, Mapping) and any(isinstance(x, cache_type) for x in results.values()):
        return {key: x for key, x in results.items() if not isinstance(x, cache_type)}
    if type(results) is tuple:
        return tuple(None if isinstance(x, cache_type) else x for x in results)
    return results


def _parameter_names(module: torch.nn.Module, args: Any, kwargs: Any) -> list[str]:
    """The names of the positional arguments. Those that go to `*rest` are numbered."""
    signature, names = inspect.signature(module.forward), []
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        shown = f"{type(module).__name__}.forward({', '.join(signature.parameters)})"
        raise LumoraError(f"export needs example arguments for {shown}: {error}") from error
    for name, value in signature.bind_partial(*args).arguments.items():
        is_rest = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        names += [f"{name}_{i}" for i in range(len(value))] if is_rest else [name]
    return names
