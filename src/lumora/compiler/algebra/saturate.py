"""Equality saturation: translates an expression to egglog, runs rules.egg, and reads the e-graph.

An e-graph stores many equivalent expressions compactly. Each of its e-classes is a set of e-nodes
with the same value, and the children of an e-node are e-classes.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from importlib.resources import files
from typing import Any, NamedTuple, TypeAlias

from lumora.compiler.algebra import egglog_core, heuristics
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Axis, Expr
from lumora.graph import dtypes

EClass: TypeAlias = Any  # An opaque identifier from egglog.

# The float operations that the rules look into. Each one's constructor is its name, capitalised.
_KNOWN_OPS = ("add", "mul", "div", "neg", "abs", "exp2", "log2", "sum", "max")
# The constructors of a sum with a factor or a divisor hoisted out, and their `Expr.op`s.
HOISTS = {"Times": "hoisted mul", "Over": "hoisted div"}
_MAX_AXES = 62  # A set of axes is a mask in an i64, whose bit 0 and sign bit are taken.
_TERMS_PER_PARSE = 50  # The memory of egglog's parser grows with the square of a program's length.


class ENode(NamedTuple):
    """A constructor of rules.egg, with its literal arguments and its children."""

    name: str
    literals: tuple[Any, ...]
    children: tuple[EClass, ...]


class EGraph(NamedTuple):
    classes: dict[EClass, list[ENode]]
    root: EClass
    originals: dict[EClass, Expr]  # The expression as written, for the classes that have one.
    exprs: list[Expr]  # The expressions that `Leaf`, `Other` and `Fold` refer to by number.
    axes: dict[int, tuple[Axis, ...]]  # The reduced axes that each mask stands for.
    fired: set[str]  # The rules that matched something.
    is_saturated: bool  # False if a budget stopped the rules early.


def _rules_source() -> str:
    return files("lumora.compiler.algebra").joinpath("rules.egg").read_text(encoding="utf-8")


def rule_names() -> list[str]:
    return re.findall(r':name "(.+?)"', _rules_source())


def saturate(root: Expr, without: Collection[str] = ()) -> EGraph | None:
    """The e-graph of `root` under all rules but those in `without`. None if no rule can help."""
    has_reduction = ex.containing(ex.walk([root]), ex.REDUCTIONS)
    reductions = [x for x in has_reduction if x.op in ex.REDUCTIONS]
    sums = [x for x in reductions if x.op == "sum" and x.dtype in dtypes.FLOATS]
    reduced = sorted({axis for x in reductions for axis in x.attr}, key=lambda axis: axis.key)
    if not (sums and heuristics.is_worth_rewriting(reductions)) or len(reduced) > _MAX_AXES:
        return None

    def is_visible(x: Expr) -> bool:
        """Whether the rules see the arguments of `x`. Everything else is an opaque leaf."""
        return x in has_reduction or (x.dtype in dtypes.FLOATS and bool(x.args))

    exprs = ex.walk([root], into=is_visible)
    numbers = {x: i for i, x in enumerate(exprs)}
    bits = {axis: 2 << i for i, axis in enumerate(reduced)}
    commands = [f"(let $e{numbers[x]} {_to_term(x, is_visible(x), numbers, bits)})" for x in exprs]
    for x in filter(_is_rounded_to_half, exprs):
        if (unrounded := x.args[0].args[0]) in numbers:
            commands.append(f"(Rounded $e{numbers[x]} $e{numbers[unrounded]})")

    egraph, fired, is_saturated = _run_rules(commands, without)
    classes, expr_classes = _read(egraph, len(exprs))
    originals = dict(zip(expr_classes, exprs, strict=True))
    axes = {_mask(x.attr, bits): x.attr for x in exprs if x.op in ex.REDUCTIONS}
    return EGraph(classes, expr_classes[-1], originals, exprs, axes, fired, is_saturated)


def _run_rules(commands: list[str], without: Collection[str]) -> tuple[Any, set[str], bool]:
    """egglog's e-graph of `commands`, the rules that fired, and whether it is saturated."""
    egraph = egglog_core.bindings().EGraph()

    def run(lines: list[str]) -> Any:
        return egraph.run_program(*egraph.parse_program("\n".join(lines)))

    rules = re.split(r"\n(?=\()", _rules_source())
    run([rule for rule in rules if not any(f':name "{name}"' in rule for name in without)])
    for start in range(0, len(commands), _TERMS_PER_PARSE):
        run(commands[start : start + _TERMS_PER_PARSE])
    fired: set[str] = set()
    for _ in range(heuristics.MAX_ITERATIONS):
        _, step, tables = run(["(run-schedule (saturate facts))", "(run 1)", "(print-size)"])
        fired.update(name for name, count in step.report.num_matches_per_rule.items() if count)
        if not step.report.updated or sum(n for _, n in tables.sizes) > heuristics.MAX_ENODES:
            break
    return egraph, fired, not step.report.updated


def _is_rounded_to_half(x: Expr) -> bool:
    """Whether `x` casts a float32 to half precision and back."""
    if x.op != "cast" or (half := x.args[0]).op != "cast":
        return False
    return half.dtype in dtypes.HALVES and x.dtype == half.args[0].dtype == dtypes.float32


def _mask(axes: Collection[Axis], bits: dict[Axis, int]) -> int:
    return sum(bits.get(axis, 0) for axis in axes)


def _to_term(x: Expr, is_visible: bool, numbers: dict[Expr, int], bits: dict[Axis, int]) -> str:
    """`x` in egglog's syntax. Expression number `n` is already bound to `$en`."""
    is_float = x.dtype in dtypes.FLOATS
    if x.op == "const" and is_float and (ex.is_moderate(x) or x is ex.const(0, x.dtype)):
        return f"(Const {float(x.value):.17e} {x.dtype.itemsize})".replace("e+", "e")
    if not is_visible:
        return f"(Leaf {numbers[x]} {_mask(ex.axes_of(x), bits)})"
    args = " ".join(f"$e{numbers[arg]}" for arg in x.args)
    if x.op in ex.REDUCTIONS:
        args = f"{_mask(x.attr, bits)} {args}"
    if x.op == "select" or (is_float and x.op in _KNOWN_OPS):
        return f"({x.op.capitalize()} {args})"
    opaque = "Fold" if x.op in ex.REDUCTIONS else f"Other{len(x.args)}"
    return f"({opaque} {numbers[x]} {args})"


def _read(egraph: Any, count: int) -> tuple[dict[EClass, list[ENode]], list[EClass]]:
    """The members of every class, and the class of each of the `count` original expressions."""
    decode = {"i64": egraph.value_to_i64, "f64": egraph.value_to_f64}
    decode["String"] = egraph.value_to_string
    tables = egraph.freeze().functions
    classes = defaultdict(list)
    for name, table in sorted(tables.items()):
        if table.output_sort != "E" or table.is_let_binding:
            continue
        for row in table.rows:
            cells = list(zip(table.input_sorts, row.inputs, strict=True))
            literals = tuple(decode[sort](cell) for sort, cell in cells if sort != "E")
            children = tuple(cell for sort, cell in cells if sort == "E")
            # A hoisted sum's last child only says where it came from.
            children = children[:2] if name in HOISTS else children
            classes[row.output].append(ENode(name, literals, children))
    return classes, [tables[f"$e{i}"].rows[0].output for i in range(count)]
