"""Marks that carry a control token through a chat template, and that no message can imitate.

A mark is a secret number, then the marked text in hexadecimal. So it passes whole through `trim`,
`tojson` and changes of case. Marks are removed from everything that a caller sees.
"""

import re
import secrets

from lumora.models.text.control_tokens import TextSpan

_SECRET = f"{secrets.randbits(128):039}"
_MARK = re.compile(_SECRET + "((?:[0-9a-fA-F]{2})+)[xX]")


def marked(text: str) -> str:
    """Stands for `text` in a message, where it then counts as written by the template."""
    return f"{_SECRET}{text.encode().hex()}x"


def unmarked(text: str) -> str:
    return find_marks(text)[0] if _SECRET in text else text


def find_marks(text: str) -> tuple[str, list[TextSpan]]:
    """The text without marks, and the spans of it that were marked."""
    pieces, spans, length = _MARK.split(text), [], 0
    for index, piece in enumerate(pieces):
        if index % 2:
            pieces[index] = bytes.fromhex(piece).decode(errors="replace")
            spans.append((length, length + len(pieces[index])))
        length += len(pieces[index])
    return "".join(pieces), spans
