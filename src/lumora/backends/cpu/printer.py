"""Prints the loop IR as C, with the vector extensions that GCC and Clang share.

The types, macros and functions that it uses are in `scalar.h`, `lanes.h` and `dots.h`.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from lumora.backends.printing import print_block, print_index, shift_or_mask
from lumora.compiler.ir.loops import (
    Check,
    Compute,
    For,
    Intrinsic,
    Kernel,
    Place,
    Reg,
    Statement,
    Write,
)
from lumora.compiler.ir.tiles import lane_stride, lane_var
from lumora.graph import dtypes
from lumora.graph import index as ix

_SYMBOLS = {"add": "+", "mul": "*", "div": "/", "bitand": "&"}


def _scalar(dtype: dtypes.DType) -> str:
    """The C type in a register. A bool is 0 or 1, but 0 or -1 in a vector. Halves are raw bits."""
    if dtype == dtypes.bool_:
        return "i32"
    return "u16" if dtype in dtypes.HALVES else f"{dtype.kind}{8 * dtype.itemsize}"


def _in_memory(dtype: dtypes.DType) -> dtypes.DType:
    return dtypes.uint8 if dtype == dtypes.bool_ else dtype


def _vector(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"{scalar}x{lanes}"


def _type(reg: Reg) -> str:
    return _vector(_scalar(reg.dtype), reg.lanes)


def _literal(value: float | int | np.generic, dtype: dtypes.DType) -> str:
    """A constant with exactly these bits."""
    if dtype in dtypes.FLOATS and np.isfinite(value):
        return float(value).hex() + ("f" if dtype == dtypes.float32 else "")
    if dtype in (dtypes.bool_, *dtypes.INTEGERS) and abs(int(value)) < 2**31:
        return str(int(value))
    bits = np.array(value, dtype).view(f"u{dtype.itemsize}")
    return f"BITS({_scalar(dtype)}, (u{8 * dtype.itemsize}){int(bits):#x}ULL)"


def _convert(text: str, source: str, to: str, lanes: int) -> str:
    """Converts each lane of `text` from one scalar C type to another."""
    if lanes == 1 or source == to:
        return f"({_vector(to, lanes)})({text})"
    if (source, to) == ("i8", "i16"):
        return f"halves_of_i8x{lanes}({text})"
    if int(source[1:]) < 32 <= int(to[1:]):
        return _convert(f"widen_{source}x{lanes}({text})", "i32", to, lanes)
    if source == "f32" and to[0] != "f" and int(to[1:]) < 32:
        text = _convert(text, source, "i32", lanes)
    return f"__builtin_convertvector({text}, {to}x{lanes})"


def _mask(test: str, like: Reg) -> str:
    """Makes a bool of `test`, which compares values of the type of `like`."""
    if like.lanes == 1:
        return test
    width = _scalar(like.dtype)[1:]
    return _convert(f"(i{width}x{like.lanes})({test})", f"i{width}", "i32", like.lanes)


def _as_number(x: Reg) -> str:
    """`x`, with 1 for true. The same negation turns such numbers back into a vector of bools."""
    return f"-{x.name}" if x.dtype == dtypes.bool_ and x.lanes > 1 else x.name


def _blend(mask: str, a: Reg, b: Reg) -> str:
    return f"SELECT({_type(a)}, i{_scalar(a.dtype)[1:]}x{a.lanes}, {mask}, {a.name}, {b.name})"


def _lane_by_lane(function: str, result: Reg, args: Sequence[Reg]) -> str:
    if result.lanes == 1:
        return f"{function}({', '.join(arg.name for arg in args)})"
    lanes = (", ".join(f"{arg.name}[{i}]" for arg in args) for i in range(result.lanes))
    return _initialiser(result, (f"{function}({operands})" for operands in lanes))


def _initialiser(like: Reg, lanes: Iterable[str]) -> str:
    return f"({_type(like)}){{{', '.join(lanes)}}}"


def _header_call(function: str, args: Sequence[Reg]) -> str:
    """Calls a function of `lanes.h`. Scalars go through its one-lane version."""
    if args[0].lanes > 1:
        return f"{function}x{args[0].lanes}({', '.join(arg.name for arg in args)})"
    return f"{function}x1({', '.join(f'({_type(arg)}x1){{{arg.name}}}' for arg in args)})[0]"


def _cast(result: Reg, x: Reg) -> str:
    to, lanes = _scalar(result.dtype), x.lanes
    if result.dtype == dtypes.bool_:
        return _mask(f"{x.name} != 0", x)
    if x.dtype == dtypes.bfloat16:
        return f"BITS({_type(result)}, {_convert(x.name, 'u16', 'u32', lanes)} << 16)"
    if x.dtype == dtypes.float16:
        return _header_call("from_float16", [x])
    if result.dtype in dtypes.HALVES:
        return _header_call(f"to_{result.dtype.name}", [x])
    if x.dtype in dtypes.FLOATS and to == "u32":  # A negative value wraps, as in NumPy.
        return _convert(_convert(x.name, _scalar(x.dtype), "i64", lanes), "i64", to, lanes)
    return _convert(_as_number(x), _scalar(x.dtype), to, lanes)


def _fold(op: str, x: Reg) -> str:
    """A butterfly reduction: lanes combine at half a vector's distance, then a quarter, ..."""
    mine, other = x._replace(name="a"), x._replace(name="b")
    steps = []
    for distance in (x.lanes >> shift for shift in range(1, x.lanes.bit_length())):
        order = ", ".join(str(lane ^ distance) for lane in range(x.lanes))
        combined = _arithmetic(op, x, (mine, other))
        steps.append(f"b = SHUFFLE(a, i{_scalar(x.dtype)[1:]}x{x.lanes}, {order}); a = {combined};")
    return f"({{ {_type(x)} a = {x.name}, b; {' '.join(steps)} a[0]; }})"


