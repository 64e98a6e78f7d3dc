"""A kernel's buffers as WGSL variables, which are arrays of words or of vectors of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import gcd

from lumora.backends.gpu.hardware import VECTOR_BYTES
from lumora.backends.gpu.layouts import alignment
from lumora.backends.webgpu.dialect import Dialect
from lumora.compiler.ir.expr import Buffer
from lumora.compiler.ir.loops import Compute, For, If, Kernel, Place, Statement, Write
from lumora.errors import LumoraError

ALIGNMENT = 256  # The most that an adapter may ask of a binding's offset.
_OWN_BINDINGS = 3  # The error word, scratch memory and the bundle.


@dataclass
class Variable:
    """An element of it is `words` words. It is `atomic` if threads write to parts of one.

    A buffer that is larger than a binding has several `pieces`. One with none is copied into the
    `bundle`, because there are too few bindings.
    """

    buffer: Buffer
    words: int = VECTOR_BYTES // 4
    is_atomic: bool = False
    is_written: bool = False
    pieces: int = 1

    @property
    def element(self) -> str:
        if self.is_atomic:
            return "atomic<u32>"
        return "u32" if self.words == 1 else f"vec{self.words}<u32>"

    def accessors(self, homes: Sequence[str], start: str, piece_bytes: int) -> Iterator[str]:
        """Functions that read and write an element, which lies `start` bytes into `homes`."""
        name, plain = self.buffer.name, self.element.replace("atomic<u32>", "u32")
        length = piece_bytes // (4 * self.words)

        def function(head: str, action: str) -> str:
            cases = [action.format(f"{x}[at - {k * length}u]") for k, x in enumerate(homes)]
            tests = [
                f"if at < {(k + 1) * length}u {{ {x} }} else" for k, x in enumerate(cases[:-1])
            ]
            body = " ".join([*tests, f"{{ {cases[-1]} }}"])
            return f"fn {name}_{head} {{ let at = i + ({start}) / {4 * self.words}u; {body} }}"

        reading = "return atomicLoad(&{0});" if self.is_atomic else "return {0};"
        yield function(f"read(i: u32) -> {plain}", reading)
        if self.is_written:
            writing = "atomicStore(&{0}, x);" if self.is_atomic else "{0} = x;"
            yield function(f"write(i: u32, x: {plain})", writing)
        if self.is_written and self.is_atomic:
            yield function(
                "merge(i: u32, x: u32, mask: u32)", "atomicAnd(&{0}, ~mask); atomicOr(&{0}, x);"
            )


def aligned_bytes(place: Place, lanes: int) -> int:
    size = place.buffer.dtype.itemsize
    return gcd(alignment(place.offset) * size, lanes * size, VECTOR_BYTES)


def variables(kernel: Kernel, dialect: Dialect) -> dict[Buffer, Variable]:
    found: dict[Buffer, Variable] = {}
    for place, lanes, is_write in _accesses(kernel.body):
        variable, aligned = (
            found.setdefault(place.buffer, Variable(place.buffer)),
            aligned_bytes(place, lanes),
        )
        variable.words = min(variable.words, max(aligned // 4, 1))
        variable.is_written |= is_write
        variable.is_atomic |= is_write and aligned < 4
    operands = [found[b] for b in kernel.buffers if b in found]
    for x in operands:
        x.pieces = -(-(x.buffer.nbytes + ALIGNMENT) // dialect.binding_bytes)
    excess = sum(x.pieces for x in operands) + _OWN_BINDINGS - dialect.bindings
    small = sorted((x for x in operands if not x.is_written), key=lambda x: x.buffer.nbytes)
    bundled = small[: max(excess, 0)]
    if len(bundled) < excess or sum(x.buffer.nbytes + 16 for x in bundled) > dialect.binding_bytes:
        problem = f"a kernel needs more than the {dialect.bindings} bindings of {dialect.adapter}"
        raise LumoraError(f"{problem}: use fewer or smaller arrays")
    for x in bundled:
        x.pieces, x.words = 0, 1
    for x in (x for x in found.values() if x.buffer.scope == "local"):
        x.words, x.is_atomic = 1, True  # They share one binding, and so one type.
    return found


def declarations(kernel: Kernel, found: Mapping[Buffer, Variable], dialect: Dialect) -> list[str]:
    """Operands are bound in order, after the bundle. Each has its start among the parameters."""
    lines, binding = ["@group(1) @binding(0) var<storage, read> bundle: array<u32>;"], 1
    for number, x in enumerate(found[b] for b in kernel.buffers if b in found):
        homes = [f"{x.buffer.name}_{k}" for k in range(x.pieces)]
        access = "read" if x.buffer.scope == "weight" else "read_write"
        for binding, home in enumerate(homes, binding):  # noqa: B020
            place = f"@group(1) @binding({binding})"
            lines.append(f"{place} var<storage, {access}> {home}: array<{x.element}>;")
        binding += bool(homes)
        start = parameter(2 + len(kernel.sizes) + number)
        lines += x.accessors(homes or ["bundle"], start, dialect.binding_bytes)
    for buffer, at in kernel.locals.items():
        if (x := found.get(buffer)) and buffer.scope == "local":  # type: ignore[assignment]
            lines += x.accessors(["scratch"], f"scratch_start + {at}u", 0)
        elif x:
            length = max(-(-buffer.nbytes // (4 * x.words)), 1)
            lines.append(f"var<workgroup> {buffer.name}_0: array<{x.element}, {length}>;")
            lines += x.accessors([f"{buffer.name}_0"], "0u", 0)
    return lines


def parameter(number: int) -> str:
    return f"parameters[{number // 4}].{'xyzw'[number % 4]}"


def _accesses(body: Sequence[Statement]) -> Iterator[tuple[Place, int, bool]]:
    for s in body:
        if isinstance(s, For | If):
            yield from _accesses(s.body)
        elif isinstance(s, Write) and s.place.buffer.scope != "register":
            yield s.place, s.value.lanes, True
        elif isinstance(s, Compute) and s.op == "load" and s.attr.buffer.scope != "register":
            yield s.attr, s.result.lanes, False
