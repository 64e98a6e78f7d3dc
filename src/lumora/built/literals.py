"""Python's values as C source. Text from a user is only ever data there."""

import re
from collections.abc import Iterable, Sequence

from lumora.graph import index as ix
from lumora.graph.index import Atom, Index, Term, Var

_FUNCTIONS = {"//": "floor_div", "%": "floor_mod", "min": "least"}


def string(text: str | bytes) -> str:
    """All but the plainest bytes are escaped, so that it is safe in a comment too."""
    data = text if isinstance(text, bytes) else text.encode(errors="backslashreplace")
    escaped = re.sub(rb"[^\w .,:;=+\-()\[\]{}<>']", lambda m: b"\\%03o" % m[0][0], data)
    return f'"{escaped.decode()}"'


def braces(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def array(kind: str, items: Iterable[object]) -> str:
    """A constant array in place. C has no empty ones."""
    return f"({kind} const[]){braces([*items] or ['{0}' if kind[0].isupper() else 0])}"


def identifiers(prefix: str, names: Iterable[str]) -> list[str]:
    """A different identifier for each name. The prefix keeps them from keywords and macros."""
    found: list[str] = []
    for name in names:
        stem = prefix + ("_".join(re.findall("[A-Za-z0-9]+", name))[:64] or str(len(found)))
        options = (f"{stem}_{number}" for number in range(2, len(found) + 3))
        found.append(next(x for x in (stem, *options) if x not in found))
    return found


def expression(x: Index, sizes: Sequence[Var]) -> str:
    """In terms of the array `sizes`."""

    def atom(part: Atom) -> str:
        if not isinstance(part, Term):
            return f"sizes[{sizes.index(part)}]"
        left, right = expression(part.left, sizes), expression(part.right, sizes)
        return f"{left} * {right}" if part.op == "*" else f"{_FUNCTIONS[part.op]}({left}, {right})"

    terms, constant = ix.parts(x)
    return "(" + " + ".join([*(f"{c} * {atom(part)}" for part, c in terms), str(constant)]) + ")"
