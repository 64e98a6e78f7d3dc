"""`x.at[index].set(values)` and its like: functional updates, as in JAX, made of scatters."""

from dataclasses import dataclass
from typing import Any

from lumora.errors import DTypeError
from lumora.graph import Node, dtypes, primitives
from lumora.graph.dtypes import DType
from lumora.graph.index import count, high
from lumora.graph.primitives import broadcasts_to, check
from lumora.graph.tensor import Tensor
from lumora.graph.tracing import scan
from lumora.ops import promotion
from lumora.ops.arithmetic import multiply
from lumora.ops.creation import arange, strided_range, zeros
from lumora.ops.indexing import AxisSlice, Subscript, is_mask, pick, resolve
from lumora.ops.lifting import Function
from lumora.ops.logic import maximum, minimum, where
from lumora.ops.promotion import KINDS, Operand, as_type, cast, compute_type, tensor
from lumora.ops.shapes import broadcast_to, moveaxis, reshape
from lumora.ops.sorting import argsort
from lumora.ops.views import broadcast_from, on_axis


@dataclass(frozen=True, eq=False)
class IndexUpdater:
    """`x.at[index]`: the elements to change in a new version of `x`."""

    x: Tensor
    subscript: Any = ...

    def __getitem__(self, subscript: Any) -> "IndexUpdater":
        return IndexUpdater(self.x, subscript)

    def set(self, values: Operand) -> Tensor:
        """`values` are cast to the type of `x`. Where an index repeats, the last one wins."""
        x = tensor("at.set", self.x)
        if is_mask(mask := self.subscript):
            mask, new = tensor("at.set", mask), as_type("at.set", values, x.dtype)
            if mask.shape == x.shape[: mask.ndim] and new.ndim <= x.ndim - mask.ndim:
                # The same values go to each place, so no size depends on the data.
                return where(on_axis(mask, 0, x.ndim), broadcast_to(new, x.shape), x)
        return _scatter("set", x, *self._resolve("at.set", as_type("at.set", values, x.dtype)))

    def add(self, values: Operand) -> Tensor:
        """Where an index repeats, all of its values are added."""
        x = tensor("at.add", self.x)
        given = promotion.common_type([promotion.operand("at.add", values)])
        fits = x.dtype != dtypes.bool_ and _can_hold(x.dtype, given)
        check(fits, f"at.add: cannot add {given} to {x.dtype}", DTypeError)
        resolved, values = self._resolve("at.add", as_type("at.add", values, compute_type(x.dtype)))
        return cast(_scatter("add", cast(x, compute_type(x.dtype)), resolved, values), x.dtype)

    def multiply(self, values: Operand) -> Tensor:
        """Where an index repeats, all of its values are factors."""
        return self._combined("at.multiply", multiply, values)

    def max(self, values: Operand) -> Tensor:
        """Each element becomes the largest of itself and all of its values."""
        return self._combined("at.max", maximum, values)

    def min(self, values: Operand) -> Tensor:
        """Each element becomes the smallest of itself and all of its values."""
        return self._combined("at.min", minimum, values)

    def _resolve(self, name: str, values: Tensor) -> tuple[Subscript, Tensor]:
        """The resolved subscript, and `values` broadcast to the shape that it selects."""
        resolved = resolve(self.subscript, self.x.shape)
        shape = resolved.shape
        if not broadcasts_to(values.shape, shape):
            check(False, f"{name}: cannot put values of shape {values.shape} into {shape}")
        return resolved, broadcast_to(values, shape)

    def _combined(self, name: str, combine: Function, values: Operand) -> Tensor:
        """An update that scatter has no mode for: gather, `combine`, and scatter back."""
        x, given = tensor(name, self.x), promotion.common_type([promotion.operand(name, values)])
        check(_can_hold(x.dtype, given), f"{name}: cannot put {given} into {x.dtype}", DTypeError)
        resolved, values = self._resolve(name, as_type(name, values, compute_type(x.dtype)))
        if high(count(resolved.block)) > 1:
            resolved, values = _merge_repeats(x, resolved, values, combine)
        return _scatter("set", x, resolved, cast(combine(pick(x, resolved), values), x.dtype))


def _can_hold(dtype: DType, given: DType) -> bool:
    return KINDS[given] != "f" or KINDS[dtype] == "f"


def _scatter(mode: str, x: Tensor, resolved: Subscript, values: Tensor) -> Tensor:
    if indices := _leading_indices(x, resolved):
        return Tensor(primitives.scatter(mode, x.node, values.node, indices))
    whole = reshape(values, x.shape)
    return whole if mode == "set" else x + whole


def _leading_indices(x: Tensor, resolved: Subscript) -> list[Node]:
    """An index array for each axis up to the last that is not taken whole.

    A permuted view of `x` would need fewer, but could not be updated in place.
    """
    items, sizes, shape = list(resolved.items), list(x.shape), resolved.shape
    while items and isinstance(items[-1], AxisSlice) and items[-1] == (0, sizes[-1], 1):
        items, sizes, shape = items[:-1], sizes[:-1], shape[:-1]
    indices, kept, end = [], 0, resolved.place + len(resolved.block)
    for item in items:
        if isinstance(item, AxisSlice):
            axis = kept if kept < resolved.place else kept + len(resolved.block)
            indices.append(broadcast_from(strided_range(*item).node, axis, shape))
        elif item is not None:
            array = tensor("index", item)
            indices.append(broadcast_from(array.node, end - array.ndim, shape))
        if item is None or isinstance(item, AxisSlice):
            kept += 1
    return indices


def _merge_repeats(
    x: Tensor, resolved: Subscript, values: Tensor, combine: Function
) -> tuple[Subscript, Tensor]:
    """The same update sorted by target, where the last value for a target combines them all."""
    total, place = count(resolved.block), resolved.place
    items, sizes = list(resolved.items), iter(x.shape)
    arrays, target = {}, zeros(total, dtypes.int64)
    for number, item in enumerate(items):
        size = 1 if item is None else next(sizes)
        if isinstance(item, Tensor):
            arrays[number] = reshape(broadcast_to(item, resolved.block), total)
            index = cast(arrays[number], dtypes.int64)
            target = target * size + where(index < 0, index + size, index)
    order = argsort(target)
    for number, array in arrays.items():
        items[number] = array[order]
    flat = Subscript(items, resolved.kept, (total,), place)
    rows = moveaxis(reshape(values, flat.shape), place, 0)[order]
    return flat, moveaxis(_segmented_scan(target[order], rows, combine), 0, place)


def _segmented_scan(labels: Tensor, rows: Tensor, combine: Function) -> Tensor:
    """A segmented prefix scan, which restarts at each label. Each step doubles its reach."""
    size = labels.shape[0]

    def extend(totals: Tensor, reach: Tensor) -> tuple[Tensor, None]:
        position = arange(size)
        earlier = where(position < reach, position, position - reach)
        joins = (earlier < position) & (labels[earlier] == labels)
        return where(on_axis(joins, 0, totals.ndim), combine(totals[earlier], totals), totals), None

    reaches = [1 << bit for bit in range((high(size) - 1).bit_length())]
    return scan(extend, rows, promotion.asarray(reaches))[0]
