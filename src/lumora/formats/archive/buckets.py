"""Tracing a compiled function for every bucket of its dimensions, from one example."""

from collections.abc import Iterator, Mapping
from itertools import product
from math import inf, prod
from typing import Any

import numpy as np

from lumora.errors import BoundsError, LumoraError, ShapeError
from lumora.formats.archive.function import Variant
from lumora.formats.archive.reading import MOST_VARIANTS
from lumora.graph import trees
from lumora.records.store import program_key
from lumora.records.transfer import winners_of
from lumora.runtime.compiled import CompiledFunction
from lumora.runtime.options import Options
from lumora.runtime.signature import ArrayType, CallArguments, Dim, bucket_of


class _MarkedCall(CallArguments):
    """Keeps every dynamic size whole, so that a bucket of one value does not hide its axis."""

    def __init__(self) -> None:
        super().__init__()
        self.dims: dict[str, Dim] = {}

    def _bind(self, dim: Dim, size: int) -> Any:
        super()._bind(dim, size)
        return self.dims.setdefault(dim.name, dim)


class Example:
    """A call of `compiled`. In its `kinds`, each dynamic size is a `Dim`."""

    def __init__(self, compiled: CompiledFunction, args: Any, kwargs: Mapping[str, Any]) -> None:
        try:
            self.bound = compiled._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise LumoraError(f"export needs an example of each argument: {error}") from error
        call, given = _MarkedCall(), self.bound.arguments.items()
        self.nesting = {name: call.add(name, x, compiled._marks.get(name)) for name, x in given}
        self.kinds, self.dims = call.kinds, call.dims
        self._sizes = {var.name: size for var, size in call.sizes.items()}
        self._compiled = compiled
        self._tracer = CompiledFunction(compiled._function, Options("reference"), compiled._marks)
        self.results: trees.Structure = self._trace(self._sizes)[1]
        self.tuned_regions: set[str] = set()

    def variants(self, search: float = 0) -> list[Variant]:
        """A bucket that the function cannot take, as if a window does not fit, is left out.

        The others share `search` seconds of tuning.
        """
        choices = [[*_buckets(dim, self._sizes[name])] for name, dim in self.dims.items()]
        if (count := prod(map(len, choices))) > MOST_VARIANTS:
            raise LumoraError(
                f"the buckets of {', '.join(self.dims)} need {count} graphs, and a file holds "
                f"{MOST_VARIANTS}: give some of them fewer, as in Dim(name, max, buckets=())"
            )
        found = [variant for buckets in product(*choices) if (variant := self._variant(buckets))]
        for variant in found if search else ():
            args, kwargs = self._arguments({var.name: n for var, n in variant.sample.items()})
            self._compiled.tune(search / len(found), *args, **kwargs)
        return [*map(self._as_tuned, found)]

    def _variant(self, buckets: tuple[tuple[int, ...], ...]) -> Variant | None:
        for sizes in dict.fromkeys(zip(*buckets, strict=True) if buckets else [()]):
            try:
                variant, results = self._trace(dict(zip(self.dims, sizes, strict=True)))
            except (ShapeError, BoundsError):
                continue
            if results != self.results:
                raise LumoraError("the function's results nest differently for different sizes")
            return variant
        return None

    def _as_tuned(self, variant: Variant) -> Variant:
        """Records are kept by the sizes that were timed, so those become the sample."""
        key = program_key(variant.graph, variant.sample, self._compiled._options.memory or inf)
        if self._compiled._options.device == "reference" or not any(
            record["spent"] for record in winners_of({key})
        ):
            return variant
        sizes = {var.name: size for var, size in variant.sample.items()}
        built = self._compiled._prepare(*self._arguments(sizes))[0].program.built  # type: ignore[union-attr]
        self.tuned_regions |= {key, f"{key} tuned", *built["records"]}
        return variant._replace(sample=dict(zip(variant.sample, built["sizes"], strict=True)))

    def _trace(self, sizes: dict[str, int]) -> tuple[Variant, trees.Structure]:
        traced, call = self._tracer._prepare(*self._arguments(sizes))
        return Variant(traced.graph, call.sizes), traced.results

    def _arguments(self, sizes: dict[str, int]) -> tuple[Any, Any]:
        def value(x: Any) -> Any:
            return sizes[x.name] if isinstance(x, Dim) else x

        def leaf(kind: Any) -> Any:
            if not isinstance(kind, ArrayType):
                return value(kind[1])
            blank = np.zeros((), kind.dtype)
            return 0.0 if kind.weak else np.broadcast_to(blank, [*map(value, kind.shape)])

        leaves = map(leaf, self.kinds)
        self.bound.arguments = {k: trees.unflatten(x, leaves) for k, x in self.nesting.items()}
        return self.bound.args, self.bound.kwargs


def with_one_bucket(compiled: CompiledFunction, name: str) -> CompiledFunction:
    """The same function, traced once for all sizes of the dimension `name`."""

    def merged(marks: Any) -> Any:
        if isinstance(marks, Dim):
            return Dim(name, marks.max, ()) if marks.name == name else marks
        parts = trees.children(marks)
        return {key: merged(part) for key, part in parts.items()} if parts else marks

    return CompiledFunction(compiled._function, compiled._options, merged(compiled._marks))


def _buckets(dim: Dim, example: int) -> Iterator[tuple[int, ...]]:
    """For each bucket, sizes to try: some may break the function's conditions."""
    low = 1
    while low <= dim.max:
        high = bucket_of(dim, low).high
        yield min(max(example, low), high), high, low
        low = high + 1
