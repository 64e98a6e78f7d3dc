"""The loop IR of one thread as CUDA C++, on the helpers of `kernel.h`."""

from collections.abc import Iterator, Sequence
from math import gcd

import numpy as np

from lumora.backends.gpu.hardware import VECTOR_BYTES
from lumora.backends.gpu.layouts import THREAD, alignment, index_type
from lumora.compiler.ir.expr import Buffer
from lumora.compiler.ir.loops import (
    Call,
    Check,
    Compute,
    For,
    If,
    Kernel,
    Place,
    Reg,
    Statement,
    Write,
)
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.dtypes import DType
from lumora.graph.index import Atom, Index, Term, Var

_NAMES = {dtypes.bool_: "bool", dtypes.bfloat16: "bf16"}
_FUNCTIONS = {"add": "add", "mul": "mul", "div": "divide", "mod": "modulo", "max": "larger"}
_FUNCTIONS |= {"fma": "fused"}
_MATHS = {"exp2": "exp2", "log2": "log2", "sin": "sin", "sqrt": "sqrt", "abs": "fabs"}
_READ_ONCE_BYTES = 1 << 20  # A weight this large does not stay in the nearest cache anyway.
_SWIZZLE_PERIOD = 512  # Elements.


def _scalar(dtype: DType) -> str:
    return _NAMES.get(dtype, f"{dtype.kind}{8 * dtype.itemsize}")


def _type(reg: Reg) -> str:
    return _scalar(reg.dtype) if reg.lanes == 1 else f"Vec<{_scalar(reg.dtype)}, {reg.lanes}>"


def _literal(value: np.generic, dtype: DType) -> str:
    """Exact, whatever the value."""
    if dtype in dtypes.FLOATS and np.isfinite(value):
        return float(value).hex() + "f" * (dtype == dtypes.float32)
    bits = int(np.array(value, dtype).view(f"u{dtype.itemsize}"))
    return f"from_bits<{_scalar(dtype)}>({bits:#x}{'ULL' if dtype.itemsize == 8 else 'U'})"


def _space(buffer: Buffer) -> str:
    if buffer.scope == "weight" and buffer.nbytes >= _READ_ONCE_BYTES:
        return "STREAM"
    return "SHARED" if buffer.scope in ("shared", "swizzled") else "GLOBAL"


def _elementwise(s: Compute, names: Sequence[str]) -> str:
    to = _scalar(s.result.dtype)
    match s.op:
        case "splat":
            return names[0]
        case "ramp":
            return f"{to}(i * {s.attr}LL)"
        case "bitand":
            return f"{names[0]} & {names[1]}"
        case "less":
            return f"{names[0]} < {names[1]}"
        case "neg":
            return f"-{names[0]}"
        case "shift":
            return f"{names[0]} >> {s.attr}"
        case "select":
            return f"{names[0]} ? {names[1]} : {names[2]}"
        case "cast":
            return f"cast<{to}>({names[0]})"
        case "bitcast":
            return f"from_bits<{to}>(to_bits({names[0]}))"
        case "shuffle":
            return f"shuffle({names[0]}, {s.attr})"
        case "pair":
            return f"pair<{_scalar(s.attr)}>({', '.join(names)})"
    function = _FUNCTIONS.get(s.op) or _MATHS[s.op] + "f" * (s.result.dtype == dtypes.float32)
    return f"{function}({', '.join(names)})"


