"""Prints a kernel's loop IR as the CUDA C++ of one thread, using the helpers in `kernel.h`."""

from collections.abc import Sequence

import numpy as np

from lumora.backends.cuda.tuning import STREAMED_WEIGHT_BYTES
from lumora.backends.gpu.layouts import THREAD, access_alignment, index_type
from lumora.backends.printing import print_block, print_index, shift_or_mask
from lumora.compiler.ir.buffers import Buffer
from lumora.compiler.ir.loops import (
    Check,
    Compute,
    For,
    Intrinsic,
    Kernel,
    Place,
    Producer,
    Reg,
    Statement,
    Write,
)
from lumora.graph import dtypes
from lumora.graph import index as ix

_TYPE_NAMES = {dtypes.bool_: "bool", dtypes.bfloat16: "bf16"}
# One lane of each operation. `f` is the suffix of C's float32 functions, and `i` is the lane.
_ELEMENTWISE = {
    **{op: f"{op}{{f}}({{0}})" for op in ("exp2", "log2", "sin", "sqrt")},
    "abs": "fabs{f}({0})",
    "add": "add({0}, {1})",
    "mul": "mul({0}, {1})",
    "div": "divide({0}, {1})",
    "mod": "modulo({0}, {1})",
    "max": "larger({0}, {1})",
    "fma": "fused({0}, {1}, {2})",
    "horner": "fused({2}, {0}, {1})",
    "div_moderate": "divide_moderate<{attr}>({0}, {1})",
    "div_shared": "divide_shared({0}, {1})",
    "exp2_flushed": "exp2_flushed({0})",
    "splat": "{0}",
    "ramp": "{type}(i * {attr}LL)",
    "bitand": "{0} & {1}",
    "less": "{0} < {1}",
    "neg": "-{0}",
    "shift": "{0} >> {attr}",
    "select": "{0} ? {1} : {2}",
    "cast": "cast<{type}>({0})",
    "bitcast": "from_bits<{type}>(to_bits({0}))",
    "shuffle": "shuffle({0}, {attr})",
    "pair": "pair<{attr}>({0}, {1})",
}
_RUN = (
    "void run(const u64 *words, i32 tile, char *shared, char *scratch, u64 *error, u32 &received)"
)
_DESCRIBE = "void describe(const u64 *words, const TensorMaps &maps)"
_PRODUCE = "void produce(const u64 *words, i32 tile, Ring &ring)"
_SWIZZLE_PERIOD = 512  # `swizzle` permutes elements only within each aligned run of this many.


def _scalar(dtype: dtypes.DType) -> str:
    return _TYPE_NAMES.get(dtype, f"{dtype.kind}{8 * dtype.itemsize}")


def _type(reg: Reg) -> str:
    return _scalar(reg.dtype) if reg.lanes == 1 else f"Vec<{_scalar(reg.dtype)}, {reg.lanes}>"


def _literal(value: np.generic, dtype: dtypes.DType) -> str:
    """A hexadecimal float or a bit pattern, so that no value is rounded."""
    if dtype in dtypes.FLOATS and np.isfinite(value):
        return float(value).hex() + _float_suffix(dtype)
    bits = int(np.array(value, dtype).view(f"u{dtype.itemsize}"))
    return f"from_bits<{_scalar(dtype)}>({bits:#x}{'ULL' if dtype.itemsize == 8 else 'U'})"


def _float_suffix(dtype: dtypes.DType) -> str:
    return "f" if dtype == dtypes.float32 else ""


def _memory_space(buffer: Buffer) -> str:
    if buffer.scope == "weight" and buffer.nbytes >= STREAMED_WEIGHT_BYTES:
        return "STREAM"
    return "SHARED" if buffer.scope in ("shared", "swizzled") else "GLOBAL"


def _elementwise(s: Compute) -> str:
    """Lane `i` of the result."""
    args = [f"{x.name}[i]" if x.lanes > 1 else x.name for x in s.args]
    attr, dtype = _scalar(s.attr) if s.op == "pair" else s.attr, s.result.dtype
    return _ELEMENTWISE[s.op].format(*args, attr=attr, type=_scalar(dtype), f=_float_suffix(dtype))


