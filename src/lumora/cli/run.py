"""`lumora run`: one call of a model, from files of arrays to a file or a summary."""

import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Annotated, Any, NamedTuple

import numpy as np
from typer import Argument, BadParameter, Option

from lumora.cli import options
from lumora.cli.exported import exported_function, is_exported
from lumora.cli.output import note, write_table
from lumora.errors import LumoraError
from lumora.storage import atomic_write

_SHOWN = 6  # Values of each output in the summary.
# What NumPy and zipfile raise for a file that they cannot make sense of.
_DAMAGED = (ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error)


class _Callable(NamedTuple):
    inputs: Mapping[str, Any]
    required: Sequence[str]
    outputs: Sequence[str]
    call: Callable[[dict[str, Any]], Any]


def run(
    model: Annotated[Path, Argument(metavar="MODEL", help="A .lumora file or an ONNX file.")],
    inputs: Annotated[
        list[str] | None,
        Argument(
            metavar="[INPUT]...",
            help="NAME=FILE.npy, a FILE.npz of arrays by name, or a FILE.npy for the only input.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="An .npz, or an .npy for a single output."),
    ] = None,
    dim: Annotated[
        list[str] | None,
        Option(metavar="NAME=MAX", help="Bound a symbolic size, so that one program serves it."),
    ] = None,
    device: options.Device = "cpu",
    threads: options.Threads = None,
    search: options.Search = None,
) -> None:
    """Run a .lumora file or an ONNX model on arrays from .npy or .npz files."""
    dims = dict(map(bound, dim or ()))
    load = _load_exported if is_exported(model) else _load_onnx
    function = load(model, dims, device=device, threads=threads, search=search)
    if output is not None:
        _check_output(output, function.outputs)
    given: dict[str, Any] = {}
    for argument in inputs or ():
        for name, array in _read(argument, function.inputs, function.required).items():
            if name in given:
                raise LumoraError(f"the input {name!r} is given twice")
            given[name] = _restored(array, function.inputs.get(name))
    results = dict(_arrays(function.call(given).items()))
    if output is None:
        write_table([_summary(name, array) for name, array in results.items()], "<<<")
    else:
        _write(output, results)
        note(f"wrote {', '.join(results)} to {output}")


def _load_onnx(path: Path, dims: dict[str, int], **settings: Any) -> _Callable:
    if path.suffix.lower() == ".pt2":
        raise LumoraError(f"first export it, as in `lumora export {path} -o model.lumora`")
    from lumora import onnx  # An extra, and slow to import.

    model = onnx.load(path, dims=dims, **settings)
    required = [name for name, x in model.inputs.items() if x.is_required]
    return _Callable(model.inputs, required, model.output_names, model)


def _load_exported(path: Path, dims: dict[str, int], **settings: Any) -> _Callable:
    if dims:
        raise BadParameter("a .lumora file has its bounds already.", param_hint="--dim")
    if (function := exported_function(path, **settings)) is None:
        commands = "`lumora generate`, `lumora embed` or `lumora classify`"
        raise LumoraError(f"{path} holds one of the library's models: give it to {commands}")
    return _Callable(function.inputs, [*function.inputs], [*function.outputs], function.run)


def bound(text: str) -> tuple[str, int]:
    name, _, most = text.rpartition("=")
    if not name or not most.isdecimal() or int(most) < 1:
        raise BadParameter(f"{text!r} is not NAME=MAX, as in batch=8.", param_hint="--dim")
    return name, int(most)


def _check_output(path: Path, names: Sequence[str]) -> None:
    if path.suffix.lower() not in (".npy", ".npz") or path.is_dir():
        raise LumoraError(f"--output needs a file that ends in .npz or .npy, not {path}")
    if path.suffix.lower() == ".npy" and len(names) > 1:
        raise LumoraError(f"an .npy file cannot hold {', '.join(names)}: use an .npz file")
    for name in names if path.suffix.lower() == ".npz" else ():
        if ".." in name.replace("\\", "/").split("/"):  # Some unzippers would follow it.
            raise LumoraError(f"an .npz file cannot hold an array that is named {name!r}")


def _read(argument: str, declared: Mapping[str, Any], needed: Sequence[str]) -> dict[str, Any]:
    """The arrays that one argument names. Both an input's name and a path may hold a `=`."""
    name = max((x for x in declared if argument.startswith(f"{x}=")), key=len, default=None)
    if name is None and "=" in argument and not Path(argument).exists():
        name = argument.partition("=")[0]
    path = Path(argument if name is None else argument[len(name) + 1 :]).expanduser()
    found = _load(path)
    if isinstance(found, dict):
        if name is None:
            return found
        if name not in found and len(found) != 1:
            raise LumoraError(f"{path} has no array {name!r}: it has {', '.join(found)}")
        return {name: found[name] if name in found else next(iter(found.values()))}
    if name is None and len(needed) != 1:
        raise LumoraError(f"say which input {path} is, as NAME={path}: {', '.join(declared)}")
    return {needed[0] if name is None else name: found}


def _load(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            found = np.load(file, allow_pickle=False)
            return found if isinstance(found, np.ndarray) else {x: found[x] for x in found.files}
    except OSError as error:
        raise LumoraError(f"cannot read {path}: {error.strerror or error}") from error
    except _DAMAGED as error:
        problem = "is not a whole .npy or .npz file of numbers"
        raise LumoraError(f"{path} {problem}: write it with numpy.save or numpy.savez") from error


def _restored(array: Any, declared: Any) -> Any:
    """NumPy saves the types that are not its own, such as bfloat16, as bare bytes."""
    if declared is None or not isinstance(array, np.ndarray) or array.dtype.kind != "V":
        return array
    fits = not array.dtype.names and array.itemsize == declared.dtype.itemsize
    return array.view(declared.dtype) if fits and declared.dtype.isbuiltin != 1 else array


def _arrays(results: Sequence[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for name, result in results:
        if isinstance(result, list):
            yield from ((f"{name}.{i}", np.asarray(item)) for i, item in enumerate(result))
        elif result is not None:
            yield name, np.asarray(result)


def _summary(name: str, array: Any) -> list[str]:
    shown = [f"{x:.6g}" if isinstance(x, float) else str(x) for x in array.flat[:_SHOWN].tolist()]
    if array.size > _SHOWN:
        numbers = array.astype(np.float64)
        with np.errstate(all="ignore"):
            figures = f"min {numbers.min():.6g}, max {numbers.max():.6g}, mean {numbers.mean():.6g}"
        shown.append(f"... ({figures})")
    label = name if name.isprintable() else repr(name)
    return [label, f"{array.dtype}{list(array.shape)}", " ".join(shown)]


def _write(path: Path, arrays: Mapping[str, Any]) -> None:
    # A file cannot name a type that is not NumPy's own, and float32 holds each of them exactly.
    arrays = {k: x if x.dtype.isbuiltin == 1 else x.astype(np.float32) for k, x in arrays.items()}
    with atomic_write(path.absolute()) as new, new.open("wb") as file:
        if path.suffix.lower() == ".npy":
            _check_output(path, list(arrays))
            np.save(file, next(iter(arrays.values()), np.empty(0)))
            return
        # Not `savez`, whose own parameters would take outputs that are named `file`.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
