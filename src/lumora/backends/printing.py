"""What the printers of C-like languages share: index arithmetic, loops and conditionals."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lumora.compiler.ir.loops import For, If, Statement
from lumora.graph import index as ix


def print_index(x: ix.Index, print_atom: Callable[[ix.Atom], str], constant_type: str = "") -> str:
    """An index as a sum, such as `i * 4 + j + 1`, or with a `constant_type` as `i + i32(1)`."""
    terms, constant = ix.parts(x)
    texts = [print_atom(a) if factor == 1 else f"{print_atom(a)} * {factor}" for a, factor in terms]
    if constant or not texts:
        texts.append(f"{constant_type}({constant})" if constant_type else str(constant))
    return " + ".join(texts)


def shift_or_mask(term: ix.NonlinearAtom, shift_suffix: str = "") -> str | None:
    """`>> k` or `& m`, for a `//` or a `%` by a power of two. Both round down, as indices do."""
    if not isinstance(term.right, int) or term.right.bit_count() != 1:
        return None
    if term.op == "//":
        return f">> {term.right.bit_length() - 1}{shift_suffix}"
    return f"& {term.right - 1}"


def print_block(
    body: Sequence[Statement],
    print_statement: Callable[[Any], str],
    print_for: Callable[[For], str],
    indent: str = "  ",
) -> Iterator[str]:
    """The lines of a block in C syntax. The callbacks print what differs between dialects."""
    for statement in body:
        if not isinstance(statement, For | If):
            yield indent + print_statement(statement)
        elif isinstance(statement, For) and (statement.turns, statement.first) == (1, 0):
            yield from print_block(statement.body, print_statement, print_for, indent)
        else:
            if isinstance(statement, For):
                yield f"{indent}{print_for(statement)} {{"
            else:
                yield f"{indent}if ({statement.condition.name}) {{"
            yield from print_block(statement.body, print_statement, print_for, indent + "  ")
            yield indent + "}"
