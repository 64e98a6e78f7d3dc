"""Running a graph whose sizes depend on its data: one launch for each stage.

After a stage the host reads the new sizes, and the next runs a program for their buckets. So a new
value compiles nothing within a bucket, and memory follows the bucket, not the size's bound.
"""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import lru_cache
from math import prod
from threading import Lock
from typing import Any

import numpy as np

from lumora.compiler.backend import Span
from lumora.errors import BoundsError, DataSizeError
from lumora.graph.data_sizes import DataSize, checked_size
from lumora.graph.index import Sizes, Var, concrete, free, high
from lumora.graph.node import AnyArray, Graph, Node
from lumora.graph.stages import Stage, indexed_axes, sizes_in, split_into_stages, with_sizes
from lumora.runtime.garbage import with_less_garbage_collection
from lumora.runtime.options import Options
from lumora.runtime.program import Program, Run, at_sizes, build_program
from lumora.runtime.reports.report import Report

# The buckets' upper ends are 0, 16 and 256, and then each is four times the one before.
_FIRST_ENDS, _GROWTH = (16, 256), 4
_MAX_ELEMENTS = 1 << 56  # Offsets in bytes then fit in 63 bits.
_REMEMBERED_SIZES = 256  # How many combinations of sizes each stage keeps ready to run.


def bucket(size: Var, value: int) -> Var:
    """The bucket in which `value` falls, as a symbolic size. A `Dim` is bucketed already."""
    if not isinstance(size, DataSize):
        return size
    first, last, ends = 0, 0, iter(_FIRST_ENDS)
    while value > last:
        first, last = last + 1, next(ends, last * _GROWTH)
    return Var(size.name, first, min(last, size.high))


class _StagePrograms:
    """One stage, compiled for each combination of buckets that calls have needed."""

    def __init__(self, stage: Stage, options: Options) -> None:
        self.stage, self._options, self._lock = stage, options, Lock()
        used = (n for node in stage.graph.nodes() for n in sizes_in(node))
        self.sizes = sorted({var for n in used for var in free(n)}, key=lambda var: var.key)
        self._indexed = list(indexed_axes(stage.graph))
        self.programs: dict[tuple[Var, ...], Program] = {}
        self.runner = lru_cache(_REMEMBERED_SIZES)(self._runner)

    def _runner(self, values: tuple[int, ...]) -> Run:
        return at_sizes(*self.program(values))

    def program(self, values: Iterable[int]) -> tuple[Program, Sizes]:
        """The program for these values of `sizes`, and the sizes to run it with."""
        known = dict(zip(self.sizes, values, strict=True))
        for margin, node in self._indexed:
            if concrete((margin,), known)[0] < 0:
                raise BoundsError(f"with sizes {known}: an empty axis is indexed ({node.line})")
        found = {bucket(size, n): n for size, n in known.items()}
        buckets, sizes = tuple(found), {var: n for var, n in found.items() if var.low < var.high}
        with self._lock:
            if buckets not in self.programs:
                self.programs[buckets] = self._compile(buckets, sizes)
        return self.programs[buckets], sizes

    @with_less_garbage_collection
    def _compile(self, buckets: Sequence[Var], sizes: Sizes) -> Program:
        narrowed = {old: new.index for old, new in zip(self.sizes, buckets, strict=True)}
        graph = with_sizes(self.stage.graph, narrowed)
        for node in graph.nodes(deep=True):
            if prod(map(high, node.shape)) > _MAX_ELEMENTS:
                raise DataSizeError(f"with sizes {sizes}: a tensor is too large ({node.line})")
        return build_program(graph, sizes, self._options)


