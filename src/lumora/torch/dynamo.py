"""What Dynamo calls. AOTAutograd makes a functional graph of ATen operations for Lumora to run."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._guards import TracingContext

from lumora.errors import LumoraError
from lumora.torch.aten import TABLE
from lumora.torch.foreach import foreach_decompositions
from lumora.torch.halves import for_halves
from lumora.torch.partition import partition
from lumora.torch.program import Program
from lumora.torch.segment import collected_reports

_SETTINGS = ("device", "search", "threads")


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's own, for whatever the table lacks. Some beyond Core ATen's keep the table short."""
    known = {**decomposition_table, **core_aten_decompositions(), **foreach_decompositions()}
    return {op: for_halves(op, rule) for op, rule in known.items() if str(op) not in TABLE}


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are `device`, `search` and `threads`, as in `lumora.compile`, and `fallback`."""
    if mode not in (None, "default"):
        raise LumoraError(f'there is no mode {mode!r}: give options={{"search": seconds}}')
    settings = dict(options or {})
    fallback = bool(settings.pop("fallback", False))
    if unknown := [name for name in settings if name not in _SETTINGS]:
        known = ", ".join([*_SETTINGS, "fallback"])
        raise LumoraError(f"there is no option {unknown[0]!r}: choose from {known}")

    def build(module: torch.fx.GraphModule, _: Sequence[Any]) -> Any:
        _keep_saved_tensors()
        return make_boxed_func(Program(module, settings, fallback))

    compiler = aot_autograd(
        fw_compiler=build, partition_fn=partition, decompositions=decompositions()
    )
    return compiler(graph, example_inputs)


def _keep_saved_tensors() -> None:
    """Lumora overwrites none, so PyTorch has no cause to refuse `retain_graph`."""
    facts = getattr(TracingContext.try_get(), "fw_metadata", None)
    if donated := getattr(facts, "bw_donated_idxs", None):
        donated.clear()


def reports(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
    """Call a compiled model, and give the report of each program of Lumora's that ran."""
    found: list[Any] = []
    token = collected_reports.set(found)
    try:
        model(*args, **kwargs)
    finally:
        collected_reports.reset(token)
    return found
