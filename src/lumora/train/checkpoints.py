"""Trees of tensors in safetensors files.

Tensors lie under their dotted names. One entry of the metadata, `lumora`, holds JSON: the format's
version, how the tree is nested, and a checksum.
"""

import json
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

import lumora as lm
from lumora.errors import DTypeError
from lumora.formats import safetensors_layout
from lumora.graph import trees
from lumora.graph.dtypes import raw_bytes
from lumora.storage import atomic_write
from lumora.train.trees import map_named, map_tree, named_leaves

VERSION = 1
Place = str | os.PathLike[str]


def save(path: Place, tree: Any) -> None:
    """Write a tree of arrays and numbers. The file is replaced whole, or not at all."""
    arrays = map_named(_array, tree)
    write(path, arrays, map(named_leaves(arrays).get, order(arrays)))


def load(path: Place, like: Any = None) -> Any:
    """The tree that was saved, with dataclasses as dicts and named tuples as tuples.

    With `like`, the result is nested like it, and the file must have just its names, shapes and
    types. A safetensors file from elsewhere gives a flat dict, or fills `like` by its names.
    """
    return map_tree(lambda x: lm.asarray(np.array(x)), mapped(path, like))


def order(tree: Any) -> list[str]:
    return sorted(named_leaves(tree))


def write(path: Place, kinds: Any, values: Iterable[Any]) -> None:
    """`kinds` has an array of each leaf's shape and type. `values` come one by one, in `order`."""
    arrays = dict(sorted(named_leaves(kinds).items()))
    if "__metadata__" in arrays:
        raise lm.LumoraError("save: safetensors keeps the name '__metadata__' for itself")
    if Path(path).is_dir():
        raise lm.LumoraError(f"cannot write {path}: it is a folder, so name a file in it")
    nesting = _nesting(map_named(lambda name, _: name, kinds))

    def header(checksum: int) -> tuple[bytes, dict[str, int]]:
        record = json.dumps({"version": VERSION, "nesting": nesting, "checksum": checksum})
        return safetensors_layout.header(
            arrays, {"lumora": record + " " * (10 - len(str(checksum)))}
        )

    starts, checksum = header(0)[1], _checksum({}, nesting)
    with atomic_write(Path(path)) as temporary, temporary.open("wb") as file:
        for name, array in zip(arrays, values, strict=True):
            file.seek(starts[name])
            file.write(raw_bytes(array))
            checksum = _added(checksum, name, array)
        file.seek(0)
        file.write(header(checksum)[0])


def mapped(path: Place, like: Any = None, verify: bool = True) -> Any:
    """As `load`, with read-only views of the file. Only verifying reads all of it."""
    arrays, names = _read(path, verify)
    if like is not None:
        _check_fit(path, arrays, like)
        names = map_named(lambda name, _: name, like)
    return map_named(lambda _, name: arrays[name], names)


def _array(name: str, leaf: Any) -> Any:
    if isinstance(leaf, int | float):
        return np.asarray(lm.asarray(np.asarray(leaf)))
    if not hasattr(leaf, "shape"):
        raise DTypeError(f"{name!r} is a {type(leaf).__name__}, not an array or a number")
    return np.asarray(lm.asarray(leaf))


def _nesting(names: Any) -> Any:
    """A tree of names as JSON, which by itself would lose tuples and integer keys."""
    if names is None or (parts := trees.children(names)) is None:
        return names
    if isinstance(names, tuple | list):
        return {"tuple" if isinstance(names, tuple) else "list": list(map(_nesting, names))}
    keys = [key if isinstance(key, int) else str(key) for key in parts]
    return {"dict": list(map(_nesting, parts.values())), "keys": keys}


def _nested(nesting: Any) -> Any:
    if not isinstance(nesting, dict):
        return nesting
    if "dict" in nesting:
        return dict(zip(nesting["keys"], map(_nested, nesting["dict"]), strict=True))
    if "tuple" in nesting:
        return tuple(map(_nested, nesting["tuple"]))
    return list(map(_nested, nesting["list"]))


def _checksum(arrays: Mapping[str, Any], nesting: Any) -> int:
    total = zlib.crc32(json.dumps(nesting).encode())
    for name, array in sorted(arrays.items()):
        total = _added(total, name, array)
    return total


def _added(total: int, name: str, array: Any) -> int:
    total = zlib.crc32(json.dumps([name, array.dtype.name, array.shape]).encode(), total)
    return zlib.crc32(raw_bytes(array), total)


def _read(path: Place, verify: bool) -> tuple[dict[str, Any], Any]:
    """The arrays by name, and a tree of their names."""
    if not Path(path).is_file():
        raise lm.LumoraError(f"cannot read {path}: there is no such file")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            text = (file.metadata() or {}).get("lumora")
        record = None if text is None else json.loads(text)
        if record is not None and record["version"] > VERSION:
            found = f"format {record['version']}, and this Lumora reads up to {VERSION}"
            raise lm.LumoraError(f"{path} has {found}: upgrade Lumora")
        arrays = dict(sorted(safetensors_layout.views(np.memmap(path, np.uint8, mode="r")).items()))
        if record is None:
            return arrays, {name: name for name in arrays}
        if verify and record["checksum"] != _checksum(arrays, record["nesting"]):
            raise ValueError("its checksum does not match")
        return arrays, _nested(record["nesting"])
    except OSError as error:
        raise lm.LumoraError(f"cannot read {path}: {error}") from error
    except (safetensors.SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        problem = f"is damaged, or is no safetensors file ({error})"
        raise lm.LumoraError(f"{path} {problem}: use another copy") from error


def _check_fit(path: Place, arrays: dict[str, Any], like: Any) -> None:
    def kinds(leaves: dict[str, Any]) -> dict[str, str]:
        found = {name: _array(name, leaf) for name, leaf in leaves.items()}
        return {name: f"{x.dtype}{list(x.shape)}" for name, x in found.items()}

    held, wanted = kinds(arrays), kinds(named_leaves(like))
    if differing := [name for name in wanted | held if held.get(name) != wanted.get(name)]:
        name, more = differing[0], f" ({len(differing) - 1} more differ)" * (len(differing) > 1)
        raise lm.LumoraError(
            f"{path} does not fit: {name!r} is {held.get(name, 'absent')} in the file, "
            f"but {wanted.get(name, 'absent')} here{more}"
        )
