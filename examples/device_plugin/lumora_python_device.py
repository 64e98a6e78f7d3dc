"""A device in one file: a target, a printer and a launcher. Its kernels are Python, and slow.

It inherits its tiling and its memory from the CPU back end.
"""

import itertools  # noqa: F401 (Kernels use it.)
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes  # noqa: F401 (It gives NumPy the name bfloat16.)
import numpy as np

from lumora.backends import CpuBackend, Target, loops, runs_in_order

TARGET = Target(vector_bytes=16, registers=16, workers=1, dots=())
# Each operation of `loops.Compute` as NumPy. A register is an array with an element for each lane.
OPERATIONS = {name: f"np.{name}({{0}})" for name in ("exp2", "log2", "sin", "sqrt", "abs")} | {
    "add": "{0} + {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1} if {0}.dtype.kind == 'f' else {0} // {1}",
    "mod": "{0} % {1}",
    "fma": "{0} + {1} * {2}",
    "neg": "-{0}",
    "max": "np.maximum({0}, {1})",
    "less": "{0} < {1}",
    "bitand": "{0} & {1}",
    "shift": "{0} >> {attr}",
    "select": "np.where({0}, {1}, {2})",
    "cast": "{0}",  # Every result is cast to its register's type.
    "bitcast": "{0}.view({dtype!r})",
    "splat": "{0}.repeat({lanes})",
    "ramp": "np.arange({lanes}) * {attr}",
    "lane": "{0}[{attr}]",
    "fold": "FOLDS[{attr!r}].reduce({0})",
    "exchange": "exchange({0}, {1}, *{attr})",
}
FOLDS = {"add": np.add, "max": np.maximum, "mul": np.multiply}


def exchange(first: Any, second: Any, bit: int, taken: int) -> Any:
    lanes = np.arange(len(first))
    return np.where(lanes & bit, second[lanes & ~bit | taken], first[lanes & ~bit | taken])


class Printer:
    def __init__(self, kernel: loops.Kernel) -> None:
        self.names = {size: f"sizes[{i}]" for i, size in enumerate(kernel.sizes)}

    def index(self, x: Any) -> str:
        """An index is an int, or a `constant` plus `terms`, each an atom with a factor."""
        terms = [f"{factor} * {self.atom(atom)}" for atom, factor in getattr(x, "terms", ())]
        return f"({' + '.join([*terms, str(getattr(x, 'constant', x))])})"

    def atom(self, atom: Any) -> str:
        """An atom is a variable, or an `op` on two indices."""
        if not hasattr(atom, "op"):
            return self.names.get(atom, atom.name)  # A size's own name is the user's text.
        left, right = self.index(atom.left), self.index(atom.right)
        return f"min({left}, {right})" if atom.op == "min" else f"({left} {atom.op} {right})"

    def value(self, s: loops.Compute) -> str:
        names, (_, dtype, lanes) = [x.name for x in s.args], s.result
        if s.op == "const":
            return f"np.frombuffer({np.array(s.attr, dtype).tobytes()!r}, {dtype.name!r})"
        if s.op == "load":
            element = f"{s.attr.buffer.name}[{self.index(s.attr.offset)} + lane]"
            tests = [f"{self.index(margin)} >= 0" for margin in s.attr.margins]
            return f"[{element} if {' and '.join(tests) or True} else 0 for lane in range({lanes})]"
        if s.op == "index":
            return self.index(s.attr)
        if s.op == "pack":
            return f"np.concatenate([{', '.join(names)}])"
        return OPERATIONS[s.op].format(*names, attr=s.attr, dtype=dtype.name, lanes=lanes)

    def block(self, body: Sequence[Any], indent: str) -> Iterator[str]:
        yield f"{indent}pass"
        for s in body:
            if isinstance(s, loops.Compute):
                value = f"np.array({self.value(s)}, ndmin=1).astype({s.result.dtype.name!r})"
                yield f"{indent}{s.result.name} = {value}"
            elif isinstance(s, loops.Write):
                start = self.index(s.place.offset)
                yield f"{indent}{s.place.buffer.name}[{start}:][:{s.value.lanes}] = {s.value.name}"
            elif isinstance(s, loops.Check):
                yield f"{indent}{s.var.name} = range({self.index(s.extent)})[{s.value.name}[0]]"
            elif isinstance(s, loops.For):
                yield f"{indent}for {s.var.name} in range({self.index(s.turns)}):"
            else:
                yield f"{indent}if {s.condition.name}[0]:"
            if isinstance(s, loops.For | loops.If):
                yield from self.block(s.body, indent + "    ")


class PythonBackend(CpuBackend):
    name = "python"

    def __init__(self, threads: int | None = None) -> None:
        self.target, self.threads = TARGET, 1
        self.description = self.fingerprint = "kernels as Python, version 1"

    def print(self, kernel: loops.Kernel) -> str:
        printer = Printer(kernel)
        counts = ", ".join(f"range({printer.index(count)})" for _, count in kernel.grid)
        tile = ", ".join(var.name for var, _ in kernel.grid)
        operands = enumerate(kernel.buffers)
        lines = [f"{b.name} = view(operands[{i}], {b.dtype.name!r})" for i, b in operands]
        lines += [f"{b.name} = np.zeros({b.nbytes}, {b.dtype.name!r})" for b in kernel.locals]
        lines.append(f"for [{tile}] in itertools.product({counts}):")
        return "\n".join([*lines, *printer.block(kernel.body, "    ")])

    def build(self, sources: Sequence[str]) -> Any:
        return tuple(sources)

    def load(
        self, plan: Any, binaries: Any, scratch_bytes: int, memory: Any, rehearse: bool = False
    ) -> Any:
        kernels = [compile(source, "kernel", "exec") for source in binaries]

        def launch(arrays: Sequence[Any], sizes: Sequence[int], spans: Any = None) -> bool:
            """`arrays` fill the slots that are None in `memory`. False means a bad index."""
            given = map(self.hold, arrays)
            slots = [(next(given) if x is None else x).reshape(-1).view(np.uint8) for x in memory]

            def goes_on(slot: int, offset: int, iteration: int) -> bool:
                return bool(slots[slot][offset])

            try:
                for run, run_sizes in runs_in_order(plan, sizes, goes_on):
                    operands = [slots[slot][offset:] for slot, offset in run.operands]
                    variables = globals() | {"operands": operands, "sizes": run_sizes}
                    with np.errstate(all="ignore"):
                        exec(kernels[run.kernel], variables)
            except IndexError:
                return False
            return True

        return launch


def view(raw: Any, dtype: str) -> Any:
    return raw[: len(raw) - len(raw) % np.dtype(dtype).itemsize].view(dtype)
