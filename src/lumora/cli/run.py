"""`lumora run`: calls a model once on arrays from files, and saves or summarises its outputs."""

import zipfile
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Annotated, Any

import numpy as np
from typer import Argument, BadParameter, Option

from lumora.cli import options
from lumora.cli.output import note, write_table
from lumora.errors import LumoraError
from lumora.storage import atomic_write

_SUMMARY_VALUES = 6  # How many values of each output are printed.
_Arrays = dict[str, Any]
# What NumPy and zipfile raise for a file that they cannot parse.
_PARSE_ERRORS = (ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error)


def run(
    model: Annotated[Path, Argument(metavar="MODEL", help="A .lumora file or an ONNX file.")],
    compiling: options.CompileOptions,
    inputs: Annotated[
        list[str] | None,
        Argument(metavar="[INPUT]...", help="NAME=FILE.npy, FILE.npz, or a lone input's FILE.npy."),
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="An .npz or .npy file to write.")
    ] = None,
    dim: Annotated[
        list[str] | None, Option(metavar="NAME=MAX", help="Bound an ONNX model's dynamic size.")
    ] = None,
) -> None:
    """Run a .lumora file or an ONNX model on arrays from .npy or .npz files."""
    dims = options.parse_dims(dim)
    if _is_exported(model):
        if dims:
            raise BadParameter("a .lumora file has its bounds already.", param_hint="'--dim'")
        if (function := load_function(model, **vars(compiling))) is None:
            commands = "`lumora generate`, `lumora embed` or `lumora classify`"
            raise LumoraError(f"{model} holds one of the library's models: give it to {commands}")
        call, output_names = function.run, list(function.outputs)
        required = [name for name in function.inputs if name != function.seed]
    elif model.suffix.lower() == ".pt2":
        raise LumoraError(f"first export it, as in `lumora export {model} -o model.lumora`")
    else:
        from lumora import onnx  # It is optional, and slow to import.

        call = function = onnx.load(model, dims=dims, **vars(compiling))
        output_names = list(function.output_names)
        required = [name for name, declared in function.inputs.items() if declared.is_required]
    if output is not None:
        _check_output(output, output_names)
    results = _flatten(call(_read_inputs(inputs or [], function.inputs, required)))
    if output is None:
        return write_table([_summary(name, array) for name, array in results.items()], "<<<")
    _write_outputs(output, results)
    note(f"wrote {', '.join(results)} to {output}")


def _is_exported(name: str | Path) -> bool:
    return Path(name).suffix.lower() == ".lumora"


def load_function(name: str | Path, **compiling: Any) -> Any:
    """Return the function in a `.lumora` file, or None if `name` is anything else."""
    if not _is_exported(name):
        return None
    from lumora.formats import Archive

    archive = Archive(name)
    return archive.function(**compiling) if archive.kind == "function" else None


def _flatten(results: Mapping[str, Any]) -> dict[str, Any]:
    """Name the items of an ONNX sequence `NAME.0`, `NAME.1`..., and drop an empty optional."""
    arrays = {}
    for name, result in results.items():
        if isinstance(result, list):
            arrays.update({f"{name}.{i}": np.asarray(item) for i, item in enumerate(result)})
        elif result is not None:
            arrays[name] = np.asarray(result)
    return arrays


def _summary(name: str, array: Any) -> list[str]:
    values = array.flat[:_SUMMARY_VALUES].tolist()
    words = [f"{value:.6g}" if isinstance(value, float) else str(value) for value in values]
    if array.size > _SUMMARY_VALUES:
        wide = array.astype(np.float64)
        with np.errstate(all="ignore"):
            statistics = f"min {wide.min():.6g}, max {wide.max():.6g}, mean {wide.mean():.6g}"
        words.append(f"... ({statistics})")
    label = name if name.isprintable() else repr(name)
    return [label, f"{array.dtype}{list(array.shape)}", " ".join(words)]


