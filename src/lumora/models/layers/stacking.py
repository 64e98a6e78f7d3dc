"""The experts' matrices of one layer as a single array that a kernel can index."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora.errors import LumoraError
from lumora.models.layers.quantized import Planes
from lumora.storage import SourceArray, base_array, derived_weights, is_from_file


class MatrixStack:
    """Plain matrices, or quantised ones: dataclasses whose arrays are stacked field by field."""

    def __init__(self, matrices: Sequence[Any]) -> None:
        self._first, parts = matrices[0], [arrays_of(matrix) for matrix in matrices]
        self.arrays = {name: _stacked([x[name] for x in parts]) for name in parts[0]}

    def __getitem__(self, index: lm.Tensor) -> Any:
        """The matrix at an index that is known only at run time."""
        picked = {name: lm.asarray(x)[index] for name, x in self.arrays.items()}
        return picked[""] if "" in picked else dataclasses.replace(self._first, **picked)


def file_order(matrices: Sequence[Any]) -> NDArray[np.int32]:
    """Each matrix's rank by position in its file, which sorts by name: 10 comes before 2."""
    offsets = [_offset(next(iter(arrays_of(matrix).values()))) for matrix in matrices]
    return np.argsort(np.argsort(offsets, stable=True)).astype(np.int32)


def arrays_of(matrix: Any) -> Planes:
    """A quantised matrix's arrays by field name, or a plain matrix under the empty name."""
    if isinstance(matrix, np.ndarray):
        return {"": matrix}
    return {name: x for name, x in vars(matrix).items() if isinstance(x, np.ndarray)}


def _stacked(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    """Evenly spaced arrays of one buffer become a strided view. Others have to be copied."""
    first, roots = arrays[0], [base_array(x) for x in arrays]
    if any(x.dtype != first.dtype for x in arrays):
        raise LumoraError(
            "the experts of one layer are stored in different data types: save them all in one"
        )
    shape = len(arrays), *first.shape
    offsets = [_offset(x) for x in arrays]
    steps = set(np.diff(offsets).tolist()) or {0}
    if len(steps) == 1 and all(root is roots[0] for root in roots):
        strides = steps.pop(), *first.strides
        return np.ndarray(shape, first.dtype, roots[0], offsets[0], strides)
    if not all(map(is_from_file, arrays)):
        return np.stack(arrays)
    # A layer that spans two shards is joined on disk, one matrix at a time.
    inputs = [SourceArray(x) for x in arrays]
    joined = derived_weights(
        "quantized", "stack", inputs, lambda file: file.writelines(x.tobytes() for x in arrays)
    )
    return joined.view(first.dtype).reshape(shape)


def _offset(array: NDArray[Any]) -> int:
    return array.ctypes.data - base_array(array).ctypes.data