class _Printer:
    def __init__(self, kernel: Kernel) -> None:
        # A size's name is the user's text, and never reaches the source.
        self.names: dict[Atom, str] = {var: f"size{i}" for i, var in enumerate(kernel.sizes)}
        self.names[THREAD] = "thread"
        self.arrays: dict[Buffer, None] = {}
        self.has_checks = False

    def declare(self, var: Var) -> str:
        return f"{index_type(var.index)} {self.names.setdefault(var, var.name)}"

    def index(self, x: Index) -> str:
        terms, constant = ix.parts(x)
        atom_text = "i64({})".format if index_type(x) == "i64" else str
        texts = [atom_text(self.atom(atom)) + (f" * {c}" if c != 1 else "") for atom, c in terms]
        return " + ".join(texts + [str(constant)] * bool(constant or not texts))

    def atom(self, atom: Atom) -> str:
        if not isinstance(atom, Term):
            return self.names[atom]
        left, right = self.index(atom.left), self.index(atom.right)
        kind = max(map(index_type, (atom.left, atom.right, atom.index)))
        if atom.op in ("*", "min"):
            return (
                f"({kind}({left}) * ({right}))"
                if atom.op == "*"
                else f"least<{kind}>({left}, {right})"
            )
        if isinstance(atom.right, int) and atom.right.bit_count() == 1:
            how = f">> {atom.right.bit_length() - 1}" if atom.op == "//" else f"& {atom.right - 1}"
            return f"(({left}) {how})"
        exact = kind if ix.low(atom.left) < 0 else f"u{kind[1:]}"
        return f"{kind}({'divide' if atom.op == '//' else 'modulo'}<{exact}>({left}, {right}))"

    def address(self, place: Place) -> str:
        buffer, offset = place.buffer, place.offset
        if buffer.scope == "register":
            self.arrays[buffer] = None
        if buffer.scope != "swizzled":
            return f"{buffer.name} + ({self.index(offset)})"
        terms, constant = ix.parts(offset)
        low = ix.linear((t for t in terms if t[1] % _SWIZZLE_PERIOD), constant % _SWIZZLE_PERIOD)
        return f"{buffer.name} + ({self.index(offset - low)}) + swizzle({self.index(low)})"

    def access(self, place: Place, lanes: int) -> str:
        """Its alignment and its space. Every buffer starts at a multiple of a vector."""
        size = place.buffer.dtype.itemsize
        aligned = gcd(alignment(place.offset) * size, lanes * size, VECTOR_BYTES)
        return f"{aligned}, {_space(place.buffer)}"

    def load(self, place: Place, result: Reg) -> str:
        address, lanes = self.address(place), result.lanes
        if place.buffer.scope == "register":
            return f"get<{lanes}>({address})" if lanes > 1 else f"*({address})"
        how = f"{_scalar(result.dtype)}, {lanes}, {self.access(place, lanes)}"
        text = f"load<{how}>({address}){'[0]' * (lanes == 1)}"
        inside = " && ".join(f"{self.index(margin)} >= 0" for margin in place.margins)
        return f"{inside} ? {text} : {_type(result)}{{}}" if inside else text

    def compute(self, s: Compute) -> str:
        result, names = s.result, [arg.name for arg in s.args]
        match s.op:
            case "const":
                value = _literal(s.attr, result.dtype)
            case "index":
                value = self.index(s.attr)
            case "load":
                value = self.load(s.attr, result)
            case "matrices" | "matrices_transposed":
                value = f"matrices<{int(s.op != 'matrices')}>({self.address(s.attr)})"
            case "pack":
                value = f"{{{', '.join(names)}}}"
            case "lane":
                value = f"{names[0]}[{s.attr}]"
            case "dot":
                value = f"dot({', '.join(names)})"
            case "fold":
                value = f"{names[0]}[0]"
                for i in range(1, s.args[0].lanes):
                    value = f"{_FUNCTIONS[s.attr]}({value}, {names[0]}[{i}])"
            case _:
                value = _elementwise(s, [arg.name + "[i]" * (arg.lanes > 1) for arg in s.args])
                if result.lanes > 1:
                    each = f"EACH({result.lanes}) {result.name}[i] = {value};"
                    return f"{_type(result)} {result.name}; {each}"
        return f"{_type(result)} {result.name} = {value};"

    def write(self, s: Write) -> str:
        address, value = self.address(s.place), s.value
        if s.place.buffer.scope == "register":
            return (
                f"put({address}, {value.name});"
                if value.lanes > 1
                else f"*({address}) = {value.name};"
            )
        valid = " && ".join(f"{self.names[var]}_raw >= 0" for var in s.checked)
        vector = value.name if value.lanes > 1 else f"Vec<{_type(value)}, 1>{{{value.name}}}"
        text = f"store<{self.access(s.place, value.lanes)}>({address}, {vector});"
        return f"if ({valid}) {text}" if valid else text

    def statement(self, s: Compute | Write | Check | Call) -> str:
        if isinstance(s, Compute):
            return self.compute(s)
        if isinstance(s, Write):
            return self.write(s)
        if isinstance(s, Check):
            self.has_checks, declared, raw = True, self.declare(s.var), f"{s.var.name}_raw"
            extent = f"{index_type(s.extent)}({self.index(s.extent)})"
            checked = f"check_index({s.value.name}, {extent}, has_failed)"
            return f"auto {raw} = {checked}; {declared} = {raw} < 0 ? 0 : {raw};"
        constants = [str(int(c)) if isinstance(c, int) else _scalar(c) for c in s.constants]
        args = [self.address(x) if isinstance(x, Place) else x.name for x in s.args]
        template = f"<{', '.join(constants)}>" if constants else ""
        return f"{s.name}{template}({', '.join(args)});"

    def block(self, body: Sequence[Statement], indent: str) -> Iterator[str]:
        for s in body:
            if isinstance(s, For) and s.turns == 1:
                yield from self.block(s.body, indent)
                continue
            if isinstance(s, For):
                start, var = f"{self.declare(s.var)} = 0", s.var.name
                loop = f"for ({start}; {var} < {self.index(s.turns)}; {var}++)"
                yield f"{indent}UNROLL({max(s.unroll, 1)}) {loop} {{"
            elif isinstance(s, If):
                yield f"{indent}if ({s.condition.name}) {{"
            else:
                yield indent + self.statement(s)
                continue
            yield from self.block(s.body, indent + "  ")
            yield indent + "}"


