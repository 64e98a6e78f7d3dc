"""Traces a Transformers model, without its weights, and writes its `Definition` to a file.

The model first runs on random numbers, once as Transformers would and once with the library's
attention, and both must agree. The second run lists the library's operations. Their results are
then inputs of the trace, and their operands are its outputs.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch

import lumora as lm
from lumora import formats
from lumora.errors import LumoraError
from lumora.graph import Graph, trace
from lumora.models.checkpoints.settings import Settings
from lumora.models.importing.decoder import ImportedConfig
from lumora.models.importing.definition import PROGRAM, Definition, NotImportableError
from lumora.models.importing.tracing import building, recorder
from lumora.models.importing.tracing.attention import ProbedAttention, TracedAttention
from lumora.models.importing.tracing.calls import ModelCall
from lumora.models.importing.tracing.recorder import Recorder
from lumora.models.kinds import ModelKind
from lumora.models.layers.config import HEAD
from lumora.torch import to_function

_PROBE_STD = 2.0  # Large enough that soft-capping of attention scores changes the result.
_TOLERANCE = 1e-3  # Relative to a tensor's largest value. The two runs round differently.


def trace_definition(
    folder: Path, kind: ModelKind, image_size: tuple[int, int] | None, path: Path
) -> None:
    with building.quietly():
        torch.manual_seed(0)
        call = ModelCall(building.without_weights(folder, kind), kind, image_size)
        probed = _checked_probe(call) if call.generates else _probe(call, "eager")
        graph = _trace(call, probed)
    definition = Definition(graph, Settings(folder, _settings(call, probed)))
    if call.generates:
        ImportedConfig(definition).prove_incremental()
    settings = {PROGRAM: definition.settings.values}
    formats.save(path, {PROGRAM: definition.exportable()}, kind=PROGRAM, settings=settings)


def _probe(call: ModelCall, attention: str) -> Recorder:
    """Runs the model on the same random numbers each time."""
    building.use_kernels(call.model, attention=attention, experts=recorder.NAME)
    random = torch.Generator().manual_seed(0)
    run = Recorder(
        call.model, lambda shape: _PROBE_STD * torch.randn(shape, generator=random), call.dims
    )
    run.attention = ProbedAttention(call.length, call.limit) if call.generates else None
    run.run(partial(call, call.inputs))
    return run


def _checked_probe(call: ModelCall) -> Recorder:
    gives_positions, call.gives_positions = call.gives_positions, False
    if not call.model._supports_attention_backend and not call.model._can_set_attn_implementation():
        raise NotImportableError("its attention cannot be replaced")
    expected = _probe(call, "eager")
    # A model may number its positions in its own way. It then agrees only without ours.
    for with_positions in (True, False) if gives_positions else (False,):
        call.gives_positions = with_positions
        probed = _probe(call, recorder.NAME)
        if not any(x.fields["kind"] == "attention" for x in probed.ops):
            raise NotImportableError("it has no attention that can be replaced")
        if _agree(expected, probed):
            return probed
    raise NotImportableError("its attention computes something other than the library's")


def _agree(expected: Recorder, found: Recorder) -> bool:
    """Whether every operation with a weight had the same operands in both runs."""
    a, b = (
        [y.float() for x in run.ops if "weight" in x.fields for y in x.operands]
        for run in (expected, found)
    )
    return len(a) == len(b) and all(
        x.shape == y.shape
        and bool(((x - y).abs().nan_to_num() <= _TOLERANCE * x.nan_to_num().abs().max()).all())
        for x, y in zip(a, b, strict=True)
    )


def _trace(call: ModelCall, probed: Recorder) -> Graph:
    def with_placeholders(*tensors: torch.Tensor) -> list[torch.Tensor]:
        results = iter(tensors[len(call.inputs) :])
        run = Recorder(call.model, lambda shape: next(results), call.dims)
        run.attention = TracedAttention(probed.ops)
        output = run.run(partial(call, dict(zip(call.inputs, tensors, strict=False))))
        if [x.fields for x in run.ops] != [x.fields for x in probed.ops]:
            raise LumoraError("it runs other layers when it is traced")
        return [output, *(operand for x in run.ops for operand in x.operands)]

    examples = [*call.inputs.values(), *(x.result for x in probed.ops)]
    dims = {size: lm.Dim(name, max=bound, buckets=()) for size, (name, bound) in call.dims.items()}
    dynamic = [{i: dims[n] for i, n in enumerate(x.shape) if n in dims} for x in examples]
    graphs: list[Graph] = []
    try:
        function = to_function(
            with_placeholders, examples, {size: dim.max for size, dim in dims.items()}
        )

        def keep_graph(inputs: list[lm.Tensor]) -> None:
            graphs.append(trace(function, inputs))

        compiled = lm.compile(keep_graph, dynamic={"inputs": dynamic}, device="reference")
        compiled.prepare([x.numpy() for x in examples])
    except LumoraError as error:
        raise NotImportableError(str(error)) from error
    if graphs[0].data_sizes:
        raise NotImportableError("it has sizes that depend on its data")
    return graphs[0]


def _settings(call: ModelCall, probed: Recorder) -> dict[str, Any]:
    ops, shapes = [x.fields for x in probed.ops], dict(probed.shapes)
    settings = {"model_type": call.model.config.model_type, "inputs": list(call.inputs), "ops": ops}
    products = [x for x in ops if x["kind"] == "linear"]
    if call.generates and products:
        # The library knows the last product by this name, whatever the checkpoint calls it.
        settings["head"] = own = products[-1]["weight"]
        if own != HEAD and HEAD in shapes:
            raise NotImportableError("its logits do not come from one last linear layer")
        products[-1]["weight"], shapes[HEAD] = HEAD, shapes[own]
    return settings | {"weights": shapes, "vocab_size": getattr(call, "vocab_size", None)}
