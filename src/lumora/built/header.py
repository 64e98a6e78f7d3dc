"""Prints `model.h`: the fixed C interface, then a typed function for each program."""

from collections.abc import Iterator, Sequence

from lumora.built.c_source import braces, identifiers, string
from lumora.built.processors import SOURCES
from lumora.built.programs import EntryPoint
from lumora.built.standalone import VERSION

# Half floats are passed as their bits.
_TYPES = {"bool": "uint8_t", "float16": "uint16_t", "bfloat16": "uint16_t"}
_TYPES |= {"float32": "float", "float64": "double"}


def print_header(programs: Sequence[EntryPoint], processor: str) -> Iterator[str]:
    yield f"/* A model built by Lumora for the processor {string(processor)}. Link with -lmodel. */"
    yield "#ifndef LUMORA_MODEL_H\n#define LUMORA_MODEL_H\n"
    yield f"#define LUMORA_FORMAT_VERSION {VERSION}\n"
    yield (SOURCES / "interface.h").read_text("utf-8")
    for number, name in enumerate(identifiers("", (program.name for program in programs))):
        yield from _program(number, name, programs[number])
    yield "#endif\n"


def _program(number: int, name: str, program: EntryPoint) -> Iterator[str]:
    sizes = identifiers("n_", program.sizes)
    inputs, outputs = identifiers("in_", program.arrays), identifiers("out_", program.outputs)
    parameters = ["lumora_model *model"]
    yield f"enum {{ LUMORA_PROGRAM_{name} = {number} }};\n"
    yield f"/* The program {string(program.name)}."
    for parameter, (size, maximum) in zip(sizes, program.sizes.items(), strict=True):
        parameters.append(f"int64_t {parameter}")
        yield f" *   {parameter}: the size {string(size)}, from 1 to {maximum}"
    ports = [*program.arrays.items(), *program.outputs.items()]
    for parameter, (label, port) in zip(inputs + outputs, ports, strict=True):
        pointer = f"{_TYPES.get(port.dtype.name, f'{port.dtype}_t')} *{parameter}"
        parameters.append(f"const {pointer}" if parameter in inputs else pointer)
        shape = ", ".join(map(_extent, port.shape))
        yield f" *   {parameter}: {string(label)}, {port.dtype}[{shape}]"
    yield f" */\nstatic inline int lumora_run_{name}({', '.join(parameters)}) {{"
    yield f"  const int64_t sizes[] = {braces(sizes)};"
    yield f"  const void *inputs[] = {braces(inputs)};"
    yield f"  void *outputs[] = {braces(outputs)};"
    yield f"  return lumora_run(model, LUMORA_PROGRAM_{name}, sizes, inputs, outputs);\n}}\n"


def _extent(size: int | str | None) -> str:
    """None is an extent that follows from the sizes, which `lumora_output_shape` computes."""
    if isinstance(size, str):
        return string(size)
    return "?" if size is None else str(size)
