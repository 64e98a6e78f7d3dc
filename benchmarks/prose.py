"""English prose that every machine has: the Python Language Reference, as `pydoc` ships it.

The text is copyright the Python Software Foundation, under the PSF License.
"""

import re
from pydoc_data.topics import topics

# The chapters that are mostly sentences come first.
_FIRST = ["objects", "execmodel", "types"]
_SENTENCES = re.compile(r"[A-Z][^=|>{}\[\]]{150,}\.")


def prose() -> str:
    """The paragraphs of running text, without headings, tables, grammar or code."""
    chapters = "\n\n".join(topics[name] for name in [*_FIRST, *sorted(topics)])
    paragraphs = dict.fromkeys(" ".join(part.split()) for part in chapters.split("\n\n"))
    return "\n\n".join(filter(_SENTENCES.fullmatch, paragraphs))