class _CudaPrinter:
    def __init__(self, kernel: Kernel) -> None:
        # A size's name is the user's text, and never reaches the source.
        self.names: dict[ix.Atom, str] = {var: f"size{i}" for i, var in enumerate(kernel.sizes)}
        self.names[THREAD] = "thread"
        self.register_arrays: dict[Buffer, None] = {}  # In the order of their first use.
        self.has_checks = False
        self.owner = ""  # The object whose methods the intrinsics are, with its dot.

    def declare(self, var: ix.Var) -> str:
        return f"{index_type(var.index)} {self.names.setdefault(var, var.name)}"

    def index(self, x: ix.Index) -> str:
        if index_type(x) == "i64":
            return print_index(x, lambda atom: f"i64({self.atom(atom)})")
        return print_index(x, self.atom)

    def atom(self, atom: ix.Atom) -> str:
        if not isinstance(atom, ix.NonlinearAtom):
            return self.names[atom]
        left, right = self.index(atom.left), self.index(atom.right)
        kind = max(map(index_type, (atom.left, atom.right, atom.index)))
        if atom.op == "*":
            return f"({kind}({left}) * ({right}))"
        if atom.op == "min":
            return f"least<{kind}>({left}, {right})"
        if bitwise := shift_or_mask(atom):
            return f"(({left}) {bitwise})"
        # Unsigned division is cheaper, as it needs no correction to round down.
        operands = kind if ix.low(atom.left) < 0 else f"u{kind[1:]}"
        return f"{kind}({'divide' if atom.op == '//' else 'modulo'}<{operands}>({left}, {right}))"

    def address(self, place: Place) -> str:
        buffer, offset = place.buffer, place.offset
        if buffer.scope == "register":
            self.register_arrays[buffer] = None
        if buffer.scope != "swizzled":
            return f"{buffer.name} + ({self.index(offset)})"
        # Whole periods are added outside the swizzle, where the compiler can fold them.
        terms, constant = ix.parts(offset)
        low = ix.linear((t for t in terms if t[1] % _SWIZZLE_PERIOD), constant % _SWIZZLE_PERIOD)
        return f"{buffer.name} + ({self.index(offset - low)}) + swizzle({self.index(low)})"

    def access(self, place: Place, lanes: int) -> str:
        """The template arguments of a load or a store: its alignment and its memory space."""
        return f"{access_alignment(place, lanes)}, {_memory_space(place.buffer)}"

    def load(self, place: Place, result: Reg) -> str:
        address, lanes = self.address(place), result.lanes
        if place.buffer.scope == "register":
            return f"get<{lanes}>({address})" if lanes > 1 else f"*({address})"
        vector = f"load<{_scalar(result.dtype)}, {lanes}, {self.access(place, lanes)}>({address})"
        text = vector if lanes > 1 else f"{vector}[0]"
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
                lanes = " ".join(f"{result.name}[{i}] = {x};" for i, x in enumerate(names))
                return f"{_type(result)} {result.name}; {lanes}"
            case "lane":
                value = f"{names[0]}[{s.attr}]"
            case "dot":
                value = f"dot({', '.join(names)})"
            case "shift" | "bitand" if result.dtype == dtypes.uint8 and result.lanes % 4 == 0:
                value = f"{s.op}_bytes({names[0]}, {s.attr if s.op == 'shift' else names[1]})"
            case "fold":
                value = f"{names[0]}[0]"
                for i in range(1, s.args[0].lanes):
                    value = _ELEMENTWISE[s.attr].format(value, f"{names[0]}[{i}]")
            case _:
                value = _elementwise(s)
                if result.lanes > 1:
                    each = f"EACH({result.lanes}) {result.name}[i] = {value};"
                    return f"{_type(result)} {result.name}; {each}"
        return f"{_type(result)} {result.name} = {value};"

    def write(self, s: Write) -> str:
        address, value = self.address(s.place), s.value
        if s.place.buffer.scope == "register" and value.lanes > 1:
            return f"put({address}, {value.name});"
        if s.place.buffer.scope == "register":
            return f"*({address}) = {value.name};"
        valid = " && ".join(f"{self.names[var]}_raw >= 0" for var in s.checked)
        vector = value.name if value.lanes > 1 else f"Vec<{_type(value)}, 1>{{{value.name}}}"
        text = f"store<{self.access(s.place, value.lanes)}>({address}, {vector});"
        return f"if ({valid}) {text}" if valid else text

    def statement(self, s: Compute | Write | Check | Intrinsic) -> str:
        if isinstance(s, Compute):
            return self.compute(s)
        if isinstance(s, Write):
            return self.write(s)
        if isinstance(s, Check):
            self.has_checks = True
            declared, raw = self.declare(s.var), f"{s.var.name}_raw"  # `raw` is -1 if out of range.
            extent = f"{index_type(s.extent)}({self.index(s.extent)})"
            checked = f"check_index({s.value.name}, {extent}, has_failed)"
            return f"auto {raw} = {checked}; {declared} = {raw} < 0 ? 0 : {raw};"
        constants = [str(int(c)) if isinstance(c, int) else _scalar(c) for c in s.constants]
        args = [self.address(x) if isinstance(x, Place) else x.name for x in s.args]
        template = f"<{', '.join(constants)}>" if constants else ""
        return f"{self.owner}{s.name}{template}({', '.join(args)});"

    def for_header(self, loop: For) -> str:
        start, var = f"{self.declare(loop.var)} = {self.index(loop.first)}", loop.var.name
        header = f"for ({start}; {var} < {self.index(loop.first + loop.turns)}; {var}++)"
        return f"UNROLL({max(loop.unroll, 1)}) {header}"

    def block(self, body: Sequence[Statement], owner: str = "") -> list[str]:
        self.owner = owner
        return list(print_block(body, self.statement, self.for_header))


