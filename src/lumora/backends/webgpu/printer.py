"""The loop IR of one thread as WGSL. Each lane is a value of its own, and loops are unrolled here."""

from collections.abc import Iterator, Sequence
from functools import reduce

from lumora.backends.gpu.hardware import THREADS
from lumora.backends.gpu.layouts import THREAD
from lumora.backends.webgpu import memory
from lumora.backends.webgpu.dialect import Dialect
from lumora.backends.webgpu.interface import CUT_LOOP, NARROW_SUBGROUP, Interface, Operand, formula
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.index import Atom, Index, Term, Var
from lumora.kernel.loops import Check, Compute, For, If, Kernel, Place, Reg, Statement, Write
from lumora.rewrite.expr import Buffer

_MOST_TURNS = 60_000  # Of a thread, before an adapter that cuts loops short is checked for that.


def _integer(x: Index) -> str:
    terms, constant = ix.parts(x)
    most = abs(constant) + sum(abs(c) * max(-atom.low, atom.high) for atom, c in terms)
    return "i32" if most < 2**31 else "i64"


class _Printer:
    def __init__(self, kernel: Kernel, dialect: Dialect) -> None:
        self.dialect, self.variables = dialect, memory.variables(kernel, dialect)
        # A size's name is the user's text, and never reaches the source.
        self.names: dict[Atom, str] = {var: f"size{i}" for i, var in enumerate(kernel.sizes)}
        self.names[THREAD] = "thread"
        self.fixed: dict[Var, Index] = {}
        self.lanes: dict[Reg, list[str]] = {}
        self.arrays: dict[Buffer, None] = {}
        self.barrier = "workgroupBarrier();" + " storageBarrier();" * bool(kernel.scratch_bytes)
        self.has_checks = self.has_shuffles = False

    def declare(self, var: Var, value: str, keyword: str = "let") -> str:
        return f"{keyword} {self.names.setdefault(var, var.name)} = {_integer(var.index)}({value});"

    def index(self, x: Index, kind: str = "") -> str:
        x = ix.substitute(x, self.fixed)
        (terms, constant), own = ix.parts(x), _integer(x)
        texts = [f"{own}({self.atom(a)})" + (f" * {c}" if c != 1 else "") for a, c in terms]
        text = " + ".join(texts + [f"{own}({constant})"] * bool(constant or not texts))
        return f"{kind}({text})"

    def atom(self, atom: Atom) -> str:
        if not isinstance(atom, Term):
            return self.names[atom]
        kind = max(map(_integer, (atom.left, atom.right, atom.index)))
        left, right = self.index(atom.left, kind), self.index(atom.right, kind)
        if atom.op in ("*", "min"):
            return f"{left} * {right}" if atom.op == "*" else f"least_{kind}({left}, {right})"
        if isinstance(atom.right, int) and atom.right.bit_count() == 1:
            how = f">> {atom.right.bit_length() - 1}u" if atom.op == "//" else f"& {atom.right - 1}"
            return f"{left} {how}"
        if ix.low(atom.left) >= 0:
            return f"u{kind[1:]}({left}) {atom.op[0]} u{kind[1:]}({right})"
        return f"{'divide' if atom.op == '//' else 'modulo'}_{kind}({left}, {right})"

    def register(self, place: Place, lane: int) -> str:
        self.arrays[place.buffer] = None
        return f"{place.buffer.name}[{self.index(place.offset + lane)}]"

    def elements(self, place: Place, lanes: int) -> list[str]:
        """The numbers of the variable's elements that an aligned access covers."""
        size, unit = place.buffer.dtype.itemsize, 4 * self.variables[place.buffer].words
        first = ix.divide(place.offset * size, unit)[0]
        return [self.index(first + i, "u32") for i in range(lanes * size // unit)]

    def part(self, place: Place, lane: int) -> tuple[str, str]:
        """The word that holds a narrow lane, and the bits below it."""
        size = place.buffer.dtype.itemsize
        word, within = ix.divide(place.offset + lane, 4 // size)
        return self.index(word, "u32"), self.index(8 * size * within, "u32")

    def load(self, place: Place, result: Reg, lines: list[str]) -> list[str]:
        """What lies outside a buffer is safe to read, and is then left out."""
        lanes, dtype, name = range(result.lanes), result.dtype, place.buffer.name
        if place.buffer.scope == "register":
            return [self.register(place, i) for i in lanes]
        if memory.aligned_bytes(place, result.lanes) < 4:
            bits = ["({}_read({}) >> {})".format(name, *self.part(place, i)) for i in lanes]
        else:
            count, words = self.variables[place.buffer].words, []
            for k, element in enumerate(self.elements(place, result.lanes)):
                lines.append(f"let {result.name}_w{k} = {name}_read({element});")
                words += [f"{result.name}_w{k}" + f".{x}" * (count > 1) for x in "xyzw"[:count]]
            places = [divmod(i * dtype.itemsize, 4) for i in lanes]
            bits = [f"({words[k]} >> {8 * byte}u)" if byte else words[k] for k, byte in places]
            if dtype.itemsize == 8:
                bits = [f"wide({words[k]}, {words[k + 1]})" for k, _ in places]
        if inside := " && ".join(f"({self.index(margin)} >= 0)" for margin in place.margins):
            bits = [
                f"select({'u64' if dtype.itemsize == 8 else 'u32'}(0), {x}, {inside})" for x in bits
            ]
        return [self.dialect.from_bits(x, dtype) for x in bits]

    def write(self, s: Write) -> Iterator[str]:
        place, dtype, values = s.place, s.value.dtype, self.lanes[s.value]
        name, size = place.buffer.name, dtype.itemsize
        if place.buffer.scope == "register":
            yield from (f"{self.register(place, i)} = {x};" for i, x in enumerate(values))
            return
        bits = [self.dialect.to_bits(x, dtype) for x in values]
        valid = " && ".join(f"{self.names[var]}_is_valid" for var in s.checked)
        yield from [f"if {valid} {{"] * bool(valid)
        if memory.aligned_bytes(place, len(values)) < 4:
            for x, (word, shift) in ((x, self.part(place, i)) for i, x in enumerate(bits)):
                yield f"{name}_merge({word}, {x} << {shift}, {256**size - 1}u << {shift});"
        else:
            if size == 8:
                words = [f"u32({x} >> {shift}u)" for x in bits for shift in (0, 32)]
            else:
                moved = [f"({x} << {8 * i * size % 32}u)" for i, x in enumerate(bits)]
                words = [
                    " | ".join(moved[i : i + 4 // size]) for i in range(0, len(bits), 4 // size)
                ]
            count = self.variables[place.buffer].words
            for k, element in enumerate(self.elements(place, len(values))):
                value = ", ".join(words[k * count : (k + 1) * count])
                yield f"{name}_write({element}, {f'vec{count}' * (count > 1)}({value}));"
        yield from ["}"] * bool(valid)

    def lane(self, s: Compute, args: Sequence[str], number: int) -> str:
        dialect, dtype = self.dialect, s.result.dtype
        match s.op:
            case "const":
                return dialect.constant(s.attr, dtype)
            case "index":
                return self.index(s.attr, dialect.carrier(dtype))
            case "ramp":
                return f"{dialect.carrier(dtype)}({number * s.attr})"
            case "shift":
                return f"{args[0]} >> {s.attr}u"
            case "select":
                return f"select({args[2]}, {args[1]}, {args[0]})"
            case "cast":
                return dialect.cast(args[0], s.args[0].dtype, dtype)
            case "bitcast":
                return dialect.from_bits(dialect.to_bits(args[0], s.args[0].dtype), dtype)
            case "shuffle":
                self.has_shuffles, bits = True, dialect.to_bits(args[0], dtype)
                low, high = (
                    f"subgroupShuffleXor(u32({bits}{x}), {s.attr}u)" for x in ("", " >> 32u")
                )
                return dialect.from_bits(
                    f"wide({low}, {high})" if dtype.itemsize == 8 else low, dtype
                )
        return dialect.operation(s.op, args, s.args[0].dtype)

    def compute(self, s: Compute) -> list[str]:
        result, args, lines = s.result, [self.lanes[x] for x in s.args], list[str]()
        dtype, operation = result.dtype, self.dialect.operation
        if s.op in ("splat", "pack", "lane"):
            picked = [args[0][s.attr]] if s.op == "lane" else [x for (x,) in args]
            self.lanes[result] = picked * (result.lanes // len(picked))
            return lines
        if s.op == "load":
            values = self.load(s.attr, result, lines)
        elif s.op == "fold":
            values = [reduce(lambda a, b: operation(s.attr, [a, b], dtype), args[0])]
        elif s.op == "dot":
            pairs = [
                [f"{self.dialect.carrier(dtype)}({x})" for x in xs]
                for xs in zip(*args[1:], strict=True)
            ]
            values = [
                reduce(lambda total, xs: operation("fma", [total, *xs], dtype), pairs, args[0][0])
            ]
        else:
            values = [self.lane(s, [x[i % len(x)] for x in args], i) for i in range(result.lanes)]
        self.lanes[result] = names = [f"{result.name}_{i}" for i in range(result.lanes)]
        return lines + [f"let {name} = {x};" for name, x in zip(names, values, strict=True)]

    def check(self, s: Check) -> list[str]:
        self.has_checks, name = True, s.var.name
        is_wide = s.value.dtype.itemsize == 8 or _integer(s.extent) == "i64"
        kind = f"{s.value.dtype.kind}{64 if is_wide else 32}"
        extent = self.index(s.extent, kind)
        return [
            f"let {name}_raw = checked_{kind}({kind}({self.lanes[s.value][0]}), {extent});",
            f"let {name}_is_valid = ({name}_raw < {extent});",
            self.declare(s.var, f"select({kind}(0), {name}_raw, {name}_is_valid)"),
        ]

    def block(self, body: Sequence[Statement]) -> Iterator[str]:
        for s in body:
            if isinstance(s, For) and isinstance(s.turns, int) and s.turns <= max(s.unroll, 1):
                for turn in range(s.turns):
                    self.fixed[s.var] = turn
                    yield from ("{", *self.block(s.body), "}")
            elif isinstance(s, For):
                start, name = self.declare(s.var, "0", "var"), s.var.name
                end = self.index(s.turns, _integer(s.var.index))
                yield from (
                    f"for ({start} {end} > {name}; {name} += 1) {{",
                    *self.block(s.body),
                    "}",
                )
            elif isinstance(s, If):
                yield from (f"if {self.lanes[s.condition][0]} {{", *self.block(s.body), "}")
            elif isinstance(s, Compute):
                yield from self.compute(s)
            elif isinstance(s, Write):
                yield from self.write(s)
            else:
                yield from self.check(s) if isinstance(s, Check) else [self.barrier]


def _turns(body: Sequence[Statement]) -> int:
    loops = [(ix.high(s.turns), s) for s in body if isinstance(s, For)]
    own = sum(n * ((n > max(s.unroll, 1)) + _turns(s.body)) for n, s in loops)
    return own + sum(_turns(s.body) for s in body if isinstance(s, If))


def print_kernel(kernel: Kernel, dialect: Dialect) -> str:
    """A workgroup has one tile, unless it needs scratch memory: then a few take them in turn."""
    printer, found = _Printer(kernel, dialect), memory.parameter
    tile = [printer.declare(var, found(i)) for i, var in enumerate(kernel.sizes, 2)]
    tile.append("var rest = tile;")
    for var, count in reversed(kernel.grid):
        extent = printer.index(count, "u32")
        tile += [printer.declare(var, f"rest % {extent}"), f"rest /= {extent};"]
    tile += printer.block(kernel.body)
    arrays = [
        f"var {b.name}: array<{dialect.carrier(b.dtype)}, {b.nbytes // b.dtype.itemsize}>;"
        for b in printer.arrays
    ]
    checks = []
    if dialect.cuts_loops and (kernel.scratch_bytes or _turns(kernel.body) > _MOST_TURNS):
        checks.append("var turns = 0u; while turns < 3u + zero { turns++; }")
        checks.append(f"if turns < 3u {{ trouble |= {CUT_LOOP}u; }}")
    if printer.has_shuffles:
        checks.append(f"if width < {dialect.warp}u {{ trouble |= {NARROW_SUBGROUP}u; }}")
    operands = [
        Operand(i, b.nbytes, printer.variables[b].pieces, b.scope == "weight")
        for i, b in enumerate(kernel.buffers)
        if b in printer.variables
    ]
    grid, vectors = (
        [formula(n, kernel.sizes) for _, n in kernel.grid],
        (5 + len(kernel.sizes) + len(operands)) // 4,
    )
    may_fail = printer.has_checks or bool(checks)
    each = f"for (var tile = first; {found(1)} > tile; tile += groups.x)"
    lines = [
        Interface(operands, grid, 4 * vectors, bool(kernel.scratch_bytes), may_fail).line(),
        f"@group(0) @binding(0) var<uniform> parameters: array<vec4<u32>, {vectors}>;",
        "@group(0) @binding(1) var<storage, read_write> status: atomic<u32>;",
        "@group(0) @binding(2) var<storage, read_write> scratch: array<atomic<u32>>;",
        "var<private> scratch_start: u32;",
        *memory.declarations(kernel, printer.variables, dialect),
        f"@compute @workgroup_size({THREADS})",
        "fn main(@builtin(local_invocation_index) number: u32, @builtin(workgroup_id) group: vec3u,",
        "@builtin(subgroup_size) width: u32," * printer.has_shuffles,
        "@builtin(num_workgroups) groups: vec3u) {",
        f"zero = {found(0)}; scratch_start = group.x * {kernel.scratch_bytes}u;",
        f"let thread = i32(number & {THREADS - 1}u); let first = group.y * groups.x + group.x;",
        *arrays,
        f"{each} {{" if kernel.scratch_bytes else f"if {found(1)} > first {{ let tile = first;",
        *tile,
        "}",
        *checks,
        "if trouble != 0u { atomicOr(&status, trouble); }" * may_fail,
        "}",
    ]
    return "\n".join(_indented(filter(None, lines))) + "\n"


def _indented(lines: Iterator[str]) -> Iterator[str]:
    depth = 0
    for line in lines:
        yield "  " * (depth - (line == "}")) + line
        depth += line.count("{") - line.count("}")
