"""The table of rules for ATen operations, and helpers for writing rules.

A rule is a function registered with `@translates`. It takes an `AtenOp`, and then the operation's
own arguments, with Lumora tensors for PyTorch's. The caller casts its result to the right dtype.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

import lumora as lm
from lumora import Tensor
from lumora.torch.tensors import DTYPES, HALF_DTYPES, promoted_dtype, round_to_half

F = TypeVar("F", bound=Callable[..., Any])
# A keyword added to a random operation: `(seed, number)`, from which its draws can be repeated.
SEED_KEYWORD = "draw"
SEED_LIMIT = 1 << 62  # Seeds are drawn below this, which `torch.randint` accepts as an int64.
VALUE_ERROR = "ValueError: "  # A check with this prefix raises `ValueError`, not `RuntimeError`.
_OTHER_NAMESPACES = ("prims.", "python.", "higher_order.", "torch_nn.", "lumora.")


@dataclass
class AtenOp:
    """The node that is being translated. `example`, `dtype` and `shape` are of its first result."""

    node: Node
    translator: Any  # The `FxTranslator`.

    @property
    def example(self) -> torch.Tensor:
        return tree_leaves(self.node.meta["val"])[0]

    @property
    def dtype(self) -> Any:
        return DTYPES[self.example.dtype]

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(self.translator.size, self.example.shape))

    @property
    def examples(self) -> Any:
        """The fake tensors, or plain values, of the positional arguments."""
        return torch.fx.map_arg(self.node.args, lambda x: x.meta["val"])

    def operand(self, x: Any) -> Tensor:
        """`x` rounded to the result's dtype, and then upcast to float32 if that is a half."""
        return to_compute_dtype(x, self.dtype)

    def unrounded_operand(self, x: Any) -> Tensor:
        """As `operand`, but without rounding to a half. PyTorch does this for some scalars."""
        return lm.astype(x, lm.float32) if self.dtype in HALF_DTYPES else self.operand(x)

    def promoted_operands(self, *operands: Any) -> list[Tensor]:
        """The leading arguments in their common dtype, for a result of another dtype, like bool."""
        dtype = promoted_dtype(*self.examples[: len(operands)])
        return [to_compute_dtype(x, DTYPES[dtype]) for x in operands]

    def require(self, condition: Any, problem: str) -> None:
        """Makes each call raise `RuntimeError(problem)` unless all of `condition` is true."""
        if condition is not True:
            self.translator.checks.append((problem, lm.all(condition)))


class AtenRule(NamedTuple):
    """How to translate one operation."""

    translate: Callable[..., Any]
    refusal: Callable[[Node], str]  # Why it cannot translate a node, or else an empty string.
    shape_only: list[str]  # Arguments whose values are not read, and so need not be saved.


TABLE: dict[str, AtenRule] = {}


def translates(
    names: str, refusal: Callable[[Node], str] = lambda node: "", shape_only: str = ""
) -> Callable[[F], F]:
    """Registers a rule. `names` are separated by spaces, and may omit `aten.` and `.default`."""

    def register(function: F) -> F:
        for name in names.split():
            full = name if name.startswith(_OTHER_NAMESPACES) else f"aten.{name}"
            full = full if full.count(".") == 2 else f"{full}.default"
            TABLE[full] = AtenRule(function, refusal, shape_only.split())
        return function

    return register


def op_name(node: Node) -> str:
    """The node's key in `TABLE`, such as `aten.add.Tensor`."""
    if isinstance(node.target, torch._ops.OpOverload):
        return str(node.target)
    kind = "higher_order" if isinstance(node.target, torch._ops.HigherOrderOperator) else "python"
    return f"{kind}.{node.target.__name__}.default"  # type: ignore[union-attr]


def arguments(node: Node) -> dict[str, Any]:
    """The arguments that a node was given, by their names in the operation's schema."""
    names = [argument.name for argument in node.target._schema.arguments]  # type: ignore[union-attr]
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def is_random(node: Node) -> bool:
    """Whether a node needs a new seed at each call."""
    if SEED_KEYWORD in node.kwargs:
        return False
    if "_scaled_dot_product" in str(node.target):  # It is tagged random even without dropout.
        return bool(arguments(node).get("dropout_p"))
    if "rrelu" in str(node.target):  # In evaluation its slope is fixed.
        return bool(arguments(node).get("training")) and "backward" not in str(node.target)
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def to_compute_dtype(x: Any, dtype: Any) -> Tensor:
    """Converts `x` to `dtype`, and then a half to float32, in which its arithmetic is done."""
    if dtype in HALF_DTYPES:
        # A number is rounded in Python so that it stays a constant, which the compiler can use.
        is_number = isinstance(x, int | float)
        return lm.astype(round_to_half(x, dtype) if is_number else lm.astype(x, dtype), lm.float32)
    if type(x) is int and dtype.kind in "iu":  # It may wrap, as in `uint8_tensor * -1`.
        x = lm.astype(x, lm.int64 if x < 0 else lm.uint64)
    return lm.astype(x, dtype)


def at_least_1d(x: Tensor) -> Tensor:
    """PyTorch allows `dim=0` or `dim=-1` on a 0-d tensor, and Lumora does not."""
    return x if x.ndim else x[None]


def on_axis(axis: int, index: Any) -> tuple[Any, ...]:
    """The subscript that has `index` on one axis, and takes all of the others."""
    if axis >= 0:
        return (*[slice(None)] * axis, index)
    return (..., index, *[slice(None)] * (-1 - axis))
