"""Prints a kernel's loop IR as the WGSL of one thread.

WGSL has no vectors of narrow types and no way to ask for unrolling. So the printer gives each lane
a scalar value of its own, unrolls loops itself, and eliminates common subexpressions as it goes.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

from lumora.backends.gpu.hardware import THREADS
from lumora.backends.gpu.layouts import THREAD, access_alignment, index_type
from lumora.backends.printing import print_index, shift_or_mask
from lumora.backends.webgpu import buffers, interface, tuning
from lumora.backends.webgpu.dialect import WgslDialect, convert
from lumora.compiler.ir.buffers import Buffer
from lumora.compiler.ir.loops import Check, Compute, For, If, Kernel, Place, Reg, Statement, Write
from lumora.graph import index as ix
from lumora.graph.index import Atom, Index, NonlinearAtom, Var

# Some adapters silently end a thread's loops after 65,535 iterations in all. A kernel that may come
# near that ends with one more loop, and reports an error if that does not run.
_MAX_SAFE_ITERATIONS = 60_000


class _WgslPrinter:
    def __init__(self, kernel: Kernel, dialect: WgslDialect) -> None:
        self.dialect, self.variables = dialect, buffers.choose_variables(kernel, dialect)
        self.names: dict[Atom, str] = {THREAD: "thread"}
        self.unrolled: dict[Var, Index] = {}  # The current iteration of each unrolled loop.
        self.lanes: dict[Reg, list[str]] = {}
        self.register_arrays: dict[Buffer, None] = {}  # In the order of their first use.
        self.in_range: dict[Atom, str] = {}  # For each checked index, the name of that boolean.
        self.computed: dict[str, str] = {}  # The names of the expressions that are in scope.
        self.loaded: dict[str, str] = {}  # Likewise for loads, until memory may have changed.
        self.lines: list[str] = []
        self.has_shuffles, self.uses_scratch = False, bool(kernel.scratch_bytes)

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
    def scope(self, header: str) -> Iterator[None]:
        outer, self.computed = self.computed, dict(self.computed)
        self.lines.append(f"{header} {{")
        yield
        self.lines.append("}")
        self.computed, self.loaded = outer, {}

    def index(self, x: Index, kind: str = "") -> str:
        """`x` as the type `kind`, or by default as the narrowest that can compute it."""
        x = ix.substitute(x, self.unrolled)
        own = index_type(x)
        text = print_index(x, lambda a: convert(self.atom(a), own, a.low < 0), own)
        return convert(text, kind, ix.low(x) < 0)

    def atom(self, atom: Atom) -> str:
        return self.let(self.term(atom)) if isinstance(atom, NonlinearAtom) else self.names[atom]

    def term(self, term: NonlinearAtom) -> str:
        kind = max(map(index_type, (term.left, term.right, term.index)))
        left, right = self.index(term.left, kind), self.index(term.right, kind)
        if term.op in ("*", "min"):
            return f"{left} * {right}" if term.op == "*" else f"least_{kind}({left}, {right})"
        if bitwise := shift_or_mask(term, shift_suffix="u"):
            return f"{left} {bitwise}"
        if ix.low(term.left) >= 0:
            return f"u{kind[1:]}({left}) {'/' if term.op == '//' else '%'} u{kind[1:]}({right})"
        return f"{'divide' if term.op == '//' else 'modulo'}_{kind}({left}, {right})"

    def register(self, place: Place, lane: int) -> str:
        self.register_arrays[place.buffer] = None
        return f"{place.buffer.name}[{self.index(place.offset + lane)}]"

    def elements(self, place: Place, lanes: int) -> list[str]:
        """The indices of the WGSL array's elements that an aligned access covers."""
        size, element_bytes = place.buffer.dtype.itemsize, 4 * self.variables[place.buffer].words
        first = ix.divide(place.offset * size, element_bytes)[0]
        return [self.index(first + i, "u32") for i in range(lanes * size // element_bytes)]

    def subword(self, place: Place, lane: int) -> tuple[str, str]:
        """The index of the word that holds a narrow lane, and the lane's first bit in it."""
        size = place.buffer.dtype.itemsize
        word, within = ix.divide(place.offset + lane, 4 // size)
        return self.index(word, "u32"), self.index(8 * size * within, "u32")

    def load(self, place: Place, result: Reg) -> list[str]:
        """Reading out of bounds is safe in WGSL, so padding is applied after the load."""
        if place.buffer.scope == "register":
            return [self.let(self.register(place, i), known={}) for i in range(result.lanes)]
        bits = self.load_bits(place, result.lanes)
        if inside := " && ".join(f"({self.index(margin)} >= 0)" for margin in place.margins):
            zero = "u64(0)" if result.dtype.itemsize == 8 else "u32(0)"
            bits = [f"select({zero}, {x}, {self.let(inside)})" for x in bits]
        return [self.let(self.dialect.from_bits(x, result.dtype)) for x in bits]

    def load_bits(self, place: Place, lanes: int) -> list[str]:
        """For each lane, an unsigned integer whose lowest bits are that lane's."""

        def read(element: str) -> str:
            return self.let(f"{place.buffer.name}_read({element})", self.loaded)

        if access_alignment(place, lanes) < 4:
            subwords = (self.subword(place, i) for i in range(lanes))
            return [f"({read(word)} >> {shift})" for word, shift in subwords]
        size, width = place.buffer.dtype.itemsize, self.variables[place.buffer].words
        words = [read(element) for element in self.elements(place, lanes)]
        if width > 1:
            words = [f"{vector}.{field}" for vector in words for field in "xyzw"[:width]]
        if size == 8:
            return [f"wide({words[2 * i]}, {words[2 * i + 1]})" for i in range(lanes)]
        starts = [divmod(i * size, 4) for i in range(lanes)]
        return [f"({words[k]} >> {8 * byte}u)" if byte else words[k] for k, byte in starts]

    def stores(self, place: Place, value: Reg) -> Iterator[str]:
        name, size, lanes = place.buffer.name, value.dtype.itemsize, self.lanes[value]
        if place.buffer.scope == "register":
            yield from (f"{self.register(place, i)} = {x};" for i, x in enumerate(lanes))
            return
        self.loaded = {}
        bits = [self.dialect.to_bits(x, value.dtype) for x in lanes]
        if access_alignment(place, len(bits)) < 4:
            for i, x in enumerate(bits):
                word, shift = self.subword(place, i)
                yield f"{name}_merge({word}, {x} << {shift}, {256**size - 1}u << {shift});"
            return
        if size == 8:
            words = [f"u32({x} >> {shift}u)" for x in bits for shift in (0, 32)]
        else:
            shifted = [f"({x} << {8 * i * size % 32}u)" for i, x in enumerate(bits)]
            words = [" | ".join(shifted[i : i + 4 // size]) for i in range(0, len(bits), 4 // size)]
        width = self.variables[place.buffer].words
        vector = f"vec{width}" if width > 1 else ""
        for k, element in enumerate(self.elements(place, len(bits))):
            yield f"{name}_write({element}, {vector}({', '.join(words[k * width :][:width])}));"

    def elementwise(self, s: Compute, args: Sequence[str], lane: int) -> str:
        dialect, dtype = self.dialect, s.result.dtype
        match s.op:
            case "const":
                return dialect.constant(s.attr, dtype)
            case "index":
                return self.index(s.attr, dialect.value_type(dtype))
            case "ramp":
                return f"{dialect.value_type(dtype)}({lane * s.attr})"
            case "shift":
                return f"{args[0]} >> {s.attr}u"
            case "select":
                return f"select({args[2]}, {args[1]}, {args[0]})"
            case "cast":
                return dialect.cast(args[0], s.args[0].dtype, dtype)
            case "bitcast":
                return dialect.from_bits(dialect.to_bits(args[0], s.args[0].dtype), dtype)
            case "shuffle":
                self.has_shuffles = True
                bits = dialect.to_bits(args[0], dtype)
                low = f"subgroupShuffleXor(u32({bits}), {s.attr}u)"
                both = f"wide({low}, subgroupShuffleXor(u32({bits} >> 32u), {s.attr}u))"
                return dialect.from_bits(both if dtype.itemsize == 8 else low, dtype)
            case "fma":
                return self.multiply_add(s, args)
        return dialect.operation(s.op, args, s.args[0].dtype)

    def multiply_add(self, s: Compute, args: Sequence[str]) -> str:
        text = self.dialect.operation("fma", args, s.result.dtype)
        # A driver would take a shared factor out of a sum, which can then overflow.
        return self.dialect.opaque(text, s.result.dtype) if s.attr else text

    def compute(self, s: Compute) -> list[str]:
        """The name of each lane of the result."""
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
                    factors = [f"{dialect.value_type(dtype)}({x})" for x in pair]
                    total = self.let(self.multiply_add(s, [total, *factors]))
                return [total]
        lanes = range(s.result.lanes)  # An operand with one lane is broadcast.
        return [self.let(self.elementwise(s, [x[i % len(x)] for x in args], i)) for i in lanes]

    def check(self, s: Check) -> None:
        is_wide = s.value.dtype.itemsize == 8 or index_type(s.extent) == "i64"
        kind = f"{s.value.dtype.kind}{64 if is_wide else 32}"
        extent, index = self.index(s.extent, kind), convert(self.lanes[s.value][0], kind, True)
        wrapped = self.let(f"checked_{kind}({index}, {extent})")
        self.in_range[s.var] = self.let(f"({wrapped} < {extent})")
        self.declare(s.var, f"select({kind}(0), {wrapped}, {self.in_range[s.var]})")

    def loop(self, loop: For) -> None:
        if _is_unrolled(loop):
            for iteration in range(ix.high(loop.turns)):
                self.unrolled[loop.var] = iteration
                self.block(loop.body)
            return
        name, kind = self.names.setdefault(loop.var, loop.var.name), index_type(loop.var.index)
        first, end = self.index(loop.first, kind), self.index(loop.first + loop.turns, kind)
        self.loaded = {}  # An earlier iteration may have written.
        with self.scope(f"for (var {name} = {kind}({first}); {end} > {name}; {name}++)"):
            self.block(loop.body)

    def block(self, body: Sequence[Statement]) -> None:
        for s in body:
            if isinstance(s, For):
                self.loop(s)
            elif isinstance(s, If):
                with self.scope(f"if {self.lanes[s.condition][0]}"):
                    self.block(s.body)
            elif isinstance(s, Compute):
                self.lanes[s.result] = self.compute(s)
            elif isinstance(s, Write):
                stores = list(self.stores(s.place, s.value))
                guard = " && ".join(self.in_range[x] for x in s.checked)
                self.lines += [f"if {guard} {{", *stores, "}"] if guard else stores
            elif isinstance(s, Check):
                self.check(s)
            else:  # The only call that lowering makes for WebGPU is a barrier.
                storage = " storageBarrier();" if self.uses_scratch else ""
                self.lines.append(f"workgroupBarrier();{storage}")
                self.loaded = {}


def _is_unrolled(loop: For) -> bool:
    count = loop.turns
    if not isinstance(count, int) or count > max(loop.unroll, 1) or loop.first != 0:
        return False
    return count <= 1 or count * _instructions(loop.body) <= tuning.MAX_UNROLLED_INSTRUCTIONS


def _instructions(body: Sequence[Statement]) -> int:
    """An estimate of the code's size once it is unrolled."""
    total = 0
    for s in body:
        if isinstance(s, For | If):
            copies = ix.high(s.turns) if isinstance(s, For) and _is_unrolled(s) else 1
            total += copies * _instructions(s.body)
        elif isinstance(s, Compute):
            total += s.result.lanes * tuning.INSTRUCTIONS.get(s.op, 1)
        else:
            total += tuning.STATEMENT_INSTRUCTIONS
    return total


def _iterations(body: Sequence[Statement]) -> int:
    """The most iterations that a thread runs of loops that are not unrolled."""
    total = sum(_iterations(s.body) for s in body if isinstance(s, If))
    for loop in (s for s in body if isinstance(s, For)):
        total += ix.high(loop.turns) * (_iterations(loop.body) + (0 if _is_unrolled(loop) else 1))
    return total


def print_kernel(kernel: Kernel, dialect: WgslDialect) -> str:
    """Each workgroup has one tile. With scratch memory, a few workgroups loop over all tiles."""
    printer, rest = _WgslPrinter(kernel, dialect), "tile"
    for number, size in enumerate(kernel.sizes, interface.FIRST_SIZE):
        printer.declare(size, buffers.parameter(number))
    for var, count in reversed(kernel.grid):
        printer.declare(var, f"{rest} % {printer.index(count, 'u32')}")
        rest = printer.let(f"{rest} / {printer.index(count, 'u32')}")
    printer.block(kernel.body)

    ending = _error_reports(kernel, printer)
    operands = [
        interface.BoundOperand(i, b.nbytes, printer.variables[b].bindings, b.scope == "weight")
        for i, b in enumerate(kernel.buffers)
        if b in printer.variables
    ]
    grid = [interface.index_to_json(count, kernel.sizes) for _, count in kernel.grid]
    vectors = -(-(interface.FIRST_SIZE + len(kernel.sizes) + len(operands)) // 4)
    uses_scratch, may_fail = printer.uses_scratch, bool(ending)
    zero, tiles = buffers.parameter(interface.ZERO), buffers.parameter(interface.TILE_COUNT)
    one_tile = f"if {tiles} > first {{ let tile = first;"
    each_tile = f"for (var tile = first; {tiles} > tile; tile += groups.x) {{"
    arrays = [
        f"var {b.name}: array<{dialect.value_type(b.dtype)}, {b.nbytes // b.dtype.itemsize}>;"
        for b in printer.register_arrays
    ]
    lines = [
        interface.KernelInterface(operands, grid, 4 * vectors, uses_scratch, may_fail).as_comment(),
        f"@group(0) @binding(0) var<uniform> parameters: array<vec4<u32>, {vectors}>;",
        "@group(0) @binding(1) var<storage, read_write> status: atomic<u32>;",
        "@group(0) @binding(2) var<storage, read_write> scratch: array<atomic<u32>>;",
        "var<private> scratch_start: u32;",
        *buffers.declarations(kernel, printer.variables, dialect),
        f"@compute @workgroup_size({THREADS})",
        "fn main(@builtin(local_invocation_index) number: u32,",
        *(["@builtin(subgroup_size) width: u32,"] if printer.has_shuffles else []),
        "@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u) {",
        f"zero = {zero}; scratch_start = group.x * {kernel.scratch_bytes}u;",
        f"let thread = i32(number & {THREADS - 1}u); let first = group.y * groups.x + group.x;",
        *arrays,
        each_tile if uses_scratch else one_tile,
        *printer.lines,
        "}",
        *ending,
        "}",
    ]
    return "".join(_indented(lines))


def _error_reports(kernel: Kernel, printer: _WgslPrinter) -> list[str]:
    """The last lines of a kernel, which set the error word. There are none if nothing can fail."""
    lines, may_be_long = [], printer.uses_scratch or _iterations(kernel.body) > _MAX_SAFE_ITERATIONS
    if printer.dialect.truncates_loops and may_be_long:
        lines.append("var probe = 0u; while probe < 3u + zero { probe++; }")
        lines.append(f"if probe < 3u {{ trouble |= {interface.TRUNCATED_LOOP}u; }}")
    if printer.has_shuffles:
        narrow = f"width < {printer.dialect.subgroup_size}u"
        lines.append(f"if {narrow} {{ trouble |= {interface.NARROW_SUBGROUP}u; }}")
    if lines or printer.in_range:
        lines.append("if trouble != 0u { atomicOr(&status, trouble); }")
    return lines


def _indented(lines: Iterable[str]) -> Iterator[str]:
    depth = 0
    for line in lines:
        yield "  " * (depth - 1 if line == "}" else depth) + line + "\n"
        depth += line.count("{") - line.count("}")
