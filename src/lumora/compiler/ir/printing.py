"""Tile programs, loops and plans as text, for reports and for `LUMORA_DEBUG`."""

import os
import sys
from collections.abc import Iterator, Sequence

from lumora.compiler.ir.loops import Call, Compute, For, If, Kernel, Statement, Write
from lumora.compiler.ir.plan import KernelRun, Plan, PlanLoop
from lumora.compiler.ir.tiles import BlockLoop, Stage, Step, TileProgram


def debug(level: int, title: str, *parts: object) -> None:
    """Level 1 has the graph, regions, tiles and plan; 2 adds loops; 3 adds source."""
    wanted = os.environ.get("LUMORA_DEBUG") or "0"
    if (int(wanted) if wanted.isdecimal() else 1) >= level:
        print(f"== {title}", *map(listing, parts), sep="\n", file=sys.stderr)


def listing(stage: object) -> str:
    if isinstance(stage, TileProgram):
        grid = ", ".join(f"{var} < {count}" for var, count in stage.grid)
        placement = getattr(stage, "placement", [])  # A GPU's program says where its threads go.
        return "\n".join([f"tiles {grid}:", *_tiles(stage.body, "  "), *placement])
    if isinstance(stage, Plan):
        return "\n".join([f"arena of {stage.arena_bytes} bytes", *_steps(stage.steps, "")])
    return "\n".join(_loops(stage.body, "")) if isinstance(stage, Kernel) else str(stage)


def _stage(stage: Stage) -> str:
    loops = ", ".join(f"{axis} < {axis.extent}" for axis in stage.axes)
    value = f"{stage.kind}{list(stage.reduced)}({stage.value})" if stage.kind else stage.value
    start = f" onto {stage.initial}" if stage.initial else ""
    r = stage.registers
    rows = f"{r.rows} rows of {r.row_axis} by " if r.rows > 1 else ""
    held = f"  # {rows}{r.vectors} x {r.lanes} lanes of {r.vector_axis}" if r.lanes > 1 else ""
    held = "  # from the registers above" if stage.joins else held
    return f"for {loops}: {stage.target} = {value}{start}{held}"


def _tiles(steps: Sequence[Step], indent: str) -> Iterator[str]:
    deeper = indent + "  "
    for step in steps:
        if isinstance(step, Stage):
            yield indent + _stage(step)
        elif isinstance(step, BlockLoop):
            yield from [f"{indent}blocks {step.block} < {step.count}:", *_tiles(step.body, deeper)]
        else:
            note = "  # out of range: compute the tile as written" * step.is_fallback
            yield from [f"{indent}if {step.condition}:{note}", *_tiles(step.body, deeper)]


def _loops(body: list[Statement], indent: str) -> Iterator[str]:
    for s in body:
        if isinstance(s, For | If):
            yield indent + (f"for {s.var} < {s.turns}" if isinstance(s, For) else f"if {s[0].name}")
            yield from _loops(s.body, indent + "  ")
        elif isinstance(s, Compute):
            attr = f"{s.attr.buffer.name}[{s.attr.offset}]" if s.op == "load" else s.attr
            operands = [arg.name for arg in s.args] + [str(attr)] * (attr is not None)
            yield f"{indent}{s.result.name} = {s.op}.{s.result.lanes}({', '.join(operands)})"
        elif isinstance(s, Call):
            yield f"{indent}{s.name}{list(s.constants)}"
        else:
            to = f"{s.place.buffer.name}[{s.place.offset}]" if isinstance(s, Write) else s.var
            yield f"{indent}{to} = {s.value.name}"


def _steps(steps: Sequence[KernelRun | PlanLoop], indent: str) -> Iterator[str]:
    for i, step in enumerate(steps):
        if isinstance(step, KernelRun):
            operands = ", ".join(f"{slot}+{offset}" for slot, offset in step.operands)
            after = "".join(f" after {'bands of ' * bool(w.width)}{i - w.back}" for w in step.waits)
            yield f"{indent}{i}: kernel{step.kernel}({operands}){after}"
        else:
            condition = " while {}+{}".format(*step.condition) if step.condition else ""
            yield f"{indent}{i}: repeat size{step.length} times{condition}"
            yield from _steps(step.body, indent + "  ")
