"""Writing compiled functions to one file, with their weights, states and tuning records."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lumora.errors import LumoraError, ShapeError
from lumora.formats.archive import container, validation
from lumora.formats.archive.encoding import GraphEncoder
from lumora.formats.archive.tracing import Exportable, TracedProgram, without_buckets
from lumora.formats.archive.validation import MAX_MANIFEST_BYTES, MAX_SIDE_BYTES
from lumora.graph.dtypes import Array
from lumora.records import transfer
from lumora.runtime.garbage import with_less_garbage_collection


@with_less_garbage_collection
def save(
    path: str | os.PathLike[str],
    programs: Mapping[str, Exportable],
    *,
    kind: str = "function",
    files: Mapping[str, bytes] | None = None,
    settings: Mapping[str, Any] | None = None,
    weights: Mapping[str, Array] | None = None,
    tuned: Sequence[Exportable] = (),
) -> None:
    """Write `programs`, by name, to a `.lumora` file.

    The side `files`, the `settings` and the named `weights` are for the loader of this `kind`.
    That loader traces the `tuned` programs itself, so only their tuning records are stored.
    """
    target, encoder, files = Path(path).expanduser(), GraphEncoder(), files or {}
    if target.is_dir():
        raise LumoraError(f"{target} is a folder: name a file, such as model.lumora")
    if sum(map(len, files.values())) > MAX_SIDE_BYTES:
        raise LumoraError(f"a file holds {MAX_SIDE_BYTES:,} bytes of side files: shorten them")
    weight_names = encoder.add_weights(weights or {})
    record_keys = {key for program in tuned for key in TracedProgram(program).collect_records()}
    encoded = {name: _encode_program(x, encoder, record_keys) for name, x in programs.items()}
    manifest = {
        "kind": kind,
        "settings": dict(settings or {}),
        "programs": encoded,
        "state_names": {},  # Unused, but readers of version 1 may require it.
        "states": encoder.states,
        "weight_names": weight_names,
        "records": transfer.select("winners", record_keys),
    }
    blobs = {"manifest": json.dumps(manifest, separators=(",", ":"), default=int).encode()}
    if len(blobs["manifest"]) > MAX_MANIFEST_BYTES:
        raise LumoraError(f"a file holds {MAX_MANIFEST_BYTES:,} bytes of graphs: use lm.scan")
    for name, content in files.items():
        if not validation.SIDE_FILE_NAME.fullmatch(name):
            raise LumoraError(f"a file cannot hold a side file that is named {name!r}")
        blobs[f"files/{name}"] = content
    arrays = {name: np.frombuffer(content, np.uint8) for name, content in blobs.items()}
    container.write(target, encoder.tensors | arrays)


def _encode_program(program: Exportable, encoder: GraphEncoder, record_keys: set[str]) -> Any:
    """Trace, check and tune a program, and return its JSON. This adds to `record_keys`."""
    from lumora.formats.archive.batching import batch_refusal  # Loading a file starts without it.

    traced = TracedProgram(program)
    validation.check_dim_names(traced.dims)
    validation.check_array_sizes(x.graph for x in traced.variants)
    interface = traced.interface()
    if (batch := interface.batch) is not None:
        if batch not in traced.dims:
            known = ", ".join(traced.dims) or "none: compile it with dynamic={0: {0: lm.Dim(...)}}"
            problem = f"batch must name one of the function's Dims, not {batch!r}"
            raise LumoraError(f"{problem} ({known})")
        if refusal := batch_refusal(interface, traced.variants):
            if not (program.is_imported and traced.dims[batch].buckets):
                raise ShapeError(refusal)
            # An importer folds constants in a bucket of one size, which may defeat the proof.
            return _encode_program(without_buckets(program, batch), encoder, record_keys)
    record_keys |= traced.collect_records()  # After the checks, so that a refusal comes at once.
    return {
        "dims": {name: [dim.max, dim.buckets] for name, dim in traced.dims.items()},
        "batch": batch,
        "seed": interface.seed,
        "inputs": {name: x.size or [x.dtype.name, x.shape] for name, x in interface.inputs.items()},
        "parameters": interface.parameters,
        "results": interface.results,
        "variants": [
            {"sample": {var.name: n for var, n in sample.items()}, "graph": encoder.encode(graph)}
            for graph, sample in traced.variants
        ],
    }
