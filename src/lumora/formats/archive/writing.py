"""Writing compiled functions, with all that they hold, to one file."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from inspect import Parameter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lumora.errors import LumoraError, ShapeError
from lumora.formats.archive import container, nesting
from lumora.formats.archive.buckets import Example, with_one_bucket
from lumora.formats.archive.encoding import Encoder
from lumora.formats.archive.function import Port, batch_refusal
from lumora.formats.archive.limits import check_arrays, check_dims
from lumora.formats.archive.reading import (
    FILE_NAME,
    MOST_MANIFEST_BYTES,
    MOST_SIDE_BYTES,
    output_ports,
)
from lumora.graph import dtypes
from lumora.graph.tensor import State
from lumora.records.transfer import winners_of
from lumora.runtime.garbage import with_less_garbage_collection
from lumora.runtime.signature import ArrayType, Dim


class Exportable(NamedTuple):
    """A compiled function with example arguments.

    `batch` names the `Dim` along which rows are independent. `inputs` and `outputs` name the flat
    arrays, in place of the names of the parameters and the keys; such inputs are also given flat.
    """

    compiled: Any
    args: Sequence[Any]
    batch: str | None = None
    inputs: Sequence[str] | None = None
    outputs: Sequence[str] | None = None
    kwargs: Mapping[str, Any] | None = None
    search: float = 0  # Seconds to tune it for, over all its buckets, before it is written.
    # One graph defines an imported model for all sizes, so its buckets only change its speed.
    is_imported: bool = False


@with_less_garbage_collection
def save(
    path: str | os.PathLike[str],
    programs: Mapping[str, Exportable],
    *,
    kind: str = "function",
    files: Mapping[str, bytes] | None = None,
    settings: Mapping[str, Any] | None = None,
    states: Mapping[str, State] | None = None,
    weights: Mapping[str, dtypes.Array] | None = None,
    tuned: Sequence[Exportable] = (),
) -> None:
    """`files`, `settings`, and the named `states` and `weights` are for whoever loads this `kind`.

    Of the `tuned` programs, which that loader traces again, only the tuning records are stored.
    """
    target, encoder, regions = Path(path).expanduser(), Encoder(), set[str]()
    if target.is_dir():
        raise LumoraError(f"{target} is a folder: name a file, such as model.lumora")
    if sum(map(len, (files or {}).values())) > MOST_SIDE_BYTES:
        raise LumoraError(f"a file holds {MOST_SIDE_BYTES:,} bytes of side files: shorten them")
    weight_names = encoder.named(weights or {})
    for program in tuned:
        example = Example(program.compiled, program.args, program.kwargs or {})
        example.variants()
        regions |= example.tuned_regions
    described = {name: _describe(x, encoder, regions) for name, x in programs.items()}
    manifest = {
        "kind": kind,
        "settings": dict(settings or {}),
        "programs": described,
        "state_names": {name: encoder.state(state) for name, state in (states or {}).items()},
        "states": encoder.states,
        "weight_names": weight_names,
        "records": winners_of(regions),
    }
    texts = {"manifest": json.dumps(manifest, separators=(",", ":"), default=int).encode()}
    if len(texts["manifest"]) > MOST_MANIFEST_BYTES:
        raise LumoraError(f"a file holds {MOST_MANIFEST_BYTES:,} bytes of graphs: use lm.scan")
    for name, content in (files or {}).items():
        if not FILE_NAME.fullmatch(name):
            raise LumoraError(f"a file cannot hold a side file that is named {name!r}")
        texts[f"files/{name}"] = content
    arrays = {name: np.frombuffer(content, np.uint8) for name, content in texts.items()}
    container.write(target, encoder.tensors | arrays)


def _describe(program: Exportable, encoder: Encoder, regions: set[str]) -> dict[str, Any]:
    example = Example(program.compiled, program.args, program.kwargs or {})
    check_dims(example.dims)
    variants = example.variants()
    check_arrays(variants)
    parameters, inputs, results, names = named_ports(example, program)
    outputs = dict(zip(names, output_ports(variants), strict=True))
    batch = program.batch.name if isinstance(program.batch, Dim) else program.batch
    if batch is not None:
        if batch not in example.dims:
            known = ", ".join(example.dims) or "none: compile it with dynamic={0: {0: lm.Dim(...)}}"
            raise LumoraError(
                f"batch must name one of the function's Dims, not {batch!r} ({known})"
            )
        if refusal := batch_refusal(batch, inputs, outputs, variants):
            if not (program.is_imported and example.dims[batch].buckets):
                raise ShapeError(refusal)
            # An importer folds what it can in a bucket of one size, which may hide the rows.
            merged = with_one_bucket(program.compiled, batch)
            return _describe(program._replace(compiled=merged), encoder, regions)
    if program.search:  # After the checks, so that a refusal comes at once.
        variants = example.variants(program.search)
    regions |= example.tuned_regions
    return {
        "dims": {name: [dim.max, dim.buckets] for name, dim in example.dims.items()},
        "batch": batch,
        "inputs": {name: x.size or [x.dtype.name, x.shape] for name, x in inputs.items()},
        "parameters": parameters,
        "results": results,
        "variants": [
            {"sample": {var.name: n for var, n in sample.items()}, "graph": encoder.graph(graph)}
            for graph, sample in variants
        ],
    }


def named_ports(
    example: Example, program: Exportable
) -> tuple[Any, dict[str, Port], Any, list[str]]:
    """How the parameters nest and the inputs, and then how the results nest and their names."""
    parameters, inputs = _parameters(example, program.inputs)
    given = iter(program.outputs or ())
    results = nesting.describe(example.results, "", lambda name: next(given, name or "output"))
    try:
        names = [*nesting.ports(results)]
        taken = [name for nest in parameters.values() for name in nesting.ports(nest)]
    except ValueError as error:
        raise LumoraError(f"a file cannot hold this function: {error}") from error
    for listed in (names, taken):
        if len(set(listed)) < len(listed):
            raise LumoraError(f"the names {listed} are not all different: rename a key")
    return parameters, inputs, results, names


def _parameters(
    example: Example, names: Sequence[str] | None
) -> tuple[dict[str, Any], dict[str, Port]]:
    kinds, given, inputs = iter(example.kinds), iter(names or ()), dict[str, Port]()

    def leaf(name: str) -> Any:
        kind = next(kinds)
        if isinstance(kind, ArrayType):
            port = Port(kind.dtype, tuple(getattr(n, "name", n) for n in kind.shape))
        elif isinstance(kind[1], Dim):
            port = Port(dtypes.int64, (), kind[1].name)
        else:
            return {"fixed": repr(kind[1])}
        inputs[name := next(given, name)] = port
        return name

    parameters = {name: nesting.describe(part, name, leaf) for name, part in _spread(example)}
    return parameters if names is None else {name: name for name in inputs}, inputs


def _spread(example: Example) -> Iterator[tuple[str, Any]]:
    """Each of `*args` and `**kwargs` is a parameter of its own."""
    for name, structure in example.nesting.items():
        kind = example.bound.signature.parameters[name].kind
        if structure and kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            for key, part in zip(*structure[1:], strict=True):
                yield key if isinstance(key, str) else f"{name}_{key}", part
        else:
            yield name, structure
