"""A region's values in egglog: the rules grow an e-graph of equal terms, within a budget."""

import re
from collections import defaultdict
from collections.abc import Collection
from importlib.resources import files
from typing import Any, NamedTuple

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Axis, Expr
from lumora.graph import dtypes

NODE_BUDGET = 5_000
MOST_ITERATIONS = 24
MOST_AXES = 62
NAMES = {"add": "Add", "mul": "Mul", "div": "Div", "neg": "Neg", "abs": "Abs", "exp2": "Exp2"}
NAMES |= {"log2": "Log2", "sum": "Sum", "max": "Max"}
HOISTS = {"Times": "hoisted mul", "Over": "hoisted div"}


class ENode(NamedTuple):
    """A constructor, with its plain values and its children's classes."""

    name: str
    values: tuple[Any, ...]
    children: tuple[Any, ...]


class EGraph(NamedTuple):
    classes: dict[Any, list[ENode]]
    originals: dict[Any, Expr]  # What the user wrote, for the classes that hold it.
    fired: set[str]  # The named rules that matched something.
    exprs: list[Expr]  # What `Leaf`, `Other` and `Fold` number.
    groups: dict[int, tuple[Axis, ...]]  # The reduced axes behind each mask.
    root: Any
    stopped: str


def _source() -> str:
    return files("lumora.compiler.algebra").joinpath("rules.egg").read_text(encoding="utf-8")


def rule_names() -> list[str]:
    return re.findall(r':name "(.+?)"', _source())


def rules_text(without: Collection[str] = ()) -> str:
    commands = re.split(r"\n(?=\()", _source())
    return "\n".join(c for c in commands if not any(f':name "{name}"' in c for name in without))


def saturate(root: Expr, without: Collection[str] = ()) -> EGraph | None:
    """Run the rules, but for those named in `without`. None where they have nothing to act on."""
    reducing: set[Expr] = set()
    for x in ex.walk([root]):
        if x.op in ex.REDUCTIONS or not reducing.isdisjoint(x.args):
            reducing.add(x)
    exprs = ex.walk([root], lambda x: x in reducing or (x.dtype in dtypes.FLOATS and bool(x.args)))
    bound = {axis for x in reducing if x.op in ex.REDUCTIONS for axis in x.attr}
    sums = [x for x in reducing if x.op == "sum" and x.dtype in dtypes.FLOATS]
    if all(map(_is_plain, sums)) or len(bound) > MOST_AXES:
        return None
    bits = {axis: 2 << i for i, axis in enumerate(sorted(bound, key=lambda axis: axis.key))}
    groups = {sum(map(bits.__getitem__, x.attr)): x.attr for x in exprs if x.op in ex.REDUCTIONS}
    numbers = {x: i for i, x in enumerate(exprs)}
    rounded = [x for x in exprs if _is_rounded(x) and x.args[0].args[0] in numbers]

    from egglog import bindings  # Slow to import, and a warm start never needs it.

    egraph = bindings.EGraph()

    def run(text: str) -> Any:
        return egraph.run_program(*egraph.parse_program(text))

    run(rules_text(without))
    terms = [f"(let $e{numbers[x]} {_term(x, numbers, bits, reducing)})" for x in exprs]
    terms += [f"(Rounded $e{numbers[x]} $e{numbers[x.args[0].args[0]]})" for x in rounded]
    for start in range(0, len(terms), 50):  # The parser's memory grows with a program's square.
        run("\n".join(terms[start : start + 50]))
    stopped, fired = "at the iteration limit", set[str]()
    for _ in range(MOST_ITERATIONS):
        _, step, sizes = run("(run-schedule (saturate facts)) (run 1) (print-size)")
        fired.update(name for name, count in step.report.num_matches_per_rule.items() if count)
        if not step.report.updated or sum(size for _, size in sizes.sizes) > NODE_BUDGET:
            stopped = "at the node budget" if step.report.updated else "saturated"
            break
    classes, named = _read(egraph, len(exprs))
    originals = dict(zip(named, exprs, strict=True))
    return EGraph(classes, originals, fired, exprs, groups, named[-1], stopped)


def _is_rounded(x: Expr) -> bool:
    """Whether `x` takes a float32 to half precision and back."""
    if x.op != "cast" or (half := x.args[0]).op != "cast":
        return False
    return half.dtype in dtypes.HALVES and x.dtype == half.args[0].dtype == dtypes.float32


def _is_plain(total: Expr) -> bool:
    """A sum of stored values, or of their products along its axes, has no other useful form."""
    body = total.args[0]
    factors = body.args if body.op == "mul" else [body]
    sources = [x.args[0] if x.op == "cast" else x for x in factors]
    return all(x.op == "load" and not x.free.isdisjoint(total.attr) for x in sources)


def _term(x: Expr, numbers: dict[Expr, int], bits: dict[Axis, int], reducing: set[Expr]) -> str:
    is_float = x.dtype in dtypes.FLOATS
    if x.op == "const" and is_float and (1e-30 < abs(x.value) < 1e30 or not any(x.attr)):
        return f"(Const {float(x.value):.17e} {x.dtype.itemsize})".replace("e+", "e")
    if not x.args or not (is_float or x in reducing):
        return f"(Leaf {numbers[x]} {sum(bits.get(axis, 0) for axis in ex.axes_of(x))})"
    mask = f" {sum(bits[axis] for axis in x.attr)}" if x.op in ex.REDUCTIONS else ""
    args = " ".join(f"$e{numbers[arg]}" for arg in x.args)
    if x.op == "select":
        return f"(Select {args})"
    if is_float and x.op in NAMES:
        return f"({NAMES[x.op]}{mask} {args})"
    return f"({'Fold' if mask else f'Other{len(x.args)}'} {numbers[x]}{mask} {args})"


def _read(egraph: Any, count: int) -> tuple[dict[Any, list[ENode]], list[Any]]:
    """Every class's members, and the class of each of the `count` terms that went in."""
    plain = {"i64": egraph.value_to_i64, "f64": egraph.value_to_f64}
    plain["String"] = egraph.value_to_string
    tables = egraph.freeze().functions
    classes = defaultdict(list)
    for name, table in sorted(tables.items()):
        for row in table.rows if table.output_sort == "E" and not table.is_let_binding else ():
            cells = list(zip(table.input_sorts, row.inputs, strict=True))
            values = tuple(plain[sort](cell) for sort, cell in cells if sort != "E")
            children = tuple(cell for sort, cell in cells if sort == "E")
            # A hoisted sum's last child only says where it came from.
            children = children[:2] if name in HOISTS else children
            classes[row.output].append(ENode(name, values, children))
    return classes, [tables[f"$e{i}"].rows[0].output for i in range(count)]