def print_kernel(kernel: Kernel) -> str:
    """The members of a structure that `launch.h` can run. `words` are operands, then sizes."""
    printer, first_size = _Printer(kernel), len(kernel.buffers)
    sizes = [
        f"  const {printer.declare(var)} = words[{i}];"
        for i, var in enumerate(kernel.sizes, first_size)
    ]
    counts = [f"({printer.index(count)})" for _, count in kernel.grid]
    coordinates = [
        f"  const {printer.declare(var)} = u32(tile) % {count}; tile = u32(tile) / {count};"
        for (var, _), count in zip(kernel.grid[:0:-1], counts[:0:-1], strict=True)
    ]
    coordinates += [f"  const {printer.declare(var)} = tile;" for var, _ in kernel.grid[:1]]
    body = list(printer.block(kernel.body, "  "))
    if printer.has_checks:
        body = ["  bool has_failed = false;", *body, "  if (has_failed) *error = 1;"]
    places = {buffer: f"words[{i}]" for i, buffer in enumerate(kernel.buffers)}
    for buffer, at in kernel.locals.items():
        places[buffer] = f"({'scratch' if buffer.scope == 'local' else 'shared'} + {at})"
    lines = [
        f"enum {{ SHARED_BYTES = {kernel.shared_bytes}, RESIDENT = {kernel.resident},"
        f" CHECKS = {int(printer.has_checks)} }};\n",
        "DEVICE i32 slowest(const u64 *words) {",
        *sizes,
        f"  return {counts[0] if counts else 1};\n}}\n",
        "DEVICE i32 inner(const u64 *words) {",
        *sizes,
        f"  return {' * '.join(counts[1:]) or 1};\n}}\n",
        "DEVICE void run(const u64 *words, i32 tile, char *shared, char *scratch, u64 *error) {",
        "  const i32 thread = thread_number();",
        *(f"  auto *{b.name} = (u{8 * b.dtype.itemsize} *){at};" for b, at in places.items()),
        *(
            f"  {_scalar(b.dtype)} {b.name}[{b.nbytes // b.dtype.itemsize}];"
            for b in printer.arrays
        ),
        *sizes,
        *coordinates,
        *body,
        "}\n",
    ]
    return "\n".join(lines)


def print_module(sources: Sequence[str], separate: bool) -> str:
    """One megakernel of all of the kernels, or an entry for each."""
    kernels = [f"struct Kernel{i} {{\n{source}}};\n" for i, source in enumerate(sources)]
    listed = " ".join(f"X({i})" for i in range(len(sources)))
    ending = [f"#define KERNELS(X) {listed}", *["#define SEPARATE_KERNELS"] * separate]
    return "\n".join(['#include "kernel.h"\n', *kernels, *ending, '#include "launch.h"\n'])
