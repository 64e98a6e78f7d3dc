"""The back end that `torch.compile` calls.

AOTAutograd turns Dynamo's graph into functional ATen operations, `partition` splits those into a
forward and a backward graph, and a `GraphExecutor` runs each.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._guards import TracingContext

from lumora.errors import LumoraError
from lumora.torch.decompositions import decompositions
from lumora.torch.executor import GraphExecutor
from lumora.torch.freezing import FreezingExecutor
from lumora.torch.partition import partition
from lumora.torch.segment import collected_reports

_COMPILE_OPTIONS = ("device", "search", "threads")
_AUTOTUNE_SECONDS = 30  # For each graph. Time spent in earlier runs counts towards it.
# A graph is always one launch, so there is no overhead for `reduce-overhead` to remove.
_MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {},
    "max-autotune": {"search": _AUTOTUNE_SECONDS},
    "max-autotune-no-cudagraphs": {"search": _AUTOTUNE_SECONDS},
}


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are `fallback`, `freezing`, `device`, `search` and `threads`.

    The last three are as in `lumora.compile`. The mode `max-autotune` searches for faster kernels.
    """
    if mode is not None and mode not in _MODES:
        raise LumoraError(f"there is no mode {mode!r}: choose from {', '.join(_MODES)}")
    settings = _MODES[mode or "default"] | dict(options or {})
    freezing = bool(settings.pop("freezing", False))
    fallback = bool(settings.pop("fallback", False))
    if unknown := [name for name in settings if name not in _COMPILE_OPTIONS]:
        known = ", ".join([*_COMPILE_OPTIONS, "fallback", "freezing"])
        raise LumoraError(f"there is no option {unknown[0]!r}: choose from {known}")

    def build(module: torch.fx.GraphModule, _: Sequence[Any]) -> Any:
        _undonate_saved_tensors()
        return make_boxed_func(GraphExecutor(module, settings, fallback))

    def build_frozen(module: torch.fx.GraphModule, _: Sequence[Any]) -> Any:
        executor = GraphExecutor(module, settings, fallback)
        return make_boxed_func(FreezingExecutor(executor, _mutated_inputs()))

    compiler = aot_autograd(
        fw_compiler=build,
        inference_compiler=build_frozen if freezing else build,
        partition_fn=partition,
        decompositions=decompositions(),
    )
    return compiler(graph, example_inputs)


def _mutated_inputs() -> set[int]:
    """The positions of the inputs that the graph being compiled updates. Tokens come first."""
    metadata: Any = TracingContext.get().fw_metadata
    inputs = enumerate(metadata.input_info, start=len(metadata.tokens))
    return {i for i, x in inputs if x.mutates_data or x.mutates_metadata}


def _undonate_saved_tensors() -> None:
    """Lumora overwrites no saved tensor. With none donated, PyTorch allows `retain_graph`."""
    metadata = getattr(TracingContext.try_get(), "fw_metadata", None)
    if donated := getattr(metadata, "bw_donated_idxs", None):
        donated.clear()


def reports(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
    """Calls a compiled model, and returns the report of each Lumora program that ran."""
    found: list[Any] = []
    token = collected_reports.set(found)
    try:
        model(*args, **kwargs)
    finally:
        collected_reports.reset(token)
    return found