def print_kernel(kernel: Kernel) -> str:
    """The members of a struct that `launch.h` can run. `words` holds the operands, then the sizes.

    `slowest` and `inner` count tiles along the grid's first axis and its others. `run` does one.
    A producer warp calls `describe` once for a run, and `produce` for each tile.
    """
    printer = _CudaPrinter(kernel)
    sizes = [
        f"  const {printer.declare(var)} = words[{i}];"
        for i, var in enumerate(kernel.sizes, len(kernel.buffers))
    ]
    counts = [f"({printer.index(count)})" for _, count in kernel.grid]
    coordinates = []
    for axis, (var, _) in reversed(list(enumerate(kernel.grid))):
        peeled = f"u32(tile) % {counts[axis]}; tile = u32(tile) / {counts[axis]}"
        coordinates.append(f"  const {printer.declare(var)} = {peeled if axis else 'tile'};")
    body = printer.block(kernel.body)
    if printer.has_checks:
        body = ["  bool has_failed = false;", *body, "  if (has_failed) *error = 1;"]
    operands = [_pointer(buffer, f"words[{i}]") for i, buffer in enumerate(kernel.buffers)]
    locals_ = [
        _pointer(buffer, f"({'scratch' if buffer.scope == 'local' else 'shared'} + {offset})")
        for buffer, offset in kernel.locals.items()
    ]
    for buffer in printer.register_arrays:
        length = buffer.nbytes // buffer.dtype.itemsize
        locals_.append(f"  {_scalar(buffer.dtype)} {buffer.name}[{length}];")
    producer = kernel.producer or Producer([], [], (), ring_bytes=0, copies_results=False)
    locals_ += [f"  Received<{_word(x)}> {x.name}{{received}};" for x in producer.buffers]
    constants = {
        "SHARED_BYTES": kernel.shared_bytes,
        "RESIDENT": kernel.resident,
        "CHECKS": printer.has_checks,
        "RING_BYTES": producer.ring_bytes,
        "MAPS": sum(isinstance(x, Intrinsic) for x in producer.tensor_maps),
        "COPIES_RESULTS": producer.copies_results,
    }
    lines = ["enum { " + ", ".join(f"{k} = {int(v)}" for k, v in constants.items()) + " };\n"]

    def function(signature: str, *body: str) -> None:
        lines.extend([f"DEVICE {signature} {{", *sizes, *body, "}\n"])

    function("i32 slowest(const u64 *words)", f"  return {counts[0] if counts else 1};")
    function("i32 inner(const u64 *words)", f"  return {' * '.join(counts[1:]) or 1};")
    function(
        _RUN, "  const i32 thread = thread_number();", *operands, *locals_, *coordinates, *body
    )
    if producer.tensor_maps:
        function(_DESCRIBE, *operands, *printer.block(producer.tensor_maps, "maps."))
    if producer.body:
        function(_PRODUCE, *operands, *coordinates, *printer.block(producer.body, "ring."))
    return "\n".join(lines)


def _word(buffer: Buffer) -> str:
    return f"u{8 * buffer.dtype.itemsize}"


def _pointer(buffer: Buffer, address: str) -> str:
    return f"  auto *{buffer.name} = ({_word(buffer)} *){address};"


def print_module(sources: Sequence[str], separate: bool) -> str:
    """A file with one megakernel of all the kernels or, if `separate`, a function for each."""
    flags = {"SEPARATE_KERNELS": separate, "HAS_PRODUCER": any(_PRODUCE in x for x in sources)}
    lines = [f"#define {name}" for name, is_set in flags.items() if is_set]
    lines.append('#include "kernel.h"\n')
    lines += [f"struct Kernel{i} {{\n{source}}};\n" for i, source in enumerate(sources)]
    lines.append("#define KERNELS(X) " + " ".join(f"X({i})" for i in range(len(sources))))
    return "\n".join([*lines, '#include "launch.h"\n'])
