"""What the searches for one program share: its pipeline, the records, and the sizes to time at."""

import time
from collections.abc import Sequence
from math import inf, prod
from typing import Any

from lumora.compiler.backend import machine_key
from lumora.compiler.pipeline import Pipeline
from lumora.compiler.search.cost_model import CostModel
from lumora.compiler.search.progress import ProgressBar
from lumora.compiler.search.sandbox import Sandbox
from lumora.errors import LumoraError
from lumora.graph import index as ix
from lumora.graph.index import Sizes, Var
from lumora.graph.node import Graph, Node
from lumora.records.store import TuningRecords

CACHED_WEIGHT_BYTES = 32 << 20  # About a last-level cache. More weights are cold at every call.
TYPICAL_POINTS = 512  # Dynamic sizes are timed where their product is this: a usual prompt.
REFIT_SECONDS = 2.0  # Fitting reads thousands of records, so it is not done after every timing.


class SearchContext:
    def __init__(self, pipeline: Pipeline, progress: ProgressBar | None = None) -> None:
        graph, backend = pipeline.graph, pipeline.backend
        self.pipeline, self.backend = pipeline, backend
        self.timing_sizes, self.checking_sizes = _trial_sizes(graph, pipeline.sizes)
        weights = [*graph.leaves("weight"), *graph.leaves("state")]
        self.is_cold = sum(map(_nbytes, weights)) > CACHED_WEIGHT_BYTES
        self.records = TuningRecords(machine_key(backend))
        self.sandbox = Sandbox()
        self.device = backend.name, backend.threads  # How the sandbox opens the same back end.
        self.progress = progress or ProgressBar()  # One that is never entered shows nothing.
        self._fitted_at = -inf
        self.refit()

    def refit(self) -> None:
        """Fits the cost model to the stored timings, unless that was done a moment ago."""
        if time.monotonic() > self._fitted_at + REFIT_SECONDS:
            self.model = CostModel(self.backend.prior).fit(self.records.timings())
            self._fitted_at = time.monotonic()

    def try_to_build(self, sources: Sequence[str]) -> Any:
        """Their binaries, or None. If the toolchain itself is at fault, the final build says so."""
        try:
            return self.backend.build(sources)
        except LumoraError:
            return None

    def close(self) -> None:
        self.sandbox.close()
        self.records.close()


def _nbytes(node: Node) -> int:
    """From its type, since asking a state for its array would bring that to the host."""
    return prod(ix.concrete(node.shape, {})) * node.dtype.itemsize


def _trial_sizes(graph: Graph, sizes: Sizes) -> tuple[Sizes, Sizes]:
    """Round sizes to time at, and awkward ones to check at, which leave partial tiles."""

    def if_valid(proposal: dict[Var, int], otherwise: Sizes) -> Sizes:
        margins = ix.concrete(tuple(margin for margin, _ in graph.conditions), proposal)
        return proposal if min(margins, default=0) >= 0 else otherwise

    # The sizes of the first call grow by one factor until their product is typical.
    dynamic_count = max(sum(var.high > var.low for var in sizes), 1)
    growth = max(TYPICAL_POINTS / prod(sizes.values()), 1) ** (1 / dynamic_count)
    powers_of_two = {var: 1 << (round(n * growth) - 1).bit_length() for var, n in sizes.items()}
    typical = if_valid({var: min(n, var.high) for var, n in powers_of_two.items()}, sizes)
    awkward = {var: max(n * 5 // 8 - 3, var.low) for var, n in typical.items()}
    return typical, if_valid(awkward, typical)
