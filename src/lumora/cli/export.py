"""`lumora export` writes a model to a file, and `lumora build` compiles such a file in advance."""

from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option
from typer.core import TyperCommand

import lumora as lm
from lumora.cli import options
from lumora.cli.output import note, write
from lumora.errors import LumoraError

_PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".pkl", ".ckpt")


class OptionalBatchName(TyperCommand):
    """Lets `--batch` appear without a value, which a Typer option does not allow."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        filled = [
            "--batch=batch" if argument == "--batch" and following.startswith("-") else argument
            for argument, following in pairwise([*args, "-"])
        ]
        return super().parse_args(ctx, filled)


def export(
    source: Annotated[
        str, Argument(metavar="SOURCE", help="A .pt2, .onnx or GGUF file, a folder or a Hub name.")
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", dir_okay=False, help="The file to write.")
    ],
    output_format: Annotated[
        Literal["lumora", "onnx", "stablehlo"] | None,
        Option("--format", help="Default: from FILE's suffix, which is .lumora, .onnx or .mlir."),
    ] = None,
    dim: Annotated[
        list[str] | None, Option(metavar="NAME=MAX", help="Bound a dynamic size, or an INPUT:AXIS.")
    ] = None,
    batch: Annotated[
        str | None, Option(metavar="[NAME]", help="The batch dimension. Without a NAME, axis 0.")
    ] = None,
    search: Annotated[
        float, Option(min=0, metavar="SECONDS", help="Autotune first, and store the records.")
    ] = 0,
    quantize: options.Quantize = None,
    context: options.ContextLength = None,
    device: options.Device = "cpu",
    threads: options.Threads = None,
) -> None:
    """Write a model to a .lumora file, for `lumora run` and `deploy`, or to ONNX or StableHLO."""
    from lumora.formats import interchange, save

    dims, path = options.parse_dims(dim), Path(source).expanduser()
    target: str = output_format or interchange.FORMATS.get(output.suffix.lower(), "lumora")
    is_native = target == "lumora"
    _check_paths(path, output.expanduser(), is_native)
    if search and not is_native:
        raise BadParameter("--search is for .lumora files: no other format stores tuning records.")
    # Other formats hold only the graph, so nothing needs to be compiled for them.
    device = device if is_native else "reference"
    compiling: Any = {"device": device, "threads": threads, "search": 0}
    if path.suffix.lower() in (".pt2", ".onnx") and not path.is_dir():
        if quantize or context:
            raise BadParameter("--quantize and --context are for the library's language models.")
        program = _import_program(path, dims, batch, compiling)
        if is_native:
            save(output, {"main": program._replace(search=search)})
            _print_signature(lm.load(output, **compiling))
        else:
            interchange.write(program, output, target)
    else:
        if dims or batch:
            raise BadParameter("--dim and --batch are for .pt2 and .onnx files.")
        model = lm.models.load(source, quantize=quantize, context=context, **compiling)
        if search:
            model.tune(search)
        if is_native:
            lm.export(model, output)
        else:
            interchange.write(model.main_graph(), output, target)
    note(f"[wrote {output}, {output.expanduser().stat().st_size / 1e6:,.1f} MB]")


def _check_paths(source: Path, output: Path, is_native: bool) -> None:
    if output.resolve() == source.resolve():
        raise BadParameter(f"{output} is the source.", param_hint="'--output'")
    if is_native and output.suffix.lower() != ".lumora":
        raise BadParameter(f"{output} does not end in .lumora.", param_hint="'--output'")
    options.check_folder_exists(output, "--output")
    if source.suffix.lower() == ".lumora":
        raise LumoraError(f"{source} is already exported: copy it")
    if source.suffix.lower() in _PICKLE_SUFFIXES and source.is_file():
        remedy = "write a .pt2 file with torch.export.save, or give the module to lumora.export"
        raise LumoraError(f"{source} may be a pickle, which is never read: {remedy}")


def _import_program(path: Path, dims: dict[str, int], batch: str | None, compiling: Any) -> Any:
    if path.suffix.lower() == ".onnx":
        from lumora import onnx

        return onnx.to_exportable(onnx.load(path, **compiling), dims, batch)
    if find_spec("torch") is None:
        raise LumoraError("a .pt2 file needs PyTorch: run `pip install torch`")
    from lumora.torch import to_exportable

    return to_exportable(path, dims, batch, **compiling)


def _print_signature(function: Any) -> None:
    for label, ports in (("input", function.inputs), ("output", function.outputs)):
        for name, port in ports.items():
            note(f"{label} {name}: {port}")
    for name, dim in function.dims.items():
        role = ", with independent rows" if name == function.batch else ""
        note(f"size {name}: 1 to {dim.max}{role}")


def build(
    path: Annotated[Path, Argument(metavar="FILE", help="A .lumora file.")],
    folder: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="A new folder, or an earlier build.")
    ],
    processor: Annotated[
        str | None, Option(metavar="NAME", help="The target CPU, such as x86-64-v3 or znver3.")
    ] = None,
    threads: options.Threads = None,
    search: options.Search = None,
) -> None:
    """Build a library, its weights and a C header, for machines with no compiler."""
    from lumora import built

    manifest = built.build(path, folder, processor=processor, threads=threads, search=search)
    needs = ", ".join(manifest["features"]) or "no extensions"
    note(f"[for {manifest['processor']} on {manifest['architecture']}, which needs {needs}]")
    write(f"{folder}\n")
