"""A region as written, evaluated by NumPy at sampled points, to check compiled candidates."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Buffer
from lumora.compiler.ir.expr import Axis, Expr, LoadedIndex
from lumora.compiler.ir.region import Region
from lumora.graph import dtypes, interpreter
from lumora.graph import index as ix
from lumora.graph.dtypes import Array, DType
from lumora.graph.index import Atom, Index, Sizes

SAMPLED_POINTS = 200  # Results that are checked. Each needs its reductions in full.
ERROR_FACTOR = 16  # NumPy adds pairwise, so an equally sound order of adding is a few times worse.


def sample_points(region: Region, sizes: Sizes, rng: np.random.Generator) -> dict[Axis, Array]:
    """Some positions on each axis, with both ends. Serial axes are taken whole."""
    each = max(round(SAMPLED_POINTS ** (1 / max(len(region.axes), 1))), 3)
    points = {}
    for axis in region.axes:
        (extent,) = ix.concrete((axis.extent,), sizes)
        if extent <= each or axis in region.serial:
            points[axis] = np.arange(extent)
        else:
            points[axis] = np.unique([0, extent - 1, *rng.integers(extent, size=each - 2)])
    return points


class Evaluation:
    """A region in NumPy, with one array dimension for each axis. float32 is carried in `precision`.

    With `noise`, every float32 result is off by about one rounding, at random.
    """

    def __init__(
        self,
        region: Region,
        arrays: Mapping[Buffer, Array],
        sizes: Sizes,
        points: Mapping[Axis, Array],
        precision: DType,
        noise: np.random.Generator | None = None,
    ) -> None:
        self.region, self.arrays, self.precision, self.noise = region, arrays, precision, noise
        reduced = [axis for x in region.exprs if x.op in ex.REDUCTIONS for axis in x.attr]
        self.axes = list(dict.fromkeys([*region.axes, *reduced]))
        self.positions: dict[Atom, Any] = dict(sizes.items())
        for axis in self.axes:
            along = points[axis] if axis in points else np.arange(self.index(axis.extent))
            self.positions[axis] = along.reshape([-1 if a == axis else 1 for a in self.axes])
        self.known: dict[Expr, Array] = {}
        self.is_valid = True  # No index has been outside its axis.

    def index(self, x: Index, if_bad: int = 0) -> Any:
        """An index that is computed from random inputs may be bad. Kernels then read at 0."""

        def value_of(atom: Atom) -> Any:
            if not isinstance(atom, LoadedIndex):
                return self.positions[atom]
            extent, index = self.index(atom.extent), self.value(atom.value)
            bad = (index < -extent) | (index >= extent)
            self.is_valid &= not bad.any()
            return np.where(bad, if_bad, index.astype(np.int64) % extent)

        return ix.evaluate(x, value_of, np.minimum)

    def value(self, x: Expr) -> Array:
        if x not in self.known:
            dtype = self.precision if x.dtype == dtypes.float32 else x.dtype
            result = np.array(self._compute(x, dtype), dtype, ndmin=len(self.axes), copy=None)
            if self.noise and x.dtype == dtypes.float32 and x.args and x.op != "select":
                result = result * (1 + 2.0**-24 * self.noise.standard_normal(result.shape))
            self.known[x] = result
        return self.known[x]

    def _compute(self, x: Expr, dtype: DType) -> Any:
        match x.op:
            case "const":
                return x.value
            case "index" | "holds":
                return self.index(x.attr) if x.op == "index" else self.index(x.attr) >= 0
            case "load":
                array, at = self.arrays[x.attr.buffer], map(self.index, x.attr.at)
                inside = (np.clip(i, 0, n - 1) for i, n in zip(at, array.shape, strict=True))
                return array[tuple(inside)]
            case "bitcast":
                return self.value(x.args[0]).astype(x.args[0].dtype).view(x.dtype)
        if x.op not in ex.REDUCTIONS:
            return interpreter.apply(x.op, [self.value(arg) for arg in x.args], dtype)
        body, dims = x.args[0], tuple(map(self.axes.index, x.attr))
        if x.op == "sum" and body.op == "mul" and body.free.issuperset(x.attr):
            return np.expand_dims(interpreter.contract([*map(self.value, body.args)], dims), dims)
        terms, *_ = np.broadcast_arrays(self.value(body), *(self.positions[a] for a in x.attr))
        return np.expand_dims(interpreter.reduce(x.op, terms, dims), dims)

    def result(self, which: int) -> tuple[tuple[Any, ...], Array, bool]:
        """The sampled positions in the output, what must be there afterwards, and `is_valid`."""
        target, value = self.region.targets[which], self.region.values[which]
        with np.errstate(all="ignore"):
            at = [self.index(position, if_bad=-1) for position in target.at]
            # An empty axis is in no index, yet it leaves no position to write to.
            grid = np.broadcast_shapes(*(self.positions[axis].shape for axis in self.region.axes))
            _, values, *where = np.broadcast_arrays(np.empty(grid), self.value(value), *at)
            if where:  # Kernels write nothing at a bad index.
                is_written = np.min(where, axis=0) >= 0
                values, where = values[is_written], [i[is_written] for i in where]
            if self.region.serial or self.region.mode == "add":
                out = self.arrays[target.buffer].astype(values.dtype)
                if self.region.mode == "add":
                    np.add.at(out, tuple(where), values)
                else:
                    out[tuple(where)] = values
                values = out[tuple(where)]
        return tuple(where), values, self.is_valid


class Reference:
    """Result `i` in float64, and the error that the region as written may be expected to have."""

    def __init__(self, region: Region, arrays: dict[Buffer, Array], sizes: Sizes, i: int) -> None:
        rng = np.random.default_rng(0)
        problem = region, arrays, sizes, sample_points(region, sizes, rng)
        self.where, self.exact, self.is_valid = Evaluation(*problem, dtypes.float64).result(i)
        plain = Evaluation(*problem, dtypes.float32).result(i)[1]
        self._disturbed = partial(Evaluation(*problem, dtypes.float64, rng).result, i)
        # Where float32 itself overflows, any result is accepted.
        self.is_checked = np.isfinite(plain) == np.isfinite(self.exact)
        dtype = region.values[i].dtype
        rounding = 0 if dtype.kind in "biu" else float(np.spacing(dtype.type(1))) / 2
        self._plain_error = max(self.distance(plain), rounding)

    @cached_property
    def expected(self) -> float:
        return max(self._plain_error, min(self.distance(self._disturbed()[1]), 1))

    def distance(self, values: Array) -> float:
        """The relative L2 distance. Infinite if a NaN or an infinity is in the wrong place."""
        if self.exact.dtype.kind in "biu":
            return float(np.mean(values != self.exact)) if values.size else 0.0
        found, exact = (np.asarray(x, np.float64)[self.is_checked] for x in (values, self.exact))
        finite = np.isfinite(exact)
        specials_agree = np.array_equal(found[~finite], exact[~finite], equal_nan=True)
        if not specials_agree or not np.isfinite(found[finite]).all():
            return np.inf
        scale = np.abs(exact[finite]).max(initial=0) or 1.0
        found, exact = found[finite] / scale, exact[finite] / scale
        return float(np.linalg.norm(found - exact) / (np.linalg.norm(exact) or 1))

    def error(self, output: Array) -> float:
        return self.distance(np.asarray(output[self.where]).reshape(self.exact.shape))

    def accepts(self, error: float) -> bool:
        # The first test nearly always passes, and saves an evaluation.
        return error <= ERROR_FACTOR * self._plain_error or error <= ERROR_FACTOR * self.expected
