"""Translates an FX graph's nodes with the rules in `aten/`, and finds those that have no rule.

Each node's `meta["val"]` is its example: a fake tensor with the dtype and shape that PyTorch worked
out. A rule's result is cast to that dtype, and checked against that shape.
"""

import operator
import re
import traceback
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils._pytree import tree_leaves

import lumora as lm
from lumora.errors import ShapeError
from lumora.graph import SourceLine, depends_on_data, low
from lumora.torch.aten.table import SEED_KEYWORD, TABLE, AtenOp, op_name
from lumora.torch.guards import slack
from lumora.torch.symbols import SymbolValues, as_size, is_size_expr, sympy_expr, tensor_operations
from lumora.torch.tensors import DTYPES

# Rules do not get these keywords. They describe the result, as its example also does, or its seed.
_DROPPED_KEYWORDS = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_DROPPED_KEYWORDS |= {"out_int32", "requires_grad", "implicit", SEED_KEYWORD}


def graph_constants(module: torch.fx.GraphModule) -> dict[Node, Any]:
    """The value of each `get_attr` node."""
    nodes = module.graph.find_nodes(op="get_attr")
    return {node: operator.attrgetter(str(node.target))(module) for node in nodes}


class FxTranslator:
    """The state of one trace. `values` has what each node has been translated to.

    `checks` are messages and boolean scalars. If one is false in a call, the caller must raise.
    """

    def __init__(self, sizes: SymbolValues, constants: Mapping[Node, Any], seed: Any) -> None:
        self.sizes, self.constants, self.seed = sizes, constants, seed
        self.values: dict[Node, Any] = {}
        self.checks: list[tuple[str, lm.Tensor]] = []
        self._items: dict[Any, Node] = {}  # The node that gives each symbol of an `item()`.

    def size(self, size: Any) -> Any:
        """One of PyTorch's sizes as an integer, or as a symbolic size of Lumora's."""
        if isinstance(size, int):
            return size
        for symbol in sorted(sympy_expr(size).free_symbols & self._items.keys(), key=str):
            self.sizes[symbol] = self._read_size(self._items.pop(symbol))
        return as_size(sympy_expr(size), self.sizes)

    def _read_size(self, item: Node) -> Any:
        """An `item()` stays in the graph until a shape needs it. It may be negative."""
        value, example = self.values[item], item.meta["val"]
        if statically_known_true(example >= 0):
            return lm.read_size(value)
        return lm.read_size(lm.maximum(value, 0)) - lm.read_size(lm.maximum(-value, 0))

    def look_up(self, node: Node) -> Any:
        """The value of an operand: a translated node, arithmetic on sizes, or a constant."""
        if node in self.values:
            return self.values[node]
        if is_size_expr(node):
            example = node.meta["val"]
            return example if isinstance(example, float) else self.size(example)
        tensor = self.constants[node].detach()
        if tensor.numel() == 1:  # As a literal, the compiler can simplify with it.
            return lm.full(tensor.shape, tensor.item(), dtype=DTYPES[tensor.dtype])
        return lm.asarray(tensor)

    def translate(self, node: Node) -> None:
        is_backward = node.meta.get("autograd_backward")
        with SourceLine(_origin(node), "gradient" if is_backward else ""):
            self._translate(node)

    def _translate(self, node: Node) -> None:
        if self._is_proved_assertion(node):
            return
        look_up = self._look_up_size if _takes_data_sizes(node) else self.look_up
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), look_up)
        if node.target is operator.getitem:
            self.define(node, operator.getitem(*args))
            return
        settings = {name: x for name, x in kwargs.items() if name not in _DROPPED_KEYWORDS}
        self.define(node, TABLE[op_name(node)].translate(AtenOp(node, self), *args, **settings))

    def _look_up_size(self, node: Node) -> Any:
        example = node.meta.get("val")
        return self.size(example) if isinstance(example, torch.SymInt) else self.look_up(node)

    def _is_proved_assertion(self, node: Node) -> bool:
        """PyTorch asserts the range of each size that depends on data, which Lumora knows."""
        condition = node.args[0] if op_name(node) == "aten._assert_scalar.default" else None
        with suppress(AttributeError, ShapeError):
            return low(slack(sympy_expr(condition.meta["val"]), self.sizes)) >= 0  # type: ignore[union-attr]
        return False

    def define(self, node: Node, value: Any) -> None:
        """Records a node's value, with the dtype and shape of its example."""
        example = node.meta.get("val")
        if isinstance(example, torch.Tensor):
            value = lm.astype(value, DTYPES[example.dtype])
            for size, actual in zip(example.shape, value.shape, strict=False):
                if self._is_new_symbol(size):
                    self.sizes[sympy_expr(size)] = actual
            value = self._with_shape(node, value, tuple(map(self.size, example.shape)))
        elif self._is_new_symbol(example):
            self._items[sympy_expr(example)] = node
        self.values[node] = value

    def _is_new_symbol(self, size: Any) -> bool:
        """Whether it is a size that depends on data, and is met here for the first time."""
        if not isinstance(size, torch.SymInt) or not free_unbacked_symbols(size):
            return False
        symbol = sympy_expr(size)
        return symbol.is_Symbol and symbol not in self.sizes and symbol not in self._items

    @staticmethod
    def _with_shape(node: Node, x: lm.Tensor, shape: tuple[Any, ...]) -> lm.Tensor:
        """Equal symbolic sizes may be written in two ways. A slice converts one to the other."""
        if x.shape == shape:
            return x
        pairs = zip(x.shape, shape, strict=False)
        if x.ndim != len(shape) or any(a != b and type(a) is type(b) is int for a, b in pairs):
            raise ShapeError(f"{op_name(node)} gave the shape {x.shape}, and not {shape}")
        pairs = zip(x.shape, shape, strict=True)
        slices = [slice(None if depends_on_data(a, b) else b) for a, b in pairs]
        return lm.broadcast_to(x[tuple(slices)], shape)


