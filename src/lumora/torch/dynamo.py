"""The back end that `torch.compile` calls.

AOTAutograd turns Dynamo's graph into functional ATen operations, `partition` splits those into a
forward and a backward graph, and a `GraphExecutor` runs each.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.schemas import PlainTensorMeta
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._guards import TracingContext

from lumora.errors import LumoraError
from lumora.torch.decompositions import corrected_kernels, decompositions
from lumora.torch.direct_call import is_plain_tensor
from lumora.torch.executor import GraphExecutor
from lumora.torch.freezing import FreezingExecutor
from lumora.torch.partition import partition
from lumora.torch.segment import collected_reports
from lumora.torch.substitution import hide_own_frames, substitute_in_dynamo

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

    unwrapped: list[Callable[..., Any]] = []

    def build_inference(module: torch.fx.GraphModule, _: Sequence[Any]) -> Any:
        executor = GraphExecutor(module, settings, fallback)
        function = FreezingExecutor(executor, _mutated_inputs()) if freezing else executor
        if _needs_no_wrapper(graph, example_inputs, executor):
            unwrapped.append(function.__call__)
        return make_boxed_func(function)

    compiler = aot_autograd(
        fw_compiler=build,
        inference_compiler=build_inference,
        partition_fn=partition,
        decompositions=decompositions(),
    )
    hide_own_frames(graph)
    with corrected_kernels():
        wrapped = compiler(graph, example_inputs)
    return unwrapped[0] if unwrapped else wrapped


# `torch.compile` imports its back end before it traces anything.
substitute_in_dynamo(backend)


def _needs_no_wrapper(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], executor: GraphExecutor
) -> bool:
    """Whether AOTAutograd's runtime wrappers would only pass this inference graph's values on.

    They cost more than a small program does. Their jobs are to add and merge inputs, unpack tensor
    subclasses, apply mutations, remake views, mark dynamic results, and set the gradient mode.
    """
    metadata: Any = TracingContext.get().fw_metadata
    has_same_inputs = (
        len(executor.inputs) == len(example_inputs)
        and all(is_plain_tensor(x) or isinstance(x, int | torch.SymInt) for x in example_inputs)
        and not any(True for _ in chain(graph.parameters(), graph.buffers()))
    )
    has_same_outputs = (
        len(executor.result) == metadata.num_outputs
        and all(isinstance(x, PlainTensorMeta) for x in metadata.subclass_fw_graph_out_meta)
        and not (metadata.num_outputs_aliased or metadata.dynamic_outputs)
    )
    has_effects = _mutated_inputs() or metadata.tokens or metadata.grad_enabled_mutation is not None
    return executor.is_one_launch and has_same_inputs and has_same_outputs and not has_effects


def _mutated_inputs() -> set[int]:
    """The positions of the inputs that the graph being compiled updates. Tokens come first."""
    metadata: Any = TracingContext.get().fw_metadata
    inputs = enumerate(metadata.input_info, start=len(metadata.tokens))
    return {i for i, x in inputs if x.mutates_data or x.mutates_metadata}


def _undonate_saved_tensors() -> None:
    """Lumora never overwrites a saved tensor, and donated ones would forbid `retain_graph`."""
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