class StagedProgram:
    def __init__(self, graph: Graph, options: Options) -> None:
        stages = [x for x in split_into_stages(graph) if x.graph.results or x.data_sizes]
        share = replace(options, search=options.seconds / max(len(stages), 1))
        self.graph, self._stages = graph, [_StagePrograms(x, share) for x in stages]
        # Another thread must not change a state between the stages of a call.
        self._lock: Any = Lock() if graph.leaves("state") else nullcontext()
        self._prepared: list[tuple[Program, Sizes]] = []

    @property
    def programs(self) -> list[Program]:
        """Every program that has been compiled so far."""
        return [program for stage in self._stages for program in stage.programs.values()]

    def run(
        self, arrays: Sequence[AnyArray], sizes: Sizes, spans: list[Span] | None = None
    ) -> list[AnyArray]:
        values, known = dict(zip(self.graph.inputs, arrays, strict=True)), dict(sizes)
        timeline = None if spans is None else _Timeline(spans)
        with self._lock:
            for programs in self._stages:
                _run_stage(programs, values, known, timeline)
        outputs = self.graph.outputs
        # An output that is listed twice gets memory of its own each time, as in any program.
        return [_copy_if_repeated(values[x], x in outputs[:i]) for i, x in enumerate(outputs)]

    def prepare(self, arrays: Sequence[AnyArray], sizes: Sizes) -> None:
        """Compiles for a call. It runs only the stages that compute sizes, which write no state."""
        values, known = dict(zip(self.graph.inputs, arrays, strict=True)), dict(sizes)
        prepared = []
        with suppress(BoundsError, DataSizeError):  # The arrays may hold dummy data.
            for programs in self._stages:
                prepared.append(programs.program(known[size] for size in programs.sizes))
                if programs.stage.data_sizes:
                    _run_stage(programs, values, known)
        self._prepared = prepared

    def tune(self, seconds: float, sizes: Sizes) -> None:
        """Shares the time among the programs of the last `prepare`, by their estimated times."""
        costs = [program.report().seconds + 1e-9 for program, _ in self._prepared]
        for (program, own_sizes), cost in zip(self._prepared, costs, strict=True):
            program.tune(seconds * cost / sum(costs), own_sizes)

    def report(self) -> Report:
        """The programs of the last `prepare`, as one."""
        reports = [program.report() for program, _ in self._prepared]
        return replace(
            reports[0],
            graph=self.graph,
            kernels=[kernel for x in reports for kernel in x.kernels],
            scratch_bytes=sum(x.scratch_bytes for x in reports),
            search_seconds=sum(x.search_seconds for x in reports),
            laws=[law for x in reports for law in x.laws],
        )


class _Timeline:
    """Puts the spans of each launch after those of the launches before it."""

    def __init__(self, spans: list[Span]) -> None:
        self._spans, self._kernels = spans, 0

    def run(self, program: Program, sizes: Sizes, arrays: Sequence[AnyArray]) -> list[AnyArray]:
        own: list[Span] = []
        results = program.run(arrays, sizes, own)
        shift = max((x.end for x in self._spans), default=0) - min(
            (x.start for x in own), default=0
        )
        for span in own:
            kernel, start, end = span.kernel + self._kernels, span.start + shift, span.end + shift
            self._spans.append(span._replace(kernel=kernel, start=start, end=end))
        self._kernels += sum(kernel.phases for kernel in program.report().kernels)
        return results


def _run_stage(
    programs: _StagePrograms,
    values: dict[Node, AnyArray],
    known: dict[Var, int],
    timeline: _Timeline | None = None,
) -> None:
    """Adds the stage's results to `values`, and the sizes that it gives to `known`."""
    stage, sizes = programs.stage, tuple([known[size] for size in programs.sizes])
    arrays = [values[x] for x in stage.reads]
    if timeline is None:
        results = programs.runner(sizes)(arrays)
    else:
        results = timeline.run(*programs.program(sizes), arrays)
    values.update(zip(stage.gives, results, strict=True))
    for size, node in stage.data_sizes:
        known[size] = checked_size(int(np.asarray(values[node])), size.high, node.line)
    for margin, message in stage.conditions:
        if concrete((margin,), known)[0] < 0:
            shown = {size: value for size, value in known.items() if size in free(margin)}
            raise DataSizeError(f"with sizes {shown}: {message}")


def _copy_if_repeated(x: AnyArray, is_repeat: bool) -> AnyArray:
    return x.copy() if is_repeat and isinstance(x, np.ndarray) else x
