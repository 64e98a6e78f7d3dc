"""Prints tile programs, loops and plans as text, for reports and for `LUMORA_DEBUG`."""

from collections.abc import Iterator, Sequence

from lumora.compiler.ir.loops import Compute, For, If, Intrinsic, Kernel, Statement, Write
from lumora.compiler.ir.plan import KernelRun, Plan, PlanLoop
from lumora.compiler.ir.tiles import BlockLoop, Stage, Step, TileProgram


def listing(form: object) -> str:
    if isinstance(form, TileProgram):
        grid = ", ".join(f"{var} < {count}" for var, count in form.grid)
        placement = getattr(form, "placement", [])  # A GPU's program also lists its threads.
        return "\n".join([f"tiles {grid}:", *_tile_lines(form.body, "  "), *placement])
    if isinstance(form, Plan):
        return "\n".join([f"arena of {form.arena_bytes} bytes", *_plan_lines(form.steps, "")])
    return "\n".join(_loop_lines(form.body, "")) if isinstance(form, Kernel) else str(form)


def _stage_line(stage: Stage) -> str:
    loops, tile = ", ".join(f"{axis} < {axis.extent}" for axis in stage.axes), stage.registers
    term = f"{stage.stored_terms} := {stage.value}" if stage.stored_terms else stage.value
    value = f"{stage.kind}{list(stage.reduced)}({term})" if stage.kind else term
    start = f" onto {stage.initial}" if stage.initial else ""
    rows = f"{tile.rows} rows of {tile.row_axis} by " if tile.rows > 1 else ""
    shape = f"{rows}{tile.vectors} x {tile.lanes} lanes of {tile.vector_axis}"
    note = f"  # {'epilogue' if stage.is_epilogue else shape}" if tile.lanes > 1 else ""
    return f"for {loops}: {stage.target} = {value}{start}{note}"


def _tile_lines(steps: Sequence[Step], indent: str) -> Iterator[str]:
    for step in steps:
        if isinstance(step, Stage):
            yield indent + _stage_line(step)
            continue
        if isinstance(step, BlockLoop):
            start = f" from {step.first}" if step.first != 0 else ""
            yield f"{indent}blocks {step.block} < {step.count}{start}:"
        else:
            note = "  # out of range: compute the tile as written" if step.is_fallback else ""
            yield f"{indent}if {step.condition}:{note}"
        yield from _tile_lines(step.body, indent + "  ")


def _loop_lines(body: list[Statement], indent: str) -> Iterator[str]:
    for s in body:
        if isinstance(s, For | If):
            head = f"for {s.var} < {s.turns}" if isinstance(s, For) else f"if {s.condition.name}"
            yield from [indent + head, *_loop_lines(s.body, indent + "  ")]
        elif isinstance(s, Compute):
            attr = f"{s.attr.buffer.name}[{s.attr.offset}]" if s.op == "load" else s.attr
            operands = [arg.name for arg in s.args] + ([] if attr is None else [str(attr)])
            yield f"{indent}{s.result.name} = {s.op}.{s.result.lanes}({', '.join(operands)})"
        elif isinstance(s, Intrinsic):
            yield f"{indent}{s.name}{list(s.constants)}"
        else:
            to = f"{s.place.buffer.name}[{s.place.offset}]" if isinstance(s, Write) else s.var
            yield f"{indent}{to} = {s.value.name}"


def _plan_lines(steps: Sequence[KernelRun | PlanLoop], indent: str) -> Iterator[str]:
    for i, step in enumerate(steps):
        if isinstance(step, KernelRun):
            operands = ", ".join(f"{slot}+{offset}" for slot, offset in step.operands)
            waits = (f" after {'bands of ' if w.width else ''}{i - w.back}" for w in step.waits)
            yield f"{indent}{i}: kernel{step.kernel}({operands}){''.join(waits)}"
        else:
            condition = " while {}+{}".format(*step.condition) if step.condition else ""
            yield f"{indent}{i}: repeat size{step.length} times{condition}"
            yield from _plan_lines(step.body, indent + "  ")
