"""Prints Python values as C source. A user's text only ever appears there as escaped data."""

import re
from collections.abc import Iterable, Sequence

from lumora.backends.printing import print_index
from lumora.graph.index import Atom, Index, NonlinearAtom, Var

_FUNCTIONS = {"//": "floor_div", "%": "floor_mod", "min": "least"}  # In `tables.h`.


def string(text: str | bytes) -> str:
    """A string literal. `*` and `/` are escaped too, so that it is also safe in a comment."""
    data = text if isinstance(text, bytes) else text.encode(errors="backslashreplace")
    escaped = re.sub(rb"[^\w .,:;=+\-()\[\]{}<>']", lambda m: b"\\%03o" % m[0][0], data)
    return f'"{escaped.decode()}"'


def braces(items: Iterable[object]) -> str:
    """An initialiser list. C does not allow an empty one, so no items give `{0}`."""
    return "{" + (", ".join(map(str, items)) or "0") + "}"


def struct(**fields: object) -> str:
    return braces(f".{name} = {value}" for name, value in fields.items())


def array(element_type: str, items: Iterable[object]) -> str:
    """A compound literal."""
    return f"({element_type} const[]){braces(items)}"


def identifiers(prefix: str, names: Iterable[str]) -> list[str]:
    """A different identifier for each name. The prefix avoids C's keywords and macros."""
    taken: list[str] = []
    for name in names:
        stem = prefix + ("_".join(re.findall("[A-Za-z0-9]+", name))[:64] or str(len(taken)))
        numbered = (f"{stem}_{number}" for number in range(2, len(taken) + 3))
        taken.append(next(x for x in (stem, *numbered) if x not in taken))
    return taken


def expression(x: Index, sizes: Sequence[Var]) -> str:
    """An index in terms of the C array `sizes`."""

    def atom(part: Atom) -> str:
        if not isinstance(part, NonlinearAtom):
            return f"sizes[{sizes.index(part)}]"
        left, right = expression(part.left, sizes), expression(part.right, sizes)
        return f"{left} * {right}" if part.op == "*" else f"{_FUNCTIONS[part.op]}({left}, {right})"

    return f"({print_index(x, atom)})"
