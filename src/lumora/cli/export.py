"""`lumora export`: a PyTorch program, an ONNX model or a library model, as one `.lumora` file."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option
from typer.core import TyperCommand

from lumora.cli import options
from lumora.cli.output import note
from lumora.cli.run import bound
from lumora.errors import LumoraError

_PICKLES = (".pt", ".pth", ".bin", ".pkl", ".ckpt")


class Command(TyperCommand):
    """Lets `--batch` stand alone, which Typer's options cannot."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        pairs = zip(args, [*args[1:], "-"], strict=False)
        filled = ["--batch=batch" if x == "--batch" and y.startswith("-") else x for x, y in pairs]
        return super().parse_args(ctx, filled)


def export(
    source: Annotated[
        str,
        Argument(metavar="SOURCE", help="A .pt2, .onnx or GGUF file, a folder, or a Hub name."),
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", dir_okay=False, help="The file to write.")
    ],
    kind: Annotated[
        Literal["lumora", "onnx", "stablehlo"] | None,
        Option("--format", help="By default, what FILE ends in: .lumora, .onnx or .mlir."),
    ] = None,
    dim: Annotated[
        list[str] | None,
        Option(metavar="NAME=MAX", help="Bound an open size, by its name or as INPUT:AXIS."),
    ] = None,
    batch: Annotated[
        str | None,
        Option(metavar="[NAME]", help="The size whose rows are independent. Alone, axis 0."),
    ] = None,
    search: Annotated[
        float, Option(min=0, metavar="SECONDS", help="Tune for this long, and keep the records.")
    ] = 0,
    quantize: options.Quantize = None,
    context: options.Context = None,
    device: options.Device = "cpu",
    threads: options.Threads = None,
) -> None:
    """Write a model to one .lumora file, for `lumora run` and `lumora deploy`, or for others."""
    import lumora as lm
    from lumora.formats import interchange, save

    dims, path = dict(map(bound, dim or ())), Path(source).expanduser()
    kind = kind or interchange.FORMATS.get(output.suffix.lower(), "lumora")  # type: ignore[assignment]
    _check_files(path, output.expanduser(), kind == "lumora")
    if kind != "lumora" and search:
        raise BadParameter("--search is for .lumora files, which alone keep its records.")
    device = device if kind == "lumora" else "reference"
    settings: dict[str, Any] = {"device": device, "threads": threads, "search": 0}
    if path.suffix.lower() not in (".pt2", ".onnx") or path.is_dir():
        if dims or batch:
            raise BadParameter("--dim and --batch are for .pt2 and .onnx files.")
        model = lm.models.load(source, quantize=quantize, context=context, **settings)
        if search:
            model.tune(search)
        if kind == "lumora":
            lm.export(model, output)
        else:
            from lumora.models.exported import main_program

            interchange.write(main_program(model), output, str(kind))
    elif quantize or context:
        raise BadParameter("--quantize and --context are for the library's language models.")
    elif kind != "lumora":
        interchange.write(_imported(path, dims, batch, settings), output, str(kind))
    else:
        program = _imported(path, dims, batch, settings)
        save(output, {"main": program._replace(search=search)})
        _describe(lm.load(output, **settings))
    note(f"[wrote {output}, {output.expanduser().stat().st_size / 1e6:,.1f} MB]")


def _check_files(source: Path, output: Path, is_own: bool) -> None:
    if output.resolve() == source.resolve():
        raise BadParameter(f"{output} is the source.", param_hint="'--output'")
    if is_own and output.suffix != ".lumora":
        raise BadParameter(f"{output} does not end in .lumora.", param_hint="'--output'")
    if not output.absolute().parent.is_dir():  # Better now than after the search.
        raise BadParameter(f"there is no folder {output.parent}.", param_hint="'--output'")
    if source.suffix == ".lumora":
        raise LumoraError(f"{source} is already exported: copy it")
    if source.suffix.lower() in _PICKLES and source.is_file():
        way = "write a .pt2 file with torch.export.save, or give the module to lumora.export"
        raise LumoraError(f"{source} may be a pickle, which is never read: {way}")


def _imported(path: Path, dims: dict[str, int], batch: str | None, settings: Any) -> Any:
    if path.suffix.lower() == ".onnx":
        from lumora.onnx import load
        from lumora.onnx.exporting import onnx_program

        return onnx_program(load(path, **settings), dims, batch)
    if find_spec("torch") is None:
        raise LumoraError("a .pt2 file needs PyTorch: run `pip install 'lumora[torch]'`")
    from lumora.torch.exporting import torch_program

    return torch_program(path, dims, batch, **settings)


def _describe(function: Any) -> None:
    for label, ports in (("input", function.inputs), ("output", function.outputs)):
        for name, port in ports.items():
            note(f"{label} {name}: {port}")
    for name, dim in function.dims.items():
        note(f"size {name}: 1 to {dim.max}{', with independent rows' * (name == function.batch)}")