def _takes_data_sizes(node: Node) -> bool:
    """Whether integers that depend on data shape its result, and so must be sizes, not tensors."""
    tensors = filter(torch.is_tensor, tree_leaves(node.meta.get("val")))
    takes_positions = "slice" in op_name(node) or "pad" in op_name(node)
    return takes_positions or any(free_unbacked_symbols(x.shape) for x in tensors)


def find_unsupported(nodes: Iterable[Node]) -> dict[Node, str]:
    """Maps each unsupported node to the reason, or to "" if it only unpacks another's results."""
    found: dict[Node, str] = {}
    for node in tensor_operations(nodes):
        if node.target is not operator.getitem and (reason := _reason(node)):
            found[node] = reason
        elif node.target is operator.getitem and node.args[0] in found:
            found[node] = ""
    return found


def _reason(node: Node) -> str:
    name = op_name(node)
    if name not in TABLE:
        return name
    if refusal := TABLE[name].refusal(node):
        return f"{name} {refusal}"
    examples = tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
    for x in filter(torch.is_tensor, examples):
        if x.dtype not in DTYPES:
            return f"{name} of {x.dtype}"
        if x.layout != torch.strided:
            return f"{name} of a {x.layout} tensor"
        if x.device.type not in ("cpu", "cuda"):
            return f"{name} on the device {x.device.type}"
    return ""


def describe_unsupported(reasons: dict[Node, str]) -> str:
    """Lists each reason once, with the source line of the first node that has it."""
    lines = {why: source_line(x) or _calling_line() for x, why in reversed(reasons.items()) if why}
    return ", ".join(f"{why} ({line})" if line else why for why, line in sorted(lines.items()))


def _calling_line() -> str:
    """The user's line that is running, for a model that is made only of PyTorch's own modules."""
    libraries = [Path(module.__file__ or "").parent for module in (torch, lm)]
    for frame in reversed(traceback.extract_stack()):
        path = Path(frame.filename)
        is_python = path.parent == Path(traceback.__file__).parent or path.name.startswith("<")
        if not (is_python or any(map(path.is_relative_to, libraries))):
            return f"{path.name}:{frame.lineno}"
    return ""


def source_line(node: Node) -> str:
    """The node's innermost line outside PyTorch itself, as `model.py:41`. It may have none."""
    return _innermost_user_line(node.stack_trace or "")


def _origin(node: Node) -> str:
    """A node's line in a report. The layers of a `Sequential` share one, so it names the layer."""
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path, kind = [("", None), *modules.values()][-1]
    position = re.search(r"(\d+)\W*$", path)
    is_builtin = getattr(kind, "__module__", "").startswith("torch.nn.")
    layer = f"{getattr(kind, '__name__', '')}[{position[1]}]" if position and is_builtin else ""
    return " ".join(filter(None, [source_line(node), layer])) or op_name(node)


@lru_cache(maxsize=1 << 10)
def _innermost_user_line(stack_trace: str) -> str:
    frames = re.findall(r'File "(.+)", line (\d+)', stack_trace)
    for path, line in reversed(frames):
        if not Path(path).is_relative_to(Path(torch.__file__).parent):
            return f"{Path(path).name}:{line}"
    return ""
