"""The code examples on the manual's pages."""

import re
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).parents[2]
GUIDES = sorted(f"docs/guides/{path.name}" for path in ROOT.glob("docs/guides/*.md"))
PAGES = ["README.md", *GUIDES, *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
_FENCE = re.compile(r"^ *```(.*)\n((?:.*\n)*?) *```$", re.MULTILINE)


def blocks(page):
    """Each fenced block as (language, code). A fence that is not closed is an error."""
    text = (ROOT / page).read_text("utf-8")
    found = [(language, dedent(code)) for language, code in _FENCE.findall(text)]
    assert 2 * len(found) == text.count("```"), f"{page} has a fence that was not understood"
    # A block of commands need not say that it is one.
    return [(x or ("sh" if code.startswith("lumora ") else ""), code) for x, code in found]


def examples(page, language="python"):
    """A page's examples in one language, as one program. There must be some."""
    code = [code for found, code in blocks(page) if found == language]
    assert code, f"{page} has no {language} examples"
    return "\n".join(code)
