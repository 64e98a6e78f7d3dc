"""`model.h`: the fixed interface, and a function with typed parameters for each program."""

from collections.abc import Iterator, Sequence

from lumora.built.literals import braces, identifiers, string
from lumora.built.processors import SOURCES
from lumora.built.programs import EntryPoint
from lumora.built.standalone import VERSION
from lumora.formats.archive import Port

# Half-width floats travel as their bits.
_TYPES = {"bool": "uint8_t", "float16": "uint16_t", "bfloat16": "uint16_t"}
_TYPES |= {"float32": "float", "float64": "double"}


def print_header(programs: Sequence[EntryPoint], processor: str) -> str:
    lines = [
        f"/* A model built by Lumora for the processor {string(processor)}. Link with -lmodel. */",
        "#ifndef LUMORA_MODEL_H\n#define LUMORA_MODEL_H\n",
        f"#define LUMORA_FORMAT_VERSION {VERSION}\n",
        (SOURCES / "interface.h").read_text("utf-8"),
    ]
    names = identifiers("", (program.name for program in programs))
    for number, (name, program) in enumerate(zip(names, programs, strict=True)):
        lines += _program(number, name, program)
    return "\n".join([*lines, "#endif\n"])


def _program(number: int, name: str, program: EntryPoint) -> Iterator[str]:
    sizes = dict(zip(identifiers("n_", program.sizes), program.sizes.items(), strict=True))
    inputs = dict(zip(identifiers("in_", program.arrays), program.arrays.items(), strict=True))
    outputs = dict(zip(identifiers("out_", program.outputs), program.outputs.items(), strict=True))
    yield f"enum {{ LUMORA_PROGRAM_{name} = {number} }};\n"
    yield f"/* The program {string(program.name)}."
    for parameter, (size, most) in sizes.items():
        yield f" *   {parameter}: the size {string(size)}, from 1 to {most}"
    for parameter, (label, port) in (inputs | outputs).items():
        shape = ", ".join(map(_extent, port.shape))
        yield f" *   {parameter}: {string(label)}, {port.dtype}[{shape}]"
    parameters = [
        "lumora_model *model",
        *(f"int64_t {x}" for x in sizes),
        *(f"const {_type(port)} *{x}" for x, (_, port) in inputs.items()),
        *(f"{_type(port)} *{x}" for x, (_, port) in outputs.items()),
    ]
    yield f" */\nstatic inline int lumora_run_{name}({', '.join(parameters)}) {{"
    yield f"  const int64_t sizes[] = {braces(sizes or [0])};"
    yield f"  const void *inputs[] = {braces(inputs or [0])};"
    yield f"  void *outputs[] = {braces(outputs or [0])};"
    yield f"  return lumora_run(model, LUMORA_PROGRAM_{name}, sizes, inputs, outputs);\n}}\n"


def _extent(size: int | str | None) -> str:
    """An extent that follows from the sizes is for `lumora_output_shape` to give."""
    return "?" if size is None else string(size) if isinstance(size, str) else str(size)


def _type(port: Port) -> str:
    return _TYPES.get(port.dtype.name, f"{port.dtype}_t")
