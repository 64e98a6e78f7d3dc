"""Matrices that are converted once, into one file in the cache, and mapped from there."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from math import prod
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from lumora.errors import LumoraError
from lumora.models.layers.config import HEAD
from lumora.models.layers.quantized import BLOCK, Layout, Planes, Quantized
from lumora.models.quantization.rounding import round_blocks
from lumora.storage import SourceArray, derived_weights, release_pages

BITS = {"q8": 8, "q4": 4}
_FORMAT_VERSION = 1  # Raise it whenever the file's layout or the rounding changes.
_WEIGHTS_AT_ONCE = 4096 * BLOCK  # So that the temporaries of rounding fit a processor's cache.


def quantize_weights(weights: Mapping[str, NDArray[Any]], width: str) -> dict[str, Quantized]:
    """The quantised form of each matrix in `weights` whose rows are whole blocks."""
    tied = defaultdict[int, list[str]](list)  # Tied matrices start at one address.
    for name, x in weights.items():
        if x.ndim == 2 and x.shape[1] % BLOCK == 0:
            tied[x.ctypes.data].append(name)
    # The head's errors go straight into the logits, so it keeps 8 bits.
    bits = {names[0]: 8 if HEAD in names else BITS[width] for names in tied.values()}

    def rounded_chunks(name: str) -> Iterator[Planes]:
        flat = weights[name].reshape(-1)
        for start in range(0, flat.size, _WEIGHTS_AT_ONCE):
            chunk = flat[start : start + _WEIGHTS_AT_ONCE]
            codes, scales = round_blocks(chunk, bits[name])
            release_pages(chunk)
            if not np.isfinite(scales).all():
                raise LumoraError(
                    f"{name} holds a weight that is not finite, or too large to quantise: "
                    "check the weight files, or leave quantize out"
                )
            yield {"codes": codes, "scales": scales}

    layouts = {name: Quantized.layout(weights[name].shape, bits[name]) for name in bits}
    key = _FORMAT_VERSION, [(name, weights[name].shape, bits[name]) for name in bits]
    planes = cached_planes(key, [weights[name] for name in bits], layouts, rounded_chunks)
    matrices = {name: Quantized(**x) for name, x in planes.items()}
    return {name: matrices[names[0]] for names in tied.values() for name in names}


def cached_planes(
    key: object,
    inputs: list[NDArray[Any]],
    layouts: Mapping[str, Layout],
    convert: Callable[[str], Iterable[Planes]],
) -> dict[str, Planes]:
    """The planes of each matrix in `layouts`, from the cache's entry for `key` and `inputs`.

    If there is no entry yet, `convert(name)` gives a matrix's planes, a chunk at a time.
    """
    if not layouts:
        return {}

    def write(file: BinaryIO) -> None:
        for name in layouts:
            # The codes are written as they come. The small planes that follow them are held back.
            held_back = defaultdict[str, list[bytes]](list)
            for chunk in convert(name):
                (_, codes), *factors = chunk.items()
                file.write(codes.tobytes())
                for part, x in factors:
                    held_back[part].append(x.tobytes())
            for plane in held_back.values():
                file.writelines(plane)

    raw = derived_weights("quantized", key, [SourceArray(x) for x in inputs], write)
    planes = defaultdict[str, Planes](dict)
    for name, layout in layouts.items():
        for part, (shape, dtype) in layout.items():
            nbytes = prod(shape) * dtype.itemsize
            planes[name][part], raw = raw[:nbytes].view(dtype).reshape(shape), raw[nbytes:]
    return dict(planes)
