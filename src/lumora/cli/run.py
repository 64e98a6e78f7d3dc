"""`lumora run`: calls a model once on arrays from files, and saves or summarises its outputs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, BadParameter, Option

from lumora.cli import array_files, options
from lumora.cli.exported import is_exported, load_function
from lumora.cli.output import note, write_table
from lumora.errors import LumoraError

_SUMMARY_VALUES = 6  # How many values of each output are printed.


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
    if is_exported(model):
        function = _load_exported(model, dims, compiling)
        call, required, output_names = function.run, list(function.inputs), list(function.outputs)
    else:
        function = _load_onnx(model, dims, compiling)
        call, output_names = function, function.output_names
        required = [name for name, declared in function.inputs.items() if declared.is_required]
    if output is not None:
        array_files.check_output(output, output_names)
    results = _flatten(call(array_files.read_inputs(inputs or [], function.inputs, required)))
    if output is None:
        return write_table([_summary(name, array) for name, array in results.items()], "<<<")
    array_files.write_outputs(output, results)
    note(f"wrote {', '.join(results)} to {output}")


def _load_onnx(path: Path, dims: dict[str, int], compiling: options.CompileOptions) -> Any:
    if path.suffix.lower() == ".pt2":
        raise LumoraError(f"first export it, as in `lumora export {path} -o model.lumora`")
    from lumora import onnx  # It is optional, and slow to import.

    return onnx.load(path, dims=dims, **vars(compiling))


def _load_exported(path: Path, dims: dict[str, int], compiling: options.CompileOptions) -> Any:
    if dims:
        raise BadParameter("a .lumora file has its bounds already.", param_hint="--dim")
    if (function := load_function(path, **vars(compiling))) is None:
        commands = "`lumora generate`, `lumora embed` or `lumora classify`"
        raise LumoraError(f"{path} holds one of the library's models: give it to {commands}")
    return function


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
