"""Runs a Transformers model with each use of a weight handed to a callback, and recorded."""

from collections import defaultdict
from collections.abc import Callable, Collection
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers.integrations.moe import ExpertsInterface

from lumora.models.importing.definition import NotImportableError

NAME = "lumora"  # Under which Transformers finds the functions for attention, masks and experts.
_SIZE_METHODS = {torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel, torch.Tensor.__len__}
_PRODUCTS = {torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__}
_TOP_K = {torch.topk, torch.Tensor.topk}
_TRANSPOSED = ".T"  # The suffix of a weight that the library reads transposed.

current = ContextVar["Recorder"]("recorder")


class Recorded(NamedTuple):
    """A library operation: what `Definition` stores of it, and its tensors in this run."""

    fields: dict[str, Any]
    operands: list[torch.Tensor]
    result: torch.Tensor


class Recorder(TorchFunctionMode):
    """`supply(shape)` gives the result of each operation, so no weight needs a value.

    `dynamic_sizes` are the sizes in this run that stand for dynamic ones. They are primes.
    """

    def __init__(
        self, model: Any, supply: Callable[[Any], torch.Tensor], dynamic_sizes: Collection[int]
    ) -> None:
        super().__init__()
        self.ops: list[Recorded] = []
        self.shapes: dict[str, list[int]] = {}
        self.attention: Any = None  # The object that handles masks and attention, if any does.
        self._supply, self._dynamic_sizes = supply, dynamic_sizes
        self._weights: dict[int, torch.Tensor] = {}
        self._names = defaultdict[int, list[str]](list)  # A module that is shared has several.
        for name, x in model.state_dict(keep_vars=True).items():
            if torch.is_tensor(x) and x.is_floating_point():
                self._names[id(x)].append(name)

    def run(self, function: Callable[[], torch.Tensor]) -> torch.Tensor:
        token = current.set(self)
        try:
            with self:
                return function()
        finally:
            current.reset(token)

    def record(
        self, fields: dict[str, Any], operands: list[Any], shape: Any, result: Any = None
    ) -> torch.Tensor:
        result = self._supply(shape) if result is None else result
        # Copies, since a model may go on to change either in place.
        self.ops.append(Recorded(fields, [x.clone() for x in operands], result))
        return result.clone()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _TOP_K:
            return _top_k(*args, **kwargs)
        is_decoder_conv = func is F.conv1d and self.attention
        if is_decoder_conv and self.attention.length in map(example_size, args[0].shape):
            # `token_axes.py` would refuse it too, but a recurrent layer takes minutes to trace.
            raise NotImportableError("it mixes the tokens of a sequence outside attention (conv1d)")
        if args and self._is_weight(args[0]):
            attribute = getattr(getattr(func, "__self__", None), "__name__", "")
            if attribute == "device":
                return torch.device("cpu")
            if func in _SIZE_METHODS or attribute in ("shape", "dtype", "ndim", "requires_grad"):
                return func(*args, **kwargs)
            if func in (torch.Tensor.float, torch.Tensor.contiguous):
                return args[0]
        if (result := self._as_library_op(func, *args, **kwargs)) is not None:
            return result
        args, kwargs = tree_map_only(torch.Tensor, self.value_of, (args, kwargs))
        return func(*args, **kwargs)

    def value_of(self, x: torch.Tensor) -> torch.Tensor:
        """A tensor that can be computed with, in place of a weight."""
        if self._is_weight(x) and id(x) not in self._weights:
            fields = {"kind": "weight", "weight": self._name(x, x.shape)}
            self._weights[id(x)] = self.record(fields, [], x.shape)
        return self._weights.get(id(x), x)

    def experts(self, x: Any, chosen: Any, weights: Any, is_transposed: bool) -> torch.Tensor:
        count, *sizes = weights.shape
        outputs, inputs = reversed(sizes) if is_transposed else sizes
        name = self._name(weights, (count * outputs, inputs), is_transposed)
        fields = {"kind": "experts", "weight": name, "experts": count}
        return self.record(fields, [x, chosen], (*chosen.shape, outputs))

    def _as_library_op(self, func: Any, *args: Any, **kwargs: Any) -> torch.Tensor | None:
        if func is F.linear and len(args) > 1:
            return self._linear(args[0], args[1], args[2] if len(args) > 2 else kwargs.get("bias"))
        if func is torch.addmm and len(args) == 3 and not kwargs:
            return self._linear(args[1], args[2], args[0], is_transposed=True)
        if func in _PRODUCTS and len(args) == 2:
            return self._linear(*args, None, is_transposed=True)
        if func is F.embedding and kwargs.get("max_norm") is None and self._is_supported(*args[:2]):
            ids, table = args[:2]
            fields = {"kind": "embedding", "weight": self._name(table, table.shape)}
            return self.record(fields, [ids], (*ids.shape, table.shape[1]))
        return None

    def _linear(self, x: Any, matrix: Any, bias: Any, is_transposed: bool = False) -> Any:
        if not self._is_supported(x, matrix):
            return None
        shape = matrix.shape[::-1] if is_transposed else matrix.shape
        fields = {"kind": "linear", "weight": self._name(matrix, shape, is_transposed)}
        y = self.record(fields, [x], (*x.shape[:-1], shape[0]))
        return y if bias is None else y + self.value_of(bias)

    def _is_supported(self, x: torch.Tensor, matrix: Any) -> bool:
        """A graph's input can have a dynamic size as an axis, but not a multiple of one."""
        if not self._is_weight(matrix) or matrix.ndim != 2 or self._is_weight(x):
            return False
        sizes = map(example_size, x.shape)
        return not any(n != size and n % size == 0 for n in sizes for size in self._dynamic_sizes)

    def _is_weight(self, x: Any) -> bool:
        return id(x) in self._names

    def _name(self, weight: Any, shape: Any, is_transposed: bool = False) -> str:
        name = self._names[id(weight)][0] + (_TRANSPOSED if is_transposed else "")
        self.shapes[name] = list(shape)
        return name


