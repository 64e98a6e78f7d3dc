"""Declares a kernel's buffers in WGSL, with functions that read and write them.

WGSL has no pointer casts and no types narrower than 32 bits. So a buffer is an array of `u32`, or
of the widest vector of them that all of its accesses are aligned to.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from lumora.backends.gpu import hardware, layouts
from lumora.backends.webgpu.dialect import WgslDialect
from lumora.backends.webgpu.interface import FIRST_SIZE
from lumora.compiler.ir.buffers import Buffer
from lumora.compiler.ir.loops import Compute, For, If, Kernel, Place, Statement, Write
from lumora.errors import LumoraError

BINDING_ALIGNMENT = 256  # The most that an adapter may require of a binding's offset.
_FIXED_BINDINGS = 3  # The error word, scratch memory and the bundle.


@dataclass
class BufferVariable:
    """A buffer that is larger than the adapter's limit for a binding has several `bindings`.

    One with none is copied into the bundle: a single binding for small inputs, which is used when
    a kernel has more operands than the adapter has bindings.
    """

    buffer: Buffer
    words: int = hardware.VECTOR_BYTES // 4  # In one element of the array.
    is_atomic: bool = False  # Threads write to different parts of one word.
    is_written: bool = False
    bindings: int = 1

    @property
    def value_type(self) -> str:
        return "u32" if self.words == 1 else f"vec{self.words}<u32>"

    @property
    def element_type(self) -> str:
        return "atomic<u32>" if self.is_atomic else self.value_type

    def accessors(self, arrays: Sequence[str], start: str, array_bytes: int = 0) -> Iterator[str]:
        """Functions on element `i`. The buffer begins `start` bytes into `arrays`, end to end."""
        element_bytes = 4 * self.words
        length = array_bytes // element_bytes

        def function(signature: str, action: str) -> str:
            body = f"let at = i + ({start}) / {element_bytes}u; "
            for k, array in enumerate(arrays):
                case = "{ " + action.format(f"{array}[at - {k * length}u]") + " }"
                body += case if array == arrays[-1] else f"if at < {(k + 1) * length}u {case} else "
            return f"fn {self.buffer.name}_{signature} {{ {body} }}"

        read = "return atomicLoad(&{0});" if self.is_atomic else "return {0};"
        yield function(f"read(i: u32) -> {self.value_type}", read)
        if self.is_written:
            write = "atomicStore(&{0}, x);" if self.is_atomic else "{0} = x;"
            yield function(f"write(i: u32, x: {self.value_type})", write)
        if self.is_written and self.is_atomic:
            merge = "atomicAnd(&{0}, ~mask); atomicOr(&{0}, x);"
            yield function("merge(i: u32, x: u32, mask: u32)", merge)


def choose_variables(kernel: Kernel, dialect: WgslDialect) -> dict[Buffer, BufferVariable]:
    """A variable for each buffer in memory that the kernel accesses."""
    variables: dict[Buffer, BufferVariable] = {}
    for place, lanes, is_write in _accesses(kernel.body):
        variable = variables.setdefault(place.buffer, BufferVariable(place.buffer))
        aligned = layouts.access_alignment(place, lanes)
        variable.words = min(variable.words, max(aligned // 4, 1))
        variable.is_written |= is_write
        variable.is_atomic |= is_write and aligned < 4
        if place.buffer.scope == "local":  # All of these share the scratch binding, and its type.
            variable.words, variable.is_atomic = 1, True
    _assign_bindings([variables[b] for b in kernel.buffers if b in variables], dialect)
    return variables


def _assign_bindings(operands: Sequence[BufferVariable], dialect: WgslDialect) -> None:
    for x in operands:
        x.bindings = -(-(x.buffer.nbytes + BINDING_ALIGNMENT) // dialect.binding_bytes)
    excess = sum(x.bindings for x in operands) + _FIXED_BINDINGS - dialect.bindings
    inputs = sorted((x for x in operands if not x.is_written), key=lambda x: x.buffer.nbytes)
    bundled = inputs[: max(excess, 0)]
    bundle_bytes = sum(x.buffer.nbytes + hardware.VECTOR_BYTES for x in bundled)
    if len(bundled) < excess or bundle_bytes > dialect.binding_bytes:
        problem = f"a kernel needs more than the {dialect.bindings} bindings of {dialect.adapter}"
        raise LumoraError(f"{problem}: use fewer or smaller arrays")
    for x in bundled:
        x.bindings, x.words = 0, 1


def declarations(
    kernel: Kernel, variables: Mapping[Buffer, BufferVariable], dialect: WgslDialect
) -> Iterator[str]:
    """Operands are bound in order, after the bundle. Each has its offset among the parameters."""
    yield "@group(1) @binding(0) var<storage, read> bundle: array<u32>;"
    binding, operands = 0, [variables[b] for b in kernel.buffers if b in variables]
    for number, x in enumerate(operands, FIRST_SIZE + len(kernel.sizes)):
        arrays = [f"{x.buffer.name}_{k}" for k in range(x.bindings)]
        space = "storage, read" if x.buffer.scope == "weight" else "storage, read_write"
        for array in arrays:
            binding += 1
            yield f"@group(1) @binding({binding}) var<{space}> {array}: array<{x.element_type}>;"
        yield from x.accessors(arrays or ["bundle"], parameter(number), dialect.binding_bytes)
    for x in (variables[b] for b in kernel.locals if b in variables):
        if x.buffer.scope == "local":
            yield from x.accessors(["scratch"], f"scratch_start + {kernel.locals[x.buffer]}u")
        else:
            length = max(-(-x.buffer.nbytes // (4 * x.words)), 1)
            yield f"var<workgroup> {x.buffer.name}_0: array<{x.element_type}, {length}>;"
            yield from x.accessors([f"{x.buffer.name}_0"], "0u")


def parameter(number: int) -> str:
    return f"parameters[{number // 4}].{'xyzw'[number % 4]}"


def _accesses(body: Sequence[Statement]) -> Iterator[tuple[Place, int, bool]]:
    """Each access to memory, with its number of lanes and whether it is a write."""
    for s in body:
        if isinstance(s, For | If):
            yield from _accesses(s.body)
        elif isinstance(s, Write) and s.place.buffer.scope != "register":
            yield s.place, s.value.lanes, True
        elif isinstance(s, Compute) and s.op == "load" and s.attr.buffer.scope != "register":
            yield s.attr, s.result.lanes, False
