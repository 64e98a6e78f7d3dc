"""What an entry of the table is, and what it knows of the place where it is used."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

import lumora as lm
from lumora.torch._tensors import DTYPES

F = TypeVar("F", bound=Callable[..., Any])
# The keyword that gives a random operation its seed and its number, so that it can be repeated.
DRAW = "draw"


@dataclass
class Site:
    """One use of an operation. `dtype` and `shape` are those of its first result."""

    node: Node
    translation: Any

    @property
    def example(self) -> torch.Tensor:
        return tree_leaves(self.node.meta["val"])[0]

    @property
    def dtype(self) -> Any:
        return DTYPES[self.example.dtype]

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(self.translation.size, self.example.shape))

    @property
    def examples(self) -> Any:
        """PyTorch's stand-ins for the positional arguments."""
        return examples_of(self.node)

    def operand(self, x: Any) -> lm.Tensor:
        """`x` in the type that PyTorch computes this result in."""
        return computed_as(x, self.dtype)


class Entry(NamedTuple):
    """`translate` takes a `Site`, and then ATen's arguments. `refuses` may name a bad one."""

    translate: Callable[..., Any]
    refuses: Callable[[Node], str]
    unread: list[str]  # Arguments whose values do not matter, and are never saved for its sake.


TABLE: dict[str, Entry] = {}


def translates(
    names: str, refuses: Callable[[Node], str] = lambda node: "", unread: str = ""
) -> Callable[[F], F]:
    """`names` lack `aten.` and `.default`."""

    def register(function: F) -> F:
        for name in names.split():
            space = "" if name.startswith(("prims.", "python.", "higher_order.")) else "aten."
            full = f"{space}{name}"
            full = full if full.count(".") == 2 else f"{full}.default"
            TABLE[full] = Entry(function, refuses, unread.split())
        return function

    return register


def only_results(*known: int) -> Callable[[Node], str]:
    """Refuses an operation whose other results, which serve its gradient, are wanted."""
    return lambda node: "with gradients" * any(user.args[1] not in known for user in node.users)


def name_of(node: Node) -> str:
    if isinstance(node.target, torch._ops.OpOverload):
        return str(node.target)
    kind = "higher_order" if isinstance(node.target, torch._ops.HigherOrderOperator) else "python"
    return f"{kind}.{node.target.__name__}.default"  # type: ignore[union-attr]


def arguments(node: Node) -> dict[str, Any]:
    """Those that were given, by their names in the operation's schema."""
    names = [argument.name for argument in node.target._schema.arguments]  # type: ignore[union-attr]
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def is_random(node: Node) -> bool:
    """Whether it needs a new seed at each call."""
    if DRAW in node.kwargs:
        return False
    if "_scaled_dot_product" in str(node.target):  # Tagged for a dropout that it may not have.
        return bool(arguments(node).get("dropout_p"))
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def examples_of(node: Node) -> Any:
    return torch.fx.map_arg(node.args, lambda x: x.meta["val"])


def computed_as(x: Any, dtype: Any) -> lm.Tensor:
    """Halves are computed in float32, and a Python number is not rounded to a half first."""
    is_half = dtype in (lm.float16, lm.bfloat16)
    if isinstance(x, lm.Tensor) and not x.weak and x.ndim:
        x = lm.astype(x, dtype)
    elif type(x) is int and dtype.kind in "iu":  # It wraps, as in `bytes * -1`.
        x = lm.astype(x, lm.int64 if x < 0 else lm.uint64)
    return lm.astype(x, lm.float32 if is_half else dtype)


def at_least_1d(x: lm.Tensor) -> lm.Tensor:
    """PyTorch lets a tensor of no axes take the axis 0 or -1."""
    return x if x.ndim else x[None]


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """The subscript that indexes one axis."""
    return (*[slice(None)] * axis, index) if axis >= 0 else (..., index, *[slice(None)] * ~axis)
