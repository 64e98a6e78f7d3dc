"""Finds each weight of a definition in the checkpoint.

Transformers renames, splits and stacks tensors as it loads them. So it loads the checkpoint once,
and each of its parameters is looked up there by its values. One that is not found is copied,
and so is a float32 matrix that 16 bits hold exactly, as Whisper's are: a step then reads less.
"""

from collections import defaultdict
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open

from lumora import formats
from lumora.errors import LumoraError
from lumora.models.checkpoints.weights import Weights
from lumora.models.importing.definition import Definition, NotImportableError
from lumora.models.importing.tracing import building
from lumora.models.importing.tracing.recorder import parameter_of
from lumora.models.kinds import ModelKind
from lumora.models.layers.config import HEAD
from lumora.models.source import Source

_FINGERPRINT = 16  # Leading values, which tell nearly all tensors of one shape apart.


def match_weights(
    source: Source, kind: ModelKind, definition: Definition, stored: Weights, path: Path
) -> None:
    """Writes to `path` each weight's name in the checkpoint, or else a copy of its values."""
    with building.quietly():
        tensors = _read_checkpoint(source)
        by_fingerprint = defaultdict[Any, list[str]](list)
        for name, x in tensors.items():
            if x.dtype in (torch.float32, torch.float16, torch.bfloat16):
                by_fingerprint[_fingerprint(x)].append(name)
        parameters, missing = _load(source, kind, tensors)
    matrices = {op.weight for op in definition.ops if op.kind != "weight"}
    head, is_narrowed = definition.settings.get("head"), False
    places, copied, copies = {}, {}, dict[Any, NDArray[Any]]()
    for name, shape in definition.shapes.items():
        own, is_transposed = parameter_of(head if head and name == HEAD else name)
        if own in missing:
            remedy = "take the weights and config.json from the same model"
            raise LumoraError(
                f"{source.name} lacks the tensor {own}, or has it in another shape: {remedy}"
            )
        values = _to_numpy(parameters[own])
        candidates = sorted(by_fingerprint[_fingerprint(parameters[own])], key=lambda x: x != own)
        found = next(
            (x for x in candidates if _are_equal(stored.view(x, values.shape), values)), None
        )
        narrow = _exact_narrow_type(values) if name in matrices else None
        if found and not narrow and not (is_transposed and values.ndim > 2):
            places[name] = found, is_transposed
        else:  # Tied weights share one copy.
            key = values.ctypes.data, values.shape, is_transposed
            if key not in copies:
                oriented = values.mT if is_transposed else values
                copies[key] = np.ascontiguousarray(oriented, narrow).reshape(shape)
            copied[name], is_narrowed = copies[key], is_narrowed or bool(narrow)
    settings = {"stored": places, "is_narrowed": is_narrowed}
    formats.save(path, {}, kind="weights", settings=settings, weights=copied)


def _read_checkpoint(source: Source) -> dict[str, torch.Tensor]:
    """Transformers is given tensors, and no folder, so that it reads no other file."""
    tensors = dict[str, torch.Tensor]()
    for path, indexed in source.weight_files().items():
        with safe_open(path, "pt") as file:
            tensors |= {name: file.get_tensor(name) for name in indexed or file.keys()}
    return tensors


def _load(
    source: Source, kind: ModelKind, tensors: dict[str, Any]
) -> tuple[dict[str, Any], set[str]]:
    """The model's parameters, and the names of those that the checkpoint did not give."""
    types = {x.dtype for x in tensors.values() if x.is_floating_point()}
    config = building.read_config(source.folder)
    model, report = building.model_class(config, kind).from_pretrained(
        None,
        config=config,
        state_dict=dict(tensors),
        dtype=types.pop() if len(types) == 1 else torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **building.PLAIN_KERNELS,
    )
    parameters = model.state_dict()
    # The trace took integers as constants, from a model that had not loaded any.
    for name, x in building.without_weights(source.folder, kind).state_dict().items():
        is_constant = not x.is_floating_point() and not name.endswith("num_batches_tracked")
        if is_constant and (x.is_meta or not torch.equal(x, parameters[name])):
            raise NotImportableError(f"its weight {name} holds integers")
    missing = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    untrained = {parameters[name].data_ptr() for name in missing if name in parameters}
    return parameters, {name for name, x in parameters.items() if x.data_ptr() in untrained}


def _exact_narrow_type(x: NDArray[Any]) -> Any:
    """A 16-bit type that holds every value of a float32 array, or None."""
    with np.errstate(over="ignore"):
        for dtype in (ml_dtypes.bfloat16, np.float16) if x.dtype == np.float32 else ():
            parts = x.flat[:_FINGERPRINT], x  # The first few values rule most out.
            if all(np.array_equal(part.astype(dtype).astype(np.float32), part) for part in parts):
                return dtype
    return None


def _fingerprint(x: torch.Tensor) -> tuple[Any, ...]:
    return x.shape, x.flatten()[:_FINGERPRINT].float().numpy().tobytes()


def _to_numpy(x: torch.Tensor) -> NDArray[Any]:
    if x.dtype == torch.bfloat16:
        return x.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return x.numpy()


def _are_equal(stored: NDArray[Any], loaded: NDArray[Any]) -> bool:
    """Bits are compared, since that is far quicker for narrow types, and NaN equals itself."""
    bits = f"u{loaded.itemsize}"
    return np.array_equal(stored.astype(loaded.dtype, copy=False).view(bits), loaded.view(bits))
