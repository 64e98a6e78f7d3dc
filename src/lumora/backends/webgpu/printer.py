"""The loop IR of one thread as WGSL. Each lane is a value, and loops are unrolled here."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

from lumora.backends.gpu.hardware import THREADS
from lumora.backends.gpu.layouts import THREAD, index_type
from lumora.backends.webgpu import memory
from lumora.backends.webgpu.dialect import Dialect, converted
from lumora.backends.webgpu.interface import CUT_LOOP, NARROW_SUBGROUP, Interface, Operand, formula
from lumora.compiler.ir.expr import Buffer
from lumora.compiler.ir.loops import Check, Compute, For, If, Kernel, Place, Reg, Statement, Write
from lumora.graph import index as ix
from lumora.graph.index import Atom, Index, Term, Var

_SIZES = {"load": 3, "exp2": 20, "log2": 40, "sin": 150, "mod": 40, "shuffle": 10, "splat": 0}
_MOST_SIZE = 4000  # Of an unrolled loop.
_MOST_TURNS = 60_000  # Of a thread, before an adapter that cuts loops short is checked for that.


class _Printer:
    def __init__(self, kernel: Kernel, dialect: Dialect) -> None:
        self.dialect, self.variables = dialect, memory.variables(kernel, dialect)
        self.names: dict[Atom, str] = {THREAD: "thread"}
        self.fixed: dict[Var, Index] = {}
        self.lanes: dict[Reg, list[str]] = {}
        self.arrays: dict[Buffer, None] = {}
        self.barrier = "workgroupBarrier();" + " storageBarrier();" * bool(kernel.scratch_bytes)
        self.valid: dict[Atom, str] = {}
        self.computed: dict[str, str] = {}
        self.loaded: dict[str, str] = {}
        self.lines: list[str] = []
        self.has_shuffles = False

    def let(self, text: str, known: dict[str, str] | None = None) -> str:
        """A name for a value. Unrolled loops repeat much, and drivers are slow to find that."""
        known = self.computed if known is None else known
        if text not in known:
            known[text] = f"v{len(self.lines)}"
            self.lines.append(f"let {known[text]} = {text};")
        return known[text]

    def declare(self, var: Var, value: str) -> None:
        self.names[var] = self.let(f"{index_type(var.index)}({value})")

    @contextmanager
    def inside(self, head: str, repeats: bool = False) -> Iterator[None]:
        outer, self.computed = self.computed, dict(self.computed)
        self.loaded = {} if repeats else self.loaded
        self.lines.append(f"{head} {{")
        yield
        self.lines.append("}")
        self.computed, self.loaded = outer, {}

    def index(self, x: Index, kind: str = "") -> str:
        x = ix.substitute(x, self.fixed)
        (terms, constant), own = ix.parts(x), index_type(x)
        texts = [converted(self.atom(a), own, a.low < 0) + f" * {c}" * (c != 1) for a, c in terms]
        text = " + ".join(texts + [f"{own}({constant})"] * bool(constant or not texts))
        return converted(text, kind, ix.low(x) < 0)

    def atom(self, atom: Atom) -> str:
        return self.let(self.term(atom)) if isinstance(atom, Term) else self.names[atom]

    def term(self, term: Term) -> str:
        kind = max(map(index_type, (term.left, term.right, term.index)))
        left, right = self.index(term.left, kind), self.index(term.right, kind)
        if term.op in ("*", "min"):
            return f"{left} * {right}" if term.op == "*" else f"least_{kind}({left}, {right})"
        if isinstance(term.right, int) and term.right.bit_count() == 1:
            how = f">> {term.right.bit_length() - 1}u" if term.op == "//" else f"& {term.right - 1}"
            return f"{left} {how}"
        if ix.low(term.left) >= 0:
            return f"u{kind[1:]}({left}) {term.op[0]} u{kind[1:]}({right})"
        return f"{'divide' if term.op == '//' else 'modulo'}_{kind}({left}, {right})"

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

    def load(self, place: Place, result: Reg) -> list[str]:
        """What lies outside a buffer is safe to read, and is then left out."""
        lanes, size = range(result.lanes), result.dtype.itemsize
        if place.buffer.scope == "register":
            return [self.let(self.register(place, i), {}) for i in lanes]

        def read(element: str) -> str:
            return self.let(f"{place.buffer.name}_read({element})", self.loaded)

        if memory.aligned_bytes(place, result.lanes) < 4:
            bits = [
                f"({read(word)} >> {low})" for word, low in (self.part(place, i) for i in lanes)
            ]
        else:
            count = self.variables[place.buffer].words
            fields = [f".{x}" * (count > 1) for x in "xyzw"[:count]]
            words = [read(x) + field for x in self.elements(place, len(lanes)) for field in fields]
            places = [divmod(i * size, 4) for i in lanes]
            bits = [f"({words[k]} >> {8 * byte}u)" if byte else words[k] for k, byte in places]
            if size == 8:
                bits = [f"wide({words[k]}, {words[k + 1]})" for k, _ in places]
        if inside := " && ".join(f"({self.index(margin)} >= 0)" for margin in place.margins):
            bits = [f"select(u{max(8 * size, 32)}(0), {x}, {self.let(inside)})" for x in bits]
        return [self.let(self.dialect.from_bits(x, result.dtype)) for x in bits]

    def writes(self, s: Write) -> list[str]:
        place, values = s.place, self.lanes[s.value]
        name, size = place.buffer.name, s.value.dtype.itemsize
        if place.buffer.scope == "register":
            return [f"{self.register(place, i)} = {x};" for i, x in enumerate(values)]
        bits, self.loaded = [self.dialect.to_bits(x, s.value.dtype) for x in values], {}
        if memory.aligned_bytes(place, len(values)) < 4:
            mask, parts = 256**size - 1, ((x, *self.part(place, i)) for i, x in enumerate(bits))
            return [f"{name}_merge({at}, {x} << {low}, {mask}u << {low});" for x, at, low in parts]
        if size == 8:
            words = [f"u32({x} >> {low}u)" for x in bits for low in (0, 32)]
        else:
            moved = [f"({x} << {8 * i * size % 32}u)" for i, x in enumerate(bits)]
            words = [" | ".join(moved[i : i + 4 // size]) for i in range(0, len(bits), 4 // size)]
        count = self.variables[place.buffer].words
        vector = f"vec{count}" * (count > 1)
        return [
            f"{name}_write({element}, {vector}({', '.join(words[k * count :][:count])}));"
            for k, element in enumerate(self.elements(place, len(values)))
        ]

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
            case "fma":
                return self.multiply_add(s, args)
        return dialect.operation(s.op, args, s.args[0].dtype)

    def multiply_add(self, s: Compute, args: Sequence[str]) -> str:
        text = self.dialect.operation("fma", args, s.result.dtype)
        # A driver would take a shared factor out of a sum, which can then overflow.
        return self.dialect.kept(text, s.result.dtype) if s.attr else text

    def compute(self, s: Compute) -> list[str]:
        args, dtype, dialect = [self.lanes[x] for x in s.args], s.result.dtype, self.dialect
        match s.op:
            case "splat" | "pack":
                return [x for (x,) in args] * (s.result.lanes // len(args))
            case "lane":
                return [args[0][s.attr]]
            case "load":
                return self.load(s.attr, s.result)
            case "fold":
                return [reduce(lambda *xs: self.let(dialect.operation(s.attr, xs, dtype)), args[0])]
            case "dot":
                (total,) = args[0]
                for pair in zip(*args[1:], strict=True):
                    factors = [f"{dialect.carrier(dtype)}({x})" for x in pair]
                    total = self.let(self.multiply_add(s, [total, *factors]))
                return [total]
        lanes = range(s.result.lanes)
        return [self.let(self.lane(s, [x[i % len(x)] for x in args], i)) for i in lanes]

    def check(self, s: Check) -> None:
        is_wide = s.value.dtype.itemsize == 8 or index_type(s.extent) == "i64"
        kind = f"{s.value.dtype.kind}{64 if is_wide else 32}"
        extent = self.index(s.extent, kind)
        found = self.let(
            f"checked_{kind}({converted(self.lanes[s.value][0], kind, True)}, {extent})"
        )
        self.valid[s.var] = self.let(f"({found} < {extent})")
        self.declare(s.var, f"select({kind}(0), {found}, {self.valid[s.var]})")

    def block(self, body: Sequence[Statement]) -> None:
        for s in body:
            if isinstance(s, For) and _is_unrolled(s):
                for turn in range(ix.high(s.turns)):
                    self.fixed[s.var] = turn
                    self.block(s.body)
            elif isinstance(s, For):
                name, kind = self.names.setdefault(s.var, s.var.name), index_type(s.var.index)
                head = (
                    f"for (var {name} = {kind}(0); {self.index(s.turns, kind)} > {name}; {name}++)"
                )
                with self.inside(head, repeats=True):
                    self.block(s.body)
            elif isinstance(s, If):
                with self.inside(f"if {self.lanes[s.condition][0]}"):
                    self.block(s.body)
            elif isinstance(s, Compute):
                self.lanes[s.result] = self.compute(s)
            elif isinstance(s, Write):
                valid, lines = " && ".join(self.valid[x] for x in s.checked), self.writes(s)
                self.lines += [f"if {valid} {{", *lines, "}"] if valid else lines
            elif isinstance(s, Check):
                self.check(s)
            else:
                self.lines.append(self.barrier)
                self.loaded = {}


def _is_unrolled(loop: For) -> bool:
    """Left as a loop, it keeps its registers in memory. That is slow, but compiles in time."""
    if not isinstance(loop.turns, int) or loop.turns > max(loop.unroll, 1):
        return False
    return loop.turns <= 1 or loop.turns * _size(loop.body) <= _MOST_SIZE


def _size(body: Sequence[Statement]) -> int:
    def size(s: Statement) -> int:
        if isinstance(s, For | If):
            return _size(s.body) * (
                ix.high(s.turns) if isinstance(s, For) and _is_unrolled(s) else 1
            )
        return s.result.lanes * _SIZES.get(s.op, 1) if isinstance(s, Compute) else 4

    return sum(map(size, body))


def _turns(body: Sequence[Statement]) -> int:
    loops = (s for s in body if isinstance(s, For))
    own = sum(ix.high(s.turns) * ((not _is_unrolled(s)) + _turns(s.body)) for s in loops)
    return own + sum(_turns(s.body) for s in body if isinstance(s, If))


def print_kernel(kernel: Kernel, dialect: Dialect) -> str:
    """A workgroup has one tile, unless it needs scratch memory: then a few take them in turn."""
    printer, found, rest = _Printer(kernel, dialect), memory.parameter, "tile"
    for number, size in enumerate(kernel.sizes, 2):
        printer.declare(size, found(number))
    for var, count in reversed(kernel.grid):
        printer.declare(var, f"{rest} % {printer.index(count, 'u32')}")
        rest = printer.let(f"{rest} / {printer.index(count, 'u32')}")
    printer.block(kernel.body)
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
    may_fail = bool(printer.valid or checks)
    each = f"for (var tile = first; {found(1)} > tile; tile += groups.x)"
    lines = [
        Interface(operands, grid, 4 * vectors, bool(kernel.scratch_bytes), may_fail).line(),
        f"@group(0) @binding(0) var<uniform> parameters: array<vec4<u32>, {vectors}>;",
        "@group(0) @binding(1) var<storage, read_write> status: atomic<u32>;",
        "@group(0) @binding(2) var<storage, read_write> scratch: array<atomic<u32>>;",
        "var<private> scratch_start: u32;",
        *memory.declarations(kernel, printer.variables, dialect),
        f"@compute @workgroup_size({THREADS})",
        "fn main(@builtin(local_invocation_index) number: u32,",
        "@builtin(subgroup_size) width: u32," * printer.has_shuffles,
        "@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u) {",
        f"zero = {found(0)}; scratch_start = group.x * {kernel.scratch_bytes}u;",
        f"let thread = i32(number & {THREADS - 1}u); let first = group.y * groups.x + group.x;",
        *arrays,
        f"{each} {{" if kernel.scratch_bytes else f"if {found(1)} > first {{ let tile = first;",
        *printer.lines,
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