def _shuffle_two(s: Compute, order: Sequence[int]) -> str:
    mask = f"i{8 * s.result.dtype.itemsize}x{s.result.lanes}"
    return f"SHUFFLE_TWO({s.args[0].name}, {s.args[1].name}, {mask}, {', '.join(map(str, order))})"


def _arithmetic(op: str, result: Reg, args: Sequence[Reg]) -> str:
    a, b, dtype, is_scalar = args[0].name, args[-1].name, result.dtype, result.lanes == 1
    match op:
        case "div" | "mod" if op == "mod" or dtype in dtypes.INTEGERS:
            kind = {"i": "signed", "u": "unsigned", "f": "float"}[dtype.kind]
            return _lane_by_lane(f"{op}_{kind}", result, args)
        case "add" | "mul" | "div" | "bitand":
            return f"{a} {_SYMBOLS[op]} {b}"
        case "neg":
            return f"-{a}"
        case "abs":
            bits = _vector(f"u{8 * dtype.itemsize}", result.lanes)
            signless = f"(u{8 * dtype.itemsize})-1 >> 1"
            return f"BITS({_type(result)}, BITS({bits}, {a}) & ({signless}))"
        case "less":
            return _mask(f"{a} < {b}", args[0])
        case "max" if is_scalar or dtype != dtypes.float32:
            wins = f"({b} > {a}) | ({b} != {b})" if dtype in dtypes.FLOATS else f"({b} > {a})"
            return f"{wins} ? {b} : {a}" if is_scalar else _blend(wins, args[1], args[0])
        case "select" if is_scalar:
            return f"{a} ? {args[1].name} : {b}"
        case "select" if dtype == dtypes.float32:
            return _header_call("select_f32", args)
        case "select":
            return _blend(_convert(a, "i32", f"i{_scalar(dtype)[1:]}", result.lanes), *args[1:])
        case "cast":
            return _cast(result, args[0])
        case "bitcast":
            return f"BITS({_type(result)}, {a})"
        case "fma" if is_scalar and dtype != dtypes.float64:
            return f"FMA({a}, {args[1].name}, {b})"
        case "fma":
            return f"{a} + {args[1].name} * {b}"
    if dtype == dtypes.float64:
        return _lane_by_lane(f"__builtin_{op}", result, args)
    return _header_call(f"{op}_f32", args)


