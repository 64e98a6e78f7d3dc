"""Saving and loading trees of tensors as safetensors files.

Each tensor is stored under its dotted name. One metadata entry, `lumora`, holds JSON with the
format's version, the tree's nesting and a checksum.
"""

import json
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import lumora as lm
from lumora.errors import DTypeError
from lumora.formats import read_safetensors, write_safetensors
from lumora.graph import raw_bytes, trees
from lumora.train.trees import map_named, map_tree, named_leaves

_VERSION = 1
_CRC_DIGITS = 10  # Of the largest CRC-32.
PathLike = str | os.PathLike[str]


def save(path: PathLike, tree: Any) -> None:
    """Write a tree of arrays and numbers. The file is replaced whole, or not at all."""
    arrays = map_named(_to_array, tree)
    stream_checkpoint(path, arrays, _by_name(arrays).values())


def load(path: PathLike, like: Any = None) -> Any:
    """The tree that was saved, with dataclasses as dicts and named tuples as tuples.

    With `like`, the result is nested like it, and the file must have exactly its names, shapes and
    types. A safetensors file from another library gives a flat dict, or fills `like` by name.
    """
    return map_tree(lambda x: lm.asarray(np.array(x)), map_checkpoint(path, like))


def stream_checkpoint(path: PathLike, like: Any, values: Iterable[Any]) -> None:
    """As `save`, one tensor at a time.

    The arrays in `like` give only shapes and types. `values` come in the order of their names.
    """
    arrays = _by_name(like)
    if "__metadata__" in arrays:
        raise lm.LumoraError("save: safetensors keeps the name '__metadata__' for itself")
    if Path(path).is_dir():
        raise lm.LumoraError(f"cannot write {path}: it is a folder, so name a file in it")
    nesting = _encode_nesting(map_named(lambda name, _: name, like))
    checksum = _checksum({}, nesting)

    def checksummed() -> Iterator[Any]:
        nonlocal checksum
        for name, array in zip(arrays, values, strict=True):
            checksum = _extend_checksum(checksum, name, array)
            yield array

    def metadata() -> dict[str, str]:
        # The header is written before the checksum is known, so its length must not depend on it.
        record = json.dumps({"version": _VERSION, "nesting": nesting, "checksum": checksum})
        return {"lumora": record + " " * (_CRC_DIGITS - len(str(checksum)))}

    write_safetensors(Path(path), arrays, metadata(), values=checksummed(), final_metadata=metadata)


def map_checkpoint(path: PathLike, like: Any = None, verify: bool = True) -> Any:
    """As `load`, with read-only views of the mapped file. Only `verify` reads all of it."""
    arrays, names = _read(Path(path), verify)
    if like is not None:
        _check_match(path, arrays, named_leaves(like))
        names = map_named(lambda name, _: name, like)
    return map_tree(lambda name: arrays[name], names)


def _read(path: Path, verify: bool) -> tuple[dict[str, Any], Any]:
    """The arrays by name, and a tree of their names."""
    if not path.is_file():
        raise lm.LumoraError(f"cannot read {path}: there is no such file")
    try:
        file = read_safetensors(path)
        record = json.loads(file.metadata.get("lumora", "null"))
        if record is not None and record["version"] > _VERSION:
            found = f"format {record['version']}, and this Lumora reads up to {_VERSION}"
            raise lm.LumoraError(f"{path} has {found}: upgrade Lumora")
        arrays = {name: file.tensors[name].array() for name in sorted(file.tensors)}
        if record is None:
            return arrays, {name: name for name in arrays}
        if verify and record["checksum"] != _checksum(arrays, record["nesting"]):
            raise ValueError("its checksum does not match")
        return arrays, _decode_nesting(record["nesting"])
    except OSError as error:
        raise lm.LumoraError(f"cannot read {path}: {error}") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        problem = f"is damaged, or is no safetensors file ({error})"
        raise lm.LumoraError(f"{path} {problem}: use another copy") from error


def _check_match(path: PathLike, stored: dict[str, Any], expected: dict[str, Any]) -> None:
    def describe(leaves: dict[str, Any], name: str) -> str:
        if name not in leaves:
            return "absent"
        array = _to_array(name, leaves[name])
        return f"{array.dtype}{list(array.shape)}"

    differing = [x for x in expected | stored if describe(stored, x) != describe(expected, x)]
    if differing:
        name, *others = differing
        more = f" ({len(others)} more differ)" if others else ""
        raise lm.LumoraError(
            f"{path} does not fit: {name!r} is {describe(stored, name)} in the file, "
            f"but {describe(expected, name)} here{more}"
        )


def _by_name(tree: Any) -> dict[str, Any]:
    return dict(sorted(named_leaves(tree).items()))


def _to_array(name: str, leaf: Any) -> Any:
    if isinstance(leaf, int | float):
        leaf = np.asarray(leaf)  # Python's numbers keep all 64 bits.
    if not hasattr(leaf, "shape"):
        raise DTypeError(f"{name!r} is a {type(leaf).__name__}, not an array or a number")
    return np.asarray(lm.asarray(leaf))


def _encode_nesting(names: Any) -> Any:
    """A tree of names as JSON, which by itself would lose tuples and integer keys."""
    if names is None or (children := trees.children(names)) is None:
        return names
    values = [_encode_nesting(child) for child in children.values()]
    if isinstance(names, tuple | list):
        return {"tuple" if isinstance(names, tuple) else "list": values}
    return {"dict": values, "keys": [key if isinstance(key, int) else str(key) for key in children]}


def _decode_nesting(nesting: Any) -> Any:
    if not isinstance(nesting, dict):
        return nesting
    if "dict" in nesting:
        return dict(zip(nesting["keys"], map(_decode_nesting, nesting["dict"]), strict=True))
    if "tuple" in nesting:
        return tuple(map(_decode_nesting, nesting["tuple"]))
    return list(map(_decode_nesting, nesting["list"]))


def _checksum(arrays: dict[str, Any], nesting: Any) -> int:
    checksum = zlib.crc32(json.dumps(nesting).encode())
    for name, array in arrays.items():
        checksum = _extend_checksum(checksum, name, array)
    return checksum


def _extend_checksum(checksum: int, name: str, array: Any) -> int:
    checksum = zlib.crc32(json.dumps([name, array.dtype.name, array.shape]).encode(), checksum)
    return zlib.crc32(raw_bytes(array), checksum)