def _read_inputs(arguments: list[str], declared: Mapping[str, Any], required: list[str]) -> _Arrays:
    """Load the arrays that the command's arguments name, for a model with `declared` inputs."""
    arrays = {}
    for argument in arguments:
        for name, array in _read_argument(argument, declared, required).items():
            if name in arrays:
                raise LumoraError(f"the input {name!r} is given twice")
            arrays[name] = _restore_dtype(array, declared.get(name))
    return arrays


def _read_argument(argument: str, declared: Collection[str], required: list[str]) -> _Arrays:
    # Both an input's name and a path may contain "=", so the declared names are tried first.
    name = max((n for n in declared if argument.startswith(f"{n}=")), key=len, default=None)
    if name is None and "=" in argument and not Path(argument).exists():
        name = argument.partition("=")[0]
    path = Path(argument if name is None else argument.removeprefix(f"{name}=")).expanduser()
    contents = _load(path)
    if isinstance(contents, dict):
        if name is None:
            return contents
        if name not in contents and len(contents) != 1:
            raise LumoraError(f"{path} has no array {name!r}: it has {', '.join(contents)}")
        return {name: contents[name] if name in contents else next(iter(contents.values()))}
    if name is None and len(required) != 1:
        raise LumoraError(f"say which input {path} is, as NAME={path}: {', '.join(declared)}")
    return {required[0] if name is None else name: contents}


def _load(path: Path) -> Any:
    """The array of an `.npy` file, or a dictionary of the arrays of an `.npz` file."""
    try:
        with path.open("rb") as file:
            contents = np.load(file, allow_pickle=False)
            return contents if isinstance(contents, np.ndarray) else dict(contents)
    except OSError as error:
        raise LumoraError(f"cannot read {path}: {error.strerror or error}") from error
    except _PARSE_ERRORS as error:
        problem = "is not a whole .npy or .npz file of numbers"
        raise LumoraError(f"{path} {problem}: write it with numpy.save or numpy.savez") from error


def _is_extension(dtype: np.dtype[Any]) -> bool:
    """Whether another package defines the type, as `ml_dtypes` does bfloat16."""
    return dtype.type.__module__ != "numpy"


def _restore_dtype(array: Any, declared: Any) -> Any:
    """NumPy saves an extension type, such as bfloat16, as raw bytes. Give it back its type."""
    if declared is None or not isinstance(array, np.ndarray) or array.dtype.kind != "V":
        return array
    fits = not array.dtype.names and array.itemsize == declared.dtype.itemsize
    return array.view(declared.dtype) if fits and _is_extension(declared.dtype) else array


def _check_output(path: Path, names: Collection[str]) -> None:
    """Check that `path` can hold arrays with these names."""
    suffix = path.suffix.lower()
    if suffix not in (".npy", ".npz") or path.is_dir():
        raise LumoraError(f"--output needs a file that ends in .npz or .npy, not {path}")
    if suffix == ".npy" and len(names) > 1:
        raise LumoraError(f"an .npy file cannot hold {', '.join(names)}: use an .npz file")
    for name in names:
        if suffix == ".npz" and ".." in name.replace("\\", "/").split("/"):  # A path traversal.
            raise LumoraError(f"an .npz file cannot hold an array that is named {name!r}")


def _write_outputs(path: Path, arrays: _Arrays) -> None:
    # These files cannot name an extension type, and float32 holds each of those exactly.
    arrays = {k: a.astype(np.float32) if _is_extension(a.dtype) else a for k, a in arrays.items()}
    with atomic_write(path.absolute()) as temporary, temporary.open("wb") as file:
        if path.suffix.lower() == ".npy":
            _check_output(path, arrays)  # One output may have been a sequence of several arrays.
            return np.save(file, next(iter(arrays.values()), np.empty(0)))
        # `np.savez` would take an output that is named `file` for its own parameter.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