class _CPrinter:
    def __init__(self, kernel: Kernel) -> None:
        # A size's name is the user's text, and never reaches the source.
        self.names: dict[ix.Atom, str] = {var: f"size{i}" for i, var in enumerate(kernel.sizes)}
        self.compared: dict[Reg, tuple[Reg, ...]] = {}  # The operands of each `less`.
        self.widths = {1}  # `lanes.h` is included once for each.

    def declare(self, var: ix.Var) -> str:
        return self.names.setdefault(var, var.name)

    def index(self, x: ix.Index) -> str:
        return print_index(x, self.atom)

    def atom(self, atom: ix.Atom) -> str:
        if not isinstance(atom, ix.NonlinearAtom):
            return self.names[atom]
        left, right = self.index(atom.left), self.index(atom.right)
        if atom.op in ("*", "min"):
            return f"({left} * {right})" if atom.op == "*" else f"least({left}, {right})"
        if bitwise := shift_or_mask(atom):
            return f"(({left}) {bitwise})"
        kind = "signed" if ix.low(atom.left) < 0 else "unsigned"
        return f"(i64){'div' if atom.op == '//' else 'mod'}_{kind}({left}, {right})"

    def address(self, place: Place) -> str:
        return f"{place.buffer.name} + ({self.index(place.offset)})"

    def load(self, result: Reg, place: Place) -> str:
        stored = result._replace(dtype=_in_memory(result.dtype))
        # A margin either tests the whole vector, or moves its first or last valid lane.
        lane, tests = lane_var(result.lanes), []
        first, last = "0", str((place.lanes or result.lanes) - 1)
        for margin in place.margins:
            step, start = lane_stride(margin, lane), self.index(ix.substitute(margin, {lane: 0}))
            if step == 0:
                tests.append(f"{start} >= 0")
            elif step == 1:
                first = f"-least(-({first}), {start})"
            else:
                last = f"least({last}, {start})"
        address = self.address(place)
        if len(tests) == len(place.margins) and not place.lanes:
            text = f"LOAD({_type(stored)}, {address})"
        elif stored.dtype.itemsize == 4:
            text = f"({_type(stored)})load_wordsx{result.lanes}({address}, {first}, {last})"
        else:
            text = f"LOAD_LANES({_type(stored)}, {address}, {first}, {last})"
        if place.prefetch:
            fetch = "FETCH_ONCE" if place.non_temporal else "FETCH"
            text = f"({fetch}((char *)({address}) + {place.prefetch}), {text})"
        text = _mask(f"{text} != 0", stored) if result.dtype == dtypes.bool_ else text
        return f"{' && '.join(tests)} ? {text} : ({_type(result)}){{0}}" if tests else text

    def value(self, s: Compute) -> str:
        result, names = s.result, [arg.name for arg in s.args]
        match s.op:
            case "const":
                return _literal(s.attr, result.dtype)
            case "index":
                return self.index(s.attr)
            case "load":
                return self.load(result, s.attr)
            case "ramp":
                steps = (f"({_scalar(result.dtype)}){s.attr * i}LL" for i in range(result.lanes))
                return _initialiser(result, steps)
            case "splat" | "pack":
                vector = _initialiser(result, names if s.op == "pack" else names * result.lanes)
                return _as_number(result._replace(name=vector))
            case "lane":
                return f"{_as_number(s.args[0])}[{s.attr}]"
            case "shift":
                return f"{names[0]} >> {s.attr}"
            case "shuffle_two":
                return _shuffle_two(s, s.attr)
            case "exchange":
                (bit, taken), lanes = s.attr, result.lanes
                order = [(i & ~bit | taken) + (lanes if i & bit else 0) for i in range(lanes)]
                return _shuffle_two(s, order)
            case "less":
                self.compared[result] = s.args
            case "select" if result.dtype == dtypes.float32 and result.lanes > 1:
                condition, *branches = s.args
                if (compared := self.compared.get(condition)) == tuple(branches):
                    return _header_call("lesser_f32", branches)
                if compared == tuple(reversed(branches)):
                    return _header_call("greater_f32", branches)
            case "fold":
                return _fold(s.attr, s.args[0])
        return _arithmetic(s.op, result, s.args)

    def statement(self, s: Statement) -> str:
        if isinstance(s, Compute):
            self.widths.add(s.result.lanes)
            if s.op == "fma" and s.result.dtype == dtypes.float32 and s.result.lanes > 2:
                return f"ACCUMULATE({s.result.lanes}, {', '.join(arg.name for arg in s.args)});"
            if s.op == "set_lane":
                value = f"-({s.args[1].name})" if s.result.dtype.kind == "b" else s.args[1].name
                return f"{s.result.name}[{self.index(s.attr)}] = {value};"
            if s.op == "dot":
                return f"{s.attr}({', '.join(arg.name for arg in s.args)});"
            declared = "" if s.overwrites else f"{_type(s.result)} "
            return f"{declared}{s.result.name} = {self.value(s)};"
        if isinstance(s, Check):
            name, is_signed = self.declare(s.var), int(s.value.dtype.kind == "i")
            checked = f"check_index({s.value.name}, {is_signed}, {self.index(s.extent)}, error)"
            return f"i64 {name}_raw = {checked}, {name} = {name}_raw < 0 ? 0 : {name}_raw;"
        if isinstance(s, Intrinsic) and s.name == "prefetch" and isinstance(s.args[0], Place):
            return f"FETCH({self.address(s.args[0])});"
        if isinstance(s, Intrinsic) and s.name == "forget":
            return "FORGET_LOADS();"
        assert isinstance(s, Write), f"a CPU has no intrinsic for {s}"
        value = s.value.name
        if s.value.dtype == dtypes.bool_:
            value = _convert(_as_number(s.value), "i32", "u8", s.value.lanes)
        valid = " && ".join(f"{self.names[var]}_raw >= 0" for var in s.checked)
        store = f"STORE({self.address(s.place)}, {value});"
        if s.place.lanes:
            store = f"STORE_LANES({self.address(s.place)}, {value}, {s.place.lanes});"
        return f"if ({valid}) {store}" if valid else store

    def for_header(self, loop: For) -> str:
        var = self.declare(loop.var)
        return f"for (i64 {var} = 0; {var} < {self.index(loop.turns)}; {var}++)"