def parameter_of(name: str) -> tuple[str, bool]:
    """The parameter that a weight's name stands for, and whether the weight is its transpose."""
    return name.removesuffix(_TRANSPOSED), name.endswith(_TRANSPOSED)


def example_size(size: Any) -> int:
    """Unlike `int`, this does not make PyTorch assume that a dynamic size has that value."""
    return size if isinstance(size, int) else int(size.node.hint)


def _top_k(input: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """Among a router's few experts, comparing all pairs at once is quicker than any loop."""
    x = current.get().value_of(input).movedim(dim, -1)
    column, row = x[..., :, None], x[..., None, :]
    own, other = (column, row) if largest else (row, column)
    numbers = torch.arange(x.shape[-1], dtype=torch.int32)
    is_ahead = torch.where(numbers < numbers[:, None], other >= own, other > own)
    has_rank = is_ahead.sum(-1, dtype=torch.int32)[..., None, :] == numbers[:k, None]
    values = torch.where(has_rank, x[..., None, :], 0).sum(-1)
    indices = torch.where(has_rank, numbers, 0).amax(-1).long()
    return torch.return_types.topk((values.movedim(-1, dim), indices.movedim(-1, dim)))


def _experts(
    module: Any, x: torch.Tensor, chosen: torch.Tensor, routing_weights: torch.Tensor
) -> Any:
    """Transformers' interface for a layer of experts. `layers/experts.py` runs each product."""

    def project(rows: torch.Tensor, name: str) -> torch.Tensor:
        y = current.get().experts(rows, chosen, getattr(module, name), module.is_transposed)
        return y + F.embedding(chosen, getattr(module, f"{name}_bias")) if module.has_bias else y

    if module.has_gate:
        y = module._apply_gate(project(x[:, None], "gate_up_proj").flatten(0, 1))
    else:
        y = module.act_fn(project(x[:, None], "up_proj").flatten(0, 1))
    y = project(y.unflatten(0, chosen.shape), "down_proj")
    if module.has_post_expert_norm:
        y = module._apply_post_expert_norm(y.flatten(0, 1), chosen.flatten()).view(y.shape)
    return (y * routing_weights[..., None]).sum(1)


ExpertsInterface.register(NAME, _experts)
