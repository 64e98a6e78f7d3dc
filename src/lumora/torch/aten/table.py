"""What an entry of the table is, and what it knows of the place where it is used."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch.fx import Node
from torch.utils._pytree import tree_leaves

import lumora as lm
from lumora.torch.tensors import DTYPES, HALVES, rounded_number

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
        """`x` rounded to the result's type, in the type that PyTorch computes that in."""
        return computed_as(x, self.dtype)

    def unrounded(self, x: Any) -> lm.Tensor:
        """As `operand`, for the places where PyTorch keeps a scalar in float32 beside halves."""
        return lm.astype(x, lm.float32) if self.dtype in HALVES else self.operand(x)

    def promoted(self, *operands: Any) -> list[lm.Tensor]:
        """The leading arguments in their common type, where the result has another."""
        kind = ELEMENTWISE_TYPE_PROMOTION_KIND.NO_OPMATH
        dtype = elementwise_dtypes(*self.examples[: len(operands)], type_promotion_kind=kind)[1]
        return [computed_as(x, DTYPES[dtype]) for x in operands]

    def require(self, holds: Any, problem: str) -> None:
        """Make each call raise `RuntimeError(problem)` unless `holds` is true throughout."""
        if holds is not True:
            self.translation.checks.append((problem, lm.all(holds)))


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
    """`x` converted to `dtype`. A half is then widened, since its arithmetic is in float32."""
    if dtype in HALVES:
        # A number is rounded here so that it stays a constant, which `pow` and the rules look for.
        is_number = isinstance(x, int | float)
        return lm.astype(rounded_number(x, dtype) if is_number else lm.astype(x, dtype), lm.float32)
    if type(x) is int and dtype.kind in "iu":  # It wraps, as in `bytes * -1`.
        x = lm.astype(x, lm.int64 if x < 0 else lm.uint64)
    return lm.astype(x, dtype)


def at_least_1d(x: lm.Tensor) -> lm.Tensor:
    """PyTorch lets a tensor of no axes take the axis 0 or -1."""
    return x if x.ndim else x[None]


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """The subscript that indexes one axis."""
    return (*[slice(None)] * axis, index) if axis >= 0 else (..., index, *[slice(None)] * ~axis)