def print_kernel(kernel: Kernel) -> str:
    """A file that exports `lumora_count`, the number of tiles, and `lumora_tile` to run one."""
    printer = _CPrinter(kernel)
    sizes = [f"  const i64 size{i} = sizes[{i}];" for i in range(len(kernel.sizes))]
    coordinates = []
    for var, count in reversed(kernel.grid):
        name, n = printer.declare(var), printer.index(count)
        coordinates.append(f"  const i64 {name} = (u64)tile % ({n}); tile = (u64)tile / ({n});")
    body = list(print_block(kernel.body, printer.statement, printer.for_header))
    # Pointers are not `restrict`: GCC would hoist loads across a register tile's loop, and spill.
    places = {buffer: f"buffers[{i}]" for i, buffer in enumerate(kernel.buffers)}
    places |= {buffer: f"(void *)(scratch + {at})" for buffer, at in kernel.locals.items()}
    counts = [f"({printer.index(count)})" for _, count in kernel.grid] or ["1"]
    lines = [
        '#include "scalar.h"\n#include "dots.h"',
        *(f'#define N {width}\n#include "lanes.h"' for width in sorted(printer.widths)),
        "\ni64 lumora_count(const i64 *sizes, i64 *slowest) {",
        *sizes,
        f"  *slowest = {counts[0]};",
        f"  return {' * '.join(counts)};\n}}\n",
        "void lumora_tile(void **buffers, const i64 *sizes, i64 tile, char *scratch, i32 *error) {",
        *(f"  {_scalar(_in_memory(x.dtype))} *{x.name} = {at};" for x, at in places.items()),
        *sizes,
        *coordinates,
        *body,
        "}\n",
    ]
    return "\n".join(lines)
